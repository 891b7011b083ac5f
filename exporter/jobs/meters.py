"""Works out a card's energy and throttled time between two readings, from its own counters where it has them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from exporter.core.gpu import Gpu
from exporter.core.snapshot import GpuStatus
from exporter.jobs.state import Meters

# Both vendors' names for heat and for a power brake. Staying under the power limit is ordinary, and is not counted.
SLOWDOWN_REASONS = frozenset((
    "thermal", "software_thermal", "hardware_thermal", "power_brake",
    "prochot", "socket_thermal", "regulator_thermal", "memory_thermal",
))  # fmt: skip
MI200_ARCHITECTURE = "gfx90a"


class EnergySource(NamedTuple):
    """The reading that measures a GPU's energy and power, and the fraction of those that belongs to the GPU."""

    reading: Gpu
    ratio: float = 1


def shared_energy_sources(gpus: Sequence[GpuStatus]) -> dict[str, EnergySource]:
    """Returns the energy source of each MI250 die. The first die measures both, and they split it by utilisation.

    The second die is the one that reports neither power nor energy, and it follows the first on the bus.
    """
    sources = {}
    for first, second in pairwise(gpu for gpu in gpus if gpu.identity.architecture == MI200_ARCHITECTURE):
        if not (first.reading and _measures_energy(first.reading)):
            continue
        if second.reading is None:
            if "MI250" in second.identity.model:
                sources[first.address] = EnergySource(first.reading, 0.5)
        elif not _measures_energy(second.reading):
            first_use = first.reading.utilization_ratio.get("compute", 0)
            both_use = first_use + second.reading.utilization_ratio.get("compute", 0)
            ratio = first_use / both_use if both_use else 0.5
            sources[first.address] = EnergySource(first.reading, ratio)
            sources[second.address] = EnergySource(first.reading, 1 - ratio)
    return sources


def _measures_energy(reading: Gpu) -> bool:
    return reading.energy_joules_total is not None or reading.power_watts is not None


def meters_of(reading: Gpu, energy_reading: Gpu, before: Meters | None) -> Meters:
    """Returns the energy, power and throttling values of a reading. `before` has those of the previous reading."""
    has_counter = energy_reading.energy_joules_total is not None or (before is not None and before.has_energy_counter)
    # On AMD the seconds are the exporter's own sum of the ticks, which a restart of the exporter loses.
    seconds = {} if reading.throttle_ticks_total else reading.throttle_seconds_total
    return Meters(
        energy_reading.energy_joules_total,
        has_counter,
        energy_reading.power_watts,
        {reason: value for reason, value in seconds.items() if reason in SLOWDOWN_REASONS},
        {reason: value for reason, value in reading.throttle_ticks_total.items() if reason in SLOWDOWN_REASONS},
        reading.firmware_ticks_total,
        {reason: value for reason, value in reading.throttle_active.items() if reason in SLOWDOWN_REASONS},
    )


def energy_between(first: Meters, second: Meters, seconds: float) -> float | None:
    """Returns the joules used between two readings, or None if that is not known. A counter that fell gives 0.

    For a card with no energy counter, it uses the mean of the two power readings.
    """
    if first.energy_joules is not None and second.energy_joules is not None:
        return max(second.energy_joules - first.energy_joules, 0)
    if second.has_energy_counter or first.power_watts is None or second.power_watts is None:
        return None
    return (first.power_watts + second.power_watts) / 2 * seconds


def throttled_between(first: Meters, second: Meters, seconds: float) -> float | None:
    """Returns the seconds for which a card was slowed between two readings, or None if that is not known.

    Reasons overlap, so this is the longest time of any one reason. For a card with no throttling counters, it is
    estimated from the flags at the two readings.
    """
    by_reason: dict[str, float] = {}
    for reason in first.throttle_active.keys() & second.throttle_active.keys():
        by_reason[reason] = (first.throttle_active[reason] + second.throttle_active[reason]) / 2 * seconds
    for reason in first.throttle_seconds.keys() & second.throttle_seconds.keys():
        by_reason[reason] = second.throttle_seconds[reason] - first.throttle_seconds[reason]
    if first.firmware_ticks is not None and second.firmware_ticks is not None:
        all_ticks = second.firmware_ticks - first.firmware_ticks
        for reason in first.throttle_ticks.keys() & second.throttle_ticks.keys():
            ticks = second.throttle_ticks[reason] - first.throttle_ticks[reason]
            by_reason[reason] = ticks / all_ticks * seconds if all_ticks > 0 else 0
    if not by_reason:
        return None
    return min(max(0, *by_reason.values()), seconds)
