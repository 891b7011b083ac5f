"""Reads GPUs through one source, and keeps a bad GPU from taking the others with it.

Healthy GPUs share a worker. A GPU that may have crashed it, or has hung it, gets a worker of its own until it reads
again. That worker can be crashed, killed and started afresh at no cost to the rest.
"""

import time

from exporter.config import Config
from exporter.readings.base import Failure, Vendor
from exporter.readings.gpu import Gpu
from exporter.sampling.lane import Lane, SourceKind
from exporter.sampling.nursery import Nursery
from exporter.sampling.protocol import Call
from exporter.sampling.worker import Outcome, Worker

COUNT = Call("count")
STUCK = Failure("timeout", "its worker was stuck, and has been stopped")
LONGEST_RENEWAL_FACTOR = 16


class Supervisor:
    def __init__(self, kind: SourceKind, config: Config, nursery: Nursery) -> None:
        self.kind = kind
        self.shared = Lane(kind, config, nursery)
        self._config = config
        self._nursery = nursery
        self._isolated: dict[str, Lane] = {}
        self._recovered: set[str] = set()
        self._is_stopped = False
        self._listed_by: Worker | None = None
        # For each GPU that keeps failing: when a fresh start is next due, and the wait before that.
        self._renewals: dict[str, tuple[float, float]] = {}

    def tidy(self) -> None:
        """Runs between readings."""
        for lane in self._isolated.values():
            if lane.long_stuck_calls():
                lane.fail(STUCK)
        # A listing that is stuck on one GPU holds up nothing else.
        stuck = [call for call in self.shared.long_stuck_calls() if call.method != "identify"]
        if stuck and (self.kind.one_thread or not self.shared.driver):
            self.shared.fail(STUCK)
        elif stuck:
            for call in stuck:
                self._isolate(call.argument)
            self.shared.renew()
        self.shared.advance_renewal()
        if self.shared.worker and self.shared.driver:
            still_stuck = {call.argument for call in self.shared.worker.stuck_calls()}
            for address in self._recovered - still_stuck:
                self._isolated.pop(address).stop()
            self._recovered &= still_stuck

    async def unknown_gpus(self, known: int, deadline: float) -> Outcome[int]:
        """How many GPUs the library has, if that is more than are known and they have yet to be listed."""
        if self._listed_by is self.shared.worker or self._isolated:
            return Outcome(0)
        outcome = await self._count(deadline)
        if outcome.value is not None and outcome.value <= known:
            self._listed_by = self.shared.worker
            return Outcome(0)
        return outcome

    async def identify(self, index: int, deadline: float) -> dict[str, Vendor]:
        """Each index has a call of its own, since one GPU can hang it."""
        return (await self.shared.ask(Call("identify", str(index)), dict[str, Vendor], deadline)).value or {}

    async def read(self, address: str, deadline: float, open_failure: Failure | None) -> Outcome[Gpu]:
        """`open_failure` is what opening the shared worker gave for this reading."""
        if address not in self._isolated:
            if open_failure:
                return Outcome(failure=open_failure)
            outcome = await self.shared.ask(Call("read", address), Gpu, deadline)
            reason = outcome.failure.reason if outcome.failure else None
            if reason == "no_driver":
                await self._count(deadline)
            self._renew_if_lasting(address, failing=reason not in (None, "timeout", "crashed"))
            if reason != "crashed" or not self._isolate(address):
                return outcome
            # The suspect now has a back-off of its own, and the others should not wait on its account.
            self.shared.end_backoff()
        return await self._read_alone(address, deadline)

    def renew(self) -> None:
        self.shared.renew()
        for lane in self._isolated.values():
            if not lane.driver:
                lane.renew()

    def stop(self) -> None:
        self._is_stopped = True
        for lane in (self.shared, *self._isolated.values()):
            lane.retire()

    async def _count(self, deadline: float) -> Outcome[int]:
        """Also tells a driver that has restarted from one GPU that says so."""
        worker = self.shared.worker
        outcome = await self.shared.ask(COUNT, int, deadline)
        if outcome.failure and outcome.failure.reason == "no_driver" and worker and worker is self.shared.worker:
            self.shared.fail(outcome.failure)
        return outcome

    def _renew_if_lasting(self, address: str, *, failing: bool) -> None:
        """A library may go on failing a GPU that has since been reset or set up, until it is started again."""
        if not failing:
            self._renewals.pop(address, None)
            return
        now, first_wait = time.monotonic(), self._config.sampling.terminate_after
        due, wait = self._renewals.setdefault(address, (now + first_wait, first_wait))
        if now >= due:
            wait = min(wait * 2, first_wait * LONGEST_RENEWAL_FACTOR)
            self._renewals[address] = now + wait, wait
            self.shared.renew()

    def _isolate(self, address: str) -> bool:
        # A source with one thread is AMD SMI, whose start opens every GPU. The sysfs source stands in for it.
        if self.kind.one_thread or not address or self._is_stopped:
            return False
        self._isolated.setdefault(address, Lane(self.kind, self._config, self._nursery))
        return True

    async def _read_alone(self, address: str, deadline: float) -> Outcome[Gpu]:
        lane = self._isolated[address]
        self._recovered.discard(address)
        if failure := await lane.open(deadline):
            return Outcome(failure=failure)
        outcome = await lane.ask(Call("read", address), Gpu, deadline)
        if outcome.failure is None:
            self._recovered.add(address)
        elif lane.worker and not lane.worker.stuck_calls():
            lane.fail(outcome.failure)
        return outcome
