"""The table of GPUs that `status` prints."""

from exporter.app.gpu_row_record import GpuRow
from exporter.base.actions import takes_out_of_service
from exporter.cli.columns import as_printed, shortened, width_of
from exporter.cli.terminal import styled

UNKNOWN = "?"
NONE = "-"
GIB = 1 << 30
NAME_HEADINGS = ["GPU", "Address".ljust(len("0000:00:00.0")), "Slot"]
VALUE_HEADINGS = ["Load", "Memory", "Temp", "Power", "Clock", "Links"]
NARROWEST_OWNER = 8


def table_lines(gpus: list[GpuRow], width: int) -> list[str]:
    """Returns the heading and one line for each GPU, in the order of the vendor's indexes."""
    gpus = sorted(gpus, key=lambda gpu: (gpu.vendor, gpu.index is None, gpu.index, gpu.address))
    name_heading, *names = right_aligned([NAME_HEADINGS, *map(_name_cells, gpus)])
    value_heading, *values = right_aligned([VALUE_HEADINGS, *map(_value_cells, gpus)])
    owner_width = max(width - len(f"{name_heading} {value_heading} "), NARROWEST_OWNER)
    lines = [styled(f"{name_heading} {value_heading} Owner", "heading")]
    for gpu, name, value in zip(gpus, names, values, strict=True):
        middle = shortened(gpu.why_unread, len(value_heading)) or value
        lines.append(_in_colour(f"{name} {middle:{len(value_heading)}} {_owners(gpu, owner_width)}", gpu))
    return lines


def table_notes(gpus: list[GpuRow]) -> list[str]:
    """Returns what a reader must know to read the table of a mixed or partitioned node."""
    notes = []
    if len({gpu.vendor for gpu in gpus}) > 1:
        notes.append("The AMD GPUs come first. Each vendor's tool numbers its own from 0.")
    if with_mig := sum(gpu.mig_enabled for gpu in gpus):
        notes.append(
            f"MIG is on for {with_mig} of {len(gpus)} GPUs, which turns their links off. A row is a whole card."
        )
    if any(gpu.vendor == "amd" and gpu.partitions for gpu in gpus):
        notes.append("A row is a whole card. amd-smi numbers each partition, so give it the address.")
    if sharing := [as_printed(gpu.address) for gpu in gpus if gpu.is_host_memory]:
        which = "Memory" if len(sharing) == len(gpus) else f"The memory of {', '.join(sharing)}"
        notes.append(f"{which} is shared with the host, so less may be free than it seems.")
    return notes


def right_aligned(rows: list[list[str]]) -> list[str]:
    """Returns each row with its cells aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [" ".join(map(str.rjust, row, widths)) for row in rows]


def _name_cells(gpu: GpuRow) -> list[str]:
    return [_number(gpu.index), as_printed(gpu.address), as_printed(gpu.slot) or NONE]


def _value_cells(gpu: GpuRow) -> list[str]:
    return [
        _number(gpu.utilization_ratio, "%", per=0.01),
        _memory(gpu),
        _number(gpu.temperature_celsius, "C"),
        _number(gpu.power_watts, "W"),
        _number(gpu.clock_hertz, "MHz", per=1e6),
        _links(gpu),
    ]


def _number(value: float | None, unit: str = "", per: float = 1) -> str:
    return UNKNOWN if value is None else f"{value / per:.0f}{unit}"


def _memory(gpu: GpuRow) -> str:
    if gpu.memory_total_bytes is None:
        return UNKNOWN
    used = _number(gpu.memory_used_bytes, per=GIB)
    if gpu.memory_used_bytes and used == "0":
        used = "<1"
    return f"{used}/{_number(gpu.memory_total_bytes, 'G', per=GIB)}"


def _links(gpu: GpuRow) -> str:
    if gpu.mig_enabled:
        return "MIG"
    if gpu.links is None:
        return UNKNOWN
    if gpu.links == 0:
        return NONE
    return f"{_number(gpu.links_up)}/{gpu.links}"


def _owners(gpu: GpuRow, width: int) -> str:
    """Returns as many owners as fit, and the number of the others. The first is shortened if it must be."""
    if not gpu.owners:
        return UNKNOWN if gpu.may_have_other_owners else NONE
    for shown in range(len(gpu.owners), 0, -1):
        names = as_printed(", ".join(gpu.owners[:shown]))
        others = ""
        if gpu.owner_count > shown:
            others = f" +{gpu.owner_count - shown}"
        elif gpu.may_have_other_owners and not gpu.why_unread:
            others = f" +{UNKNOWN}"
        if width_of(names + others) <= width:
            break
    return shortened(names, width - len(others)) + others


def _in_colour(line: str, gpu: GpuRow) -> str:
    if gpu.action == "none":
        return line
    if gpu.action is None:
        return styled(line, "unknown")
    return styled(line, "error" if takes_out_of_service(gpu.action) else "warn")
