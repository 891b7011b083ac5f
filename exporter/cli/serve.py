"""The daemon."""

import asyncio
import math
import signal
import socket
from argparse import Namespace
from pathlib import Path

from exporter import __version__
from exporter.checks.report import make_report
from exporter.cli.control import controlled
from exporter.cli.logs import ChangeLog, configure_logging, log
from exporter.cli.settings import read_settings
from exporter.cli.systemd import keep_systemd_informed
from exporter.collectors.page import Renderer
from exporter.config import Config, ConfigError
from exporter.config.forms import host_and_port
from exporter.config.schema import DEFAULT_CONTROL_SOCKET
from exporter.readings.snapshot import Snapshot
from exporter.sampling.sampler import Sampler
from exporter.web.pages import Page
from exporter.web.routes import make_app
from exporter.web.security import Security
from exporter.web.server import bind, serving, url_of

# A scraper with the same interval as ours is given time to arrive first, so that the GPUs are not read twice.
IDLE_SLACK = 1.05


def run(options: Namespace) -> int:
    # Until the loop handles it, a reload must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = read_settings(options)
    configure_logging(config.log)
    addresses = config.web.listen_address
    if options.demo and not vars(options)["web.listen_address"]:
        # A real node's config must not put simulated GPUs in front of its Prometheus.
        addresses = (f"127.0.0.1:{host_and_port(addresses[0])[1]}",)
    security = Security(options.web_config_file)
    asyncio.run(Daemon(options, config).run(bind(addresses), security))
    return 0


class Daemon:
    def __init__(self, options: Namespace, config: Config) -> None:
        self._options = options
        self._sampler = Sampler(config, simulated=options.demo, is_daemon=True)
        self._renderer = Renderer()
        self._changes = ChangeLog()
        self._page: Page | None = None
        self._ready = False

    async def run(self, listeners: list[socket.socket], security: Security) -> None:
        loop = asyncio.get_running_loop()
        stopping = asyncio.Event()
        loop.add_signal_handler(signal.SIGHUP, self._reload)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stopping.set)
        informing = asyncio.create_task(keep_systemd_informed())
        reading = asyncio.create_task(self._keep_reading())
        # If the readings stop, so does the daemon: its supervisor can then start it again.
        reading.add_done_callback(lambda _: stopping.set())
        try:
            path = self._sampler.config.health.control_socket or (not self._options.demo and DEFAULT_CONTROL_SOCKET)
            async with (
                serving(make_app(self._current_page, lambda: self._ready), listeners, security),
                controlled(self._sampler, Path(path) if path else None),
            ):
                for listener in listeners:
                    log.info(
                        "listening", url=url_of(listener, security), version=__version__, simulated=self._options.demo
                    )
                await stopping.wait()
                log.info("stopping")
            if reading.done():
                reading.result()
        finally:
            reading.cancel()
            informing.cancel()
            await self._sampler.close()

    async def _current_page(self, patience_seconds: float = math.inf, may_be_partial: bool = True) -> Page:
        snapshot = await self._sampler.snapshot(patience_seconds)
        if snapshot.partial and self._page and not may_be_partial:
            return self._page
        return self._page_of(snapshot)

    def _page_of(self, snapshot: Snapshot) -> Page:
        if self._page is None or self._page.report.snapshot is not snapshot:
            config = self._sampler.config
            page = Page(make_report(snapshot, config), self._renderer, config.web.disabled_families)
            if snapshot.partial:
                return page
            self._page = page
            self._changes.note(page.report.results)
        return self._page

    async def _keep_reading(self) -> None:
        gpus = self._page_of(await self._sampler.first_snapshot()).report.snapshot.gpus
        self._sampler.start_background_work()
        self._ready = True
        log.info("ready", gpus=len(gpus), readable=sum(gpu.reading is not None for gpu in gpus))
        while True:
            due_in = self._sampler.config.sampling.idle_interval * IDLE_SLACK - self._sampler.seconds_since_reading
            if due_in <= 0:
                await self._current_page()
            # A reload may shorten the interval, so no sleep is long.
            await asyncio.sleep(min(max(due_in, 0.01), 5))

    def _reload(self) -> None:
        try:
            config = read_settings(self._options)
        except ConfigError as error:
            self._sampler.reload_error = str(error)
            log.error("config not reloaded; the old one stays in effect", error=str(error))
            return
        configure_logging(config.log)
        if config.web.listen_address != self._sampler.config.web.listen_address:
            log.warning("web.listen_address changes only with a restart")
        self._sampler.reconfigure(config)
        self._sampler.reload_error = ""
        log.info("config reloaded")
