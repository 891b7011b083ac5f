"""The background tasks that find the owners of GPU processes, and the schedulers' allocations."""

import asyncio
import os
import time
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from exporter.config import Config
from exporter.core.snapshot import Snapshot
from exporter.core.survey import Records, Survey, SurveyContext
from exporter.owners.kubelet_history import KubeletHistory, with_answer
from exporter.owners.readings import Allocations, AllocationsBySource, AnswerAfterPodChange, Owner, ProcessOwners
from exporter.owners.source.cgroups import CgroupSource
from exporter.owners.source.kubelet import KubeletSource
from exporter.owners.source.prolog import PrologSource
from exporter.workers.worker import Outcome

MAX_PIDS = 4096
# A process that is hidden, as it is from a container, usually stays hidden. It is retried after this many intervals.
UNSEEN_INTERVALS = 10


class ProcessOwnerSurvey(Survey):
    """Finds the owner of each GPU process. It looks up only new pids, so steady jobs cost almost nothing.

    When a pod starts or stops using a GPU, it asks the kubelet at once, so that the work is not charged to another pod.
    """

    name = "process_owners"
    follows_readings = True
    _asked: frozenset[int] = frozenset()
    _retry_at = 0.0
    _pod_uids: Mapping[tuple[str, int | None, int], str] = {}  # by GPU, partition and pid
    _kubelet_answer: Records = ()

    def __init__(self, context: SurveyContext) -> None:
        super().__init__(context)
        self._owners: dict[int, Owner] = {}
        self._unnamed: set[int] = set()  # the pids whose user's name could not be looked up

    def settings(self, config: Config) -> object:
        return config.owners

    def interval_seconds(self, config: Config) -> float | None:
        return config.owners.interval if config.owners.processes else None

    def without_outdated(self, found: Records, snapshot: Snapshot, config: Config) -> Records:
        exited = _exited_pids(snapshot, config) & self._owners.keys()
        if not exited or not found:
            return found
        owners, *others = found
        assert isinstance(owners, ProcessOwners)
        return ProcessOwners({**owners, **dict.fromkeys(exited)}), *others

    async def take(self, config: Config) -> Records:
        snapshot = await self.context.recent_snapshot()
        pids = frozenset(sorted({process.pid for gpu in snapshot.gpus for process in gpu.processes})[:MAX_PIDS])
        kept = (pids & self._asked) - _exited_pids(snapshot, config)
        self._owners = {pid: owner for pid, owner in self._owners.items() if pid in kept}
        self._unnamed &= self._owners.keys()
        unknown = pids - self._owners.keys()
        if (unknown or self._unnamed) and time.monotonic() > self._retry_at:
            is_answered = await self._look_up(unknown | self._unnamed, config)
            self._retry_at = time.monotonic() + config.owners.interval * (UNSEEN_INTERVALS if is_answered else 1)
        elif pids - self._asked and not await self._look_up(unknown, config):
            self._retry_at = min(self._retry_at, time.monotonic() + config.owners.interval)
        self._asked = pids
        if config.owners.kubelet_socket and self._update_pods(snapshot):
            for record in await self.context.take_now(AllocationSurvey.name):
                if isinstance(record, AllocationsBySource) and record["kubelet"].answered:
                    self._kubelet_answer = (AnswerAfterPodChange(record["kubelet"]),)
        return ProcessOwners({pid: self._owners.get(pid) for pid in pids}), *self._kubelet_answer

    async def _look_up(self, pids: frozenset[int], config: Config) -> bool:
        """Records the owners of these processes, and returns True if every lookup answered.

        If a user's name does not come in time, the owner has no user until a later try.
        """
        seconds, source = config.owners.timeout, partial(CgroupSource, config)
        async with self.context.workers.start_in_threads(source, config, one_of_many=True) as worker:
            outcome = await worker.call(seconds, CgroupSource.owners, tuple(sorted(pids)))
            owners = outcome.value or {}
            uids = sorted({owner.uid for owner in owners.values()})
            answers = await asyncio.gather(*(worker.call(seconds, CgroupSource.user_name, uid) for uid in uids))
        names = {uid: answer.value for uid, answer in zip(uids, answers, strict=True)}
        for pid, owner in owners.items():
            name = names[owner.uid]
            self._owners[pid] = replace(owner, user=name or "")
            if name is None:
                self._unnamed.add(pid)
            else:
                self._unnamed.discard(pid)
        return outcome.failure is None and not self._unnamed

    def _update_pods(self, snapshot: Snapshot) -> bool:
        """Records the pod of each listed process, and returns True if any pod has come to a device or left it.

        A process that has exited counts until a reading no longer lists it, which gives the kubelet time to notice.
        """
        before, pod_uids = self._pod_uids, {}
        for gpu in snapshot.gpus:
            for process in gpu.processes:
                key = gpu.address, process.partition, process.pid
                owner = self._owners.get(process.pid)
                if uid := owner.pod_uid if owner else before.get(key):
                    pod_uids[key] = uid
        self._pod_uids = pod_uids
        return _pods_on_devices(pod_uids) != _pods_on_devices(before)


class AllocationSurvey(Survey):
    """Asks the kubelet and the prolog's folder who holds each GPU."""

    name = "allocations"
    _history = KubeletHistory()

    def settings(self, config: Config) -> object:
        return config.owners

    def interval_seconds(self, config: Config) -> float | None:
        return config.owners.interval if config.owners.kubelet_socket or config.owners.prolog_dir else None

    async def take(self, config: Config) -> Records:
        workers, seconds = self.context.workers, config.owners.timeout + 3
        asked = {}
        if config.owners.kubelet_socket:
            asked["kubelet"] = workers.run(partial(KubeletSource, config), config, seconds, KubeletSource.allocations)
        if config.owners.prolog_dir:
            asked["prolog"] = workers.run(partial(PrologSource, config), config, seconds, PrologSource.allocations)
        outcomes = await asyncio.gather(*asked.values())
        by_source = AllocationsBySource(zip(asked, map(_allocations, outcomes), strict=True))
        if "kubelet" in by_source and config.kubernetes.node_conditions:
            self._history = with_answer(self._history, by_source["kubelet"], time.monotonic())
        return by_source, self._history


def _exited_pids(snapshot: Snapshot, config: Config) -> set[int]:
    """Returns the pids that a driver still lists although they have exited. Unreadable GPUs are skipped."""
    listed: set[int] = set()
    for gpu in snapshot.gpus:
        if gpu.reading:
            listed.update(process.pid for process in gpu.processes)
    return {pid for pid in listed if not os.path.lexists(f"{config.sampling.procfs}/{pid}")}


def _pods_on_devices(pod_uids: Mapping[tuple[str, int | None, int], str]) -> set[tuple[str, int | None, str]]:
    return {(gpu, partition, uid) for (gpu, partition, _), uid in pod_uids.items()}


def _allocations(outcome: Outcome[Allocations]) -> Allocations:
    return outcome.value or Allocations(problems=(outcome.failure.detail if outcome.failure else "",), answered=False)
