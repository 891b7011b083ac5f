"""Reads an AMD card's compute dies from its metrics table, and works out how busy each partition is.

The driver numbers the dies from 0 across the card, and gives each partition an equal run of them, in order.
"""

import math
from collections.abc import Callable
from itertools import zip_longest
from typing import TypeVar

from exporter.base import units
from exporter.base.records import SourceError
from exporter.core.gpu import Die, Partition
from exporter.gpus.amd.table import Table, slots_in_use
from exporter.gpus.source import Parts

T = TypeVar("T")
RESIDENCIES = {
    "power_cap": "gfx_below_host_limit_ppt_acc",
    "thermal": "gfx_below_host_limit_thm_acc",
    "low_utilization": "gfx_low_utilization_acc",
    "any": "gfx_below_host_limit_total_acc",
}
DIE_FIELDS = ("current_gfxclks", "gfx_busy_inst", *RESIDENCIES.values())
PARTITIONS_IN_MODE = {"DPX": 2, "TPX": 3, "QPX": 4}  # CPX has one for each die


def read_dies(parts: Parts, table: Table, partitions: tuple[Partition, ...]) -> tuple[Die, ...]:
    """Returns the card's dies. A value that is out of range is left out, and recorded as a gap."""
    if table.version < (1, 4):
        return ()  # AMD SMI copies an older card's one clock into the first die's slot.

    def checked(convert: Callable[[float], T], value: int | None) -> T | None:
        try:
            return None if value is None else convert(value)
        except SourceError as error:
            parts.record_gap("dies", error)
            return None

    columns = [table.values.get(field, ()) for field in DIE_FIELDS]
    die_count = max(map(slots_in_use, columns))
    dies_in_partition = _dies_in_partition(die_count, partitions)
    dies = []
    for index, (megahertz, percent, *residencies) in enumerate(list(zip_longest(*columns))[:die_count]):
        ticks = {}
        for reason, raw in zip(RESIDENCIES, residencies, strict=True):
            if (count := checked(units.count, raw)) is not None:
                ticks[reason] = count
        partition = index // dies_in_partition if dies_in_partition else None
        dies.append(Die(index, partition, checked(units.ratio, percent), checked(units.hertz, megahertz), ticks))
    return tuple(dies)


def _dies_in_partition(die_count: int, partitions: tuple[Partition, ...]) -> int | None:
    """Returns how many dies each partition has, or None if the card is not partitioned.

    It also returns None if the KFD topology hides some partitions, since the ids of the rest may then have shifted.
    """
    if not partitions:
        return None
    mode = partitions[0].profile.partition("/")[0]
    if len(partitions) < PARTITIONS_IN_MODE.get(mode, die_count):
        return None
    return math.ceil(die_count / len(partitions))


def partition_utilization(dies: tuple[Die, ...]) -> dict[int, float]:
    """Returns the mean utilisation of each partition's dies, for the partitions in which every die has one."""
    ratios: dict[int, list[float]] = {}
    incomplete = set()
    for die in dies:
        if die.utilization_ratio is None:
            incomplete.add(die.partition)
        elif die.partition is not None:
            ratios.setdefault(die.partition, []).append(die.utilization_ratio)
    return {number: round(sum(each) / len(each), 6) for number, each in ratios.items() if number not in incomplete}
