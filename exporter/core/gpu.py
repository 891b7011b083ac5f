"""One reading of a GPU. A field whose name ends in `_total` is a counter, which `CounterFilter` guards."""

from typing import Literal

from exporter.base.records import Failure, Record

Vendor = Literal["amd", "nvidia"]
Virtualization = Literal["", "virtual_function", "passthrough"]
RECOVERY_ACTIONS = (
    "none", "reset_gpu", "reboot_node", "drain_p2p", "drain_and_reset", "recover_imex_domain", "reset_bus",
    "reboot_system", "other",
)  # fmt: skip
FABRIC_STATES = ("not_started", "in_progress", "completed", "failed")
FABRIC_HEALTH = ("healthy", "unhealthy", "limited")


class Driver(Record, frozen=True):
    """The versions and paths of the driver, library and binding that a source uses."""

    driver_version: str = ""
    cuda_version: str = ""
    library_version: str = ""
    library_path: str = ""
    binding_version: str = ""
    binding_path: str = ""


class Identity(Record, frozen=True):
    """Says which GPU this is. What could not be read is empty or None."""

    index: int | None = None
    model: str = ""
    uuid: str = ""
    serial: str = ""
    architecture: str = ""
    driver_version: str = ""
    compute_capability: tuple[int, int] | None = None
    minor: int | None = None  # of /dev/nvidiaN, or of the render node
    is_integrated: bool = False  # the display part of a desktop CPU, which does not count as a card
    vbios_version: str = ""
    part_number: str = ""
    slot: str = ""  # the module's position on its baseboard, as the vendor numbers it
    nvlink_domain: str = ""  # the cluster UUID and the clique of its NVLink fabric, as UUID.CLIQUE
    memory_partition_mode: str = ""  # such as NPS1, on an AMD card that can be partitioned
    virtualization: Virtualization = ""  # how a virtual machine was given an AMD card


def gpu_name(address: str, index: int | None, slot: str) -> str:
    """Returns a GPU's name for people, such as "GPU 3 (0000:3a:00.0, slot 2)", leaving out what is not known.

    The index is the one that the vendor's tool prints, and the slot is what a technician looks for.
    """
    if index is None:
        return f"GPU {address} (slot {slot})" if slot else f"GPU {address}"
    return f"GPU {index} ({address}, slot {slot})" if slot else f"GPU {index} ({address})"


class Link(Record, frozen=True):
    """One reading of one XGMI or NVLink port."""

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


class Die(Record, frozen=True):
    """One reading of one compute die of an AMD card, which AMD calls an XCD or XCC."""

    index: int  # from 0 across the whole card
    partition: int | None = None  # the id of its Partition; None if the card has none, or if it is not known
    utilization_ratio: float | None = None  # from 0 to 1
    clock_hertz: float | None = None
    # Raw firmware ticks for which the die ran below its clock limit, out of `Gpu.firmware_ticks_total`. The reasons,
    # with amdgpu's names: power_cap (ppt), thermal (thm), low_utilization, and any (total), which overlaps the others.
    throttle_ticks_total: dict[str, int] = {}
    throttle_seconds_total: dict[str, float] = {}  # which `CounterFilter` works out from the ticks
    throttle_ratio: dict[str, float] = {}  # of the ticks since the previous reading


class GpuProcess(Record, frozen=True):
    """A process that the driver lists on a GPU, identified by its pid on the host."""

    pid: int
    memory_bytes: int | None
    partition: int | None = None


class Memory(Record, frozen=True):
    """One reading of a GPU's own memory (VRAM)."""

    total_bytes: int
    free_bytes: int
    used_bytes: int | None = None
    reserved_bytes: int | None = None


class HostMemory(Record, frozen=True):
    """System memory that a GPU uses as its own: AMD's GTT, or unified memory. A node's GPUs all draw on one total."""

    total_bytes: int
    used_bytes: int | None
    is_primary: bool = False  # programs get their GPU memory from here, and not from VRAM


