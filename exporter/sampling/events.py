"""Gathers events from the kernel log and from NVML, and counts one that is seen in both once."""

import asyncio
import time

from exporter.readings.health import Tally
from exporter.readings.snapshot import Snapshot
from exporter.sources.kernel_log import KernelLog

POLL_SECONDS = 1.0
# In a storm, this pause between batches keeps most of the server's time for scrapes.
STORM_PAUSE_SECONDS = 0.03
MAX_BACKLOG_BATCHES = 200
MAX_KINDS = 2048


class Events:
    def __init__(self, kernel_log: KernelLog | None, match_seconds: float) -> None:
        self.kernel_log = kernel_log
        self._match_seconds = match_seconds
        self._new: dict[tuple[str, str], Tally] = {}
        # Events that one source has given and the other has yet to: the source, how many, and when the last was.
        self._unmatched: dict[tuple[str, str], tuple[str, int, float]] = {}
        self._nvml_totals: dict[str, tuple[str, dict[int, int]]] = {}

    async def catch_up(self) -> None:
        for _ in range(MAX_BACKLOG_BATCHES):
            if not self._read_kernel_log():
                return
            await asyncio.sleep(0)

    async def keep_up(self) -> None:
        """Between readings, so that a storm does not push a fatal event out of the kernel's buffer unread."""
        while self.kernel_log:
            await asyncio.sleep(STORM_PAUSE_SECONDS if self._read_kernel_log() else POLL_SECONDS)

    def take(self, snapshot: Snapshot) -> list[Tally]:
        """What has happened since the last call."""
        self._read_kernel_log()
        for gpu in snapshot.gpus:
            if gpu.reading and (seen := gpu.reading.xids_seen):
                listener, before = self._nvml_totals.get(gpu.address, ("", {}))
                for code, total in seen.counts.items():
                    new = total - (before.get(code, 0) if listener == seen.listener else 0)
                    self._add("nvml", gpu.address, str(code), new, round(time.time(), 3))
                self._nvml_totals[gpu.address] = seen.listener, seen.counts
        new_events, self._new = list(self._new.values()), {}
        oldest = time.time() - self._match_seconds
        self._unmatched = {key: waiting for key, waiting in self._unmatched.items() if waiting[2] > oldest}
        return new_events

    def _read_kernel_log(self) -> bool:
        if self.kernel_log is None:
            return False
        for event in self.kernel_log.read_batch():
            self._add("kernel", event.gpu, event.event, 1, event.at_seconds)
        return self.kernel_log.has_more

    def _add(self, source: str, gpu: str, event: str, count: int, at_seconds: float) -> None:
        key = gpu, event
        if count <= 0 or (key not in self._new and len(self._new) >= MAX_KINDS):
            return
        other, waiting, since = self._unmatched.get(key, (source, 0, 0))
        waiting *= at_seconds - since <= self._match_seconds
        if other != source:
            matched = min(waiting, count)
            self._unmatched[key] = other, waiting - matched, since
            count, waiting = count - matched, 0
        if count:
            self._unmatched[key] = source, waiting + count, at_seconds
            self._new[key] = Tally(gpu, event, count + (self._new[key].count if key in self._new else 0), at_seconds)
