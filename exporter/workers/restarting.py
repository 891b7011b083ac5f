"""Keeps one worker open on a source, and replaces it with back-off when it fails.

Recovery is always a new process. NVML stays loaded for the life of a process, so starting it again in place would not
pick up a new driver; and whatever a failed start leaks goes with the process.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Concatenate, Generic, TypeVar

from exporter.base.records import Failure
from exporter.config.schema import Sampling
from exporter.workers.pool import WorkerPool
from exporter.workers.protocol import Call
from exporter.workers.worker import Job, Outcome, P, S, T, Worker, WorkerSpec

Opened = TypeVar("Opened")
FIRST_BACKOFF_SECONDS = 0.5
# Once a worker has lasted this long, the back-off starts again from nothing.
STABLE_SECONDS = 30.0


class RestartingWorker(Generic[S, Opened]):
    """A long-lived worker whose source must be opened before use. `opened` is the open method's result, or None."""

    def __init__(
        self,
        spec: WorkerSpec[S],
        open_method: Callable[[S], Opened],
        settings: Sampling,
        pool: WorkerPool,
        last_call: Callable[[Worker[S]], Awaitable[None]] | None = None,
    ) -> None:
        self.worker: Worker[S] | None = None
        self.opened: Opened | None = None
        self._spec = spec
        self._open_method = open_method
        self._settings = settings
        self._pool = pool
        self._last_call = last_call
        self._is_outdated = self._has_waited_for_successor = False
        self._successor: tuple[Worker[S], asyncio.Task[Outcome[Opened]]] | None = None
        self._wants_successor = False
        self._failure = Failure("error", origin="exporter")
        self._failures_in_a_row = 0
        self._retry_at = 0.0
        self._is_retired = False

    async def open(self, deadline: float) -> Failure | None:
        """Starts and opens a worker if there is none and the back-off allows. Returns why none is open, or None."""
        if self._is_outdated and self._successor and not self._has_waited_for_successor:
            # A reload shows in the very next reading, unless the library is slow to start.
            self._has_waited_for_successor = True
            await asyncio.wait([self._successor[1]], timeout=(deadline - time.monotonic()) / 2)
            self.advance_renewal()
        if self.worker and self.worker.ended:
            self.fail(self.worker.ended)
        if (worker := self.worker or self._launch()) is None:
            return self._failure
        self.worker = worker
        if self.opened:
            return None
        # A library must not be started twice, so an answer that came late still counts.
        outcome = worker.late_answer(self._open_method) or await worker.call(deadline, self._open_method)
        if worker is self.worker:
            self.opened = outcome.value
            if outcome.failure and not worker.stuck_calls():
                self.fail(outcome.failure)
        return outcome.failure

    async def call(
        self, deadline: float, method: Callable[Concatenate[S, P], T], /, *arguments: P.args, **keywords: P.kwargs
    ) -> Outcome[T]:
        """Calls a source that `open` has just found to be working."""
        if (worker := self.worker) is None:
            return Outcome(failure=self._failure)
        outcome = await worker.call(deadline, method, *arguments, **keywords)
        if outcome.failure and worker.ended and worker is self.worker:
            self.fail(outcome.failure)
        return outcome

    def long_stuck_calls(self) -> dict[Call, Job]:
        """Returns the calls that have made no progress for `terminate_after`, whose worker should be replaced.

        It returns none while too many stopped workers have yet to die.
        """
        if self.worker is None or not self._pool.can_replace_stuck_worker:
            return {}
        stuck = self.worker.stuck_calls()
        return {
            call: job for call, job in stuck.items() if job.seconds_without_progress >= self._settings.terminate_after
        }

    def reconfigure(self, spec: WorkerSpec[S] | None, settings: Sampling) -> None:
        """Applies new settings. With a new spec it also asks for a fresh worker."""
        self._settings = settings
        if spec is None:
            return
        self._spec = spec
        self.end_backoff()
        if not self.opened:
            self.stop()
            return
        if self._successor:
            self._pool.stop(self._successor[0], settings.kill_after)
        self._successor = None
        self._wants_successor = self._is_outdated = True
        self._has_waited_for_successor = False

    def renew(self) -> None:
        """Asks for a new worker. The current worker keeps serving until the new one has opened, if it ever does."""
        if self.opened:
            self._wants_successor = True
        else:
            self.end_backoff()

    def end_backoff(self) -> None:
        self._retry_at = 0.0

    def advance_renewal(self) -> None:
        """Switches to a successor that has opened, or starts one that is wanted. Call it only between readings."""
        if self._successor and self._successor[1].done():
            worker, opening = self._successor
            self._successor = None
            self._adopt_or_discard(worker, opening.result())
        may_start = self._wants_successor and not self._successor and self._pool.can_replace_stuck_worker
        if may_start and (successor := self._launch()):
            deadline = time.monotonic() + max(self._settings.terminate_after, self._settings.startup_deadline)
            self._successor = successor, asyncio.create_task(successor.call(deadline, self._open_method))

    def fail(self, failure: Failure) -> None:
        """Stops the worker. Callers get this failure until the back-off has passed."""
        if self.worker and self.opened and time.monotonic() - self.worker.started > STABLE_SECONDS:
            self._failures_in_a_row = 0
        self._back_off()
        self._failure = failure
        self.stop()

    def stop(self) -> None:
        if self.worker:
            self._pool.stop(self.worker, self._settings.kill_after, self._last_call if self.opened else None)
        if self._successor:
            self._pool.stop(self._successor[0], self._settings.kill_after)
        self.worker = self.opened = self._successor = None
        self._wants_successor = self._is_outdated = False

    def retire(self) -> None:
        """Stops the worker, and never starts another."""
        self._is_retired = True
        self.stop()

    def _adopt_or_discard(self, successor: Worker[S], opening: Outcome[Opened]) -> None:
        if opening.value:
            self.stop()
            self.worker, self.opened = successor, opening.value
            return
        self._pool.stop(successor, self._settings.kill_after)
        self._back_off()
        # The old worker must not hide that the new settings do not work.
        if self._is_outdated and opening.failure and opening.failure.reason != "timeout":
            self.fail(opening.failure)

    def _launch(self) -> Worker[S] | None:
        if self._is_retired or time.monotonic() < self._retry_at:
            return None
        try:
            return self._pool.start(self._spec)
        except OSError as error:
            self._failure = Failure("error", f"cannot start a worker: {error.strerror}", origin="exporter")
            self._back_off()
            return None

    def _back_off(self) -> None:
        seconds = FIRST_BACKOFF_SECONDS * (2 ** min(self._failures_in_a_row, 20) - 1)
        self._retry_at = time.monotonic() + min(seconds, self._settings.max_backoff)
        self._failures_in_a_row += 1