class XidsSeen(Record, frozen=True):
    """Counts the Xids that NVML has reported, by code. The counts restart when the listener's name changes."""

    listener: str
    counts: dict[int, int]


class Gpu(Record, frozen=True):
    """One reading of one physical GPU."""

    identity: Identity
    gaps: dict[str, Failure] = {}
    suspended: bool | None = None
    persistence_mode: bool | None = None
    hosts_vgpus: bool | None = None  # the driver shares the GPU among virtual machines, and runs no job of the host's

    memory: Memory | None = None
    host_memory: HostMemory | None = None
    mig_enabled: bool | None = None
    partitions: tuple[Partition, ...] = ()
    processes: tuple[GpuProcess, ...] = ()
    lists_every_process: bool = False  # so that an empty list means that there is none
    utilization_ratio: dict[str, float] = {}
    process_utilization_ratio: dict[int, float] = {}  # by pid, for every process or for none
    activity_ratio: dict[str, float] = {}
    partition_activity_ratio: dict[int, dict[str, float]] = {}
    partition_utilization_ratio: dict[int, float] = {}  # by partition id: the mean of an AMD partition's dies, 0 to 1
    partition_memory_used_bytes: dict[int, int] = {}  # by AMD partition; read only with `compat.amd`
    dies: tuple[Die, ...] = ()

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
    throttle_ratio: dict[str, float] = {}  # of the ticks since the previous reading
    throttle_seconds_total: dict[str, float] = {}
    throttle_ticks_total: dict[str, int] = {}
    firmware_ticks_total: int | None = None
    firmware_timestamp: int | None = None  # when AMD's firmware wrote the table, in a unit of its own

    ecc_enabled: dict[str, bool] = {}
    ecc_errors_total: dict[tuple[str, str], int] = {}
    ecc_lifetime_errors_total: dict[tuple[str, str], int] = {}
    remapped_rows: dict[str, int] = {}
    row_remap_failed: bool | None = None
    bad_pages: dict[str, int] = {}
    repair_pending: dict[str, bool] = {}
    sram_threshold_exceeded: bool | None = None
    memory_unrepairable: bool | None = None
    inforom_corrupt: bool | None = None
    fatal_errors: int | None = None  # of the whole hive, since the driver loaded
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
    xgmi_bytes_total: dict[str, int] = {}  # receive, transmit; only on a chip that counts all its ports together
    worst_link_bit_error_ratio: float | None = None
    c2c_errors_total: dict[str, int] = {}
    fabric_state: str | None = None
    fabric_health: str | None = None

    # Only dcgm-exporter's metric names use these. Those that cost a driver call are read only if the names are served.
    performance_state: int | None = None
    throttle_mask: int | None = None  # NVML's own bits
    policy_seconds_total: dict[str, float] = {}  # thermal, low_utilization
    power_setting_watts: dict[str, float] = {}  # requested, minimum, maximum, default
    retired_pages: dict[str, int] = {}  # by severity
    nvlink_errors_total: dict[str, int] = {}  # of all links: crc_flit, crc_data, replay, recovery
    nvlink_bytes_per_second: dict[str, float] = {}  # of all links, by direction
    nvlink_port_bytes_per_second: dict[int, float] = {}  # in both directions together

    @property
    def primary_memory(self) -> Memory | HostMemory | None:
        """The memory that programs get on this GPU: the host's on an APU or with unified memory, and otherwise VRAM."""
        if self.host_memory and self.host_memory.is_primary:
            return self.host_memory
        return self.memory

    @property
    def is_empty(self) -> bool:
        """True if the driver answered "unsupported" to everything, as it can for a GPU that is gone."""
        return not (self.suspended or self.memory or self.temperature_celsius or self.utilization_ratio)


class Occupancy(Record, frozen=True):
    """What is using a GPU, and the modes in which a cuFFT probe would disturb it."""

    processes: int
    busy: bool
    memory: Memory | None
    exclusive: bool
    mig: bool
    mps: bool
