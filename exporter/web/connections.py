"""Admits connections so that idle or hostile ones cannot use up memory, or keep a scraper out.

A connection costs only a file descriptor until it sends something. It then needs buffers, so at most MAX_SERVED are
served at once. The newest connection is admitted first, and the one that has been idle longest is closed to make room.
"""

import asyncio
import socket
import ssl
import time
from asyncio import sslproto
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

MAX_WAITING = 256
MAX_SERVED = 24
# Time for an honest client to finish its handshake and request, before it can lose its place.
GRACE_SECONDS = 0.3
HANDSHAKE_SECONDS = 10
RETRY_SECONDS = 0.05
TLS_BUFFER_BYTES = 4096


def shrink_tls_buffers() -> None:
    """Shrinks the buffer that asyncio allocates for each TLS connection.

    From Python 3.11 it is 256 kB, and after a failed handshake it stays until the garbage collector runs. The setting
    is private and applies to the entire process, so only the daemon may call this.
    """
    sslproto.SSLProtocol.max_size = TLS_BUFFER_BYTES


class Connections:
    """Accepts clients, and hands at most `MAX_SERVED` at a time to the HTTP server. It runs on the event loop."""

    def __init__(self, protocol: Callable[[], asyncio.Protocol], tls: Callable[[], ssl.SSLContext | None]) -> None:
        self._protocol = protocol
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._listeners: list[socket.socket] = []
        self._waiting: dict[socket.socket, bool] = {}  # whether it has sent anything, oldest first
        self._served: dict[socket.socket, float] = {}  # when it was admitted or last answered
        self._answering: set[int] = set()
        self._handshakes: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None

    def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners.append(listener)
        self._loop.add_reader(listener, self._accept, listener)

    @contextmanager
    def answering(self, descriptor: int) -> Iterator[None]:
        """Marks a client as waiting for its response, so that it is not closed as idle in the meantime."""
        self._answering.add(descriptor)
        try:
            yield
        finally:
            self._answering.discard(descriptor)
            self._served |= {client: time.monotonic() for client in self._served if client.fileno() == descriptor}

    def close(self) -> None:
        for waiting in (*self._listeners, *self._waiting):
            self._drop(waiting)
        for pending in filter(None, (self._retry, *self._handshakes)):
            pending.cancel()

    def _accept(self, listener: socket.socket) -> None:
        try:
            client, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            # Out of descriptors. The listener stays readable, so without a pause this would spin.
            self._loop.remove_reader(listener)
            self._loop.call_later(RETRY_SECONDS, self._loop.add_reader, listener, self._accept, listener)
            client = None
        if self._waiting and (client is None or len(self._waiting) >= MAX_WAITING):
            self._drop(next(iter(self._waiting)))
        if client:
            self._waiting[client] = False
            self._loop.add_reader(client, self._on_first_bytes, client)

    def _on_first_bytes(self, client: socket.socket) -> None:
        self._loop.remove_reader(client)
        self._waiting[client] = True
        self._admit()

    def _admit(self) -> None:
        self._served = {client: since for client, since in self._served.items() if client.fileno() >= 0}
        for client in [client for client, has_spoken in reversed(self._waiting.items()) if has_spoken]:
            if len(self._served) >= MAX_SERVED and not self._make_room():
                if self._retry:
                    self._retry.cancel()
                self._retry = self._loop.call_later(RETRY_SECONDS, self._admit)
                return
            del self._waiting[client]
            self._served[client] = time.monotonic()
            handshake = asyncio.create_task(self._hand_over(client))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)

    def _make_room(self) -> bool:
        """Closes the connection that has been idle longest. Returns False if none has been idle for GRACE_SECONDS."""
        idle = (client for client in self._served if client.fileno() not in self._answering)
        quietest = min(idle, key=self._served.__getitem__, default=None)
        if quietest is None or time.monotonic() - self._served[quietest] < GRACE_SECONDS:
            return False
        del self._served[quietest]
        with suppress(OSError):
            quietest.shutdown(socket.SHUT_RDWR)
        return True

    async def _hand_over(self, client: socket.socket) -> None:
        tls = self._tls()
        with suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                self._protocol, client, ssl=tls, ssl_handshake_timeout=HANDSHAKE_SECONDS if tls else None
            )

    def _drop(self, waiting: socket.socket) -> None:
        self._loop.remove_reader(waiting)
        self._waiting.pop(waiting, None)
        waiting.close()
