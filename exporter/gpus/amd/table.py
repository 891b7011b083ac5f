"""Parses amdgpu's binary `gpu_metrics` table, versions 1.3 to 1.9.

The layouts are those of `kgd_pp_interface.h` in Linux. Fields take the names that AMD SMI gives them, so both
backends produce the same Table. A value of all ones means "not reported", and is left out.
"""

import math
import struct
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from exporter.base.records import SourceError

HEADER = struct.Struct("<HBB")
TAG = struct.Struct("<Q")

# Each field is `name:type`, or `name:type*count`, in C's natural alignment. A layout ends at the last field in use.
_SENSORS = """
    temperature_hotspot:H temperature_mem:H _:H current_socket_power:H average_gfx_activity:H average_umc_activity:H
"""
_RESIDENCY = """
    accumulation_counter:I prochot_residency_acc:I ppt_residency_acc:I socket_thm_residency_acc:I
    vr_thm_residency_acc:I hbm_thm_residency_acc:I
"""
_LINKS = """
    _:I pcie_link_width:H pcie_link_speed:H xgmi_link_width:H xgmi_link_speed:H _:I _:I _:Q _:Q
    pcie_l0_to_recov_count_acc:Q pcie_replay_count_acc:Q pcie_replay_rover_count_acc:Q
"""
_ENERGY = "energy_accumulator:Q _:Q"
_NAKS = "pcie_nak_sent_count_acc:I pcie_nak_rcvd_count_acc:I"
_TRAFFIC = "xgmi_read_data_acc:Q*8 xgmi_write_data_acc:Q*8"
_CLOCKS = "firmware_timestamp:Q current_gfxclks:H*8 _:H*4 _:H*4 _:H*4 current_uclk:H"
_WITH_STATUS = f"{_SENSORS} _:Q {_ENERGY} {_RESIDENCY} {_LINKS} {_NAKS} {_TRAFFIC} xgmi_link_status:H*8"
FIXED_LAYOUTS = {
    (1, 3): f"""
        temperature_edge:H temperature_hotspot:H temperature_mem:H _:H*3 average_gfx_activity:H average_umc_activity:H
        _:H average_socket_power:H {_ENERGY} _:H*7 current_gfxclk:H _:H current_uclk:H _:H*4 _:I _:H
        pcie_link_width:H pcie_link_speed:H _:H _:I*2 _:H*4 firmware_timestamp:Q _:H*4 indep_throttle_status:Q
    """,
    (1, 4): f"{_SENSORS} _:H*4 {_ENERGY} _:I {_LINKS} {_TRAFFIC} {_CLOCKS}",
    (1, 5): f"{_SENSORS} _:H*4 _:H*32 {_ENERGY} _:I {_LINKS} {_NAKS} {_TRAFFIC} {_CLOCKS}",
    (1, 6): f"{_SENSORS} {_ENERGY} {_RESIDENCY} {_LINKS} {_NAKS} {_TRAFFIC} {_CLOCKS} num_partition:H",
    (1, 7): f"{_WITH_STATUS} _:H {_CLOCKS} num_partition:H",
    (1, 8): f"{_WITH_STATUS} _:H {_CLOCKS} num_partition:H",
}

# Tables 1.6 to 1.8 go on with eight records, one for each partition, whose arrays have a slot for each of its dies.
# Table 1.7 has one count of time below the clock limit, which takes the name that table 1.8 gives to the total.
MOST_PARTITIONS = 8
_DIE_RESIDENCY = """
    gfx_below_host_limit_ppt_acc:Q*8 gfx_below_host_limit_thm_acc:Q*8 gfx_low_utilization_acc:Q*8
    gfx_below_host_limit_total_acc:Q*8
"""
PARTITION_LAYOUTS = {
    (1, 6): "gfx_busy_inst:I*8 _:H*32 _:H*4 _:Q*8",
    (1, 7): "gfx_busy_inst:I*8 _:H*32 _:H*4 _:Q*8 gfx_below_host_limit_total_acc:Q*8",
    (1, 8): f"gfx_busy_inst:I*8 _:H*40 _:H*4 _:Q*8 {_DIE_RESIDENCY}",
}

# Table 1.9 tags each field with its type and an id, and the ids count through the fields of table 1.8.
# It has no records for partitions: each array has a slot for every die of the card.
TAGGED_VERSION = (1, 9)
_TAGGED_FIELDS = f"{_WITH_STATUS} {_CLOCKS} num_partition:H _:I {PARTITION_LAYOUTS[1, 8]}"
TAGGED_NAMES = dict(enumerate(field.partition(":")[0] for field in _TAGGED_FIELDS.split()))
TAGGED_TYPES = "BbHhIiQq"

APU_FORMATS = (2, 3)

Values = dict[str, tuple[int | None, ...]]


class ApuTableError(SourceError):
    """Raised for the metrics table of a CPU's integrated graphics. MI300A has a discrete card's table instead."""


