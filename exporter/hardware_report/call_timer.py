"""Times each driver call that a source makes."""

import statistics
import time
from collections.abc import Callable

from exporter.base.driver_calls import record_durations
from exporter.config import Config
from exporter.gpus.source import GpuSource

READINGS = 5


class CallTimer:
    """Opens a source in a worker of its own, and reads one GPU a few times."""

    def __init__(self, make_source: Callable[[Config], GpuSource], config: Config) -> None:
        self._source = make_source(config)

    def time_calls(self, address: str) -> dict[str, dict[str, int | float]]:
        """Returns the duration of each driver call for this GPU, including the binding's own work."""
        durations = record_durations()
        self._source.open()
        for _ in range(READINGS):
            self._source.read(address)
            time.sleep(0.15)
        self._source.close()
        return {
            name: {"calls": len(times), "median_seconds": statistics.median(times), "max_seconds": max(times)}
            for name, times in sorted(durations.items())
        }
