"""The check that lists the faults which this node cannot detect, so that nobody takes silence for health."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from exporter.base.records import explain
from exporter.config import Config
from exporter.core.check import CheckResult, check
from exporter.core.gpu import Gpu
from exporter.core.snapshot import Snapshot
from exporter.data_path.readings import DataPath
from exporter.health.state import Health
from exporter.jit_cache.readings import Caches, HelperStatus


class BlindSpot(NamedTuple):
    """A kind of fault that some GPUs cannot report."""

    applies: Callable[[Gpu], object]
    unseen: str
    fix: str


def _is_denied(gpu: Gpu, part: str) -> bool:
    """Returns True if the driver supports this part of the reading, but the exporter lacks the privilege to read it."""
    gap = gpu.gaps.get(part)
    return gap is not None and gap.reason == "unsupported" and gap.origin == "exporter"


OF_A_GPU = {
    "ecc": BlindSpot(
        lambda gpu: not gpu.ecc_errors_total,
        "Memory errors",
        "Turn ECC on if the card supports it, with nvidia-smi -e 1 or amdgpu's RAS setting. In a virtual machine, "
        "monitor this on the host.",
    ),
    "link_state": BlindSpot(
        lambda gpu: (gpu.links or any(gpu.xgmi_bytes_total.values())) and all(link.up is None for link in gpu.links),
        "A link going down",
        "On MI300 and later, upgrade amdgpu to ROCm 6.4's or later. In a virtual machine, monitor this on the host.",
    ),
    "link_peers": BlindSpot(
        lambda gpu: any(link.protocol == "xgmi" and not link.peer for link in gpu.links),
        "The far end of an XGMI link",
        "Upgrade amdgpu to 6.16.6 or later, or set amd.slot_order.",
    ),
    "sram_threshold": BlindSpot(
        lambda gpu: _is_denied(gpu, "sram_threshold"),
        "SRAM errors that pass NVIDIA's RMA threshold",
        "The driver reports this only to root. After an uncorrected SRAM error, run: sudo nvidia-smi -q -d ECC",
    ),
    "mig_memory": BlindSpot(
        lambda gpu: gpu.mig_enabled and _is_denied(gpu, "memory"),
        "The whole card's memory use under MIG",
        "Set NVIDIA_MIG_MONITOR_DEVICES=all on the container, which must be privileged. "
        "On a host, let the exporter read the MIG monitor's file in /dev/nvidia-caps.",
    ),
    "throttling": BlindSpot(
        lambda gpu: not (gpu.throttle_active or gpu.throttle_ticks_total or gpu.identity.is_integrated),
        "A thermal slowdown",
        "On MI300, upgrade amdgpu to ROCm 6.3's or later. On other cards, watch the temperatures and clocks.",
    ),
    "row_remaps": BlindSpot(
        lambda gpu: gpu.mig_enabled and not gpu.remapped_rows,
        "Remapped rows",
        "The driver hides them while MIG instances exist. Check them while the GPU has no instances.",
    ),
}


@check("blind_spot")
def blind_spot(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """Lists each kind of fault that this node cannot detect, with the status unknown.

    It does not change the overall status.
    """
    awake = {gpu.address: gpu.reading for gpu in snapshot.gpus if gpu.reading and not gpu.reading.suspended}
    for name, spot in OF_A_GPU.items():
        if blind := [address for address, gpu in awake.items() if spot.applies(gpu)]:
            where = "any GPU" if len(blind) == len(awake) else ", ".join(blind)
            yield CheckResult.of("unknown", f"{spot.unseen} cannot be seen on {where}", spot.fix, name, advisory=True)
    if snapshot.gpus and (health := snapshot.find(Health)):
        if health.kernel_log_failure or not config.health.read_kernel_log:
            why = health.kernel_log_failure.detail if health.kernel_log_failure else "it is switched off"
            message = f"Xids 79, 119 and 120, and amdgpu's resets, can be missed without the kernel log ({why})"
            fix = (
                "Run as root, or grant CAP_SYSLOG as the systemd unit does. In a container, mount /dev/kmsg. "
                "With the Helm chart, set kernelLog: true."
            )
            yield CheckResult.of("unknown", message, fix, "kernel_log", advisory=True)
        if health.keeps_no_state:
            message = "Findings and the list of GPUs are lost when this program restarts"
            yield CheckResult.of("unknown", message, "Run the daemon, which saves them.", "state", advisory=True)
    if snapshot.gpus and snapshot.bus is None and not snapshot.simulated:
        message = "The PCI bus cannot be seen, so a GPU that the driver drops goes unnoticed after a restart"
        yield CheckResult.of(
            "unknown", message, "Mount the host's /sys, and set --path.sysfs.", "pci_bus", advisory=True
        )
    if snapshot.gpus and snapshot.find(Caches) is not None and snapshot.find(HelperStatus) is None:
        fix = "Run gpunode-exporter cache-helper as root, and set jit_cache.workloads."
        yield CheckResult.of(
            "unknown", "The JIT caches of running jobs are not seen", fix, "workload_caches", advisory=True
        )
    if (path := snapshot.find(DataPath)) and not snapshot.partial:
        for name, message, fix in _of_the_data_path(path):
            yield CheckResult.of("unknown", message, fix, name, advisory=True)


def _of_the_data_path(path: DataPath) -> Iterator[tuple[str, str, str]]:
    """Yields the name, message and suggested fix of each blind spot in PCIe and RDMA."""
    gpus = {address: device for address, device in (path.devices or {}).items() if device.kind == "gpu"}
    if blind := [address for address, gpu in gpus.items() if not gpu.errors_total]:
        where = "any GPU" if len(blind) == len(gpus) else ", ".join(blind)
        fix = "Set the BIOS to let the kernel handle PCIe errors (AER). In a virtual machine, monitor this on the host."
        yield "pcie_errors", f"The kernel's count of PCIe errors cannot be seen on {where}", fix
    if path.links_failure:
        message = f"A narrow PCIe link cannot be seen: {explain(path.links_failure)}"
        yield "pcie_links", message, "Look for the cause in the kernel log: journalctl -k -g pcieport"
    elif gpus and path.hides_links:
        yield (
            "pcie_links",
            "A narrow PCIe link above a GPU cannot be seen",
            "In a virtual machine, monitor this on the host.",
        )
    if path.peer_settings and (gap := path.peer_settings.gaps.get("acs")):
        message = f"Whether ACS sends peer-to-peer traffic through the CPU cannot be seen: {explain(gap)}"
        yield "acs", message, "Run once as root: sudo gpunode-exporter doctor"
    if hidden := [f"{port.device}/{port.port}" for port in path.ports if port.hides_counters]:
        message = f"The RDMA counters of traffic, errors and link drops cannot be seen on {', '.join(hidden)}"
        fix = "Run the exporter in the host's network namespace. With the Helm chart, set hostNetwork: true."
        yield "rdma_namespace", message, fix
    if stopped := [f"{name} of {port.device}" for port in path.ports for name in port.saturated_errors]:
        message = f"Further errors cannot be seen where a counter is at its largest value: {', '.join(stopped)}"
        yield "rdma_counters", message, "Clear the port's counters: sudo perfquery -R -C DEVICE -P PORT"
