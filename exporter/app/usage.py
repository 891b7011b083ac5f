"""Measures the CPU time, memory and other resources that the exporter itself uses."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from exporter.base.records import SourceError
from exporter.base.sysfs import names_in, read_attribute
from exporter.core.snapshot import ProcessUsage

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Places in /proc/PID/stat, counted from the field after the command's name.
CPU_TICKS = slice(11, 15)  # user and system, of the process and then of its children that have ended
THREADS, START_TICKS, RESIDENT_PAGES = 17, 19, 21


class UsageMeter:
    """Adds up the CPU time, memory, descriptors and threads of the server and its workers."""

    def __init__(self) -> None:
        booted_at_seconds = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        self._start_time_seconds = round(booted_at_seconds + int(_stat("self")[START_TICKS]) / TICKS_PER_SECOND, 2)
        self._cpu_ticks = 0

    def measure(self, worker_pids: Iterable[int]) -> ProcessUsage:
        cpu_ticks = resident_bytes = open_fds = threads = processes = 0
        for process in ("self", *map(str, worker_pids)):
            with suppress(SourceError, IndexError):
                fields = _stat(process)
                resident_bytes += int(fields[RESIDENT_PAGES]) * PAGE_BYTES
                cpu_ticks += sum(map(int, fields[CPU_TICKS]))
                threads += int(fields[THREADS])
                processes += 1
                open_fds += len(names_in(f"/proc/{process}/fd"))
        # The kernel rounds a worker's time again when it is reaped, which can lower the sum by a tick.
        self._cpu_ticks = max(self._cpu_ticks, cpu_ticks)
        cpu_seconds = self._cpu_ticks / TICKS_PER_SECOND
        return ProcessUsage(self._start_time_seconds, cpu_seconds, resident_bytes, open_fds, threads, processes)


def _stat(process: str) -> list[bytes]:
    """Returns the fields of a process's `stat` file that follow its name. psutil would open three files for them."""
    return read_attribute(f"/proc/{process}/stat").rpartition(b")")[2].split()
