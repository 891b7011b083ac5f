"""Who uses the GPUs, and who holds them."""

import asyncio
import os
import time
from collections.abc import Mapping
from functools import partial

from exporter.config import Config
from exporter.core.snapshot import Snapshot
from exporter.core.survey import Records, Survey
from exporter.owners.kubelet_history import KubeletHistory, with_answer
from exporter.owners.readings import Allocations, AllocationsBySource, AnswerAfterPodChange, Owner, ProcessOwners
from exporter.owners.source.cgroups import CgroupSource
from exporter.owners.source.kubelet import KubeletSource
from exporter.owners.source.prolog import PrologSource
from exporter.workers.worker import Outcome

LOOK_SECONDS = 2.0
MAX_PIDS = 4096
# A process that cannot be seen, as from a container, seldom comes into view.
UNSEEN_INTERVALS = 10


class ProcessOwnerSurvey(Survey):
    """Finds the owner of each GPU process. It starts a worker only for new pids, so steady jobs cost nothing.

    When a pod's processes come or go, it has the kubelet asked at once, so that they are not taken for another pod's.
    """

    name = "process_owners"
    _owners: dict[int, Owner]
    _asked: frozenset[int] = frozenset()
    _retry_at = 0.0
    _pod_uids: Mapping[tuple[str, int | None, int], str] = {}  # by GPU, partition and pid
    _kubelet_answer: Records = ()

    def settings(self, config: Config) -> object:
        return config.owners

    def interval_seconds(self, config: Config) -> float | None:
        return min(LOOK_SECONDS, config.owners.interval) if config.owners.processes else None

    async def take(self, config: Config) -> Records:
        snapshot = await self.context.recent_snapshot()
        pids = frozenset(sorted({process.pid for gpu in snapshot.gpus for process in gpu.processes})[:MAX_PIDS])
        # A driver can go on listing a process that has exited. A GPU that cannot be read keeps its last owners.
        listed = {process.pid for gpu in snapshot.gpus if gpu.reading for process in gpu.processes}
        exited = {pid for pid in listed & pids if not os.path.lexists(f"{config.sampling.procfs}/{pid}")}
        self._owners = {pid: self._owners[pid] for pid in (pids & self._asked) - exited if pid in self._owners}
        unknown = pids - self._owners.keys()
        if pids - self._asked or (unknown and time.monotonic() > self._retry_at):
            async with self.context.workers.start(partial(CgroupSource, config), config, one_of_many=True) as worker:
                outcome = await worker.call(config.owners.timeout, CgroupSource.owners, tuple(sorted(unknown)))
            self._owners |= outcome.value or {}
            self._retry_at = time.monotonic() + config.owners.interval * (1 if outcome.failure else UNSEEN_INTERVALS)
        self._asked = pids
        if config.owners.kubelet_socket and self._update_pods(snapshot):
            for record in await self.context.take_now(AllocationSurvey.name):
                if isinstance(record, AllocationsBySource) and record["kubelet"].answered:
                    self._kubelet_answer = (AnswerAfterPodChange(record["kubelet"]),)
        return ProcessOwners({pid: self._owners.get(pid) for pid in pids}), *self._kubelet_answer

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


def _pods_on_devices(pod_uids: Mapping[tuple[str, int | None, int], str]) -> set[tuple[str, int | None, str]]:
    return {(gpu, partition, uid) for (gpu, partition, _), uid in pod_uids.items()}


def _allocations(outcome: Outcome[Allocations]) -> Allocations:
    return outcome.value or Allocations(problems=(outcome.failure.detail if outcome.failure else "",), answered=False)
