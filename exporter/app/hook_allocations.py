"""Keeps the allocations that the Slurm hook reports, in memory and in a file that lasts until the next boot."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import DecodeError, Struct, json

from exporter.app.logs import log
from exporter.base.files import read_small, replace_file
from exporter.base.records import SourceError
from exporter.base.sysfs import optional_text
from exporter.base.waiting import in_thread
from exporter.config import Config
from exporter.core.survey import Records
from exporter.health.service import Role
from exporter.health.state_file import PRIVATE, state_folder
from exporter.owners.hook_jobs import MAX_JOBS, HookJob, after_look, allocations_of, with_hook
from exporter.owners.readings import AllocationsBySource
from exporter.owners.source.slurm_cgroups import running_jobs

FILE_NAME = "slurm-allocations.json"
CLOSE_SECONDS = 2


class SavedJobs(Struct):
    """The saved allocations, with the id of the boot in which they were made."""

    boot_id: str
    jobs: list[HookJob]


class HookAllocations:
    """Tracks the GPUs that the Slurm hook has reported for each job.

    It has no timer and no worker: background threads list Slurm's cgroups and write the file. Only the daemon writes
    the file. A command reads it if it has permission, so that its cuFFT probe avoids these GPUs too.
    """

    def __init__(self, config: Config, role: Role, *, simulated: bool) -> None:
        self._boot_id = optional_text(f"{config.sampling.procfs}/sys/kernel/random/boot_id")
        path = state_folder(config.health) / FILE_NAME
        self._path = path if role == "daemon" and not simulated else None
        self._jobs = {} if simulated or role == "collector" else _load(path, self._boot_id)
        self._saved = self._jobs
        self._allocations = allocations_of(self._jobs.values())
        self._looked_at = -math.inf
        self._looking: asyncio.Task[None] | None = None
        self._saving: asyncio.Task[None] | None = None
        self._save_problem = ""

    def job_ids(self) -> set[str]:
        """Returns the jobs that hold a GPU now."""
        return {allocation.owner.slurm_job for allocation in self._allocations.held}

    def add(self, job: HookJob) -> None:
        """Adds a job, or replaces it if it was requeued. At the limit it drops a vanished job, or else the oldest."""
        jobs = self._without(job.owner.slurm_job)
        if len(jobs) >= MAX_JOBS:
            del jobs[min(jobs, key=lambda job_id: jobs[job_id].gone_since is None)]
        self._set(jobs | {job.owner.slurm_job: job})

    def remove(self, job_id: str) -> None:
        self._set(self._without(job_id))

    def added_to(self, records: Records) -> Records:
        """Returns the surveys' records with these allocations among the others."""
        if not self._allocations.held:
            return records
        surveyed = next((record for record in records if isinstance(record, AllocationsBySource)), None)
        others = [record for record in records if record is not surveyed]
        return with_hook(surveyed or AllocationsBySource(), self._allocations), *others

    def look_if_due(self, config: Config) -> None:
        """Starts to compare the jobs with Slurm's cgroups, once in `owners.interval`.

        It looks at every call while a new job's cgroup has not been seen, since a short job could otherwise be missed.
        """
        now, interval = time.monotonic(), config.owners.interval
        has_new_job = any(not job.has_had_cgroup and now - job.started_at < interval for job in self._jobs.values())
        is_due = has_new_job or (self._jobs and now - self._looked_at >= interval)
        if is_due and (self._looking is None or self._looking.done()):
            self._looked_at = now
            self._looking = asyncio.create_task(self._look(config))

    async def close(self) -> None:
        if self._looking:
            self._looking.cancel()
        if self._saving:
            await asyncio.wait([self._saving], timeout=CLOSE_SECONDS)

    def _without(self, job_id: str) -> dict[str, HookJob]:
        return {other: job for other, job in self._jobs.items() if other != job_id}

    def _set(self, jobs: dict[str, HookJob]) -> None:
        self._jobs, self._allocations = jobs, allocations_of(jobs.values())
        if self._path and jobs != self._saved and (self._saving is None or self._saving.done()):
            self._saving = asyncio.create_task(self._save(self._path))

    async def _look(self, config: Config) -> None:
        before = self._jobs
        try:
            with_cgroup = await in_thread(partial(running_jobs, config.sampling.sysfs, config.sampling.procfs))
        except SourceError:
            with_cgroup = None
        except (OSError, RuntimeError):
            return  # A cgroup vanished while it was listed, or no thread could be started. The next look decides.
        jobs = {}
        for job_id, job in self._jobs.items():
            # The list says nothing of a job that started while it was made.
            updated = after_look(job, with_cgroup, time.monotonic()) if before.get(job_id) is job else job
            if updated:
                jobs[job_id] = updated
        self._set(jobs)

    async def _save(self, path: Path) -> None:
        """Writes until the file is up to date. After a failure, the next change or look tries again."""
        while (jobs := self._jobs) != self._saved:
            try:
                await in_thread(partial(_write, path, SavedJobs(self._boot_id, list(jobs.values()))))
            except (OSError, RuntimeError) as error:
                if self._save_problem != type(error).__name__:
                    log.warning(
                        "cannot save Slurm's allocations, so a restart would lose them",
                        file=str(path),
                        error=str(error),
                    )
                self._save_problem = type(error).__name__
                return
            self._saved, self._save_problem = jobs, ""


def _load(path: Path, boot_id: str) -> dict[str, HookJob]:
    """Returns the jobs that were saved in this boot, or none if the file is missing, unreadable or damaged."""
    with suppress(SourceError, DecodeError, UnicodeError, RecursionError):
        saved = json.decode(read_small(path), type=SavedJobs)
        if saved.boot_id == boot_id:
            return {job.owner.slurm_job: job for job in saved.jobs[-MAX_JOBS:]}
    return {}


def _write(path: Path, saved: SavedJobs) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    replace_file(path, json.encode(saved), mode=PRIVATE)
