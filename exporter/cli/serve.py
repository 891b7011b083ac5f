"""Runs the daemon, with its HTTP server, its control socket and its signals."""

import asyncio
import gc
import signal
import socket
from argparse import Namespace
from pathlib import Path

from exporter import __version__
from exporter.app.capabilities import drop_capabilities
from exporter.app.control import controlled
from exporter.app.daemon import Daemon
from exporter.app.logs import configure_logging, log
from exporter.app.systemd import keep_systemd_informed
from exporter.cli.settings import read_settings
from exporter.config import Config
from exporter.config.constants import DEFAULT_CONTROL_SOCKET
from exporter.config.forms import host_and_port
from exporter.web.routes import make_app
from exporter.web.security import Security
from exporter.web.server import bind, serving, url_of

# A scrape makes thousands of objects and frees them all. At Python's usual threshold, it would collect a dozen times.
OBJECTS_BETWEEN_COLLECTIONS = 20_000


def run(options: Namespace) -> int:
    # Until the loop handles it, a reload must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = read_settings(options)
    configure_logging(config.log)
    addresses = config.web.listen_address
    if options.demo and not vars(options)["web.listen_address"]:
        # A real node's config must not put simulated GPUs in front of its Prometheus.
        addresses = tuple(dict.fromkeys(f"127.0.0.1:{host_and_port(address)[1]}" for address in addresses))
    security = Security(options.web_config_file)
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    asyncio.run(_serve(options, config, bind(addresses), security))
    return 0


async def _serve(options: Namespace, config: Config, listeners: list[socket.socket], security: Security) -> None:
    daemon = Daemon(config, lambda: read_settings(options), simulated=options.demo)
    if config.health.drop_capabilities:
        # The first read opens the kernel log. Each thread has its own capabilities, so none may start before this.
        await daemon.sampler.health.catch_up(deadline=0)
        drop_capabilities()
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, daemon.reload)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stopping.set)
    informing = asyncio.create_task(keep_systemd_informed(lambda: daemon.is_ready))
    reading = asyncio.create_task(daemon.run())
    # If the readings stop, so does the daemon: systemd or the kubelet can then start it again.
    reading.add_done_callback(lambda _: stopping.set())
    socket_path = config.health.control_socket or (None if options.demo else DEFAULT_CONTROL_SOCKET)
    try:
        async with (
            serving(make_app(daemon), listeners, security),
            controlled(daemon, Path(socket_path) if socket_path else None),
        ):
            for listener in listeners:
                log.info("listening", url=url_of(listener, security), version=__version__, simulated=options.demo)
            await stopping.wait()
            log.info("stopping")
        if reading.done():
            reading.result()
    finally:
        reading.cancel()
        informing.cancel()
        await daemon.sampler.close()
