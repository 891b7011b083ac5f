"""What the accounting remembers from one reading to the next. `Saved` is the format of a line of the saved file.

A time is on the wall clock, for display, unless its name ends in `boot_seconds`.
"""

from typing import NamedTuple

from exporter.base.records import Record
from exporter.jobs.readings import JobRecord


class JobKey(NamedTuple):
    """The labels that name a job. A Slurm job has only its id, even if it runs in a pod."""

    slurm_job: str = ""
    namespace: str = ""
    pod: str = ""

    @property
    def is_unnamed_pod(self) -> bool:
        """Returns True for a pod that is known only by its uid."""
        return not (self.slurm_job or self.namespace)


class Share(Record, frozen=True):
    """A job's part of one card at one reading. Each ratio is of the complete card."""

    held_ratio: float = 0
    busy_ratio: float | None = None
    energy_ratio: float = 0


class Meters(Record, frozen=True):
    """The values of one card's reading from which its energy and throttled time are counted."""

    energy_joules: float | None = None
    has_energy_counter: bool = False  # if so, energy never comes from power, even while the counter cannot be read
    power_watts: float | None = None
    throttle_seconds: dict[str, float] = {}
    throttle_ticks: dict[str, int] = {}
    firmware_ticks: int | None = None
    throttle_active: dict[str, bool] = {}


class CardMark(Record, frozen=True):
    """The last reading of a card that has been charged, with each job's share at that time, by job number."""

    at_boot_seconds: float
    meters: Meters
    shares: dict[int, Share]


class Span(Record, frozen=True):
    """When a job held one GPU: from the first reading that saw it there, until the first that did not."""

    from_boot_seconds: float
    until_boot_seconds: float | None = None


class Job(Record, frozen=True):
    """A job's record, with the state that is needed to go on counting it after a restart."""

    number: int  # unique on this node, unlike a name, which can be used again
    record: JobRecord
    faults: int = 0
    started_boot_seconds: float = 0
    seen_boot_seconds: float = 0
    ended_boot_seconds: float | None = None
    spans: dict[str, Span] = {}
    sources: tuple[str, ...] = ()  # the sources that last reported it: "process", or a key of AllocationsBySource
    pod_uid: str = ""
    counted: dict[str, float] = {}  # when each finding that drains began, on the boot clock, by name and GPU
    awaits_name: bool = False  # it has no series yet, because the kubelet may be about to name it
    was_ended_by_epilog: bool = False
    is_of_earlier_boot: bool = False

    @property
    def key(self) -> JobKey:
        return JobKey(self.record.slurm_job, self.record.namespace, self.record.pod)


class Saved(Record, frozen=True):
    """One line of `jobs.jsonl`: the mark of each card, and all jobs or those changed since the previous line."""

    boot_id: str = ""
    marks: dict[str, CardMark] = {}
    jobs: tuple[Job, ...] = ()


class ServedJobs(Record, frozen=True):
    """The jobs that have series, as a Snapshot carries them, and each running job's share of each card."""

    jobs: tuple[Job, ...] = ()
    held_ratios: dict[tuple[int, str], float] = {}  # by the job's number and the GPU
