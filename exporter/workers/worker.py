"""The server's side of one worker process: typed calls with deadlines, and a graceful stop."""

import asyncio
import math
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_type_hints

from msgspec import DecodeError, json, msgpack

import exporter
from exporter.base.records import Failure, Origin
from exporter.workers.forking import ForkedProcess, may_fork
from exporter.workers.protocol import MAX_LINE_BYTES, Answer, Call, Message, Started, Waiting

S = TypeVar("S")  # a source
P = ParamSpec("P")
T = TypeVar("T")

# With `-m` the working directory would come first on the path, and could shadow a module.
BOOTSTRAP = "import sys; sys.path[0] = sys.argv[2]; from exporter.workers.child import main; main()"
PACKAGE_PARENT = str(Path(exporter.__path__[0]).parent)
STUCK_SECONDS = 1.0
READ_BYTES = 1 << 16
CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
MESSAGES: json.Decoder[Message] = json.Decoder(Message)


@dataclass(frozen=True)
class WorkerSpec(Generic[S]):
    """How to start a worker. `make_source` is pickled, and runs in the new process."""

    name: str
    make_source: Callable[[], S]
    one_thread: bool = False
    show_stderr: bool = False
    environment: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What a call returned, or why it did not, and how long the source took."""

    value: T | None = None
    failure: Failure | None = None
    seconds: float | None = None


@dataclass
class Job:
    """A call that has been sent to the worker, and has no answer yet."""

    call: Call
    answer: asyncio.Future[Answer | Failure]
    allowed_seconds: float
    started: float
    overdue: bool = False
    report: Waiting | None = None  # the worker's latest
    progressed_at: float = 0  # when it last began a driver call
    judged_at: float = math.inf  # when a caller was last told of the timeout

    def timeout(self) -> Failure:
        """Returns the timeout to report now, and remembers when it was reported.

        Its origin tells a driver that hangs from one that is only slow, and from a worker that gets no time to run.
        """
        now = time.monotonic()
        name = self.report.driver_call if self.report else ""
        origin: Origin = "exporter"
        if self.report and name:
            is_stuck = (
                self.report.seconds >= min(self.allowed_seconds / 2, STUCK_SECONDS)
                and self.progressed_at < self.judged_at
            )
            origin = "target" if is_stuck else "slowness"
        self.judged_at = now
        return Failure("timeout", f"no answer from {name or 'the worker'}", name, round(now - self.started, 3), origin)

    @property
    def seconds_without_progress(self) -> float:
        return time.monotonic() - max(self.started, self.progressed_at)


class Worker(Generic[S]):
    """A process that runs the methods of one source. A hang, a crash or a bad answer comes back as a Failure."""

    def __init__(self, spec: WorkerSpec[S]) -> None:
        self.started = time.monotonic()
        self.ended: Failure | None = None
        self._one_thread = spec.one_thread
        self._jobs: dict[int, Job] = {}
        self._job_numbers = count()
        self._unsent = b""
        self._late_answers: dict[Call, Answer] = {}
        self._has_started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self.process = _start_process(spec, theirs)
            except OSError:
                ours.close()
                raise
        self._send(spec.make_source, spec.one_thread)
        self._flush()
        self._connection = ours
        self._unfinished_line = bytearray()
        self._loop = asyncio.get_running_loop()
        ours.setblocking(False)
        self._loop.add_reader(ours.fileno(), self._read_messages)

    async def call(
        self, deadline: float, method: Callable[Concatenate[S, P], T], /, *arguments: P.args, **_: P.kwargs
    ) -> Outcome[T]:
        """Calls a method of the source. Returns by the monotonic deadline, and at once if the call is already stuck."""
        call = Call(method.__name__, arguments)
        if self.ended:
            return Outcome(failure=self.ended)
        if blocker := self._blocker(call):
            return Outcome(failure=blocker.timeout())
        job = next((job for job in self._jobs.values() if job.call == call), None) or self._submit(call, deadline)
        await asyncio.wait([job.answer], timeout=max(deadline - time.monotonic(), 0))
        if not job.answer.done():
            job.overdue = True
            return Outcome(failure=(self._blocker(call) or job).timeout())
        return _decode(job.answer.result(), method)

    def late_answer(
        self, method: Callable[Concatenate[S, P], T], /, *arguments: P.args, **_: P.kwargs
    ) -> Outcome[T] | None:
        """Returns, once, the answer to this call that came after its deadline."""
        answer = self._late_answers.pop(Call(method.__name__, arguments), None)
        return _decode(answer, method) if answer else None

    async def has_started(self, seconds: float) -> bool:
        # Before Python 3.12, wait_for can swallow a cancellation, and a survey that was told to stop would go on.
        await asyncio.wait([self._has_started], timeout=seconds)
        return self._has_started.done() and not self.ended

    def stuck_calls(self) -> dict[Call, Job]:
        """Returns each call that has missed its deadline and still has no answer."""
        return {job.call: job for job in self._jobs.values() if job.overdue}

    def terminate(self) -> None:
        """Sends SIGTERM and fails every call. It also closes the worker's stdin, which wakes its main thread."""
        self.process.terminate()
        self._end(Failure("error", "its worker was replaced", origin="exporter"))

    async def reap(self, kill_after_seconds: float) -> None:
        """Returns once the process is gone, which in uninterruptible sleep may be never."""
        kill_at = time.monotonic() + kill_after_seconds
        pause = 0.01
        while self.process.poll() is None:
            if time.monotonic() >= kill_at:
                self.process.kill()
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.5)

    def _blocker(self, call: Call) -> Job | None:
        """Returns the overdue job that blocks this call, if any. With one thread, the oldest blocks every other."""
        for job in self._jobs.values():
            if job.overdue and (self._one_thread or job.call == call):
                return job
        return None

    def _submit(self, call: Call, deadline: float) -> Job:
        number = next(self._job_numbers)
        now = time.monotonic()
        answer = asyncio.get_running_loop().create_future()
        self._jobs[number] = Job(call, answer, allowed_seconds=max(deadline - now, 0.1), started=now)
        self._send(number, call)
        return self._jobs[number]

    def _send(self, *message: object) -> None:
        """Sends a message at the loop's next turn, so that the calls for all GPUs wake the worker only once."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += pickle.dumps(message)

    def _flush(self) -> None:
        assert self.process.stdin
        unsent, self._unsent = self._unsent, b""
        # A worker that has died shows as the end of the stream, in `_read_messages`.
        with suppress(OSError):
            if not self.ended:
                self.process.stdin.write(unsent)
                self.process.stdin.flush()

    def _read_messages(self) -> None:
        """Receives the lines that have arrived. The end of the stream, or a line that is no message, is a crash."""
        try:
            for line in self._read_lines():
                self._receive(MESSAGES.decode(line))
        except BlockingIOError:
            pass
        except (OSError, EOFError, ValueError, DecodeError):
            self._end(self._crash())

    def _read_lines(self) -> list[bytearray]:
        received = self._connection.recv(READ_BYTES)
        if not received:
            raise EOFError
        self._unfinished_line += received
        if len(self._unfinished_line) > MAX_LINE_BYTES:
            raise ValueError("the line is too long")
        if b"\n" not in received:
            return []
        *lines, self._unfinished_line = self._unfinished_line.split(b"\n")
        return lines

    def _receive(self, message: Message) -> None:
        if isinstance(message, Started):
            self._mark_started()
        elif job := self._jobs.get(message.job):
            if isinstance(message, Waiting):
                job.report, job.progressed_at = message, max(job.progressed_at, message.began)
                return
            del self._jobs[message.job]
            job.answer.set_result(message)
            if job.overdue:
                self._late_answers[job.call] = message

    def _crash(self) -> Failure:
        # The socket closes a moment before the exit status can be had.
        with suppress(subprocess.TimeoutExpired):
            code = self.process.wait(0.02)
            how = f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
            # Any other exit, such as SIGKILL from the OOM killer, is not the library's fault.
            return Failure("crashed", f"its worker {how}", origin="target" if -code in CRASH_SIGNALS else "exporter")
        return Failure("crashed", "its worker died")

    def _mark_started(self) -> None:
        if not self._has_started.done():
            self._has_started.set_result(None)

    def _end(self, failure: Failure) -> None:
        if self.ended:
            return
        self.ended = failure
        self._loop.remove_reader(self._connection.fileno())
        self._connection.close()
        self._mark_started()
        assert self.process.stdin
        with suppress(OSError):
            self.process.stdin.close()
        for job in self._jobs.values():
            job.answer.set_result(failure)
        self._jobs.clear()


def _start_process(spec: WorkerSpec[S], theirs: socket.socket) -> "subprocess.Popen[bytes] | ForkedProcess":
    """Starts a worker that answers on this socket, as a copy of this process where that is allowed and safe."""
    if may_fork():
        return ForkedProcess(theirs.fileno(), spec.environment, show_stderr=spec.show_stderr)
    return subprocess.Popen(
        [sys.executable, "-c", BOOTSTRAP, str(theirs.fileno()), PACKAGE_PARENT, spec.name],
        pass_fds=[theirs.fileno()],
        env=spec.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=None if spec.show_stderr else subprocess.DEVNULL,
        # A signal from the terminal is the server's to handle.
        start_new_session=True,
    )


def _decode(answer: Answer | Failure, method: Callable[..., T]) -> Outcome[T]:
    if isinstance(answer, Failure):
        return Outcome(failure=answer)
    if answer.failure:
        return Outcome(failure=answer.failure, seconds=answer.seconds)
    try:
        return Outcome(_decoder_for(method).decode(answer.value), seconds=answer.seconds)
    except DecodeError as error:
        return Outcome(failure=Failure("garbage", str(error), origin="exporter"))


@cache
def _decoder_for(method: Callable[..., object]) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(get_type_hints(method)["return"])
