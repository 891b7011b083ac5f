"""Builds gpu_metrics tables as the driver does. Whatever is not set is all ones.

The structs are written out whole and laid out by ctypes, apart from the exporter's parser. The real libamd_smi reads
the same bytes in the tests, and so checks both.
"""

import ctypes
import struct

TYPES = {"u16": ctypes.c_uint16, "u32": ctypes.c_uint32, "u64": ctypes.c_uint64}
TAG_TYPES = {"u16": 2, "u32": 4, "u64": 6}


def members(**groups):
    """`u16="a b[4]"` gives (name, type, count) for each. Digits after the type's name keep keywords apart."""
    return [
        (name, kind[:3], int(count.rstrip("]") or 1))
        for kind, names in groups.items()
        for name, _, count in (word.partition("[") for word in names.split())
    ]


SENSORS = members(u16="hotspot mem_temp vrsoc power gfx umc")
ENERGY = members(u64="energy clock")
RESIDENCY = members(u32="ticks prochot ppt socket_thm vr_thm hbm_thm")
PCIE = members(
    u32="lock",
    u16="pcie_width pcie_speed xgmi_width xgmi_speed",
    u32_="gfx_acc mem_acc",
    u64="pcie_bw_acc pcie_bw recovery replay rollover",
)
NAKS = members(u32="nak_sent nak_received")
TRAFFIC = members(u64="read[8] write[8]")
CLOCKS = members(u64="firmware_time", u16="gfxclk[8] socclk[4] vclk[4] dclk[4] uclk")
UP_TO_STATUS = [
    *SENSORS,
    *members(u64="mem_bw"),
    *ENERGY,
    *RESIDENCY,
    *PCIE,
    *NAKS,
    *TRAFFIC,
    *members(u16="status[8]"),
]
STATUS_LAYOUT = [*UP_TO_STATUS, *members(u16="pad"), *CLOCKS, *members(u16="partitions")]
THROTTLE = members(u32="throttle")

DIE_RESIDENCIES = ("die_ppt", "die_thm", "die_low_use", "die_total")
DIE_VALUES = ("gfxclk", "die_busy", *DIE_RESIDENCIES)
# The record that tables 1.6 to 1.8 have for each of eight partitions.
RECORDS = {
    "1.6": members(u32="die_busy[8]", u16="jpeg[32] vcn[4]", u64="die_busy_acc[8]"),
    "1.7": members(u32="die_busy[8]", u16="jpeg[32] vcn[4]", u64="die_busy_acc[8] die_total[8]"),
    "1.8": members(
        u32="die_busy[8]",
        u16="jpeg[40] vcn[4]",
        u64="die_busy_acc[8] die_ppt[8] die_thm[8] die_low_use[8] die_total[8]",
    ),
}