@dataclass(frozen=True)
class Table:
    """One reading of `gpu_metrics`. Each field has a tuple of values, with None for "not reported".

    A field of the compute dies has a value for each die of the card, whatever the table's version and the partitions.
    """

    version: tuple[int, int]
    values: Values

    def number(self, name: str, slot: int = 0) -> int:
        if (value := self.get(name, slot)) is None:
            raise SourceError("unsupported")
        return value

    def get(self, name: str, slot: int = 0) -> int | None:
        values = self.values.get(name, ())
        return values[slot] if slot < len(values) else None


class Array(NamedTuple):
    """The shape of one field, and the value that means "not reported" in it."""

    layout: struct.Struct
    all_ones: int

    def unpack(self, data: bytes, offset: int) -> tuple[int | None, ...]:
        values = self.layout.unpack_from(data, offset)
        if self.all_ones not in values:
            return values
        return tuple([None if value == self.all_ones else value for value in values])


def parse_table(data: bytes) -> Table:
    try:
        size, major, minor = HEADER.unpack_from(data)
        version = (major, minor)
        if major in APU_FORMATS:
            raise ApuTableError("unsupported", f"gpu_metrics {major}.{minor} is an APU's")
        if major == 1 and version < min(FIXED_LAYOUTS):
            raise SourceError("unsupported", f"gpu_metrics {major}.{minor}, as on MI50, is too old")
        if version not in FIXED_LAYOUTS and version != TAGGED_VERSION:
            raise SourceError("unknown_table", f"gpu_metrics {major}.{minor} is not a version that can be read")
        if size > len(data):
            raise SourceError("garbage", f"gpu_metrics is {len(data)} bytes long, and claims {size}")
        body = data[:size]
        return Table(version, _tagged_values(body) if version == TAGGED_VERSION else _fixed_values(body, version))
    except (struct.error, IndexError):
        raise SourceError("garbage", "gpu_metrics is cut short or damaged") from None


def slots_in_use(values: tuple[int | None, ...]) -> int:
    """Returns the length of an array without the slots at its end that are unreported or zero."""
    length = len(values)
    while length and not values[length - 1]:
        length -= 1
    return length


def _fixed_values(data: bytes, version: tuple[int, int]) -> Values:
    fields, end = _offsets(FIXED_LAYOUTS[version], HEADER.size)
    values = {name: _array(code, length).unpack(data, offset) for name, offset, code, length in fields}
    # The first drivers with table 1.6 end it before the records, and have padding in place of their count.
    if version in PARTITION_LAYOUTS and (partition_count := values["num_partition"][0]):
        die_count = slots_in_use(values["current_gfxclks"])
        records = data[end + -end % 8 :]
        values |= _die_values(records, PARTITION_LAYOUTS[version], min(partition_count, MOST_PARTITIONS), die_count)
    return values


def _die_values(records: bytes, layout: str, partition_count: int, die_count: int) -> Values:
    """Returns the arrays of the partitions' records, joined so that each has one slot for every die of the card."""
    fields, record_size = _offsets(layout, 0)
    dies_in_partition = math.ceil(die_count / partition_count)
    values: Values = {}
    for name, offset, code, _ in fields:
        values[name] = ()
        array = _array(code, dies_in_partition)
        for partition in range(partition_count):
            values[name] += array.unpack(records, partition * record_size + offset)
    return values


@cache
def _offsets(layout: str, start: int) -> tuple[list[tuple[str, int, str, int]], int]:
    """Returns the name, offset, type and length of each named field, and the offset at which the layout ends."""
    fields = []
    offset = start
    for field in layout.split():
        name, code, length = (*field.replace("*", ":").split(":"), "1")[:3]
        size = struct.calcsize(code)
        offset += -offset % size
        if name != "_":
            fields.append((name, offset, code, int(length)))
        offset += size * int(length)
    return fields, offset


def _tagged_values(data: bytes) -> Values:
    values = {}
    (field_count,) = struct.unpack_from("<I", data, HEADER.size)
    offset = HEADER.size + 4
    for _ in range(field_count):
        name, array = _tagged_field(*TAG.unpack_from(data, offset))
        offset += TAG.size
        if name != "_":
            values[name] = array.unpack(data, offset)
        offset += array.layout.size
    return values


@lru_cache(maxsize=256)
def _tagged_field(tag: int) -> tuple[str, Array]:
    """Returns the name and the shape of the field that follows a tag."""
    return TAGGED_NAMES.get(tag >> 10 & 0x3FF, "_"), _array(TAGGED_TYPES[tag >> 20 & 0xF], tag & 0x3FF)


@lru_cache
def _array(code: str, length: int) -> Array:
    all_ones = -1 if code.islower() else (1 << 8 * struct.calcsize(code)) - 1
    return Array(struct.Struct(f"<{length}{code}"), all_ones)
