"""Checks that the RDMA ports can be read, and that the host lets GPUs reach their peers over PCIe."""

from collections.abc import Iterator

from exporter.base.records import explain
from exporter.config import Config
from exporter.core.check import CheckResult, check
from exporter.core.snapshot import Snapshot
from exporter.data_path.readings import DataPath, PeerSettings

TRANSLATING = ("DMA", "DMA-FQ")


@check("rdma_readable")
def rdma_readable(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The state of each RDMA port can be read. An unreadable port is a warning, and never drains the node."""
    path = snapshot.find(DataPath)
    if not path or not path.ports or snapshot.partial:
        return
    unread = [port for port in path.ports if port.up is None]
    for port in unread:
        message = f"Port {port.port} of {port.device} cannot be read: {explain(port.gaps['state'])}"
        suggestion = f"Look for the cause in the kernel log: journalctl -k -g {port.address}"
        yield CheckResult.of("warn", message, suggestion, f"{port.device}/{port.port}")
    if not unread:
        ports_up = sum(bool(port.up) for port in path.ports)
        yield CheckResult.of("ok", f"RDMA ports: {len(path.ports)} readable, {ports_up} up")


@check("pcie_iommu")
def pcie_iommu(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The IOMMU does not translate addresses for NVIDIA GPUs. This advisory is for bare-metal x86 with several GPUs."""
    settings = _peer_settings(snapshot)
    if translated := [gpu for gpu, mode in settings.iommu_modes.items() if mode in TRANSLATING]:
        where = "every GPU" if len(translated) == len(snapshot.gpus) else ", ".join(translated)
        message = f"Copies between GPUs over PCIe can be lost with no error, as the IOMMU translates for {where}"
        yield CheckResult.of("unknown", message, "Boot with iommu=pt on the kernel's command line.", advisory=True)
    elif gap := settings.gaps.get("iommu"):
        message = f"Whether the IOMMU translates for the GPUs cannot be seen: {explain(gap)}"
        yield CheckResult.of(
            "unknown", message, "Before Linux 5.11, look for iommu=pt in /proc/cmdline.", advisory=True
        )
    elif settings.iommu_modes:
        yield CheckResult.of("ok", "The IOMMU does not translate for the GPUs")


@check("pcie_acs")
def pcie_acs(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """No PCIe switch sends a GPU's peer-to-peer traffic through the CPU. This advisory needs root and bare metal."""
    settings = _peer_settings(snapshot)
    if ports := [port for port, redirects in settings.acs_redirects.items() if redirects]:
        message = f"Peer-to-peer traffic may be slow or stall, as ACS sends it through the CPU at {', '.join(ports)}"
        suggestion = "Unless the node hosts virtual machines, turn ACS off in the BIOS."
        yield CheckResult.of("unknown", message, suggestion, advisory=True)
    elif settings.acs_redirects and "acs" not in settings.gaps:
        count = len(settings.acs_redirects)
        yield CheckResult.of("ok", f"ACS redirects at none of the {count} switch ports between GPUs and their peers")


def _peer_settings(snapshot: Snapshot) -> PeerSettings:
    path = snapshot.find(DataPath)
    return path.peer_settings if path and path.peer_settings else PeerSettings()


CHECKS = (rdma_readable, pcie_iommu, pcie_acs)
