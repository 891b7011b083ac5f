"""Who uses the GPUs, and who holds them."""

import asyncio
import time

from exporter.config import Config
from exporter.readings.owners import Allocations, Owner
from exporter.readings.snapshot import Surveys
from exporter.sampling.protocol import Call
from exporter.sampling.surveys.schedule import Survey

CGROUP_SOURCE = "exporter.sources.owners.cgroups:CgroupSource"
ALLOCATION_SOURCES = {
    "kubelet": "exporter.sources.owners.kubelet:KubeletSource",
    "prolog": "exporter.sources.owners.prolog:PrologSource",
}
LOOK_SECONDS = 2.0
MAX_PIDS = 4096
# A process that cannot be seen, as from a container, seldom comes into view.
UNSEEN_INTERVALS = 10


class ProcessOwnerSurvey(Survey):
    """A worker is started only for pids that are new, so steady jobs cost nothing."""

    name = "process_owners"
    _owners: dict[int, Owner]
    _asked: frozenset[int] = frozenset()
    _retry_at = 0.0

    def settings(self, config: Config) -> object:
        return config.owners

    def interval_seconds(self, config: Config) -> float | None:
        return min(LOOK_SECONDS, config.owners.interval) if config.owners.processes else None

    async def take(self, config: Config) -> Surveys:
        snapshot = await self.tools.recent_snapshot()
        pids = frozenset(sorted({process.pid for gpu in snapshot.gpus for process in gpu.processes})[:MAX_PIDS])
        self._owners = {pid: self._owners[pid] for pid in pids & self._asked if pid in self._owners}
        unknown = pids - self._owners.keys()
        if pids - self._asked or (unknown and time.monotonic() > self._retry_at):
            call = Call("owners", " ".join(map(str, sorted(unknown))))
            outcome = await self.tools.errands.ask(
                CGROUP_SOURCE, config, call, dict[int, Owner], config.owners.timeout, one_of_many=True
            )
            self._owners |= outcome.value or {}
            self._retry_at = time.monotonic() + config.owners.interval * (1 if outcome.failure else UNSEEN_INTERVALS)
        self._asked = pids
        return Surveys(process_owners={pid: self._owners.get(pid) for pid in pids})


class AllocationSurvey(Survey):
    name = "allocations"

    def settings(self, config: Config) -> object:
        return config.owners

    def interval_seconds(self, config: Config) -> float | None:
        return config.owners.interval if config.owners.kubelet_socket or config.owners.prolog_dir else None

    async def take(self, config: Config) -> Surveys:
        async def ask(source: str) -> Allocations:
            seconds = config.owners.timeout + 3
            outcome = await self.tools.errands.ask(
                ALLOCATION_SOURCES[source], config, Call("allocations"), Allocations, seconds
            )
            return outcome.value or Allocations(
                problems=(outcome.failure.detail if outcome.failure else "",), answered=False
            )

        sources = ["kubelet"] * bool(config.owners.kubelet_socket) + ["prolog"] * bool(config.owners.prolog_dir)
        return Surveys(allocations=dict(zip(sources, await asyncio.gather(*map(ask, sources)), strict=True)))
