"""Tracks each job from its start to its end, and adds its GPU use and its faults to its record.

It does no I/O and reads no clock, so the totals depend only on what is passed in.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.snapshot import Snapshot
from exporter.health.state import Health, State
from exporter.jobs.cards import Cards
from exporter.jobs.faults import APPLICATION_XIDS, with_application_xids, with_faults
from exporter.jobs.holders import PROCESS, Holders, Presence, silent_sources, unknown_owner_gpus
from exporter.jobs.lag import hook_job_ids, survey_lag_seconds, with_late_answers, without_jobs
from exporter.jobs.lifetime import ended, seconds_since_end, with_presence
from exporter.jobs.readings import JobRecord
from exporter.jobs.state import Job, JobKey, Saved, ServedJobs
from exporter.jobs.table import JobTable
from exporter.owners.readings import AllocationsBySource

# An ended job keeps its series for this long, so that its last values are scraped.
SERVED_AFTER_END_SECONDS = 300
# If no source can say whether a job still runs, for example because its GPU cannot be read, it ends after this long.
UNCONFIRMED_SECONDS = 300


class LastReading(NamedTuple):
    """The last Snapshot that was applied, and the time at which it was applied."""

    snapshot: Snapshot
    applied_at: Moment


class Ledger:
    """Adds up each job's totals from Snapshots."""

    def __init__(self, saved: Saved, boot_id: str) -> None:
        self._boot_id = boot_id
        self.table = JobTable(saved.jobs)
        self._cards = Cards(self.table, saved.marks if saved.boot_id == boot_id else {})
        if saved.boot_id != boot_id:
            self._end_earlier_boot()
        self._last: LastReading | None = None
        self._unconfirmed_since: dict[int, float] = {}

    def update(self, snapshot: Snapshot, config: Config, now: Moment) -> None:
        """Adds a new reading, and any new faults, to the jobs. `now` must be later than the verdict on the reading.

        The previous reading is first applied again if more of its owners have become known since.
        """
        finished = self._just_finished(config, now)
        if self._last and (completed := with_late_answers(self._last.snapshot, snapshot)):
            self._last = LastReading(completed, self._last.applied_at)
            self._apply_reading(completed, finished, config, self._last.applied_at)
        if self._last is None or snapshot.taken_at.boot_seconds > self._last.snapshot.taken_at.boot_seconds:
            if self._last:
                self._cards.previous_reading_at = self._last.snapshot.taken_at.boot_seconds
            # Only the hook can say that a job has started again so soon after its Epilog.
            self._apply_reading(snapshot, finished - hook_job_ids(snapshot), config, now)
            self._last = LastReading(snapshot, now)
        if health := snapshot.find(Health):
            self._add_faults(health.state, now)

    def end_slurm_job(self, job_id: str, now: Moment) -> JobRecord | None:
        """Ends a Slurm job at its Epilog, and returns its record, or None if it has held no GPU in this boot."""
        job = self.table.latest(JobKey(job_id))
        if job is None or job.is_of_earlier_boot:
            return None
        if job.ended_boot_seconds is None:
            job = ended(job, now, now.boot_seconds)
        self.table.store(replace(job, was_ended_by_epilog=True))
        self._cards.stop_charging(job.number)
        return job.record

    def served(self, config: Config, now: Moment) -> ServedJobs:
        """Returns the jobs that have series: the running ones first, and then those that ended last."""
        running = [job for job in self.table.running.values() if not job.awaits_name]
        jobs = [*running, *self._recently_ended(now)]
        held_ratios = {key: ratio for key, ratio in self._cards.held_ratios.items() if key[0] in self.table.running}
        return ServedJobs(tuple(jobs[: config.owners.max_series]), held_ratios)

    def to_save(self, *, is_complete: bool) -> Saved:
        """Returns the state to save: all jobs if `is_complete`, or else those changed since the last call."""
        changed = self.table.take_changes()
        return Saved(self._boot_id, dict(self._cards.marks), tuple(self.table) if is_complete else changed)

    def _add_faults(self, state: State, now: Moment) -> None:
        xids = [count for count in state.event_counts if count.gpu and count.event in APPLICATION_XIDS]
        if not (state.open_findings or xids):
            return
        for job in [*self.table.running.values(), *self._recently_ended(now)]:
            if (updated := with_application_xids(with_faults(job, state), xids)) is not job:
                self.table.store(updated)

    def _recently_ended(self, now: Moment) -> Iterator[Job]:
        for job in reversed(self.table.ended.values()):
            if job.is_of_earlier_boot or seconds_since_end(job, now) > SERVED_AFTER_END_SECONDS:
                return
            yield job

    def _end_earlier_boot(self) -> None:
        """Ends each job that was saved before a reboot, at the time when it was last seen.

        These jobs get no series, because a power cut can lose the last saves and a counter must not fall.
        """
        for job in self.table:
            record = job.record
            if record.ended_seconds is None:
                ended_seconds = record.started_seconds + job.seen_boot_seconds - job.started_boot_seconds
                record = replace(record, ended_seconds=round(ended_seconds, 3))
            self.table.store(Job(job.number, record, job.faults, ended_boot_seconds=0, is_of_earlier_boot=True))

    def _apply_reading(self, snapshot: Snapshot, finished: set[str], config: Config, now: Moment) -> None:
        """Starts the jobs that are new in a reading, charges the cards, and ends the jobs that have gone.

        The Slurm jobs whose ids are in `finished` are ignored.
        """
        named_pods = {job.pod_uid: job.key for job in self.table.running.values() if job.pod_uid}
        holders = Holders(without_jobs(snapshot, finished), config, named_pods)
        if not (holders.jobs or self.table.running or self._cards.marks):
            return
        numbers: dict[JobKey, int] = {}
        for key, presence in holders.jobs.items():
            # A pod can also use a GPU that the kubelet did not give it. That use stays a separate job, named by uid.
            uid = "" if JobKey(pod=presence.pod_uid) in holders.jobs else presence.pod_uid
            job = self._job_for(key, uid, snapshot, config, now)
            numbers[key] = job.number
            self.table.store(job)
        present = {numbers[key]: presence for key, presence in holders.jobs.items()}
        silent = silent_sources(snapshot, config)
        unconfirmed = self._unconfirmed_gpus(snapshot, present, silent, config)
        self._cards.apply_reading(snapshot, holders, numbers, unconfirmed, config)
        for job in list(self.table.running.values()):
            self._update_job(job, present.get(job.number), unconfirmed[job.number], silent, config, now)

    def _unconfirmed_gpus(
        self, snapshot: Snapshot, present: dict[int, Presence], silent: set[str], config: Config
    ) -> dict[int, set[str]]:
        """Returns, for each running job, the GPUs that it may still have although this reading does not show it."""
        unknown_gpus = unknown_owner_gpus(snapshot, config)
        # An allocation of a partition cannot be matched to its GPU until that has been read once.
        never_read_gpus = {gpu.address for gpu in snapshot.gpus if gpu.partitions is None and gpu.reading is None}
        unconfirmed = {}
        for job in self.table.running.values():
            gpus = {gpu for gpu, span in job.spans.items() if span.until_boot_seconds is None}
            if job.number in present:
                gpus -= present[job.number].gpus
            if silent.isdisjoint(job.sources):
                gpus &= unknown_gpus if job.sources == (PROCESS,) else never_read_gpus
            unconfirmed[job.number] = gpus
        return unconfirmed

    def _just_finished(self, config: Config, now: Moment) -> set[str]:
        """Returns the ids of the Slurm jobs whose Epilog is so recent that a survey may still list them."""
        finished = set()
        for job in self._recently_ended(now):
            if seconds_since_end(job, now) > survey_lag_seconds(config):
                break
            if job.was_ended_by_epilog:
                finished.add(job.record.slurm_job)
        return finished

    def _job_for(self, key: JobKey, pod_uid: str, snapshot: Snapshot, config: Config, now: Moment) -> Job:
        """Returns the job with this name. It continues a running or recently ended job, or else creates one."""
        job = self.table.latest(key)
        if job and job.ended_boot_seconds is None:
            return job
        # A Slurm id and a uid always name the same job, but another pod can take a pod's name.
        can_continue = job and (not key.namespace or seconds_since_end(job, now) <= SERVED_AFTER_END_SECONDS)
        if job and can_continue and not job.is_of_earlier_boot:
            record = replace(job.record, ended_seconds=None)
            return replace(job, record=record, ended_boot_seconds=None, was_ended_by_epilog=False)
        unnamed = self.table.latest(JobKey(pod=pod_uid))
        if unnamed and unnamed.awaits_name:
            record = replace(unnamed.record, namespace=key.namespace, pod=key.pod)
            return replace(unnamed, record=record, awaits_name=False)
        record = JobRecord(key.slurm_job, key.namespace, key.pod, started_seconds=round(now.wall_seconds, 3))
        kubelet = (snapshot.find(AllocationsBySource) or AllocationsBySource()).get("kubelet")
        may_be_named = kubelet.answered if kubelet else bool(config.owners.kubelet_socket)
        awaits_name = key.is_unnamed_pod and may_be_named
        return Job(self.table.next_number, record, started_boot_seconds=now.boot_seconds, awaits_name=awaits_name)

    def _update_job(
        self,
        job: Job,
        presence: Presence | None,
        unconfirmed_gpus: set[str],
        silent: set[str],
        config: Config,
        now: Moment,
    ) -> None:
        """Records what this reading saw of a running job, or ends the job if it has gone."""
        if not unconfirmed_gpus:
            self._unconfirmed_since.pop(job.number, None)
        elif now.boot_seconds - self._unconfirmed_since.setdefault(job.number, now.boot_seconds) > UNCONFIRMED_SECONDS:
            unconfirmed_gpus = set()
        if presence:
            job = with_presence(job, presence, unconfirmed_gpus, silent, now)
            if job.awaits_name and now.boot_seconds - job.started_boot_seconds > survey_lag_seconds(config):
                job = replace(job, awaits_name=False)
            self.table.store(job)
        elif not unconfirmed_gpus:
            self._unconfirmed_since.pop(job.number, None)
            is_gap = self._cards.is_gap(job.seen_boot_seconds, now.boot_seconds, config)
            self.table.store(ended(job, now, job.seen_boot_seconds if is_gap else now.boot_seconds))
