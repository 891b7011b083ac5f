"""One reading of a GPU."""

from typing import Literal

from exporter.readings.base import Failure, Record


class Driver(Record, frozen=True):
    """The software that a source reads through."""

    driver_version: str = ""
    cuda_version: str = ""
    library_version: str = ""
    library_path: str = ""
    binding_version: str = ""
    binding_path: str = ""


class Identity(Record, frozen=True):
    index: int | None = None
    model: str = ""
    uuid: str = ""
    serial: str = ""
    architecture: str = ""
    driver_version: str = ""
    compute_capability: tuple[int, int] | None = None
    minor: int | None = None  # of /dev/nvidiaN, or of the render node


class Link(Record, frozen=True):
    protocol: Literal["xgmi", "nvlink"]
    port: int
    peer: str = ""
    up: bool | None = None
    capacity_bytes_per_second: float | None = None
    receive_bytes_total: int | None = None
    transmit_bytes_total: int | None = None
    errors_total: dict[str, int] = {}


class Partition(Record, frozen=True):
    """A MIG GPU instance, or an AMD compute partition."""

    id: int
    profile: str = ""
    uuid: str = ""
    memory_total_bytes: int | None = None
    memory_used_bytes: int | None = None
    minor: int | None = None


class GpuProcess(Record, frozen=True):
    pid: int
    memory_bytes: int | None
    partition: int | None = None


class Memory(Record, frozen=True):
    total_bytes: int
    free_bytes: int
    used_bytes: int | None = None
    reserved_bytes: int | None = None


class XidsSeen(Record, frozen=True):
    """Running totals by code, which start again whenever the listener's name changes."""

    listener: str
    counts: dict[int, int]


class Gpu(Record, frozen=True):
    """One reading of one physical GPU."""

    identity: Identity
    gaps: dict[str, Failure] = {}
    suspended: bool | None = None

    memory: Memory | None = None
    mig_enabled: bool | None = None
    partitions: tuple[Partition, ...] = ()
    processes: tuple[GpuProcess, ...] = ()
    utilization_ratio: dict[str, float] = {}
    activity_ratio: dict[str, float] = {}

    temperature_celsius: dict[str, float] = {}
    temperature_limit_celsius: dict[tuple[str, str], float] = {}
    temperature_margin_celsius: float | None = None
    temperature_margin_limit_celsius: dict[str, float] = {}
    fan_speed_ratio: float | None = None

    power_watts: float | None = None
    power_limit_watts: float | None = None
    energy_joules_total: float | None = None

    clock_hertz: dict[str, float] = {}
    clock_max_hertz: dict[str, float] = {}
    throttle_active: dict[str, bool] = {}
    throttle_seconds_total: dict[str, float] = {}
    throttle_ticks_total: dict[str, int] = {}
    firmware_ticks_total: int | None = None

    ecc_enabled: dict[str, bool] = {}
    ecc_errors_total: dict[tuple[str, str], int] = {}
    ecc_lifetime_errors_total: dict[tuple[str, str], int] = {}
    remapped_rows: dict[str, int] = {}
    row_remap_failed: bool | None = None
    bad_pages: dict[str, int] = {}
    repair_pending: dict[str, bool] = {}
    recovery_action: str | None = None
    xids_seen: XidsSeen | None = None

    pcie_generation: int | None = None
    pcie_width_lanes: int | None = None
    pcie_max_generation: int | None = None
    pcie_max_width_lanes: int | None = None
    pcie_errors_total: dict[str, int] = {}
    pcie_receive_bytes_per_second: float | None = None
    pcie_transmit_bytes_per_second: float | None = None

    links: tuple[Link, ...] = ()
    fabric_state: str | None = None
    fabric_health: str | None = None


RECOVERY_ACTIONS = (
    "none",
    "reset_gpu",
    "reboot_node",
    "drain_p2p",
    "drain_and_reset",
    "recover_imex_domain",
    "reset_bus",
    "reboot_system",
    "other",
)
FABRIC_STATES = ("not_started", "in_progress", "completed", "failed")
FABRIC_HEALTH = ("healthy", "unhealthy", "limited")


class Occupancy(Record, frozen=True):
    """Whether anyone else is using a GPU, or would be in the way."""

    processes: int
    busy: bool
    memory: Memory | None
    exclusive: bool
    mig: bool
    mps: bool