# The size includes the partitions' records, and one counter after them.
LAYOUTS = {
    "1.3": (
        120,
        members(u16="edge hotspot mem_temp vrgfx vrsoc vrmem gfx umc mm power", u64="energy clock")
        + members(u16="average_clocks[7] gfxclk socclk uclk video_clocks[4]", u32="throttle")
        + members(u16="fan pcie_width pcie_speed pad", u32="gfx_acc mem_acc", u16_="hbm[4]", u64="firmware_time")
        + members(u16="voltages[3] pad1", u64="throttle_bits"),
    ),
    "1.4": (288, [*SENSORS, *members(u16="vcn[4]"), *ENERGY, *THROTTLE, *PCIE, *TRAFFIC, *CLOCKS]),
    "1.5": (360, [*SENSORS, *members(u16="vcn[4] jpeg[32]"), *ENERGY, *THROTTLE, *PCIE, *NAKS, *TRAFFIC, *CLOCKS]),
    "1.6": (1664, [*SENSORS, *ENERGY, *RESIDENCY, *PCIE, *NAKS, *TRAFFIC, *CLOCKS, *members(u16="partitions")]),
    "1.7": (2208, STATUS_LAYOUT),
    "1.8": (3872, STATUS_LAYOUT),
}
# In table 1.9 a member's id is its place in this list. No driver writes the count of partitions there.
TAGGED_MEMBERS = [
    *UP_TO_STATUS,
    *CLOCKS,
    *members(u16="partitions", u32="other_end_recovery"),
    *RECORDS["1.8"],
    *members(u16="hbm_temps[12] mid_temps[2] aid_temps[2] die_temps[8]"),
]
MI300_MEMBERS = [it for it in TAGGED_MEMBERS if it[0] != "partitions" and not it[0].endswith("_temps")]
# How smu_v15_0_8_ppt.h differs: its counters are wider, some arrays have other lengths, and XGMI traffic is a total.
SMU_15_CHANGES = members(
    u16="socclk[2] uclk[2]",
    u32="pcie_bw[2]",
    u64="ticks prochot ppt socket_thm vr_thm hbm_thm gfx_acc mem_acc pcie_bw_acc[2] nak_sent nak_received",
    u64_="read write other_end_recovery",
)
SMU_15_MEMBERS = list({it[0]: it for it in (*TAGGED_MEMBERS, *SMU_15_CHANGES) if it[0] != "partitions"}.values())
VERSIONS = [*LAYOUTS, "1.9"]


def table(version, values):
    """An unknown version gets the body of 1.8.

    Each of DIE_VALUES is one number for all dies, or a list by die across the card. `dies` says how many the chip has,
    `unused` is what the other slots hold, and `smu_15` gives the table 1.9 of that firmware.
    """
    values = dict(values)
    dies = values.get("dies", 8)
    for name in DIE_VALUES if version != "1.3" else ():
        if (value := values.get(name)) is not None:
            values[name] = _padded(value if isinstance(value, list) else [value] * dies, values)
    if version == "1.9":
        body = _tagged(SMU_15_MEMBERS if values.get("smu_15") else MI300_MEMBERS, values)
    else:
        known = version if version in LAYOUTS else "1.8"
        body = _fixed(*LAYOUTS[known], RECORDS.get(known, []), values)
    return struct.pack("<HBB", len(body), *map(int, version.split("."))) + body[4:]


def _padded(items, values):
    return items + [values.get("unused")] * (8 - len(items))


def _array(kind, count, value):
    items = value if isinstance(value, list) else [value] * count
    return (TYPES[kind] * count)(*(-1 if item is None else item for item in items))


def _fields(layout):
    return [(name, TYPES[kind] * count) for name, kind, count in layout]


def _fixed(size, layout, record_layout, values):
    class Record(ctypes.Structure):
        _fields_ = _fields(record_layout)

    class Table(ctypes.Structure):
        _fields_ = (("header", ctypes.c_uint32), *_fields(layout), ("records", Record * 8))

    buffer = bytearray(b"\xff" * size)
    filled = Table.from_buffer(buffer)
    for name, kind, count in layout:
        setattr(filled, name, _array(kind, count, values.get(name)))
    # Each partition's record has its own dies from slot 0 on.
    share = values.get("dies", 8) // (values.get("partitions") or 1)
    for name, kind, count in record_layout:
        if values.get(name) is not None:
            for number, record in enumerate(filled.records):
                own = values[name][number * share : (number + 1) * share]
                setattr(record, name, _array(kind, count, _padded(own, values)))
    return bytes(buffer)


def _tagged(layout, values):
    ids = {name: number for number, (name, _, _) in enumerate(TAGGED_MEMBERS)}
    body = struct.pack("<4xi", len(layout))
    for name, kind, count in layout:
        unit = 1 + ids[name] % 5
        body += struct.pack("<Q", unit << 24 | TAG_TYPES[kind] << 20 | ids[name] << 10 | count)
        body += bytes(_array(kind, count, values.get(name)))
    return body
