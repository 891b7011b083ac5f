"""What the node is made of, as `doctor` and /health give it."""

from msgspec import Struct

from exporter.readings.features import chip_of, native_features
from exporter.readings.gpu import Driver
from exporter.readings.snapshot import GpuStatus, Snapshot
from exporter.readings.software import CudaDevice, Environment, Host, Model

PROTOCOLS = {"xgmi": "XGMI", "nvlink": "NVLink"}


class LinkFacts(Struct):
    protocol: str
    port: int
    peer: str
    up: bool | None


class GpuFacts(Struct):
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


class NodeReport(Struct):
    host: Host | None = None
    gpus: list[GpuFacts] = []
    libraries: dict[str, Driver] = {}
    environments: tuple[Environment, ...] = ()
    models: tuple[Model, ...] = ()


def node_report(snapshot: Snapshot) -> NodeReport:
    return NodeReport(
        snapshot.surveys.host,
        [_facts(gpu, snapshot) for gpu in snapshot.gpus],
        {status.source: status.driver for status in snapshot.sources if status.driver},
        snapshot.surveys.environments or (),
        snapshot.surveys.models or (),
    )


def cuda_device(gpu: GpuStatus, snapshot: Snapshot) -> CudaDevice | None:
    """Under MIG, CUDA describes one instance, which would be false for the card."""
    start = snapshot.surveys.cuda
    return start.devices.get(gpu.address) if start and gpu.reading and not gpu.reading.mig_enabled else None


def link_matrix(gpus: list[GpuFacts], protocol: str) -> list[list[str]]:
    """Links up between each pair of GPUs, and to a switch or an unnamed peer. The first row is the heading."""
    linked = [gpu for gpu in gpus if any(link.protocol == protocol for link in gpu.links)]
    peers = sorted({link.peer for gpu in linked for link in gpu.links}, key=lambda peer: (not peer, peer))

    def cell(gpu: GpuFacts, peer: str) -> str:
        states = [link.up for link in gpu.links if link.peer == peer]
        if False in states:
            return f"{states.count(True)}/{len(states)} DOWN"
        return f"{len(states)}{'?' * (None in states)}" if states else "."

    heading = ["", *(peer.removeprefix("0000:") or "switch or unknown" for peer in peers)]
    return [heading, *([gpu.address, *(cell(gpu, peer) for peer in peers)] for gpu in linked)] if linked else []


def _facts(gpu: GpuStatus, snapshot: Snapshot) -> GpuFacts:
    who, now = gpu.identity, gpu.reading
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
    )
