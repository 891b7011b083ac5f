"""Decides which GPUs a reset covers, or why it must be refused."""

from collections.abc import Mapping

from exporter.app.control_messages import BeginReset
from exporter.config import Config
from exporter.core.gpu import Vendor
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.data_path.readings import DataPath
from exporter.gpus.reset import GpuFacts, NodeFacts, ResetGroup
from exporter.gpus.vendors import VENDORS
from exporter.health.state import RememberedGpu


class ResetRefusedError(Exception):
    """Raised if a reset must not begin. The message tells the user why."""


def chosen_gpus(request: BeginReset, snapshot: Snapshot) -> list[GpuStatus]:
    """Returns the GPUs that the request names. Refuses an unknown one, and one whose tool the caller lacks."""
    if snapshot.simulated:
        raise ResetRefusedError("the daemon is a demo, and its GPUs are simulated")
    known = {gpu.address: gpu for gpu in snapshot.gpus}
    for address in request.gpus:
        if address not in known:
            raise ResetRefusedError(f"the daemon knows no GPU at {address}. Its GPUs are: {', '.join(known) or 'none'}")
    chosen = [known[address] for address in dict.fromkeys(request.gpus)]
    if not request.gpus:
        chosen = [gpu for gpu in snapshot.gpus if not gpu.identity.is_integrated]
    if not chosen:
        raise ResetRefusedError("the daemon knows no GPU on this node")
    for gpu in chosen:
        if (tool := VENDORS[gpu.vendor].reset_tool) not in request.installed_tools:
            raise ResetRefusedError(f"{tool} is not on PATH, and it is needed to reset GPU {gpu.address}")
    return chosen


def plan_reset(
    chosen: list[GpuStatus], snapshot: Snapshot, remembered: Mapping[str, RememberedGpu], config: Config
) -> list[ResetGroup]:
    """Returns the groups to reset, given a fresh Snapshot. Refuses if any GPU in them has a process."""
    devices = (snapshot.find(DataPath) or DataPath()).devices or {}
    has_nvswitch = any(device.kind == "nvswitch" for device in devices.values())
    groups = []
    for vendor, row in VENDORS.items():
        if requested := [gpu.address for gpu in chosen if gpu.vendor == vendor]:
            gpus = _facts_by_address(vendor, requested, snapshot, remembered)
            node = NodeFacts(gpus, has_nvswitch, config.sampling.sysfs, config.sampling.procfs)
            groups += row.plan_reset(requested, node)
    _refuse_if_busy(groups, {gpu.address for gpu in chosen})
    return groups


def _facts_by_address(
    vendor: Vendor, requested: list[str], snapshot: Snapshot, remembered: Mapping[str, RememberedGpu]
) -> dict[str, GpuFacts]:
    """Returns the facts of the requested GPUs, and of the vendor's others that are present, ignored ones included."""
    facts = {}
    for address, device in (snapshot.bus or {}).items():
        if device.vendor == vendor and not device.passed_through:
            facts[address] = GpuFacts()
    for gpu in snapshot.gpus:
        is_present = snapshot.bus is None or gpu.address in snapshot.bus
        if gpu.vendor == vendor and (is_present or gpu.address in requested):
            facts[gpu.address] = _facts_of(gpu, remembered.get(gpu.address) or RememberedGpu(vendor, gpu.identity))
    return facts


def _facts_of(gpu: GpuStatus, remembered: RememberedGpu) -> GpuFacts:
    persistence_mode = remembered.persistence_mode
    pids: set[int] = set()
    if gpu.reading:
        pids = {process.pid for process in gpu.reading.processes}
        if gpu.reading.persistence_mode is not None:
            persistence_mode = gpu.reading.persistence_mode
    peers = frozenset(remembered.link_peers.values())
    return GpuFacts(gpu.identity.compute_capability, persistence_mode, peers, tuple(sorted(pids)))


def _refuse_if_busy(groups: list[ResetGroup], requested: set[str]) -> None:
    lines = []
    for group in groups:
        for address, pids in group.pids.items():
            line = f"GPU {address} is in use by process {', '.join(map(str, pids))}"
            if address not in requested:
                line += f". It would be reset too: {group.why_together}"
            lines.append(line)
    if lines:
        raise ResetRefusedError("\n".join(lines))
