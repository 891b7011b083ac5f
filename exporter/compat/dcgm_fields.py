"""DCGM's fields, each with how to get it from a reading, under the names and units of dcgm-exporter up to 4.8."""

from exporter.compat.ecc import ecc_sum
from exporter.compat.field import Field, Read, ReadPartition
from exporter.compat.units import MEBIBYTES, MEGAHERTZ, MILLIJOULES, NANOSECONDS, NVLINK_MEGABYTES, PERCENT, free_bytes
from exporter.core.gpu import Gpu, Partition


def _counter(name: str, help: str, read: Read, scale: float = 1) -> Field:
    return Field(name, help, read, scale, "counter")


def _clock(name: str, clock: str) -> Field:
    return Field(f"DEV_{name}_CLOCK", f"The {clock} clock, in MHz.", lambda gpu: gpu.clock_hertz.get(clock), MEGAHERTZ)


def _top_clock(name: str, clock: str) -> Field:
    help = f"The {clock} clock's top speed, in MHz."
    return Field(f"DEV_MAX_{name}_CLOCK", help, lambda gpu: gpu.clock_max_hertz.get(clock), MEGAHERTZ)


def _gpu_sensor(gpu: Gpu) -> str:
    return "core" if "core" in gpu.temperature_celsius else "hotspot"


def _temperature_limit(name: str, limit: str) -> Field:
    help = f"The {limit} limit of `GPU_TEMP`, in Celsius."
    return Field(f"DEV_{name}_TEMP", help, lambda gpu: gpu.temperature_limit_celsius.get((_gpu_sensor(gpu), limit)))


def _power_setting(suffix: str, setting: str) -> Field:
    help = f"The {setting} power limit, in watts."
    return Field(f"DEV_POWER_MGMT_LIMIT{suffix}", help, lambda gpu: gpu.power_setting_watts.get(setting))


def _violation(name: str, reason: str) -> Field:
    return _counter(
        f"DEV_{name}_VIOLATION",
        f"Time throttled, in ns (reason: {reason}).",
        lambda gpu: gpu.policy_seconds_total.get(reason, gpu.throttle_seconds_total.get(reason)),
        NANOSECONDS,
    )


def _busy(name: str, engine: str) -> Field:
    return Field(
        f"DEV_{name}_UTIL",
        f"{engine.capitalize()} utilisation, in percent.",
        lambda gpu: gpu.utilization_ratio.get(engine),
        PERCENT,
    )


def _active(name: str, unit: str) -> Field:
    return Field(
        f"PROF_{name}",
        f"Activity since the previous reading, as a ratio ({unit}).",
        lambda gpu: gpu.activity_ratio.get(unit),
        of_partition=lambda gpu, instance: gpu.partition_activity_ratio.get(instance.id, {}).get(unit),
    )


def _memory(name: str, part: str, of_partition: ReadPartition | None = None) -> Field:
    return Field(
        f"DEV_FB_{name}",
        f"Memory {part}, in MiB.",
        lambda gpu: getattr(gpu.memory, f"{part}_bytes", None),
        MEBIBYTES,
        of_partition=of_partition,
        is_divided=of_partition is not None,
    )


def _free_in_instance(_: Gpu, instance: Partition) -> int | None:
    return free_bytes(instance.memory_total_bytes, instance.memory_used_bytes)


def _ecc(bits: str, severity: str) -> tuple[Field, Field]:
    return (
        _counter(
            f"DEV_ECC_{bits}_VOL_TOTAL",
            f"{severity.capitalize()} ECC errors of all blocks since the driver loaded.",
            lambda gpu: ecc_sum(gpu, "ecc", gpu.ecc_errors_total, severity),
        ),
        _counter(
            f"DEV_ECC_{bits}_AGG_TOTAL",
            f"{severity.capitalize()} ECC errors of all blocks over the card's life.",
            lambda gpu: ecc_sum(gpu, "ecc_lifetime", gpu.ecc_lifetime_errors_total, severity),
        ),
    )


