"""The inside of a worker process.

Calls to the source run on other threads, so the main thread is always free to say where one hangs, to obey SIGTERM,
and to leave when the server does.
"""

import importlib
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from types import FrameType
from typing import NoReturn

from msgspec import Raw, msgpack

from exporter.readings.base import Failure
from exporter.sampling.protocol import LENGTH, OPEN, Answer, Call, Start, Started, Waiting, frame, take_frames
from exporter.sources.base import SourceError, driver_call_in
from exporter.sources.privileges import keep_only_capabilities

SLOW_SECONDS = 0.1
CLOSE_SECONDS = 1.0


def main() -> NoReturn:
    # A vendor library that crashes again and again would fill the disk with core files.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if os.geteuid() != 0:
        # The server may have been granted some, to read the kernel log.
        keep_only_capabilities(0)
    server = socket.socket(fileno=int(sys.argv[1]))
    server.set_inheritable(False)
    (length,) = LENGTH.unpack(server.recv(LENGTH.size, socket.MSG_WAITALL))
    host = Host(server, msgpack.decode(server.recv(length, socket.MSG_WAITALL), type=Start))
    signal.signal(signal.SIGTERM, lambda *_: host.leave())
    with suppress(ConnectionError):
        host.serve()
    host.leave()


class Host:
    def __init__(self, server: socket.socket, start: Start) -> None:
        module, _, name = start.source_class.partition(":")
        source_class = getattr(importlib.import_module(module), name)
        server.sendall(frame(Started()))
        self._source: object = None
        self._start_failure: Failure | None = None
        try:
            # Before any other thread exists, because a thread keeps the capabilities that it was born with.
            self._source = source_class(start.config, *[start.brief] * bool(start.brief))
        except SourceError as error:
            self._start_failure = error.failure
        self._opened: tuple[bytes, Failure | None] | None = None
        self._server = server
        self._one_thread = start.one_thread
        self._queues: dict[str, SimpleQueue[Call]] = {}
        self._unanswered: set[Call] = set()
        self._running: dict[Call, int] = {}
        self._send_lock = threading.Lock()

    def serve(self) -> None:
        buffer = bytearray()
        while True:
            if not select.select([self._server], [], [], SLOW_SECONDS if self._unanswered else None)[0]:
                self._report_slow_calls()
                continue
            if not (data := self._server.recv(65536)):
                return
            buffer += data
            for body in take_frames(buffer):
                self._submit(msgpack.decode(body, type=Call))

    def leave(self) -> NoReturn:
        """Shuts the library down properly if no call is inside it, and does not wait long even for that."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not self._unanswered:
            closer = threading.Thread(target=self._invoke, args=[Call("close")], daemon=True)
            closer.start()
            closer.join(CLOSE_SECONDS)
        os._exit(0)

    def _submit(self, call: Call) -> None:
        key = "" if self._one_thread else call.argument
        if key not in self._queues:
            self._queues[key] = SimpleQueue()
            threading.Thread(target=self._work, args=[self._queues[key]], daemon=True).start()
        self._unanswered.add(call)
        self._queues[key].put(call)

    def _work(self, queue: SimpleQueue[Call]) -> None:
        while True:
            call = queue.get()
            self._running[call] = threading.get_ident()
            started = time.monotonic()
            # An answer to `open` that came too late is asked for again, and the library must not be started twice.
            value, failure = self._opened if call == OPEN and self._opened else self._invoke(call)
            if call == OPEN:
                self._opened = value, failure
            del self._running[call]
            self._unanswered.discard(call)
            self._send(Answer(call, time.monotonic() - started, Raw(value), failure))

    def _invoke(self, call: Call) -> tuple[bytes, Failure | None]:
        if self._start_failure:
            return msgpack.encode(None), self._start_failure
        arguments = [call.argument] if call.argument else []
        try:
            return msgpack.encode(getattr(self._source, call.method)(*arguments)), None
        except SourceError as error:
            return msgpack.encode(None), error.failure
        except Exception as error:  # noqa: BLE001 - whatever a binding raises must cost one call, not the worker
            return msgpack.encode(None), Failure("error", ascii(error)[:300])

    def _report_slow_calls(self) -> None:
        frames = sys._current_frames()
        for call, thread in list(self._running.items()):
            self._send(Waiting(call, _place(frames.get(thread))))

    def _send(self, message: Answer | Waiting) -> None:
        with self._send_lock, suppress(OSError):
            self._server.sendall(frame(message))


def _place(frame: FrameType | None) -> str:
    """The vendor function that a thread is inside, or the file that it reads."""
    while frame and not driver_call_in(frame):
        frame = frame.f_back
    return driver_call_in(frame) if frame else ""
