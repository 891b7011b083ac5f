"""The daemon without its HTTP server and control socket: its readings, their `/metrics` text, its log and reloads."""

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from exporter.app.features import make_report
from exporter.app.logs import ChangeLog, configure_logging, log
from exporter.app.rendering import RenderedReport, Renderer
from exporter.app.sampler import Sampler
from exporter.config import Config, ConfigError
from exporter.core.snapshot import Snapshot

if TYPE_CHECKING:
    from exporter.kubernetes.publisher import Publisher

RESTART_KEYS = (
    "web.listen_address",
    "health.state_dir",
    "health.control_socket",
    "health.kernel_log",
    "health.read_kernel_log",
    "kubernetes.node_conditions",
    "kubernetes.service_account_dir",
    "kubernetes.ready_condition",
    "health.drop_capabilities",
)


class Daemon:
    """Keeps the report and the `/metrics` text of the latest reading, and logs each check that changes.

    It runs on one event loop, and none of its methods blocks that loop on a driver or a disk. A caller waits for a
    reading no longer than it asks to. A failed GPU, survey, check or collector shows in `/metrics`, and a bad config
    file leaves the old config in effect. Only a bug in the exporter makes `run` raise.
    """

    def __init__(self, config: Config, read_config: Callable[[], Config], *, simulated: bool) -> None:
        self.sampler = Sampler(config, simulated=simulated, role="daemon")
        self.is_ready = False
        self._read_config = read_config
        self._renderer = Renderer()
        self._changes = ChangeLog()
        self._rendered: RenderedReport | None = None
        self._publisher: Publisher | None = None
        if config.kubernetes.node_conditions and not simulated:
            from exporter.app.publishing import make_publisher

            self._publisher = make_publisher(self.sampler)

    async def run(self) -> None:
        """Reads the GPUs, and publishes to Kubernetes if that is on, until it is cancelled."""
        publishing = [self._publisher.run()] if self._publisher else []
        await asyncio.gather(self.sampler.keep_reading(self._on_snapshot), *publishing)

    async def current_report(
        self, patience_seconds: float = math.inf, *, may_be_partial: bool = True
    ) -> RenderedReport:
        """Returns the report and the `/metrics` text of a current reading.

        If the reading takes longer than `patience_seconds`, it returns the values that have arrived so far. Without
        `may_be_partial`, it returns the last complete reading instead, if there is one.
        """
        snapshot = await self.sampler.snapshot(patience_seconds)
        if not snapshot.partial:
            return self._rendered_of(snapshot)
        if self._rendered and not may_be_partial:
            return self._rendered
        return RenderedReport(make_report(snapshot, self.sampler.config), self._renderer)

    def reload(self) -> None:
        try:
            config = self._read_config()
        except ConfigError as error:
            self.sampler.reload_error = str(error)
            log.error("config not reloaded; the old one stays in effect", error=str(error))
            return
        configure_logging(config.log)
        self.sampler.reconfigure(_without_restart_keys(config, self.sampler.config))
        self.sampler.reload_error = ""
        log.info("config reloaded")

    def _on_snapshot(self, snapshot: Snapshot) -> None:
        rendered = self._rendered_of(snapshot)
        if self._publisher:
            self._publisher.update(rendered.report)
        if not self.is_ready:
            self.is_ready = True
            log.info("ready", gpus=len(snapshot.gpus), readable=sum(gpu.reading is not None for gpu in snapshot.gpus))

    def _rendered_of(self, snapshot: Snapshot) -> RenderedReport:
        if self._rendered is None or self._rendered.report.snapshot is not snapshot:
            self._rendered = RenderedReport(make_report(snapshot, self.sampler.config), self._renderer)
            self._changes.update(self._rendered.report.results)
        return self._rendered


def _without_restart_keys(new: Config, running: Config) -> Config:
    """Returns the new config with the running value of each key that needs a restart, and logs those that differ."""
    for name in RESTART_KEYS:
        section, key = name.split(".")
        value = getattr(getattr(running, section), key)
        if getattr(getattr(new, section), key) != value:
            log.warning(f"{name} changes only with a restart")
            new = replace(new, **{section: replace(getattr(new, section), **{key: value})})
    return new
