"""Keeps one worker open on a source, and replaces it with back-off when it fails.

Recovery is always a new process. NVML stays loaded for the life of a process, so starting it again in place would not
pick up a new driver; and whatever a failed start leaks goes with the process.
"""

import time
from typing import NamedTuple, TypeVar

from exporter.config import Config
from exporter.readings import Driver, Failure, Vendor
from exporter.sampling.nursery import Nursery
from exporter.sampling.protocol import Call, Start
from exporter.sampling.worker import Outcome, Worker

T = TypeVar("T")
OPEN = Call("open")
FIRST_BACKOFF_SECONDS = 0.5
# A worker that has lasted this long has its predecessors' failures forgiven.
STABLE_SECONDS = 120.0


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
        self._failure = Failure("error")
        self._failures_in_a_row = 0
        self._retry_at = 0.0

    async def open(self, deadline: float) -> Failure | None:
        if self.worker and self.worker.ended:
            self.fail(self.worker.ended)
        if self.worker is None and time.monotonic() >= self._retry_at:
            try:
                self.worker = self._nursery.start(self._start, self._name)
            except OSError as error:
                self.fail(Failure("error", f"cannot start a worker: {error.strerror}"))
        if (worker := self.worker) is None:
            return self._failure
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
        if outcome.failure and outcome.failure.reason in ("no_driver", "crashed") and worker is self.worker:
            self.fail(outcome.failure)
        return outcome

    def replace_if_stuck(self) -> list[Call]:
        """Gives up a worker that has been stuck for too long, and returns the calls that it was stuck in."""
        stuck = self.worker.stuck_calls() if self.worker else {}
        if (
            max(stuck.values(), default=0) < self._settings.terminate_after
            or not self._nursery.can_replace_stuck_worker
        ):
            return []
        self.fail(Failure("timeout", "its worker was stuck, and has been stopped"))
        return list(stuck)

    def fail(self, failure: Failure) -> None:
        if self.worker and self.driver and time.monotonic() - self.worker.started > STABLE_SECONDS:
            self._failures_in_a_row = 0
        backoff = FIRST_BACKOFF_SECONDS * (2 ** min(self._failures_in_a_row, 20) - 1)
        self._retry_at = time.monotonic() + min(backoff, self._settings.max_backoff)
        self._failures_in_a_row += 1
        self._failure = failure
        self.stop()

    def restart(self) -> None:
        """Has the next `open` start afresh at once, unless that would get round the cap on stuck workers."""
        if not (self.worker and self.worker.stuck_calls()):
            self._retry_at = 0.0
            self.stop()

    def stop(self) -> None:
        if self.worker:
            self._nursery.stop(self.worker, self._settings.kill_after)
        self.worker = self.driver = None
