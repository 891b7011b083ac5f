"""The fields in dcgm-exporter 4.9's `default-counters.csv`. Most are older fields, renamed and in base units."""

from functools import partial
from typing import Any, NamedTuple

from exporter.compat import dcgm_fields
from exporter.compat.field import Field, Read
from exporter.core.gpu import Gpu

OLDER_FIELDS = {field.name: field for field in dcgm_fields.FIELDS}
NVLINK_PORTS = range(18)
BLACKWELL = (10, 0)
# The values of DCGM's dcgmFabricManagerStatus_t, and of NVML's health summary.
FABRIC_MANAGER_STATUS: dict[str | None, int] = {"not_started": 1, "in_progress": 2, "completed": 3, "failed": 4}
FABRIC_HEALTH_SUMMARY: dict[str | None, int] = {"healthy": 1, "unhealthy": 2, "limited": 3}


class Entry(NamedTuple):
    """A field of dcgm-exporter 4.9, with the name that `compat.dcgm` gives the same value, if it has one."""

    field: Field
    older_name: str = ""


def _renamed(name: str, older_name: str, help: str = "", **changes: Any) -> Entry:
    """Returns an older field under a new name and in the reading's own unit. With no `help`, it keeps the older one."""
    older = OLDER_FIELDS[older_name]
    return Entry(older._replace(name=name, help=help or older.help, scale=1, **changes), older_name)


def _unchanged(name: str) -> Entry:
    return Entry(OLDER_FIELDS[name], name)


def _new(name: str, help: str, read: Read) -> Entry:
    return Entry(Field(name, help, read))


def _throttle_time(name: str, older_name: str, reason: str) -> Entry:
    return _renamed(
        f"DEV_GPU_{name}_THROTTLE_SECONDS_TOTAL",
        f"DEV_{older_name}_VIOLATION",
        f"Time throttled, in seconds (reason: {reason}).",
    )


def _port_throughput(port: int) -> Entry:
    field = Field(
        f"DEV_NVLINK_THROUGHPUT_L{port}_BYTES_PER_SECOND",
        f"Traffic of NVLink {port} in both directions, in bytes a second.",
        lambda gpu: gpu.nvlink_port_bytes_per_second.get(port),
    )
    return Entry(field, "DEV_NVLINK_BANDWIDTH_L0" if port == 0 else "")


def _sum_of_links(gpu: Gpu, errors: tuple[str, ...], from_blackwell: bool) -> int | None:
    """Returns the count of these errors on all NVLinks, if the card is of the generation that counts them.

    It returns None if a count is missing, because the sum would fall and Prometheus would take that for a reset.
    """
    capability = gpu.identity.compute_capability
    if not gpu.links or not capability or (capability >= BLACKWELL) != from_blackwell:
        return None
    state_gap = gpu.gaps.get("link_state")
    if state_gap and state_gap.reason != "unsupported":
        return None
    total = 0
    for link in gpu.links:
        for error in errors:
            if error not in link.errors_total:
                return None
            total += link.errors_total[error]
    return total


def _link_errors(name: str, help: str, *errors: str, from_blackwell: bool = False) -> Entry:
    read = partial(_sum_of_links, errors=errors, from_blackwell=from_blackwell)
    generations = "from Blackwell on" if from_blackwell else "up to Hopper"
    return Entry(Field(f"DEV_NVLINK_{name}_TOTAL", f"{help} of all NVLinks ({generations}).", read, type="counter"))


