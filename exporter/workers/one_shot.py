"""Short-lived workers, for whatever may hang on a user's filesystem, the network or the driver."""

import asyncio
import errno
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Concatenate, Generic

from exporter.base.records import Failure
from exporter.base.waiting import comes_true
from exporter.config import Config
from exporter.workers.pool import WorkerPool
from exporter.workers.protocol import Call
from exporter.workers.threads import ThreadWorker
from exporter.workers.worker import Outcome, P, S, T, Worker, WorkerSpec

MAX_AT_ONCE = 4
MAX_ABANDONED = 16
# A loaded node can take a while to start Python, and that is no fault of what the worker looks at.
START_SECONDS = 30.0
FINISH_SECONDS = 5.0
# A worker that never enters the GPU driver is safe to kill soon.
KILL_AFTER_SECONDS = 1.0


class OneShotWorker(Generic[S]):
    """A worker for one task, which starts at its first call.

    With `in_stages`, every call is refused while an earlier worker for the same task is stuck in any call.
    """

    def __init__(self, launch: Callable[[], Worker[S]], stuck: set[Call], *, in_stages: bool) -> None:
        self.worker: Worker[S] | None = None
        self.stuck_stage = next((call.method for call in stuck if in_stages), "")
        self._launch = launch
        self._stuck = stuck

    async def call(
        self, seconds: float, method: Callable[Concatenate[S, P], T], /, *arguments: P.args, **keywords: P.kwargs
    ) -> Outcome[T]:
        """Calls a method of the source, and allows it this many seconds once the worker has started."""
        if Call(method.__name__, arguments) in self._stuck or self.stuck_stage:
            return Outcome(failure=Failure("timeout", "an earlier worker is still waiting for the same answer"))
        try:
            self.worker = self.worker or self._launch()
        except OSError as error:
            return Outcome(failure=Failure("error", f"cannot start a worker: {error.strerror}"))
        if not await self.worker.has_started(START_SECONDS):
            return Outcome(failure=self.worker.ended or Failure("error", "its worker did not start"))
        return await self.worker.call(time.monotonic() + seconds, method, *arguments, **keywords)

    async def finish(self) -> None:
        """Ends the worker, and gives it a moment to be gone."""
        if worker := self.worker:
            worker.terminate()
            await comes_true(lambda: worker.process.poll() is not None, FINISH_SECONDS)


class OneShotWorkers:
    """Runs a few one-shot workers at a time.

    A call that hangs is not made again while its process lives, so a hung mount holds one process and no more.
    """

    def __init__(self) -> None:
        self.pool = WorkerPool()
        self._abandoned: dict[tuple[str, Call], Worker[Any]] = {}
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)
        self._in_driver: list[Worker[Any]] = []
        self._stuck_threads: dict[object, set[asyncio.Future[Any]]] = {}  # by the class of their source

    @property
    def pids_in_driver(self) -> list[int]:
        return [worker.process.pid for worker in self._in_driver if _is_alive(worker)]

    @asynccontextmanager
    async def start(
        self,
        source: partial[S],
        config: Config,
        *,
        target: str = "",
        environment: Mapping[str, str] | None = None,
        in_driver: bool = False,
        one_of_many: bool = False,
    ) -> AsyncIterator[OneShotWorker[S]]:
        """Gives a worker for the length of a `with` block, once fewer than MAX_AT_ONCE are running.

        `target` tells apart the workers of one class that look at different things.
        With `in_driver` the calls are stages on one thread, as a CUDA context belongs to its thread. With
        `one_of_many` it is refused once too many workers are stuck. Other workers are too few to pile up.
        """
        spec = WorkerSpec(source.func.__name__, source, in_driver, config.log.level == "debug", environment)
        task = spec.name + target

        def launch() -> Worker[S]:
            if one_of_many and len(set(self._abandoned.values())) >= MAX_ABANDONED:
                raise OSError(errno.EAGAIN, f"{MAX_ABANDONED} earlier ones are stuck")
            worker = self.pool.start(spec)
            if in_driver:
                self._in_driver = [*filter(_is_alive, self._in_driver), worker]
            return worker

        async with self._slots:
            self._abandoned = {key: worker for key, worker in self._abandoned.items() if _is_alive(worker)}
            one_shot = OneShotWorker(
                launch, {call for key, call in self._abandoned if key == task}, in_stages=in_driver
            )
            try:
                yield one_shot
            finally:
                if worker := one_shot.worker:
                    self._abandoned |= {(task, call): worker for call in worker.stuck_calls()}
                    self.pool.stop(worker, config.sampling.kill_after if in_driver else KILL_AFTER_SECONDS)

    @asynccontextmanager
    async def start_in_threads(
        self, source: partial[S], config: Config, *, target: str = "", one_of_many: bool = False
    ) -> AsyncIterator[OneShotWorker[S] | ThreadWorker[S]]:
        """Gives threads of this process for a quick source, or a worker while one of its earlier threads is stuck."""
        stuck = self._stuck_threads.setdefault(source.func, set())
        if stuck:
            async with self.start(source, config, target=target, one_of_many=one_of_many) as worker:
                yield worker
        else:
            yield ThreadWorker(source, stuck)

    async def run(
        self, source: partial[S], config: Config, seconds: float, method: Callable[[S], T], target: str = ""
    ) -> Outcome[T]:
        """Starts a worker for a single call."""
        async with self.start(source, config, target=target) as worker:
            return await worker.call(seconds, method)


def _is_alive(worker: Worker[Any]) -> bool:
    return worker.process.returncode is None