def _retired(bits: str, severity: str) -> Field:
    help = f"Pages retired for {severity} errors (before Ampere)."
    return _counter(f"DEV_RETIRED_{bits}", help, lambda gpu: gpu.retired_pages.get(severity))


def _remapped(name: str, severity: str) -> Field:
    help = f"Rows remapped for {severity} errors."
    return _counter(f"DEV_{name}_REMAPPED_ROWS", help, lambda gpu: gpu.remapped_rows.get(severity))


def _nvlink_errors(error: str) -> Field:
    return _counter(
        f"DEV_NVLINK_{error.upper()}_ERROR_COUNT_TOTAL",
        f"NVLink {error} errors of all links (up to Hopper).",
        lambda gpu: gpu.nvlink_errors_total.get(error),
    )


def _nvlink_traffic(gpu: Gpu) -> float | None:
    return sum(gpu.nvlink_port_bytes_per_second.values()) if gpu.nvlink_port_bytes_per_second else None


def _nvlink_profile(name: str, direction: str) -> Field:
    help = f"NVLink {direction} traffic, in bytes a second."
    return Field(f"PROF_NVLINK_{name}_BYTES", help, lambda gpu: gpu.nvlink_bytes_per_second.get(direction))


CLOCKS = (
    Field(
        "DEV_SM_CLOCK",
        "SM clock, or AMD's graphics clock, in MHz.",
        lambda gpu: gpu.clock_hertz.get("sm", gpu.clock_hertz.get("graphics")),
        MEGAHERTZ,
    ),
    _clock("MEM", "memory"),
    _clock("VIDEO", "video"),
    _top_clock("SM", "sm"),
    _top_clock("MEM", "memory"),
    Field("DEV_PSTATE", "The performance state, from 0 (fastest) to 15.", lambda gpu: gpu.performance_state),
    Field("DEV_CLOCKS_EVENT_REASONS", "NVML's bit mask of the reasons for throttling.", lambda gpu: gpu.throttle_mask),
    Field("DEV_CLOCK_THROTTLE_REASONS", "The older name of `CLOCKS_EVENT_REASONS`.", lambda gpu: gpu.throttle_mask),
    _violation("POWER", "power_cap"),
    _violation("THERMAL", "thermal"),
    _violation("SYNC_BOOST", "sync_boost"),
    _violation("BOARD_LIMIT", "board_limit"),
    _violation("LOW_UTIL", "low_utilization"),
    _violation("RELIABILITY", "reliability"),
)
HEAT_AND_POWER = (
    Field(
        "DEV_GPU_TEMP",
        "Core temperature, or else the hotspot's, in Celsius.",
        lambda gpu: gpu.temperature_celsius.get(_gpu_sensor(gpu)),
    ),
    Field("DEV_MEMORY_TEMP", "Memory temperature, in Celsius.", lambda gpu: gpu.temperature_celsius.get("memory")),
    _temperature_limit("GPU_MAX_OP", "max_operating"),
    _temperature_limit("SLOWDOWN", "slowdown"),
    _temperature_limit("SHUTDOWN", "shutdown"),
    Field(
        "DEV_GPU_TEMP_LIMIT", "Degrees below the thermal limit (T.Limit).", lambda gpu: gpu.temperature_margin_celsius
    ),
    Field("DEV_FAN_SPEED", "Fan speed, in percent.", lambda gpu: gpu.fan_speed_ratio, PERCENT),
    Field("DEV_POWER_USAGE", "Power, in watts.", lambda gpu: gpu.power_watts),
    _counter("DEV_TOTAL_ENERGY_CONSUMPTION", "Energy, in mJ.", lambda gpu: gpu.energy_joules_total, MILLIJOULES),
    Field("DEV_ENFORCED_POWER_LIMIT", "The power limit in force, in watts.", lambda gpu: gpu.power_limit_watts),
    _power_setting("", "requested"),
    _power_setting("_MIN", "minimum"),
    _power_setting("_MAX", "maximum"),
    _power_setting("_DEF", "default"),
)
LOAD = (
    _busy("GPU", "compute"),
    _busy("MEM_COPY", "memory"),
    _busy("ENC", "encoder"),
    _busy("DEC", "decoder"),
    _memory("FREE", "free", _free_in_instance),
    _memory("USED", "used", lambda _, instance: instance.memory_used_bytes),
    _memory("RESERVED", "reserved"),
    _memory("TOTAL", "total", lambda _, instance: instance.memory_total_bytes),
    Field("DEV_MIG_MODE", "1 if MIG is on.", lambda gpu: gpu.mig_enabled),
    Field("DEV_PERSISTENCE_MODE", "1 if persistence mode is on.", lambda gpu: gpu.persistence_mode),
    _active("GR_ENGINE_ACTIVE", "graphics"),
    _active("SM_ACTIVE", "sm"),
    _active("SM_OCCUPANCY", "sm_occupancy"),
    _active("PIPE_TENSOR_ACTIVE", "tensor"),
    _active("PIPE_FP64_ACTIVE", "fp64"),
    _active("PIPE_FP32_ACTIVE", "fp32"),
    _active("PIPE_FP16_ACTIVE", "fp16"),
    _active("DRAM_ACTIVE", "dram"),
)
MEMORY_ERRORS = (
    Field("DEV_ECC_CURRENT", "1 if ECC is on.", lambda gpu: gpu.ecc_enabled.get("current")),
    *_ecc("SBE", "corrected"),
    *_ecc("DBE", "uncorrected"),
    _retired("SBE", "corrected"),
    _retired("DBE", "uncorrected"),
    _counter(
        "DEV_RETIRED_PENDING",
        "1 if a page waits to be retired (before Ampere).",
        lambda gpu: gpu.repair_pending.get("page_retirement"),
    ),
    _remapped("CORRECTABLE", "corrected"),
    _remapped("UNCORRECTABLE", "uncorrected"),
    Field("DEV_ROW_REMAP_FAILURE", "1 if a remap has failed.", lambda gpu: gpu.row_remap_failed),
    Field("DEV_ROW_REMAP_PENDING", "1 if a remap waits for a reset.", lambda gpu: gpu.repair_pending.get("row_remap")),
)
LINKS = (
    _counter("DEV_PCIE_REPLAY_COUNTER", "PCIe replays.", lambda gpu: gpu.pcie_errors_total.get("replay")),
    Field("DEV_PCIE_LINK_GEN", "The PCIe generation in use.", lambda gpu: gpu.pcie_generation),
    Field("DEV_PCIE_LINK_WIDTH", "PCIe lanes in use.", lambda gpu: gpu.pcie_width_lanes),
    Field("DEV_PCIE_MAX_LINK_GEN", "The highest PCIe generation.", lambda gpu: gpu.pcie_max_generation),
    Field("DEV_PCIE_MAX_LINK_WIDTH", "PCIe lanes that the card has.", lambda gpu: gpu.pcie_max_width_lanes),
    Field("PROF_PCIE_TX_BYTES", "PCIe bytes sent each second.", lambda gpu: gpu.pcie_transmit_bytes_per_second),
    Field("PROF_PCIE_RX_BYTES", "PCIe bytes received each second.", lambda gpu: gpu.pcie_receive_bytes_per_second),
    _nvlink_profile("TX", "transmit"),
    _nvlink_profile("RX", "receive"),
    Field(
        "DEV_NVLINK_BANDWIDTH_TOTAL",
        "Traffic of all NVLinks in both directions, in thousands of KiB a second.",
        _nvlink_traffic,
        NVLINK_MEGABYTES,
    ),
    Field(
        "DEV_NVLINK_BANDWIDTH_L0",
        "Traffic of NVLink 0 in both directions, in thousands of KiB a second.",
        lambda gpu: gpu.nvlink_port_bytes_per_second.get(0),
        NVLINK_MEGABYTES,
    ),
    *map(_nvlink_errors, ("crc_flit", "crc_data", "replay", "recovery")),
)
FIELDS = (*CLOCKS, *HEAT_AND_POWER, *LOAD, *MEMORY_ERRORS, *LINKS)
