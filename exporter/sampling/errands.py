"""Short-lived workers, for whatever may hang on a user's filesystem, the network or the driver."""

import asyncio
import errno
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TypeVar

from msgspec import Struct, msgpack

from exporter.config import Config
from exporter.readings.base import Failure
from exporter.sampling.nursery import Nursery
from exporter.sampling.protocol import Call, Start
from exporter.sampling.waiting import comes_true
from exporter.sampling.worker import Outcome, Worker

T = TypeVar("T")
MAX_AT_ONCE = 4
MAX_ABANDONED = 16
# A loaded node can take a while to start Python, and that is no fault of what the errand looks at.
START_SECONDS = 30.0
FINISH_SECONDS = 5.0
# For errands that stay out of the GPU driver, where there is no reason to be gentle.
KILL_AFTER_SECONDS = 1.0


class Errands:
    """A call that hangs is not made again while its process lives, so a hung mount holds one process and no more."""

    def __init__(self) -> None:
        self.nursery = Nursery()
        self._abandoned: dict[tuple[str, Call], Worker] = {}
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)
        self._in_driver: list[Worker] = []

    @property
    def pids_in_driver(self) -> list[int]:
        return [worker.process.pid for worker in self._in_driver if worker.process.returncode is None]

    @asynccontextmanager
    async def start(
        self,
        source_class: str,
        config: Config,
        *,
        subject: str = "",
        brief: Struct | None = None,
        environment: Mapping[str, str] | None = None,
        in_driver: bool = False,
        one_of_many: bool = False,
    ) -> AsyncIterator["Errand"]:
        """`subject` tells apart the errands of one class that look at different things.

        With `in_driver` the calls are stages on one thread, as a CUDA context belongs to its thread. With
        `one_of_many` it is refused once too many workers are stuck. Other errands are too few to pile up.
        """
        async with self._slots:
            self._abandoned = {key: it for key, it in self._abandoned.items() if it.process.returncode is None}
            name = source_class.rpartition(":")[2]
            stuck = {call for key, call in self._abandoned if key == name + subject}
            start = Start(source_class, config, in_driver, msgpack.encode(brief) if brief else b"")

            def launch() -> Worker:
                if one_of_many and len(set(self._abandoned.values())) >= MAX_ABANDONED:
                    raise OSError(errno.EAGAIN, f"{MAX_ABANDONED} earlier ones are stuck")
                worker = self.nursery.start(start, name, environment)
                self._in_driver = [it for it in self._in_driver if it.process.returncode is None] + [worker] * in_driver
                return worker

            errand = Errand(launch, stuck, in_stages=in_driver)
            try:
                yield errand
            finally:
                if worker := errand.worker:
                    self._abandoned |= {(name + subject, call): worker for call in worker.stuck_calls()}
                    self.nursery.stop(worker, config.sampling.kill_after if in_driver else KILL_AFTER_SECONDS)

    async def ask(
        self,
        source_class: str,
        config: Config,
        call: Call,
        result: type[T],
        seconds: float,
        subject: str = "",
        *,
        one_of_many: bool = False,
    ) -> Outcome[T]:
        """An errand of one call."""
        async with self.start(source_class, config, subject=subject, one_of_many=one_of_many) as errand:
            return await errand.ask(call, result, seconds)


class Errand:
    """Its worker starts with the first call. If the calls are stages, one that is still stuck rules out all."""

    def __init__(self, launch: Callable[[], Worker], stuck: set[Call], *, in_stages: bool) -> None:
        self.worker: Worker | None = None
        self.stuck_stage = next((call.method for call in stuck if in_stages), "")
        self.has_stuck_calls = bool(stuck)
        self._launch = launch
        self._stuck = stuck

    async def ask(self, call: Call, result: type[T], seconds: float) -> Outcome[T]:
        if call in self._stuck or self.stuck_stage:
            return Outcome(failure=Failure("timeout", "an earlier worker is still waiting for the same answer"))
        try:
            self.worker = self.worker or self._launch()
        except OSError as error:
            return Outcome(failure=Failure("error", f"cannot start a worker: {error.strerror}"))
        if not await self.worker.has_started(START_SECONDS):
            return Outcome(failure=self.worker.ended or Failure("error", "its worker did not start"))
        return await self.worker.ask(call, result, time.monotonic() + seconds)

    async def finish(self) -> None:
        """Ends the worker, and gives it a moment to be gone."""
        if worker := self.worker:
            worker.terminate()
            await comes_true(lambda: worker.process.poll() is not None, FINISH_SECONDS)
