"""Opens the listening sockets and runs the HTTP server, which checks each request's credentials."""

import logging
import socket
import ssl
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from exporter.config import ConfigError
from exporter.config.forms import host_and_port
from exporter.config.web_config import WebConfig
from exporter.web.connections import Connections, shrink_tls_buffers
from exporter.web.passwords import Passwords, TooManyGuesses
from exporter.web.security import Security

LIMITS: dict[str, Any] = {"max_line_size": 4096, "max_field_size": 4096, "max_headers": 50, "lingering_time": 0}
BACKLOG = 1024


def bind(addresses: Iterable[str]) -> list[socket.socket]:
    return [_bind(address) for address in addresses]


def url_of(listener: socket.socket, security: Security) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if security.context else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


@asynccontextmanager
async def serving(app: web.Application, listeners: Iterable[socket.socket], security: Security) -> AsyncIterator[None]:
    shrink_tls_buffers()
    passwords = Passwords()

    def current_tls() -> ssl.SSLContext | None:
        security.refresh()
        return security.context

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        security.refresh()
        if request.transport:
            # With TLS, half a megabyte would otherwise queue for a client that never reads.
            request.transport.set_write_buffer_limits(high=16384)
        client = request.get_extra_info("socket")
        with connections.answering(client.fileno() if client else -1):
            if refusal := await _refusal(request, security.settings, passwords):
                refusal.force_close()
                return refusal
            return await handler(request)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        headers = security.settings.http_server_config.headers
        response.headers.update({str(name): value for name, value in headers.items()})

    app.middlewares.append(guard)
    app.on_response_prepare.append(add_headers)
    runner = web.AppRunner(app, access_log=None, logger=logging.getLogger("http"), shutdown_timeout=0.5, **LIMITS)
    await runner.setup()
    assert runner.server
    connections = Connections(runner.server, current_tls)
    try:
        for listener in listeners:
            connections.listen(listener)
        yield
    finally:
        connections.close()
        await runner.cleanup()


async def _refusal(request: web.Request, settings: WebConfig, passwords: Passwords) -> web.Response | None:
    """Returns the error response for a request that has a body or lacks valid credentials, or else None."""
    if request.body_exists:
        return web.Response(status=413, text="This server accepts no request body.\n")
    if (tls := settings.tls_server_config) and tls.client_allowed_sans:
        names = {name for _, name in (request.get_extra_info("peercert") or {}).get("subjectAltName", ())}
        if names.isdisjoint(tls.client_allowed_sans):
            return web.Response(status=403, text="This client certificate is not allowed.\n")
    try:
        header, users = request.headers.get("Authorization", ""), settings.basic_auth_users
        if users and not await passwords.are_right(header, users, request.remote or ""):
            return web.Response(status=401, text="Unauthorized.\n", headers={"WWW-Authenticate": "Basic"})
    except TooManyGuesses:
        return web.Response(status=429, text="Too many passwords are being tried.\n", headers={"Retry-After": "1"})
    return None


def _bind(address: str) -> socket.socket:
    host, port = host_and_port(address)
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=BACKLOG)
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        # A name with both kinds of address, such as localhost, is served on IPv4.
        family, _, _, _, endpoint = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(endpoint, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(f"cannot listen on {address}: {cause}. Choose another with --web.listen-address") from None
