"""The metrics of AMD's device-metrics-exporter that a GPU's reading can supply. All of them are gauges."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from exporter.compat.ecc import ecc_sum
from exporter.compat.field import Field
from exporter.compat.units import KIBIBYTES, MEBIBYTES, MEGAHERTZ, MICROJOULES, PERCENT, free_bytes
from exporter.core.family import Labels
from exporter.core.gpu import Die, Gpu

# MI300 and later chips report their present power, and the others an average.
PRESENT_POWER_ARCHITECTURES = re.compile("gfx9[4-9].|gfx125.")
GIGATRANSFERS_BY_GENERATION: dict[int | None, float] = {1: 2.5, 2: 5, 3: 8, 4: 16, 5: 32, 6: 64}
# AMD numbers all of a card's clocks in one list, which starts with eight places for the dies.
MEMORY_CLOCK_INDEX = "8"
# Each of these maps the word in AMD's metric name to the key in this exporter's reading.
ECC_SEVERITIES = {"correct": "corrected", "uncorrect": "uncorrected", "deferred": "deferred"}
PCIE_ERRORS = {
    "replay": "replay",
    "recovery": "recovery",
    "replay_rollover": "replay_rollover",
    "nack_sent": "nak_sent",
    "nack_received": "nak_received",
}
RESIDENCIES = {
    "processor_hot": "prochot",
    "ppt": "power_cap",
    "socket_thermal": "socket_thermal",
    "vr_thermal": "regulator_thermal",
    "hbm_thermal": "memory_thermal",
}
DIE_RESIDENCIES = {
    "gfx_clock_below_host_limit_power": "power_cap",
    "gfx_clock_below_host_limit_thermal": "thermal",
    "low_utilization": "low_utilization",
    "gfx_clock_below_host_limit_total": "any",
}
ECC_BLOCKS = (
    "sdma", "gfx", "mmhub", "athub", "bif", "hdp", "xgmi_wafl", "df", "smn", "sem", "mp0", "mp1", "fuse", "umc", "mca",
    "vcn", "jpeg", "ih", "mpio",
)  # fmt: skip


class ListField(NamedTuple):
    """A metric with several series for a card. `read` yields the label values and the value of each series."""

    name: str
    help: str
    labels: Labels
    read: Callable[[Gpu], Iterator[tuple[Labels, float | None]]]
    scale: float


class DieField(NamedTuple):
    """A metric with a series for each compute die, which belongs to that die's partition."""

    name: str
    help: str
    read: Callable[[Die], float | None]
    scale: float = 1


def _reports_present_power(gpu: Gpu) -> bool:
    # The architecture is not known where KFD is hidden. Only these chips count the firmware's ticks.
    return gpu.firmware_ticks_total is not None or bool(PRESENT_POWER_ARCHITECTURES.match(gpu.identity.architecture))


def _temperature(name: str, sensor: str) -> Field:
    help = f"The {name} temperature, in Celsius."
    return Field(f"gpu_{name}_temperature", help, lambda gpu: gpu.temperature_celsius.get(sensor))


def _activity(name: str, engine: str) -> Field:
    help = f"The entire card's {engine} utilisation, in percent."
    return Field(f"gpu_{name}_activity", help, lambda gpu: gpu.utilization_ratio.get(engine), PERCENT)


def _total_gtt(gpu: Gpu) -> int | None:
    return gpu.host_memory.total_bytes if gpu.host_memory else None


def _used_gtt(gpu: Gpu) -> int | None:
    return gpu.host_memory.used_bytes if gpu.host_memory else None


def _free_gtt(gpu: Gpu) -> int | None:
    return free_bytes(_total_gtt(gpu), _used_gtt(gpu))


def _pcie_errors(name: str, error: str) -> Field:
    return Field(
        f"pcie_{name}_count", f"PCIe errors of the kind `{error}`.", lambda gpu: gpu.pcie_errors_total.get(error)
    )


def _residency(name: str, reason: str) -> tuple[Field, Field]:
    return (
        Field(
            f"gpu_violation_{name}_residency_accumulated",
            f"Firmware ticks spent throttled (reason: {reason}).",
            lambda gpu: gpu.throttle_ticks_total.get(reason),
        ),
        Field(
            f"gpu_violation_{name}_residency_percentage",
            f"Time throttled since the previous reading, in percent (reason: {reason}).",
            lambda gpu: gpu.throttle_ratio.get(reason),
            PERCENT,
        ),
    )


def _ecc_total(name: str, severity: str) -> Field:
    help = f"{severity.capitalize()} ECC errors of all blocks."
    return Field(f"gpu_ecc_{name}_total", help, lambda gpu: ecc_sum(gpu, "ecc", gpu.ecc_errors_total, severity))


def _ecc_of_block(name: str, severity: str, block: str) -> Field:
    key = "pcie_bif" if block == "bif" else block, severity
    help = f"{severity.capitalize()} ECC errors of the {block.upper()} block."
    return Field(f"gpu_ecc_{name}_{block}", help, lambda gpu: gpu.ecc_errors_total.get(key))