CLOCKS = (
    _renamed("DEV_SM_CLOCK_HERTZ", "DEV_SM_CLOCK", "SM clock, or AMD's graphics clock, in hertz."),
    _renamed("DEV_MEMORY_CLOCK_HERTZ", "DEV_MEM_CLOCK", "The memory clock, in hertz."),
    _renamed("DEV_VIDEO_CLOCK_HERTZ", "DEV_VIDEO_CLOCK", "The video clock, in hertz."),
    _renamed("DEV_SM_MAX_CLOCK_HERTZ", "DEV_MAX_SM_CLOCK", "The SM clock's top speed, in hertz."),
    _renamed("DEV_MEMORY_MAX_CLOCK_HERTZ", "DEV_MAX_MEM_CLOCK", "The memory clock's top speed, in hertz."),
    _new(
        "DEV_VIDEO_MAX_CLOCK_HERTZ",
        "The video clock's top speed, in hertz.",
        lambda gpu: gpu.clock_max_hertz.get("video"),
    ),
    _renamed("DEV_GPU_PSTATE", "DEV_PSTATE"),
    _throttle_time("POWER", "POWER", "power_cap"),
    _throttle_time("THERMAL", "THERMAL", "thermal"),
    _throttle_time("SYNC_BOOST", "SYNC_BOOST", "sync_boost"),
    _throttle_time("LIMIT", "BOARD_LIMIT", "board_limit"),
    _throttle_time("LOW_UTIL", "LOW_UTIL", "low_utilization"),
    _throttle_time("RELIABILITY", "RELIABILITY", "reliability"),
)
HEAT_AND_POWER = (
    _renamed("DEV_GPU_TEMP_CELSIUS", "DEV_GPU_TEMP"),
    _renamed("DEV_MEMORY_TEMP_CELSIUS", "DEV_MEMORY_TEMP"),
    _renamed("DEV_GPU_TEMP_MARGIN_CELSIUS", "DEV_GPU_TEMP_LIMIT"),
    _renamed("DEV_GPU_MAX_OP_TEMP_CELSIUS", "DEV_GPU_MAX_OP_TEMP", "The GPU's highest operating temperature."),
    _new(
        "DEV_MEMORY_MAX_OP_TEMP_CELSIUS",
        "The memory's highest operating temperature.",
        lambda gpu: gpu.temperature_limit_celsius.get(("memory", "max_operating")),
    ),
    _renamed("DEV_GPU_TEMP_SLOWDOWN_CELSIUS", "DEV_SLOWDOWN_TEMP", "The temperature at which the GPU slows down."),
    _renamed("DEV_GPU_TEMP_SHUTDOWN_CELSIUS", "DEV_SHUTDOWN_TEMP", "The temperature at which the GPU shuts down."),
    _renamed("DEV_FAN_SPEED_RATIO", "DEV_FAN_SPEED", "Fan speed, as a ratio."),
    _renamed("DEV_BOARD_POWER_WATTS", "DEV_POWER_USAGE"),
    _renamed("DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS", "DEV_POWER_MGMT_LIMIT"),
    _renamed("DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS", "DEV_ENFORCED_POWER_LIMIT"),
    _renamed("DEV_GPU_ENERGY_JOULES_TOTAL", "DEV_TOTAL_ENERGY_CONSUMPTION", "Energy, in joules."),
)
LOAD = (
    _renamed("DEV_GPU_UTIL_RATIO", "DEV_GPU_UTIL", "Compute utilisation, as a ratio."),
    _renamed("DEV_MEMORY_UTIL_RATIO", "DEV_MEM_COPY_UTIL", "Memory utilisation, as a ratio."),
    _renamed("DEV_ENC_UTIL_RATIO", "DEV_ENC_UTIL", "Encoder utilisation, as a ratio."),
    _renamed("DEV_DEC_UTIL_RATIO", "DEV_DEC_UTIL", "Decoder utilisation, as a ratio."),
    _renamed("DEV_FB_CAPACITY_BYTES", "DEV_FB_TOTAL", "Total memory, in bytes."),
    _renamed("DEV_FB_FREE_BYTES", "DEV_FB_FREE", "Memory free, in bytes."),
    _renamed("DEV_FB_USED_BYTES", "DEV_FB_USED", "Memory used, in bytes."),
    _renamed("DEV_FB_RESERVED_BYTES", "DEV_FB_RESERVED", "Memory reserved, in bytes."),
    _renamed("PROF_GR_ENGINE_UTIL_RATIO", "PROF_GR_ENGINE_ACTIVE"),
    _renamed("PROF_SM_UTIL_RATIO", "PROF_SM_ACTIVE"),
    _renamed("PROF_SM_OCCUPANCY_RATIO", "PROF_SM_OCCUPANCY"),
    _renamed("PROF_TENSOR_UTIL_RATIO", "PROF_PIPE_TENSOR_ACTIVE"),
    _renamed("PROF_FP64_UTIL_RATIO", "PROF_PIPE_FP64_ACTIVE"),
    _renamed("PROF_FP32_UTIL_RATIO", "PROF_PIPE_FP32_ACTIVE"),
    _renamed("PROF_FP16_UTIL_RATIO", "PROF_PIPE_FP16_ACTIVE"),
    _renamed("PROF_DRAM_UTIL_RATIO", "PROF_DRAM_ACTIVE"),
)
MEMORY_ERRORS = (
    _unchanged("DEV_ECC_SBE_VOL_TOTAL"),
    _unchanged("DEV_ECC_DBE_VOL_TOTAL"),
    _unchanged("DEV_ECC_SBE_AGG_TOTAL"),
    _unchanged("DEV_ECC_DBE_AGG_TOTAL"),
    _renamed("DEV_PAGE_RETIRED_SBE_TOTAL", "DEV_RETIRED_SBE"),
    _renamed("DEV_PAGE_RETIRED_DBE_TOTAL", "DEV_RETIRED_DBE"),
    _renamed("DEV_PAGE_RETIRED_PENDING", "DEV_RETIRED_PENDING", type="gauge"),
    _renamed("DEV_ROW_REMAP_CORRECTABLE_TOTAL", "DEV_CORRECTABLE_REMAPPED_ROWS"),
    _renamed("DEV_ROW_REMAP_UNCORRECTABLE_TOTAL", "DEV_UNCORRECTABLE_REMAPPED_ROWS"),
    _renamed("DEV_ROW_REMAP_FAILED", "DEV_ROW_REMAP_FAILURE"),
)
LINKS = (
    _renamed("DEV_PCIE_REPLAY_TOTAL", "DEV_PCIE_REPLAY_COUNTER"),
    _unchanged("DEV_PCIE_LINK_GEN"),
    _unchanged("DEV_PCIE_LINK_WIDTH"),
    _unchanged("PROF_PCIE_TX_BYTES"),
    _unchanged("PROF_PCIE_RX_BYTES"),
    _unchanged("PROF_NVLINK_TX_BYTES"),
    _unchanged("PROF_NVLINK_RX_BYTES"),
    _renamed(
        "DEV_NVLINK_THROUGHPUT_BYTES_PER_SECOND",
        "DEV_NVLINK_BANDWIDTH_TOTAL",
        "Traffic of all NVLinks in both directions, in bytes a second.",
    ),
    *map(_port_throughput, NVLINK_PORTS),
    _renamed("DEV_NVLINK_CRC_FLIT_ERROR_TOTAL", "DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL"),
    _renamed("DEV_NVLINK_CRC_DATA_ERROR_TOTAL", "DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL"),
    _renamed("DEV_NVLINK_REPLAY_ERROR_TOTAL", "DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL"),
    _renamed("DEV_NVLINK_RECOVERY_ERROR_TOTAL", "DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL"),
    _link_errors("CRC_ERROR", "Data-link CRC errors", "crc"),
    _link_errors("RECOVERY", "Data-link recoveries", "recovery"),
    _link_errors("REPLAY", "Data-link replays", "replay"),
    _link_errors("RECOVERY_SUCCESSFUL", "Successful recoveries", "recovery", from_blackwell=True),
    _link_errors("RECOVERY_FAILED", "Failed recoveries", "failed_recovery", from_blackwell=True),
    _link_errors("RECOVERY_EVENT", "Recoveries", "recovery", "failed_recovery", from_blackwell=True),
    _new(
        "DEV_FABRIC_MANAGER_STATUS",
        "Joining the NVLink fabric: 1 not started, 2 in progress, 3 done, 4 failed.",
        lambda gpu: FABRIC_MANAGER_STATUS.get(gpu.fabric_state),
    ),
    _new(
        "DEV_FABRIC_HEALTH_SUMMARY",
        "The NVLink fabric's health: 1 healthy, 2 unhealthy, 3 limited.",
        lambda gpu: FABRIC_HEALTH_SUMMARY.get(gpu.fabric_health),
    ),
)
ENTRIES = (*CLOCKS, *HEAT_AND_POWER, *LOAD, *MEMORY_ERRORS, *LINKS)
