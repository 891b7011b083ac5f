"""Simulates the data path for `--demo`. Each GPU shares a PCIe switch with one InfiniBand card."""

from exporter.config.schema import DataPathSettings
from exporter.data_path.readings import LINK_DOWNED, WIRE_ERRORS, DataPath, DeviceKind, PciDevice, PcieLink, RdmaPort
from exporter.gpus.demo import AMD, NVIDIA, Load

NDR_BYTES_PER_SECOND = 50e9
GEN_5 = 32e9
MODELS: dict[DeviceKind, str] = {"rdma": "15b3:1021", "bridge": "1000:c030"}


def simulated_data_path(parts: DataPathSettings, seconds: float) -> DataPath:
    """Returns the data path after the demo has run for `seconds`."""
    ports, devices, links = [], {}, []
    for number, gpu in enumerate(AMD + NVIDIA):
        bus = int(gpu[5:7], 16)
        root, upstream, card = (f"0000:{bus + step:02x}:00.0" for step in (-3, -2, 1))
        above_gpu, above_card = (f"0000:{bus - 1:02x}:{slot:02x}.0" for slot in (1, 2))
        if parts.rdma:
            ports.append(_port(number, card, gpu, Load(seconds, phase=number)))
            devices[card] = _device(parts, "rdma", root, upstream, above_card)
        if parts.pcie:
            devices[root], devices[upstream] = _device(parts, "bridge"), _device(parts, "bridge", root)
            devices[above_gpu] = devices[above_card] = _device(parts, "bridge", root, upstream)
            devices[gpu] = _device(parts, "gpu", root, upstream, above_gpu)
            ends = [(root, upstream, ""), (above_gpu, gpu, gpu), (above_card, card, "")]
            for upper, lower, link_gpu in ends:
                if lower in devices:
                    links.append(PcieLink(upper, lower, link_gpu, 16, 16, GEN_5, GEN_5))
    return DataPath(tuple(ports), devices, tuple(links))


def _device(parts: DataPathSettings, kind: DeviceKind, *bridges: str) -> PciDevice:
    return PciDevice(
        kind,
        MODELS.get(kind, ""),
        "simulated",
        bridges,
        {"corrected": 0, "nonfatal": 0, "fatal": 0} if parts.pcie else {},
    )


def _port(number: int, address: str, gpu: str, load: Load) -> RdmaPort:
    moved_bytes = int(load.busy_seconds * NDR_BYTES_PER_SECOND / 2)
    return RdmaPort(
        f"mlx5_{number}",
        1,
        address,
        "infiniband",
        gpu,
        is_beside_gpu=True,
        up=True,
        capacity_bytes_per_second=NDR_BYTES_PER_SECOND,
        receive_bytes_total=moved_bytes,
        transmit_bytes_total=moved_bytes,
        errors_total=dict.fromkeys((*WIRE_ERRORS, LINK_DOWNED), 0) | {"ack_timeout": int(load.busy_seconds / 60)},
    )
