"""Builds Snapshots for the ledger, on a clock of its own."""

from msgspec import convert

from exporter.base.clock import Moment
from exporter.base.records import Failure
from exporter.config import Config
from exporter.core.gpu import Gpu, GpuProcess, Identity
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.health.state import STATE_VERSION, Finding, Health, State, Tracking
from exporter.jobs.ledger import Ledger
from exporter.jobs.state import Saved
from exporter.jobs.words import job_id
from exporter.owners.readings import Allocation, Allocations, AllocationsBySource, Owner, ProcessOwners

A, B = "0000:18:00.0", "0000:2a:00.0"
UID = "0a1b2c3d-0000-4000-8000-123456789abc"
WALL_AT_BOOT = 1_700_000_000
FAILED = Allocations(answered=False)


def card(address=A, *, pids=(), busy=1.0, joules=0, model="NVIDIA H100", architecture="", **fields):
    """Returns a GPU's status. A pid is a number, or a number and its partition."""
    identity = Identity(model=model, architecture=architecture, uuid=f"GPU-{address}")
    processes = tuple(GpuProcess(pid[0], 1, pid[1]) if isinstance(pid, tuple) else GpuProcess(pid, 1) for pid in pids)
    utilization = {} if busy is None else {"compute": busy}
    reading = Gpu(identity, processes=processes, utilization_ratio=utilization, energy_joules_total=joules, **fields)
    vendor = "amd" if "AMD" in model else "nvidia"
    return GpuStatus(address, vendor, identity, reading=reading, processes=processes, partitions=reading.partitions)


def unreadable(address=A, pids=()):
    last = card(address, pids=pids)
    return GpuStatus(address, "nvidia", last.identity, failure=Failure("lost"), processes=last.processes, partitions=())


def slurm(job, **fields):
    return Owner("process", "ann", str(job), **fields)


def in_pod(uid=UID):
    return Owner("process", "root", pod_uid=uid)


def allocated(*pairs):
    """Returns the allocations of (device, owner) pairs. An owner is a Slurm job's id or a pod's name."""
    held = []
    for device, name in pairs:
        if str(name).isdecimal():
            held.append(Allocation(device, Owner("prolog", "ann", str(name), account="physics")))
        else:
            held.append(Allocation(device, Owner("kubelet", namespace="ml", pod=name)))
    return Allocations(tuple(held))


def finding(name, gpu, since, last_seen=None, action="reset", **tracking):
    tracking = Tracking(since_boot_seconds=since, last_seen_boot_seconds=last_seen or since, **tracking)
    return Finding(name, gpu, "", action, "", WALL_AT_BOOT + since, WALL_AT_BOOT + since, tracking=tracking)


class Node:
    def __init__(self, **owner_settings):
        self.config = convert({"owners": owner_settings}, Config)
        self.ledger = Ledger(Saved(), "boot")
        self.wall_at_boot = WALL_AT_BOOT
        self.findings = self.event_counts = ()
        self.now = None

    def read(self, at, *gpus, owners=(), answer=None, **allocations):
        """Gives the ledger a reading. With `owners=None`, the survey of processes has not answered."""
        self.now = Moment(self.wall_at_boot + at, at)
        state = State(STATE_VERSION, findings=tuple(self.findings), event_counts=self.event_counts)
        records = [Health(state), AllocationsBySource(allocations), answer]
        if owners is not None:
            records.append(ProcessOwners(owners))
        self.ledger.update(Snapshot(self.now, gpus, records=tuple(records)), self.config, self.now)

    def epilog(self, at, job):
        return self.ledger.end_slurm_job(str(job), Moment(self.wall_at_boot + at, at))

    def restart(self, boot_id="boot"):
        self.ledger = Ledger(self.ledger.to_save(is_complete=True), boot_id)

    def records(self):
        return [job.record for job in sorted(self.ledger.table, key=lambda job: job.number)]

    def job(self, name):
        (record,) = [record for record in self.records() if job_id(record) == str(name)]
        return record

    def totals(self, field):
        return {job_id(record): getattr(record, field) for record in self.records()}

    def served(self):
        return {job_id(job.record): job for job in self.ledger.served(self.config, self.now).jobs}
