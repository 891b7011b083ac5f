"""The metrics of RDMA ports and of the PCIe tree."""

from exporter.core.family import FamilyCollector, Labels, per_each
from exporter.core.report import Report
from exporter.data_path.readings import DataPath, PciDevice, RdmaPort


def _ports(report: Report) -> list[tuple[Labels, RdmaPort]]:
    path = report.snapshot.find(DataPath) or DataPath()
    return [((port.device, str(port.port)), port) for port in path.ports]


def _devices(report: Report) -> list[tuple[Labels, PciDevice]]:
    path = report.snapshot.find(DataPath) or DataPath()
    return [((address,), device) for address, device in (path.devices or {}).items() if device.carries_data]


per_port = per_each(_ports, "device", "port")
per_device = per_each(_devices, "device")


class RdmaCollector(FamilyCollector):
    """InfiniBand and RoCE ports, without virtual functions. [The data path](data-path.md) lists the errors."""

    title = "RDMA ports"
    families = (
        per_port(
            "rdma_port_info",
            "An RDMA port. gpu is the nearest GPU on PCIe, or empty if no single GPU is. Cached for up to a minute.",
            lambda port: {(port.link_layer, port.gpu): 1},
            by=("link_layer", "gpu"),
        ),
        per_port("rdma_port_up", "1 if the port is active.", lambda port: port.up),
        per_port(
            "rdma_port_capacity_bytes_per_second",
            "The rate of an active port, in each direction.",
            lambda port: port.capacity_bytes_per_second,
        ),
        per_port("rdma_port_receive_bytes_total", "RDMA data received.", lambda port: port.receive_bytes_total),
        per_port("rdma_port_transmit_bytes_total", "RDMA data sent.", lambda port: port.transmit_bytes_total),
        per_port(
            "rdma_port_errors_total",
            "Errors of the port. A counter that has stopped at its largest value has no series.",
            lambda port: port.errors_total,
            by=("error",),
        ),
        per_port(
            "rdma_port_missing_info",
            "A part of the port's reading that could not be read, and why.",
            lambda port: {(part, gap.reason): 1 for part, gap in port.gaps.items()},
            by=("part", "reason"),
        ),
    )


class AerCollector(FamilyCollector):
    """The kernel's AER counts for GPUs, RDMA cards, NVSwitches and the bridges above them."""

    title = "PCIe errors"
    families = (
        per_device(
            "pcie_errors_total",
            "Errors that this PCI function has reported. severity is corrected, nonfatal or fatal.",
            lambda device: device.errors_total,
            by=("severity",),
        ),
        per_device(
            "pcie_missing_info",
            "An error count of this PCI function that could not be read, and why.",
            lambda device: {(part, gap.reason): 1 for part, gap in device.gaps.items()},
            by=("part", "reason"),
        ),
    )
