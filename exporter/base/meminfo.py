"""Reads the host's memory from procfs."""

import re

from exporter.base.records import SourceError
from exporter.base.sysfs import read_attribute

TOTAL = re.compile(rb"(?m)^MemTotal: +(\d{1,12}) kB$")
AVAILABLE = re.compile(rb"(?m)^MemAvailable: +(\d{1,12}) kB$")


def total_memory_bytes(procfs: str) -> int | None:
    """Returns the host's memory, or None if it cannot be read."""
    return _read_size(procfs, TOTAL) or None


def available_memory_bytes(procfs: str) -> int | None:
    """Returns the memory that programs could still get without swapping, or None if it cannot be read."""
    return _read_size(procfs, AVAILABLE)


def _read_size(procfs: str, line: re.Pattern[bytes]) -> int | None:
    try:
        match = line.search(read_attribute(f"{procfs}/meminfo"))
    except SourceError:
        return None
    return int(match[1]) * 1024 if match else None
