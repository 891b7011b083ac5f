"""The table that `jobs` prints."""

from exporter.base.clock import time_in_words
from exporter.cli.columns import as_printed, shortened, width_of
from exporter.cli.gpu_table import NONE, UNKNOWN, right_aligned
from exporter.cli.terminal import styled
from exporter.jobs import words
from exporter.jobs.readings import JobRecord

VALUE_HEADINGS = ["GPUs", "Start (UTC)", "End (UTC)", "GPU-h", "Busy", "kWh", "Seen"]
STYLES: dict[words.Seen, str] = {"fault": "error", "watch": "warn", "app": "warn", "none": "ok"}
NARROWEST = {"Job": 10, "User": 6, "Account": 7}
JOULES_PER_KWH = 3.6e6


def table_lines(records: list[JobRecord], width: int) -> list[str]:
    """Returns the heading and one line for each job. Names are shortened to fit the width, and jobs' names last."""
    columns = [["Job", *(as_printed(words.job_id(record)) for record in records)]]
    columns.append(["User", *(as_printed(record.user) or NONE for record in records)])
    if any(record.account for record in records):
        columns.append(["Account", *(as_printed(record.account) or NONE for record in records)])
    lines = right_aligned([VALUE_HEADINGS, *map(_value_cells, records)])
    widths = [max(map(width_of, column)) for column in columns]
    excess = len(lines[0]) + sum(widths) + len(columns) - width
    for column, widest in reversed(list(zip(columns, widths, strict=True))):
        cut = max(0, min(excess, widest - NARROWEST[column[0]]))
        excess -= cut
        lines = [f"{_fitted(name, widest - cut)} {line}" for name, line in zip(column, lines, strict=True)]
    heading, *rows = lines
    return [styled(heading, "heading"), *map(_in_colour, rows, records)]


def _value_cells(record: JobRecord) -> list[str]:
    seen = words.worst_seen(record)
    return [
        str(len(record.gpus)),
        _day_and_minute(record.started_seconds),
        "running" if record.ended_seconds is None else _day_and_minute(record.ended_seconds),
        f"{record.gpu_seconds / 3600:.2f}",
        words.busy_in_words(record).replace(words.NOT_MEASURED, UNKNOWN),
        UNKNOWN if record.energy_joules is None else f"{record.energy_joules / JOULES_PER_KWH:.2f}",
        NONE if seen == "none" else seen,
    ]


def _day_and_minute(seconds: float) -> str:
    return time_in_words(seconds)[len("YYYY-") : -len(":SS UTC")]


def _fitted(text: str, width: int) -> str:
    text = shortened(text, width)
    return text + " " * (width - width_of(text))


def _in_colour(line: str, record: JobRecord) -> str:
    seen = words.worst_seen(record)
    return line if seen == "none" else styled(line, STYLES[seen])
