"""The code that runs inside a worker process.

Calls to the source run on other threads, so the main thread is always free to handle SIGTERM, and to exit when the
server does.
"""

import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

from msgspec import json, msgpack

from exporter.base import driver_calls
from exporter.base.privileges import keep_only_capabilities
from exporter.base.records import Failure, SourceError
from exporter.workers.protocol import Answer, Call, Message, Started, Waiting

SLOW_SECONDS = 0.1
STARVED_SECONDS = 0.3
CLOSE_SECONDS = 1.0


def main() -> NoReturn:
    # A vendor library that crashes again and again would fill the disk with core files.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if os.geteuid() != 0:
        # The server may have been granted capabilities to read the kernel log, which a worker does not need.
        keep_only_capabilities(0)
    server = socket.socket(fileno=int(sys.argv[1]))
    server.set_inheritable(False)
    runner = CallRunner(server, *pickle.load(sys.stdin.buffer))
    signal.signal(signal.SIGTERM, lambda *_: runner.leave())
    with suppress(EOFError):
        while True:
            runner.submit(*pickle.load(sys.stdin.buffer))
    runner.leave()


class CallRunner:
    """Runs the calls on one source. Calls with equal arguments share a thread, so each GPU or path has its own.

    A source with `thread_for_each_call` gets a new thread for every call, which ends with it. Its
    `waiting_methods` answer only when something has happened, so they are not slow, and do not keep it from closing.
    """

    def __init__(self, server: socket.socket, make_source: Callable[[], object], one_thread: bool) -> None:
        self._server = server
        self._one_thread = one_thread
        self._queues: dict[Hashable, SimpleQueue[tuple[int, Call]]] = {}
        self._unanswered: set[int] = set()
        self._threads_by_job: dict[int, int] = {}
        self._has_work = threading.Event()
        self._send_lock = threading.Lock()
        self._send(Started())
        self._source: object = None
        self._start_failure: Failure | None = None
        try:
            # This runs before any other thread exists, because a thread keeps the capabilities that it started with.
            self._source = make_source()
        except SourceError as error:
            self._start_failure = error.failure
        threading.Thread(target=self._report_slow_calls, daemon=True).start()

    def submit(self, job: int, call: Call) -> None:
        key = () if self._one_thread else call.arguments
        once = getattr(self._source, "thread_for_each_call", False)
        if once or key not in self._queues:
            queue: SimpleQueue[tuple[int, Call]] = SimpleQueue()
            try:
                threading.Thread(target=self._work, args=[queue, once], daemon=True).start()
            except RuntimeError:
                self._send(
                    Answer(job, 0, failure=Failure("error", "its worker cannot start a thread", origin="exporter"))
                )
                return
            self._queues[key] = queue
        if call.method not in getattr(self._source, "waiting_methods", ()):
            self._unanswered.add(job)
        self._queues[key].put((job, call))
        self._has_work.set()

    def leave(self) -> NoReturn:
        """Exits the process. If no call is in progress, it first gives the library a moment to shut down."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not self._unanswered:
            closer = threading.Thread(target=self._invoke, args=[Call("close")], daemon=True)
            with suppress(RuntimeError):
                closer.start()
                closer.join(CLOSE_SECONDS)
        os._exit(0)

    def _work(self, queue: SimpleQueue[tuple[int, Call]], once: bool) -> None:
        while True:
            job, call = queue.get()
            self._threads_by_job[job] = threading.get_ident()
            driver_calls.FAILING_SINCE.pop(threading.get_ident(), None)
            started = time.monotonic()
            value, failure = self._invoke(call)
            del self._threads_by_job[job]
            self._unanswered.discard(job)
            self._send(Answer(job, time.monotonic() - started, value, failure))
            if once:
                return

    def _invoke(self, call: Call) -> tuple[bytes, Failure | None]:
        if self._start_failure:
            return b"", self._start_failure
        try:
            return msgpack.encode(getattr(self._source, call.method)(*call.arguments)), None
        except SourceError as error:
            return b"", error.failure
        except Exception as error:  # noqa: BLE001 - whatever a binding raises must cost one call, not the worker
            return b"", Failure("error", ascii(error)[:300], origin="exporter")

    def _report_slow_calls(self) -> None:
        """Tells the server which driver call each slow job is in. Time when this process did not run is not counted."""
        watched: dict[float, float] = {}  # by the start of a call: for how long it has been seen to last
        while self._has_work.wait():
            slept_at = time.monotonic()
            time.sleep(SLOW_SECONDS)
            self._has_work.clear()
            was_starved = time.monotonic() - slept_at >= STARVED_SECONDS
            before = {} if was_starved else watched
            watched = {}
            for job, thread in list(self._threads_by_job.items()):
                if job not in self._unanswered:
                    continue
                if call := driver_calls.IN_PROGRESS.get(thread):
                    began = driver_calls.FAILING_SINCE.get(thread, call.started)
                    watched[began] = before[began] + SLOW_SECONDS if began in before else 0
                    self._send(Waiting(job, call.name, began, watched[began]))
                else:
                    self._send(Waiting(job, ""))
            if self._unanswered:
                self._has_work.set()

    def _send(self, message: Message) -> None:
        with self._send_lock, suppress(OSError):
            self._server.sendall(json.encode(message) + b"\n")