def _clocks(gpu: Gpu) -> Iterator[tuple[Labels, float | None]]:
    die_clocks = {die.index: die.clock_hertz for die in gpu.dies if die.clock_hertz is not None}
    for index, hertz in die_clocks.items():
        yield ("system", str(index)), hertz
    if not die_clocks:
        yield ("system", "0"), gpu.clock_hertz.get("graphics")
    yield ("memory", MEMORY_CLOCK_INDEX), gpu.clock_hertz.get("memory")


def _xgmi_traffic(name: str, direction: str) -> ListField:
    def read(gpu: Gpu) -> Iterator[tuple[Labels, float | None]]:
        # Some chips count the traffic of all their links together. That total is reported as link 0.
        if direction in gpu.xgmi_bytes_total:
            yield ("0",), gpu.xgmi_bytes_total[direction]
            return
        for link in gpu.links:
            yield (str(link.port),), link.receive_bytes_total if direction == "receive" else link.transmit_bytes_total

    help = f"An XGMI link's total {direction} traffic, in KiB. If a chip counts all links together, that is link 0."
    return ListField(f"gpu_xgmi_link_{name}", help, ("link_index",), read, KIBIBYTES)


def _card_fields() -> Iterator[Field]:
    # AMD's dashboards add the two package powers, so a card has only one of them.
    yield Field(
        "gpu_package_power",
        "Power of an MI300 or later, in watts.",
        lambda gpu: gpu.power_watts if _reports_present_power(gpu) else None,
    )
    yield Field(
        "gpu_average_package_power",
        "Power of an earlier card or a Radeon, in watts.",
        lambda gpu: None if _reports_present_power(gpu) else gpu.power_watts,
    )
    yield Field("gpu_power_usage", "Power of any card, in watts.", lambda gpu: gpu.power_watts)
    yield Field(
        "gpu_energy_consumed", "Total energy, in microjoules.", lambda gpu: gpu.energy_joules_total, MICROJOULES
    )
    yield _temperature("edge", "core")
    yield _temperature("junction", "hotspot")
    yield _temperature("memory", "memory")
    yield _activity("gfx", "compute")
    yield _activity("umc", "memory")
    yield Field("gpu_total_gtt", "Total GTT (system memory that the GPU can use), in MiB.", _total_gtt, MEBIBYTES)
    yield Field("gpu_used_gtt", "Used GTT, in MiB.", _used_gtt, MEBIBYTES)
    yield Field("gpu_free_gtt", "Free GTT, in MiB.", _free_gtt, MEBIBYTES)
    yield Field(
        "pcie_speed",
        "The PCIe link's speed, in GT/s.",
        lambda gpu: GIGATRANSFERS_BY_GENERATION.get(gpu.pcie_generation),
    )
    yield Field(
        "pcie_max_speed",
        "The PCIe link's top speed, in GT/s.",
        lambda gpu: GIGATRANSFERS_BY_GENERATION.get(gpu.pcie_max_generation),
    )
    for name, error in PCIE_ERRORS.items():
        yield _pcie_errors(name, error)
    yield Field(
        "gpu_violation_current_accumulated_counter",
        "Total firmware ticks, the unit of time of the `_accumulated` metrics.",
        lambda gpu: gpu.firmware_ticks_total,
    )
    for name, reason in RESIDENCIES.items():
        yield from _residency(name, reason)
    for name, severity in ECC_SEVERITIES.items():
        yield _ecc_total(name, severity)
        for block in ECC_BLOCKS:
            yield _ecc_of_block(name, severity, block)


def _die_residency(name: str, reason: str) -> tuple[DieField, DieField]:
    return (
        DieField(
            f"gpu_violation_{name}_accumulated",
            f"Firmware ticks for which a die ran below its clock limit (reason: {reason}).",
            lambda die: die.throttle_ticks_total.get(reason),
        ),
        DieField(
            f"gpu_violation_{name}_percentage",
            f"A die's time below its clock limit since the previous reading, in percent (reason: {reason}).",
            lambda die: die.throttle_ratio.get(reason),
            PERCENT,
        ),
    )


def _die_fields() -> Iterator[DieField]:
    yield DieField(
        "gpu_gfx_busy_instantaneous", "A die's utilisation, in percent.", lambda die: die.utilization_ratio, PERCENT
    )
    for name, reason in DIE_RESIDENCIES.items():
        yield from _die_residency(name, reason)


CARD_FIELDS = tuple(_card_fields())
LIST_FIELDS = (
    ListField(
        "gpu_clock", "Each die's clock and the memory's, in MHz.", ("clock_type", "clock_index"), _clocks, MEGAHERTZ
    ),
    _xgmi_traffic("rx", "receive"),
    _xgmi_traffic("tx", "transmit"),
)
DIE_FIELDS = tuple(_die_fields())
