"""Reads GPUs through one source, and keeps a bad GPU from taking the others with it.

Healthy GPUs share a worker. A GPU that may have crashed it, has hung it, or stays lost, gets a worker of its own
until it reads again. That worker can be crashed, killed and started afresh at no cost to the rest.
"""

import time

from exporter.config import Config
from exporter.readings import Failure, Gpu, Vendor
from exporter.sampling.lane import Lane, SourceKind
from exporter.sampling.nursery import Nursery
from exporter.sampling.protocol import Call
from exporter.sampling.worker import Outcome

LIST_GPUS = Call("list_gpus")
# A library may go on giving these for a GPU that has since been reset, until it is started again.
CURED_BY_A_FRESH_START = ("lost", "reset_required", "error")


class Supervisor:
    def __init__(self, kind: SourceKind, config: Config, nursery: Nursery) -> None:
        self.kind = kind
        self.shared = Lane(kind, config, nursery)
        self._config = config
        self._nursery = nursery
        self._isolated: dict[str, Lane] = {}
        self._recovered: set[str] = set()
        self._failing_since: dict[str, float] = {}

    def tidy(self) -> None:
        """Runs between readings."""
        for lane in self._isolated.values():
            lane.replace_if_stuck()
        stuck = {call.argument for call in self.shared.replace_if_stuck()}
        for address in stuck - {""}:
            self._isolate(address)
        if self.shared.driver:
            for address in self._recovered:
                self._isolated.pop(address).stop()
                if self._failing_since.pop(address, None):
                    self.shared.restart()
            self._recovered.clear()

    async def list_gpus(self, deadline: float) -> Outcome[dict[str, Vendor]]:
        return await self.shared.ask(LIST_GPUS, dict[str, Vendor], deadline)

    async def read(self, address: str, deadline: float, open_failure: Failure | None) -> Outcome[Gpu]:
        """`open_failure` is what opening the shared worker gave for this reading."""
        if address not in self._isolated:
            if open_failure:
                return Outcome(failure=open_failure)
            outcome = await self.shared.ask(Call("read", address), Gpu, deadline)
            if not self._needs_own_worker(address, outcome.failure) or not self._isolate(address):
                return outcome
        return await self._read_alone(address, deadline)

    def restart(self) -> None:
        for lane in (self.shared, *self._isolated.values()):
            lane.restart()

    def stop(self) -> None:
        for lane in (self.shared, *self._isolated.values()):
            lane.stop()

    def _needs_own_worker(self, address: str, failure: Failure | None) -> bool:
        if failure and failure.reason in CURED_BY_A_FRESH_START:
            since = self._failing_since.setdefault(address, time.monotonic())
            return time.monotonic() - since >= self._config.sampling.terminate_after
        self._failing_since.pop(address, None)
        return failure is not None and failure.reason == "crashed"

    def _isolate(self, address: str) -> bool:
        # A source with one thread is AMD SMI, whose start opens every GPU. The sysfs source stands in for it.
        if self.kind.one_thread:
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
