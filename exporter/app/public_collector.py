"""The exporter as a collector for a prometheus_client registry of the user's own."""

import asyncio
import os
import threading
from collections.abc import Iterable
from concurrent.futures import CancelledError
from pathlib import Path

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from exporter.app.features import make_report
from exporter.app.rendering import Renderer, families_matching, families_under
from exporter.app.sampler import Sampler
from exporter.app.settings import load_config
from exporter.core.family import to_metric


class GpuNodeCollector(Collector):
    """Gives the daemon's series, under the settings of an optional config file.

    It reads the GPUs in worker processes, from a thread of its own. Any number of threads may collect at once, and
    they share a reading. It installs no signal handler, configures no logging, and writes no state file. Call `close`,
    or use it in a `with` block, to end its workers.
    """

    def __init__(self, config_file: str | os.PathLike[str] | None = None) -> None:
        self._config = load_config(None if config_file is None else Path(config_file))
        self._sampler = Sampler(self._config, role="collector")
        self._renderer = Renderer()
        self._is_closed = False
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="gpunode-exporter", daemon=True)
        self._thread.start()
        self._reading = asyncio.run_coroutine_threadsafe(self._sampler.keep_reading(lambda _: None), self._loop)

    def describe(self) -> Iterable[Metric]:
        """Returns every metric family that may be collected, without reading a GPU."""
        disabled = families_matching(self._config.web.disabled_families, self._config.compat)
        families = families_under(self._config.compat)
        return [to_metric(family, ()) for family in families if family.name not in disabled]

    def collect(self) -> Iterable[Metric]:
        """Reads the GPUs within `sampling.deadline` and returns their metrics, or nothing after `close`."""
        if os.getpid() != self._pid:
            raise RuntimeError("a GpuNodeCollector does not survive a fork; make one in the child")
        with self._lock:
            if self._is_closed:
                return []
            if self._reading.done():
                self._reading.result()
            collecting = asyncio.run_coroutine_threadsafe(self._collect(), self._loop)
        try:
            return collecting.result()
        except CancelledError:
            return []

    def close(self) -> None:
        with self._lock:
            if self._is_closed or os.getpid() != self._pid:
                return
            self._is_closed = True
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> "GpuNodeCollector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _collect(self) -> list[Metric]:
        await self._sampler.first_snapshot()
        report = make_report(await self._sampler.snapshot(), self._config)
        groups = self._renderer.run_collectors(report, lambda collector: list(collector.collect()))
        return [metric for group in groups for metric in group]

    async def _shut_down(self) -> None:
        self._reading.cancel()
        await self._sampler.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
