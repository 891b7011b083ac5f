"""Everything that is known about the node at one moment."""

from exporter.readings.base import Failure, Record, Vendor
from exporter.readings.caches import Cache, HelperStatus, Probe
from exporter.readings.gpu import Driver, Gpu, GpuProcess, Identity, Partition
from exporter.readings.health import Health
from exporter.readings.owners import Allocations, Owner
from exporter.readings.software import CudaStart, Environment, Host, Hub, Model, ModelStore


class BusDevice(Record, frozen=True):
    vendor: Vendor
    kernel_driver: str

    @property
    def passed_through(self) -> bool:
        """Whether it is set aside for a virtual machine, and so is not this host's to read."""
        return "vfio" in self.kernel_driver or self.kernel_driver in ("pci-stub", "pciback", "gim")


class GpuStatus(Record, frozen=True):
    """A GPU that should be there, with this reading of it or the reason why there is none."""

    address: str
    vendor: Vendor
    identity: Identity
    source: str = ""
    reading: Gpu | None = None
    failure: Failure | None = None
    # As last read. The partitions are None until they have been.
    processes: tuple[GpuProcess, ...] = ()
    partitions: tuple[Partition, ...] | None = None


class SourceStatus(Record, frozen=True):
    """How a source did, as a whole (no target) or for one target."""

    source: str
    target: str = ""
    failure: Failure | None = None
    duration_seconds: float | None = None
    driver: Driver | None = None
    needed: bool = True
    is_survey: bool = False


class ProcessUsage(Record, frozen=True):
    """The exporter and its workers together."""

    start_time_seconds: float
    cpu_seconds: float
    resident_bytes: int
    open_fds: int
    threads: int
    processes: int


class Surveys(Record, frozen=True):
    """What the slow sources last found. None is a survey that is off, has not finished yet, or has expired."""

    caches: tuple[Cache, ...] | None = None
    helper: HelperStatus | None = None
    probes: tuple[Probe, ...] | None = None
    process_owners: dict[int, Owner | None] | None = None
    allocations: dict[str, Allocations] | None = None
    host: Host | None = None
    cuda: CudaStart | None = None
    store: ModelStore | None = None
    hub: Hub | None = None
    environments: tuple[Environment, ...] | None = None
    models: tuple[Model, ...] | None = None


class Snapshot(Record, frozen=True):
    taken_at_seconds: float
    gpus: tuple[GpuStatus, ...] = ()
    bus: dict[str, BusDevice] | None = None
    sources: tuple[SourceStatus, ...] = ()
    source_errors: dict[tuple[str, str, str], int] = {}
    surveys: Surveys = Surveys()
    health: Health | None = None
    paused_until_seconds: float = 0
    usage: ProcessUsage | None = None
    hostname: str = ""
    simulated: bool = False
    for_a_person: bool = False
    partial: bool = False
    reload_error: str = ""
