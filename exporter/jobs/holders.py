"""Finds which jobs hold each GPU or partition in a Snapshot. A job appears once, however many sources see it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from exporter.config import Config
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.jobs.state import JobKey
from exporter.owners.ownership import device_places, place_of
from exporter.owners.readings import AllocationsBySource, Owner, ProcessOwners

PROCESS = "process"
WHOLE_CARD = ""


class Holder(NamedTuple):
    """An owner that holds or uses a device, and the source that says so."""

    source: str
    owner: Owner


@dataclass
class Device:
    """The jobs on a card or a partition, each with its pids there."""

    pids: dict[JobKey, list[int]] = field(default_factory=dict)
    # The processes that are known to be outside any job. It is empty if a scheduler has allocated the device.
    jobless_pids: list[int] = field(default_factory=list)


@dataclass
class Presence:
    """The GPUs, user and account of one job in one Snapshot, and the sources that reported the job."""

    sources: set[str] = field(default_factory=set)
    gpus: set[str] = field(default_factory=set)
    user: str = ""
    account: str = ""
    pod_uid: str = ""


class Holders:
    """The jobs of one Snapshot, and the devices that they hold.

    `named_pods` gives the pod of each uid that the kubelet has named before.
    """

    def __init__(self, snapshot: Snapshot, config: Config, named_pods: Mapping[str, JobKey]) -> None:
        self.jobs: defaultdict[JobKey, Presence] = defaultdict(Presence)
        self.devices: defaultdict[str, dict[str, Device]] = defaultdict(dict)  # by GPU, and then by partition
        self._named_pods = named_pods
        self._owners = snapshot.find(ProcessOwners) or ProcessOwners()
        self._allocated: defaultdict[str, defaultdict[str, list[Holder]]] = defaultdict(lambda: defaultdict(list))
        self._find_allocations(snapshot, config)
        for gpu in snapshot.gpus:
            if gpu.processes or gpu.address in self._allocated:
                self._add_card(gpu)

    def _find_allocations(self, snapshot: Snapshot, config: Config) -> None:
        by_source = snapshot.find(AllocationsBySource) or AllocationsBySource()
        if not any(allocations.held for allocations in by_source.values()):
            return
        places = device_places(snapshot, config)
        for source, allocations in by_source.items():
            for allocation in allocations.held:
                if place := place_of(allocation.device, places):
                    self._allocated[place[0]][place[1]].append(Holder(source, allocation.owner))

    def _add_card(self, gpu: GpuStatus) -> None:
        """Adds the jobs on a card and on its partitions. A job that is allocated the card has all its partitions."""
        allocated = self._allocated[gpu.address]
        partitions = [str(partition.id) for partition in gpu.partitions or ()]
        pids: defaultdict[str, list[int]] = defaultdict(list)
        # The processes of a GPU that cannot be read are those of an earlier reading.
        for process in gpu.processes if gpu.reading else ():
            partition = str(process.partition)
            pids[partition if partition in partitions else WHOLE_CARD].append(process.pid)
        self._add_device(gpu.address, WHOLE_CARD, allocated[WHOLE_CARD], pids[WHOLE_CARD])
        for partition in partitions:
            allocations = allocated[partition] + allocated[WHOLE_CARD]
            self._add_device(gpu.address, partition, allocations, pids[partition] or pids[WHOLE_CARD])

    def _add_device(self, gpu: str, partition: str, holders: list[Holder], pids: list[int]) -> None:
        """Adds the jobs that were allocated one card or partition, and those that have a process on it."""
        device = Device()
        pods: dict[JobKey, Holder] = {}
        for holder in holders:
            if holder.owner.slurm_job:
                self._add_job(JobKey(holder.owner.slurm_job), gpu, device, holder)
            elif holder.owner.pod:
                pods[JobKey("", holder.owner.namespace, holder.owner.pod)] = holder

        in_pods: dict[int, Owner] = {}  # the processes that belong to `pods`
        for pid in pids:
            owner = self._owners.get(pid)
            if owner is None:
                continue
            if owner.slurm_job:
                self._add_process(JobKey(owner.slurm_job), gpu, device, pid, owner)
            elif owner.pod_uid and pods:
                in_pods[pid] = owner
            elif owner.pod_uid:
                key = self._named_pods.get(owner.pod_uid, JobKey(pod=owner.pod_uid))
                self._add_process(key, gpu, device, pid, owner)
            elif not holders:
                device.jobless_pids.append(pid)

        # If a pod only runs Slurm jobs, as slurmd's pod does, the jobs are charged and the pod is not.
        if in_pods or not device.pids:
            self._add_pods(pods, gpu, device, in_pods)
        if device.pids:
            self.devices[gpu][partition] = device

    def _add_pods(self, pods: dict[JobKey, Holder], gpu: str, device: Device, processes: dict[int, Owner]) -> None:
        """Adds the pods to which the kubelet gave a device. A single pod also gets the device's pod processes.

        With several pods, no process can be matched to one: the kubelet gives only names, and a process has only a uid.
        """
        for key, holder in pods.items():
            self._add_job(key, gpu, device, holder)
        if len(pods) != 1:
            return
        (key,) = pods
        for pid, owner in processes.items():
            self._add_process(key, gpu, device, pid, owner)
        uids = {owner.pod_uid for owner in processes.values()}
        if len(uids) == 1:
            self.jobs[key].pod_uid = uids.pop()

    def _add_process(self, key: JobKey, gpu: str, device: Device, pid: int, owner: Owner) -> None:
        self._add_job(key, gpu, device, Holder(PROCESS, owner))
        device.pids[key].append(pid)

    def _add_job(self, key: JobKey, gpu: str, device: Device, holder: Holder) -> None:
        device.pids.setdefault(key, [])
        presence = self.jobs[key]
        presence.sources.add(holder.source)
        presence.gpus.add(gpu)
        presence.user = presence.user or holder.owner.user
        presence.account = presence.account or holder.owner.account


def unknown_owner_gpus(snapshot: Snapshot, config: Config) -> set[str]:
    """Returns the GPUs whose processes could not be listed, or have one whose owner has not been looked up yet."""
    owners = snapshot.find(ProcessOwners) or ProcessOwners()
    gpus = set()
    for gpu in snapshot.gpus if config.owners.processes else ():
        is_listed = gpu.reading is not None and "processes" not in gpu.reading.gaps
        if not is_listed or any(process.pid not in owners for process in gpu.processes):
            gpus.add(gpu.address)
    return gpus


def silent_sources(snapshot: Snapshot, config: Config) -> set[str]:
    """Returns the sources of allocations that have failed, or are configured and have not answered yet."""
    by_source = snapshot.find(AllocationsBySource) or AllocationsBySource()
    silent = {source for source, allocations in by_source.items() if not allocations.answered}
    for source, path in (("kubelet", config.owners.kubelet_socket), ("prolog", config.owners.prolog_dir)):
        if path and source not in by_source:
            silent.add(source)
    return silent
