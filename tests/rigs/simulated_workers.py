"""Simulated processes and a simulated clock, beneath the real code that starts, calls and stops workers.

A test is a coroutine. Whenever everything in it is waiting, the clock jumps to the next timer, so an hour takes no time
and the result does not depend on the machine's speed.
"""

import asyncio
import io
import os
import pickle
import selectors
import signal
import socket
import subprocess
import time
from functools import wraps
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from msgspec import json, msgpack

from exporter.base.records import Failure
from exporter.workers.protocol import Answer, Started, Waiting


class Hang(NamedTuple):
    """The call stays inside this driver function until the test calls `finish`."""

    driver_call: str = "driver_call"


class Exit(NamedTuple):
    """The process ends with this status, which is negative for a signal."""

    status: int = -signal.SIGSEGV


class Process:
    """Stands in for the Popen of one worker, and speaks the worker's side of the protocol."""

    def __init__(self, machine, name, connection):
        self.name = name
        self.pid = 1000 + len(machine.processes)
        self.started_at = time.monotonic()
        self.returncode = None
        self.calls = []
        self.signals = {}  # when each was first sent
        self.hung_jobs = []
        self.stdin = self
        self._machine = machine
        self._connection = connection
        self._input = b""
        self._one_thread = None
        self._queue = []

    def write(self, data):
        self._input += data

    def flush(self):
        data, self._input = self._input, b""
        stream = io.BytesIO(data)
        while stream.tell() < len(data):
            self._receive(pickle.load(stream))

    def _receive(self, message):
        if self._one_thread is None:
            _, self._one_thread = message
            if self._machine.python_starts:
                self.send(Started())
        else:
            self._queue.append(message)
            self._run_queue()

    def close(self):
        pass

    def send(self, message):
        """Sends a message of the protocol, or bytes as they are."""
        if self.returncode is None:
            self._connection.sendall(message if isinstance(message, bytes) else json.encode(message) + b"\n")

    def finish(self, result):
        """Ends the oldest call that hangs."""
        self._answer(self.hung_jobs.pop(0), result)
        self._run_queue()

    def exit(self, status):
        if self.returncode is None:
            self.returncode = status
            self._connection.close()

    def poll(self):
        return self.returncode

    def wait(self, seconds):
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.name, seconds)
        return self.returncode

    def terminate(self):
        self._signal(signal.SIGTERM)

    def kill(self):
        self._signal(signal.SIGKILL)

    def _signal(self, number):
        if self.returncode is None:
            self.signals.setdefault(number, time.monotonic())
            if number not in self._machine.ignored_signals:
                self.exit(-number)

    def _run_queue(self):
        while self._queue and self.returncode is None and not (self._one_thread and self.hung_jobs):
            job, call = self._queue.pop(0)
            self.calls.append(call)
            self._answer(job, self._machine.answer(self.name, call))

    def _answer(self, job, result):
        if isinstance(result, Hang):
            self.hung_jobs.append(job)
            self.send(Waiting(job, result.driver_call, began=time.monotonic(), seconds=60))
        elif isinstance(result, Exit):
            self.exit(result.status)
        elif isinstance(result, Failure):
            self.send(Answer(job, 0, failure=result))
        else:
            self.send(Answer(job, 0, msgpack.encode(result)))


class Machine:
    """Starts the simulated processes. `answer(worker name, call)` gives a value, a Failure, a Hang or an Exit."""

    def __init__(self):
        self.processes = []
        self.answers = {}  # by method, for the default `answer`
        self.ignored_signals = set()
        self.start_error = None
        self.python_starts = True

    def answer(self, name, call):
        return self.answers[call.method]

    def running(self, name=None):
        return [process for process in self.processes if process.returncode is None and name in (None, process.name)]

    def popen(self, command, *, pass_fds, **_):
        if self.start_error:
            raise self.start_error
        self.processes.append(Process(self, command[-1], socket.socket(fileno=os.dup(pass_fds[0]))))
        return self.processes[-1]


class JumpingSelector(selectors.DefaultSelector):
    """Moves the clock on where a real selector would wait."""

    now = 1000.0

    def monotonic(self):
        return self.now

    def select(self, timeout=None):
        if ready := super().select(0):
            return ready
        assert timeout is not None, "the test would wait for ever"
        self.now += timeout
        assert self.now < 100_000, "the test would never end"
        return []


def simulated(test):
    """Runs an async test that takes the `machine` fixture, on the simulated clock."""

    @wraps(test)
    def run(machine, **fixtures):
        selector = JumpingSelector()
        loop = asyncio.SelectorEventLoop(selector)
        processes = SimpleNamespace(**vars(subprocess) | {"Popen": machine.popen})
        with (
            mock.patch("time.monotonic", selector.monotonic),
            mock.patch("exporter.workers.worker.subprocess", processes),
        ):
            try:
                loop.run_until_complete(test(machine, **fixtures))
            finally:
                loop.run_until_complete(_end_everything(machine))
                loop.close()

    return run


async def _end_everything(machine):
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    for process in machine.processes:
        process.exit(0)


def after(seconds):
    """Returns the deadline that is this many seconds away."""
    return time.monotonic() + seconds
