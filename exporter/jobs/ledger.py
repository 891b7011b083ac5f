"""The accounting. It does no I/O and reads no clock, so the totals depend only on what is passed in.

The time from one reading of a card to the next is charged to the jobs that held it at the first. If readings were
missed in between, only those that held it at both are charged.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.health.state import Health, State
from exporter.jobs.faults import APPLICATION_XIDS, with_application_xids, with_faults
from exporter.jobs.holders import PROCESS, Holders, Presence, silent_sources, unknown_owner_gpus
from exporter.jobs.lag import hook_job_ids, survey_lag_seconds, with_late_answers, without_jobs
from exporter.jobs.lifetime import ended, seconds_since_end, with_presence
from exporter.jobs.meters import EnergySource, energy_between, meters_of, shared_energy_sources, throttled_between
from exporter.jobs.readings import JobRecord
from exporter.jobs.shares import card_shares, mean_share
from exporter.jobs.state import CardMark, Job, JobKey, Saved, ServedJobs, Share
from exporter.jobs.table import JobTable
from exporter.owners.readings import AllocationsBySource

# An ended job keeps its series for this long, so that its last values are scraped.
SERVED_AFTER_END_SECONDS = 300
# A job that no source can confirm or deny, as on a GPU that cannot be read, ends after this long.
UNCONFIRMED_SECONDS = 300
# Two readings in a row that are closer than this have no gap between them, however short the idle interval is.
SHORTEST_GAP_SECONDS = 5


class Ledger:
    """Adds up each job's totals from Snapshots."""

    def __init__(self, saved: Saved, boot_id: str) -> None:
        self._boot_id = boot_id
        self._marks = dict(saved.marks)
        self.table = JobTable(saved.jobs)
        if saved.boot_id != boot_id:
            self._end_earlier_boot()
        self._last: tuple[Snapshot, Moment] | None = None
        # A card whose mark is older than this has missed a reading. At first, every saved mark has.
        self._previous_reading_at = math.inf
        self._unconfirmed_since: dict[int, float] = {}
        self._held_ratios: dict[tuple[int, str], float] = {}

    def update(self, snapshot: Snapshot, config: Config, now: Moment) -> None:
        """Charges a new reading, and adds new faults to the jobs. `now` is after the reading was judged."""
        finished = self._just_finished(config, now)
        if self._last and (completed := with_late_answers(self._last[0], snapshot)):
            self._last = completed, self._last[1]
            self._apply_reading(completed, finished, config, self._last[1])
        if self._last is None or snapshot.taken_at.boot_seconds > self._last[0].taken_at.boot_seconds:
            if self._last:
                self._previous_reading_at = self._last[0].taken_at.boot_seconds
            # Only the hook can say that a job has started again so soon after its Epilog.
            self._apply_reading(snapshot, finished - hook_job_ids(snapshot), config, now)
            self._last = snapshot, now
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
        for gpu, mark in self._marks.items():
            shares = {number: share for number, share in mark.shares.items() if number != job.number}
            self._marks[gpu] = replace(mark, shares=shares)
        return job.record

    def served(self, config: Config, now: Moment) -> ServedJobs:
        """Returns the jobs that have series: the running ones first, and then those that ended last."""
        running = [job for job in self.table.running.values() if not job.awaits_name]
        jobs = [*running, *self._recently_ended(now)]
        held_ratios = {key: ratio for key, ratio in self._held_ratios.items() if key[0] in self.table.running}
        return ServedJobs(tuple(jobs[: config.owners.max_series]), held_ratios)

    def to_save(self, *, is_complete: bool) -> Saved:
        """Returns all jobs, or else those that have changed since the last call."""
        changed = self.table.take_changes()
        return Saved(self._boot_id, dict(self._marks), tuple(self.table) if is_complete else changed)

    def _add_faults(self, state: State, now: Moment) -> None:
        findings = state.open_findings
        xids = [count for count in state.event_counts if count.gpu and count.event in APPLICATION_XIDS]
        if not (findings or xids):
            return
        for job in [*self.table.running.values(), *self._recently_ended(now)]:
            if (updated := with_application_xids(with_faults(job, findings), xids)) is not job:
                self.table.store(updated)

    def _recently_ended(self, now: Moment) -> Iterator[Job]:
        for job in reversed(self.table.ended.values()):
            if job.is_of_earlier_boot or seconds_since_end(job, now) > SERVED_AFTER_END_SECONDS:
                return
            yield job

    def _end_earlier_boot(self) -> None:
        """Ends each job when it was last seen. None gets series again, since a power cut can lose the last saves."""
        self._marks = {}
        for job in self.table:
            record = job.record
            if record.ended_seconds is None:
                ended_seconds = record.started_seconds + job.seen_boot_seconds - job.started_boot_seconds
                record = replace(record, ended_seconds=round(ended_seconds, 3))
            self.table.store(Job(job.number, record, job.faults, ended_boot_seconds=0, is_of_earlier_boot=True))

    def _apply_reading(self, snapshot: Snapshot, finished: set[str], config: Config, now: Moment) -> None:
        named_pods = {job.pod_uid: job.key for job in self.table.running.values() if job.pod_uid}
        holders = Holders(without_jobs(snapshot, finished), config, named_pods)
        if not (holders.jobs or self.table.running or self._marks):
            return
        unknown_gpus, silent = unknown_owner_gpus(snapshot, config), silent_sources(snapshot, config)
        # An allocation of a partition cannot be matched to its GPU until that has been read once.
        never_read_gpus = {gpu.address for gpu in snapshot.gpus if gpu.partitions is None and gpu.reading is None}
        present = {}
        for key, presence in holders.jobs.items():
            # A pod's uid can also be in use for a GPU that the kubelet did not give it, and then stays a name.
            uid = "" if JobKey(pod=presence.pod_uid) in holders.jobs else presence.pod_uid
            job = self._job_for(key, uid, snapshot, config, now)
            present[job.number] = presence
            self.table.store(job)

        # The GPUs that each job held, and that it can be neither seen on nor known to have left.
        unconfirmed: dict[int, set[str]] = {}
        for job in self.table.running.values():
            gpus = {gpu for gpu, span in job.spans.items() if span.until_boot_seconds is None}
            if job.number in present:
                gpus -= present[job.number].gpus
            if silent.isdisjoint(job.sources):
                gpus &= unknown_gpus if job.sources == (PROCESS,) else never_read_gpus
            unconfirmed[job.number] = gpus

        self._held_ratios = {}
        energy_sources = shared_energy_sources(snapshot.gpus)
        numbers = {self.table.running[number].key: number for number in present}
        for gpu in snapshot.gpus:
            source = energy_sources.get(gpu.address)
            shares = {}
            if gpu.address in holders.devices:
                by_key = card_shares(gpu, holders.devices[gpu.address], source.ratio if source else 1)
                shares = {numbers[key]: share for key, share in by_key.items()}
            self._apply_card(gpu, source, shares, unconfirmed, snapshot.taken_at.boot_seconds, config)

        for job in list(self.table.running.values()):
            self._update_job(job, present.get(job.number), unconfirmed[job.number], silent, config, now)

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
        """Returns the running job of this name: the one that already runs, one that has come back, or a new one."""
        job = self.table.latest(key)
        if job and job.ended_boot_seconds is None:
            return job
        # A Slurm id and a uid name one job for good, but another pod can take a pod's name.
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

    def _apply_card(
        self,
        gpu: GpuStatus,
        source: EnergySource | None,
        shares: dict[int, Share],
        unconfirmed: dict[int, set[str]],
        at_boot_seconds: float,
        config: Config,
    ) -> None:
        """Charges a card's use since its mark, and moves the mark to this reading.

        The mark stays while the card cannot be read, or while one of its jobs is unconfirmed and no other has come.
        """
        mark = self._marks.get(gpu.address)
        marked = mark.shares if mark else {}
        is_unconfirmed = any(gpu.address in unconfirmed.get(number, ()) for number in marked)
        must_wait = is_unconfirmed and shares.keys() <= marked.keys()
        for number, share in (marked if must_wait else shares).items():
            self._held_ratios[number, gpu.address] = share.held_ratio
        if gpu.reading is None or must_wait or not (mark or shares):
            return
        meters = meters_of(gpu.reading, source.reading if source else gpu.reading, mark.meters if mark else None)
        new_mark = CardMark(at_boot_seconds, meters, shares)
        if mark:
            self._charge_since(mark, new_mark, config)
            if meters.energy_joules is None and shares.keys() == marked.keys():
                # The counter is missing from this reading, so the next one that has it covers both intervals.
                new_mark = replace(new_mark, meters=replace(meters, energy_joules=mark.meters.energy_joules))
        # A newcomer is charged for no time, so that each total that can be measured begins at 0.
        self._charge({number: shares[number] for number in shares.keys() - marked.keys()}, new_mark, new_mark)
        if shares:
            self._marks[gpu.address] = new_mark
        else:
            del self._marks[gpu.address]

    def _charge_since(self, mark: CardMark, new_mark: CardMark, config: Config) -> None:
        is_gap = self._is_gap(mark.at_boot_seconds, new_mark.at_boot_seconds, config)
        shares = mark.shares
        if is_gap or shares.keys() == new_mark.shares.keys():
            at_both_ends = shares.keys() & new_mark.shares.keys()
            shares = {number: mean_share(shares[number], new_mark.shares[number]) for number in at_both_ends}
        self._charge(shares, mark, new_mark)

    def _is_gap(self, from_boot_seconds: float, to_boot_seconds: float, config: Config) -> bool:
        """Returns True if a reading was missed between these times, or one should have been made."""
        longest_seconds = max(2 * config.sampling.idle_interval, SHORTEST_GAP_SECONDS) + config.sampling.deadline
        return from_boot_seconds < self._previous_reading_at or to_boot_seconds - from_boot_seconds > longest_seconds

    def _charge(self, shares: dict[int, Share], first: CardMark, second: CardMark) -> None:
        """Adds to each job its share of a card's use between two readings."""
        if not shares:
            return
        seconds = max(second.at_boot_seconds - first.at_boot_seconds, 0)
        joules = energy_between(first.meters, second.meters, seconds)
        throttled_seconds = throttled_between(first.meters, second.meters, seconds)
        for number, share in shares.items():
            if job := self.table.running.get(number):
                record = replace(
                    job.record,
                    gpu_seconds=job.record.gpu_seconds + seconds * share.held_ratio,
                    busy_seconds=_plus(job.record.busy_seconds, share.busy_ratio, seconds),
                    energy_joules=_plus(job.record.energy_joules, joules, share.energy_ratio),
                    throttled_seconds=_plus(job.record.throttled_seconds, throttled_seconds, share.held_ratio),
                )
                self.table.store(replace(job, record=record))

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
            is_gap = self._is_gap(job.seen_boot_seconds, now.boot_seconds, config)
            self.table.store(ended(job, now, job.seen_boot_seconds if is_gap else now.boot_seconds))


def _plus(total: float | None, amount: float | None, factor: float) -> float | None:
    """Returns the total with an amount added. It stays None until something has been measured."""
    if amount is None:
        return total
    return (total or 0) + amount * factor
