"""Listens, and serves the routes."""

import logging
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from aiohttp import web

from exporter.config import ConfigError
from exporter.config.forms import host_and_port


def bind(addresses: Iterable[str]) -> list[socket.socket]:
    return [_bind(address) for address in addresses]


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(app: web.Application, listeners: Iterable[socket.socket]) -> AsyncIterator[None]:
    runner = web.AppRunner(app, access_log=None, logger=logging.getLogger("http"), shutdown_timeout=0.5)
    await runner.setup()
    try:
        for listener in listeners:
            await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


def _bind(address: str) -> socket.socket:
    host, port = host_and_port(address)
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        # A name with both kinds of address, such as localhost, is served on IPv4.
        family, _, _, _, endpoint = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(endpoint, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"cannot listen on {address}: {cause}. Choose another with --web.listen-address") from None
