from exporter.collectors.family import Subject, one_of, per_gpu, per_link
from exporter.readings.gpu import FABRIC_HEALTH, FABRIC_STATES


class LinkCollector(Subject):
    """XGMI and NVLink, port by port."""

    title = "Links"
    families = (
        per_link(
            "link_info",
            "A link, and the GPU at its far end. The peer is empty for a switch, and wherever it is not certain.",
            lambda link: {link.peer: 1},
            by=("peer",),
        ),
        per_link(
            "link_up",
            "1 if the link is up or asleep. A PCIe card with no NVLink bridge fitted may give 0 for every link.",
            lambda link: link.up,
        ),
        per_link(
            "link_capacity_bytes_per_second",
            "What the link can carry in one direction.",
            lambda link: link.capacity_bytes_per_second,
        ),
        per_link(
            "link_receive_bytes_total",
            "Bytes received (amdgpu xgmi_read_data_acc, with protocol overhead; NVML field 139, or 204 on Blackwell).",
            lambda link: link.receive_bytes_total,
        ),
        per_link(
            "link_transmit_bytes_total",
            "Bytes sent (amdgpu xgmi_write_data_acc, with protocol overhead; NVML field 138, or 202 on Blackwell).",
            lambda link: link.transmit_bytes_total,
        ),
        per_link(
            "link_errors_total",
            "NVLink errors: replay, recovery and crc up to Hopper; recovery, failed_recovery, receive, integrity, "
            "effective and symbol on Blackwell. XGMI errors are the ECC block xgmi_wafl.",
            lambda link: link.errors_total,
            by=("error",),
        ),
        per_gpu(
            "gpu_fabric_state",
            "1 for the state of the GPU's registration with the NVLink fabric.",
            lambda gpu: one_of(FABRIC_STATES, gpu.fabric_state),
            by=("state",),
        ),
        per_gpu(
            "gpu_fabric_health",
            "1 for the driver's summary of the NVLink fabric's health.",
            lambda gpu: one_of(FABRIC_HEALTH, gpu.fabric_health),
            by=("state",),
        ),
    )


class PcieCollector(Subject):
    """The link to the host. Healthy cards drop a generation at idle, and many cloud cards run at half width."""

    title = "PCIe"
    families = (
        per_gpu("gpu_pcie_generation", "The PCIe generation in use.", lambda gpu: gpu.pcie_generation),
        per_gpu(
            "gpu_pcie_max_generation",
            "The highest PCIe generation of the card (AMD), or of the card and its host together (NVIDIA).",
            lambda gpu: gpu.pcie_max_generation,
        ),
        per_gpu("gpu_pcie_width_lanes", "PCIe lanes in use.", lambda gpu: gpu.pcie_width_lanes),
        per_gpu("gpu_pcie_max_width_lanes", "PCIe lanes that the card has.", lambda gpu: gpu.pcie_max_width_lanes),
        per_gpu(
            "gpu_pcie_errors_total",
            "PCIe link events: replay, replay_rollover, recovery, and on AMD nak_sent and nak_received.",
            lambda gpu: gpu.pcie_errors_total,
            by=("error",),
        ),
        per_gpu(
            "gpu_pcie_receive_bytes_per_second",
            "PCIe traffic to the GPU, averaged since the previous reading (NVML GPM, Hopper on).",
            lambda gpu: gpu.pcie_receive_bytes_per_second,
        ),
        per_gpu(
            "gpu_pcie_transmit_bytes_per_second",
            "PCIe traffic from the GPU, averaged since the previous reading (NVML GPM, Hopper on).",
            lambda gpu: gpu.pcie_transmit_bytes_per_second,
        ),
    )
