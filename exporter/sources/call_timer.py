"""Times each driver call that a source makes, for the hardware report."""

import importlib
import statistics
import sys
import time
from collections import defaultdict
from types import FrameType

from msgspec import msgpack

from exporter.config import Config
from exporter.readings.base import Record
from exporter.sources.base import GpuSource, driver_call_in

READINGS = 5


class Timing(Record, frozen=True):
    source_class: str
    address: str


class CallTimer:
    def __init__(self, config: Config, brief: bytes) -> None:
        self._timing = msgpack.decode(brief, type=Timing)
        module, _, name = self._timing.source_class.partition(":")
        self._source: GpuSource = getattr(importlib.import_module(module), name)(config)
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)
        self._inside: tuple[FrameType, str, float] | None = None

    def time_calls(self) -> dict[str, dict[str, float]]:
        """The times include the binding's own work, which the profiler slows by some microseconds."""
        sys.setprofile(self._on_event)
        try:
            self._source.open()
            for _ in range(READINGS):
                self._source.read(self._timing.address)
                time.sleep(0.15)
            self._source.close()
        finally:
            sys.setprofile(None)
        return {
            name: {"calls": len(times), "median_seconds": statistics.median(times), "max_seconds": max(times)}
            for name, times in sorted(self._seconds.items())
        }

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call" and self._inside is None and (name := driver_call_in(frame)):
            self._inside = frame, name, time.perf_counter()
        elif event == "return" and self._inside and self._inside[0] is frame:
            self._seconds[self._inside[1]].append(time.perf_counter() - self._inside[2])
            self._inside = None
