"""Keeps one worker open on a source, and replaces it with back-off when it fails.

Recovery is always a new process. NVML stays loaded for the life of a process, so starting it again in place would not
pick up a new driver; and whatever a failed start leaks goes with the process.
"""

import asyncio
import time
from typing import NamedTuple, TypeVar

from exporter.config import Config
from exporter.readings.base import Failure, Vendor
from exporter.readings.gpu import Driver
from exporter.sampling.nursery import Nursery
from exporter.sampling.protocol import OPEN, Call, Start
from exporter.sampling.worker import Outcome, Worker

T = TypeVar("T")
FIRST_BACKOFF_SECONDS = 0.5
# A worker that has lasted this long has its predecessors' failures forgiven.
STABLE_SECONDS = 30.0


class SourceKind(NamedTuple):
    name: str
    source_class: str
    vendor: Vendor | None
    one_thread: bool = False


class Lane:
    def __init__(self, kind: SourceKind, config: Config, nursery: Nursery) -> None:
        self.worker: Worker | None = None
        self.driver: Driver | None = None
        self._start = Start(kind.source_class, config, kind.one_thread)
        self._name = kind.name
        self._settings = config.sampling
        self._nursery = nursery
        self._successor: tuple[Worker, asyncio.Task[Outcome[Driver]]] | None = None
        self._wants_successor = False
        self._failure = Failure("error")
        self._failures_in_a_row = 0
        self._retry_at = 0.0
        self._is_retired = False

    async def open(self, deadline: float) -> Failure | None:
        if self.worker and self.worker.ended:
            self.fail(self.worker.ended)
        if (worker := self.worker or self._launch()) is None:
            return self._failure
        self.worker = worker
        if self.driver:
            return None
        outcome = await worker.ask(OPEN, Driver, deadline)
        if worker is self.worker:
            self.driver = outcome.value
            if outcome.failure and not worker.stuck_calls():
                self.fail(outcome.failure)
        return outcome.failure

    async def ask(self, call: Call, result: type[T], deadline: float) -> Outcome[T]:
        """For a lane that `open` has just found to be working."""
        if (worker := self.worker) is None:
            return Outcome(failure=self._failure)
        outcome = await worker.ask(call, result, deadline)
        if outcome.failure and worker.ended and worker is self.worker:
            self.fail(outcome.failure)
        return outcome

    def long_stuck_calls(self) -> list[Call]:
        """Empty while too many stopped workers have yet to die, so that nothing more is replaced."""
        stuck = self.worker.stuck_calls() if self.worker and self._nursery.can_replace_stuck_worker else {}
        return [call for call, seconds in stuck.items() if seconds >= self._settings.terminate_after]

    def renew(self) -> None:
        """Asks for a fresh worker. The present one serves until that one has opened, which may be slow, or never."""
        if self.driver:
            self._wants_successor = True
        else:
            self.end_backoff()

    def end_backoff(self) -> None:
        self._retry_at = 0.0

    def advance_renewal(self) -> None:
        """Runs between readings."""
        if self._successor and self._successor[1].done():
            (worker, opening), self._successor = self._successor, None
            if driver := opening.result().value:
                self.stop()
                self.worker, self.driver = worker, driver
            else:
                self._nursery.stop(worker, self._settings.kill_after)
                self._back_off()
        may_start = self._wants_successor and not self._successor and self._nursery.can_replace_stuck_worker
        if may_start and (successor := self._launch()):
            deadline = time.monotonic() + max(self._settings.terminate_after, self._settings.startup_deadline)
            self._successor = successor, asyncio.create_task(successor.ask(OPEN, Driver, deadline))

    def fail(self, failure: Failure) -> None:
        if self.worker and self.driver and time.monotonic() - self.worker.started > STABLE_SECONDS:
            self._failures_in_a_row = 0
        self._back_off()
        self._failure = failure
        self.stop()

    def stop(self) -> None:
        for worker in filter(None, (self.worker, self._successor and self._successor[0])):
            self._nursery.stop(worker, self._settings.kill_after)
        self.worker = self.driver = self._successor = None
        self._wants_successor = False

    def retire(self) -> None:
        self._is_retired = True
        self.stop()

    def _launch(self) -> Worker | None:
        if self._is_retired or time.monotonic() < self._retry_at:
            return None
        try:
            return self._nursery.start(self._start, self._name)
        except OSError as error:
            self._failure = Failure("error", f"cannot start a worker: {error.strerror}")
            self._back_off()
            return None

    def _back_off(self) -> None:
        seconds = FIRST_BACKOFF_SECONDS * (2 ** min(self._failures_in_a_row, 20) - 1)
        self._retry_at = time.monotonic() + min(seconds, self._settings.max_backoff)
        self._failures_in_a_row += 1
