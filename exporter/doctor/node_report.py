"""The node's hardware and software, as `doctor` and /health list them."""

from msgspec import Struct

from exporter.core.gpu import Driver, HostMemory
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.data_path.readings import DataPath, RdmaPort
from exporter.doctor.readings import CudaDevice, CudaStart, Environment, Environments, Host, Model, Models
from exporter.gpus.chips import chip_of, native_features

PROTOCOLS = {"xgmi": "XGMI", "nvlink": "NVLink"}
PORT_COLUMNS = ("Device", "Port", "Address", "Link layer", "State", "Speed", "Nearest GPU")
LINK_LAYERS = {"infiniband": "InfiniBand", "ethernet": "Ethernet"}


class LinkFacts(Struct):
    """One NVLink or XGMI port of a GPU in the node report."""

    protocol: str
    port: int
    peer: str
    up: bool | None


class GpuFacts(Struct):
    """One GPU in the node report."""

    address: str
    vendor: str
    readable: bool
    index: int | None
    model: str
    uuid: str
    serial: str
    chip: str
    driver_version: str
    memory_bytes: int | None
    features: dict[str, bool]
    cuda: CudaDevice | None
    links: list[LinkFacts]
    slot: str = ""
    host_memory_bytes: int | None = None  # only for a GPU whose programs get their memory from the host


class PortFacts(Struct):
    """One RDMA port in the node report."""

    device: str
    port: int
    address: str
    link_layer: str
    up: bool | None
    state: str
    capacity_bytes_per_second: float | None
    gpu: str


class NodeReport(Struct):
    """The node report lists the host, its GPUs, ports and libraries, and the environments and models checked."""

    host: Host | None = None
    gpus: list[GpuFacts] = []
    libraries: dict[str, Driver] = {}
    environments: tuple[Environment, ...] = ()
    models: tuple[Model, ...] = ()
    rdma_ports: list[PortFacts] = []
    nvswitches: list[str] = []
    available_memory_bytes: int | None = None  # of the host


def node_report(snapshot: Snapshot) -> NodeReport:
    path = snapshot.find(DataPath) or DataPath()
    return NodeReport(
        snapshot.find(Host),
        [_facts(gpu, snapshot) for gpu in snapshot.gpus],
        {status.source: status.driver for status in snapshot.sources if status.driver},
        snapshot.find(Environments) or (),
        snapshot.find(Models) or (),
        [_port_facts(port) for port in path.ports],
        [address for address, device in (path.devices or {}).items() if device.kind == "nvswitch"],
        snapshot.available_memory_bytes,
    )


def cuda_device(gpu: GpuStatus, snapshot: Snapshot) -> CudaDevice | None:
    """Returns CUDA's limits for a GPU, or None if they are unknown. Under MIG they describe only one instance."""
    start = snapshot.find(CudaStart)
    return start.devices.get(gpu.address) if start and gpu.reading and not gpu.reading.mig_enabled else None


def link_matrix(gpus: list[GpuFacts], protocol: str) -> list[list[str]]:
    """Returns a table of the number of links that are up between each GPU and each peer. Row 0 is the heading."""
    linked = [gpu for gpu in gpus if any(link.protocol == protocol for link in gpu.links)]
    peers = sorted({link.peer for gpu in linked for link in gpu.links}, key=lambda peer: (not peer, peer))

    def cell(gpu: GpuFacts, peer: str) -> str:
        states = [link.up for link in gpu.links if link.peer == peer]
        if False in states:
            return f"{states.count(True)}/{len(states)} DOWN"
        if None in states:
            return f"{len(states)}?"
        return str(len(states)) if states else "."

    heading = ["", *(peer.removeprefix("0000:") or "switch or unknown" for peer in peers)]
    return [heading, *([gpu.address, *(cell(gpu, peer) for peer in peers)] for gpu in linked)] if linked else []


def port_row(port: PortFacts) -> list[str]:
    """Returns a port's cells, in the order of PORT_COLUMNS."""
    speed = f"{port.capacity_bytes_per_second * 8 / 1e9:g} Gb/s" if port.capacity_bytes_per_second else ""
    return [
        port.device,
        str(port.port),
        port.address,
        LINK_LAYERS.get(port.link_layer, ""),
        port.state,
        speed,
        port.gpu,
    ]


def _port_facts(port: RdmaPort) -> PortFacts:
    state = "active" if port.up else port.state or "unreadable"
    return PortFacts(
        port.device, port.port, port.address, port.link_layer, port.up, state, port.capacity_bytes_per_second, port.gpu
    )


def _facts(gpu: GpuStatus, snapshot: Snapshot) -> GpuFacts:
    who, now = gpu.identity, gpu.reading
    memory = now.primary_memory if now else None
    return GpuFacts(
        gpu.address,
        gpu.vendor,
        now is not None,
        who.index,
        who.model,
        who.uuid,
        who.serial,
        chip_of(who),
        who.driver_version,
        now.memory.total_bytes if now and now.memory else None,
        native_features(who),
        cuda_device(gpu, snapshot),
        [LinkFacts(link.protocol, link.port, link.peer, link.up) for link in (now.links if now else ())],
        who.slot,
        host_memory_bytes=memory.total_bytes if isinstance(memory, HostMemory) else None,
    )
