"""One worker process, seen from the server: calls with deadlines, and a gentle stop."""

import asyncio
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from msgspec import DecodeError, Raw, msgpack

import exporter
from exporter.readings.base import Failure
from exporter.sampling.protocol import Answer, Call, Start, Started, Waiting, frame, take_frames

T = TypeVar("T")
# With `-m` the working directory would come first on the path, and could shadow a module.
BOOTSTRAP = "import sys; sys.path[0] = sys.argv[2]; from exporter.sampling.child import main; main()"
NOTHING = Raw(msgpack.encode(None))
MESSAGES: msgpack.Decoder[Answer | Waiting | Started] = msgpack.Decoder(Answer | Waiting | Started)


@dataclass(frozen=True)
class Outcome(Generic[T]):
    value: T | None = None
    failure: Failure | None = None
    seconds: float | None = None


@dataclass
class Job:
    answer: asyncio.Future[Answer | Failure]
    started: float = field(default_factory=time.monotonic)
    overdue: bool = False
    place: str = ""

    def timeout(self) -> Failure:
        age = time.monotonic() - self.started
        return Failure("timeout", f"no answer from {self.place or 'the worker'}", self.place, round(age, 3))


class Worker:
    def __init__(self, start: Start, name: str, environment: Mapping[str, str] | None = None) -> None:
        self.started = time.monotonic()
        self.ended: Failure | None = None
        self._one_thread = start.one_thread
        self._jobs: dict[Call, Job] = {}
        self._buffer = bytearray()
        self._loop = asyncio.get_running_loop()
        self._start: asyncio.Future[None] = self._loop.create_future()
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self.process = subprocess.Popen(
                    [
                        sys.executable,
                        "-c",
                        BOOTSTRAP,
                        str(theirs.fileno()),
                        str(Path(exporter.__path__[0]).parent),
                        name,
                    ],
                    pass_fds=[theirs.fileno()],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=None if start.config.log.level == "debug" else subprocess.DEVNULL,
                    # A signal from the terminal is the server's to handle.
                    start_new_session=True,
                )
            except OSError:
                self._socket.close()
                raise
        self._send(start)
        self._loop.add_reader(self._socket, self._receive)

    async def ask(self, call: Call, result: type[T], deadline: float) -> Outcome[T]:
        """Waits until the deadline, unless the call is already known to be stuck. A late answer is dropped."""
        if self.ended:
            return Outcome(failure=self.ended)
        if blocker := self._blocker(call):
            return Outcome(failure=blocker.timeout())
        if (job := self._jobs.get(call)) is None:
            job = self._jobs[call] = Job(self._loop.create_future())
            self._send(call)
        await asyncio.wait([job.answer], timeout=max(deadline - time.monotonic(), 0))
        if not job.answer.done():
            job.overdue = True
            return Outcome(failure=(self._blocker(call) or job).timeout())
        answer = job.answer.result()
        if isinstance(answer, Failure):
            return Outcome(failure=answer)
        if answer.failure:
            return Outcome(failure=answer.failure, seconds=answer.seconds)
        try:
            if answer.value == NOTHING:
                return Outcome(seconds=answer.seconds)
            return Outcome(msgpack.decode(answer.value, type=result), seconds=answer.seconds)
        except DecodeError as error:
            return Outcome(failure=Failure("garbage", str(error)))

    async def has_started(self, seconds: float) -> bool:
        # Before Python 3.12, wait_for can swallow a cancellation, and a survey that was told to stop would go on.
        await asyncio.wait([self._start], timeout=seconds)
        return self._start.done() and not self.ended

    def stuck_calls(self) -> dict[Call, float]:
        """Each call that has missed its deadline and still has no answer, with its age in seconds."""
        return {call: time.monotonic() - job.started for call, job in self._jobs.items() if job.overdue}

    def terminate(self) -> None:
        self.process.terminate()
        self._end(Failure("error", "its worker was replaced"))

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
        """With one thread, the oldest stuck call holds up every other."""
        jobs = self._jobs.values() if self._one_thread else filter(None, [self._jobs.get(call)])
        return next((job for job in jobs if job.overdue), None)

    def _send(self, message: Start | Call) -> None:
        # A worker that has died shows as the end of the stream, in `_receive`.
        with suppress(OSError):
            self._socket.sendall(frame(message))

    def _receive(self) -> None:
        try:
            data = self._socket.recv(1 << 18)
            self._buffer += data
            messages = [MESSAGES.decode(body) for body in take_frames(self._buffer)]
        except (OSError, ValueError, DecodeError):
            data, messages = b"", []
        for message in messages:
            if isinstance(message, Started):
                self._end_start()
            elif job := self._jobs.get(message.call):
                if isinstance(message, Waiting):
                    job.place = message.place
                else:
                    self._jobs.pop(message.call).answer.set_result(message)
        if not data:
            self._end(Failure("crashed", f"its worker {self._exit_description()}"))

    def _exit_description(self) -> str:
        # The socket closes a moment before the exit status can be had.
        with suppress(subprocess.TimeoutExpired):
            code = self.process.wait(0.02)
            return f"died: {signal.strsignal(-code)}" if code < 0 else f"exited with status {code}"
        return "died"

    def _end_start(self) -> None:
        if not self._start.done():
            self._start.set_result(None)

    def _end(self, failure: Failure) -> None:
        if self.ended:
            return
        self.ended = failure
        self._end_start()
        self._loop.remove_reader(self._socket)
        self._socket.close()
        for job in self._jobs.values():
            job.answer.set_result(failure)
        self._jobs.clear()
