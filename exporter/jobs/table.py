"""Holds the running jobs and the last ended ones, and knows which have changed since they were last saved."""

from collections.abc import Iterable, Iterator

from exporter.jobs.state import Job, JobKey

MAX_ENDED_JOBS = 1000


class JobTable:
    """The jobs by their numbers. `running` is in order of starting, and `ended` in order of ending."""

    def __init__(self, jobs: Iterable[Job] = ()) -> None:
        self.running: dict[int, Job] = {}
        self.ended: dict[int, Job] = {}
        self.next_number = 1
        self._latest: dict[JobKey, int] = {}
        self._changed: dict[int, Job] = {}
        for job in jobs:
            self.store(job)

    def __iter__(self) -> Iterator[Job]:
        return iter([*self.ended.values(), *self.running.values()])

    def get(self, number: int) -> Job | None:
        return self.running.get(number) or self.ended.get(number)

    def latest(self, key: JobKey) -> Job | None:
        """Returns the last job that had this name."""
        return self.get(self._latest.get(key, 0))

    def store(self, job: Job) -> None:
        """Adds or replaces a job, and drops the oldest ended one if there are too many."""
        before = self.get(job.number)
        if before and before.key != job.key:
            self._forget_name(before)
        if job.ended_boot_seconds is None:
            self.ended.pop(job.number, None)
            self.running[job.number] = job
        else:
            self.running.pop(job.number, None)
            self.ended[job.number] = job
        self._latest[job.key] = max(job.number, self._latest.get(job.key, 0))
        self._changed[job.number] = job
        self.next_number = max(self.next_number, job.number + 1)
        if len(self.ended) > MAX_ENDED_JOBS:
            oldest = self.ended.pop(next(iter(self.ended)))
            self._forget_name(oldest)
            self._changed.pop(oldest.number, None)

    def take_changes(self) -> tuple[Job, ...]:
        """Returns the jobs that have been stored since the last call."""
        changed, self._changed = self._changed, {}
        return tuple(changed.values())

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    def _forget_name(self, job: Job) -> None:
        if self._latest.get(job.key) == job.number:
            del self._latest[job.key]
