"""Charges each card's use to the jobs that hold it.

The time from one reading of a card to the next is charged to the jobs that held it at the first. If readings were
missed in between, only those that held it at both are charged.
"""

import math
from collections.abc import Mapping, Set

from msgspec.structs import replace

from exporter.config import Config
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.jobs.holders import Holders
from exporter.jobs.meters import EnergySource, energy_between, meters_of, shared_energy_sources, throttled_between
from exporter.jobs.shares import card_shares, mean_share
from exporter.jobs.state import CardMark, JobKey, Share
from exporter.jobs.table import JobTable

# Two readings in a row that are closer than this have no gap between them, however short the idle interval is.
SHORTEST_GAP_SECONDS = 5


class Cards:
    """Adds each card's use to its jobs' totals. A card's "mark" is the last reading that has been charged."""

    def __init__(self, table: JobTable, marks: Mapping[str, CardMark]) -> None:
        self._table = table
        self.marks = dict(marks)
        self.held_ratios: dict[tuple[int, str], float] = {}  # at the last reading, by the job's number and the GPU
        # A card whose mark is older than this has missed a reading. After a restart, that is every card.
        self.previous_reading_at = math.inf

    def apply_reading(
        self,
        snapshot: Snapshot,
        holders: Holders,
        numbers: Mapping[JobKey, int],
        unconfirmed: Mapping[int, Set[str]],
        config: Config,
    ) -> None:
        """Charges every card up to this reading.

        `numbers` has the number of each job in `holders`. `unconfirmed` has the GPUs that each job may have left.
        """
        self.held_ratios = {}
        energy_sources = shared_energy_sources(snapshot.gpus)
        for gpu in snapshot.gpus:
            source = energy_sources.get(gpu.address)
            shares = {}
            if gpu.address in holders.devices:
                by_key = card_shares(gpu, holders.devices[gpu.address], source.ratio if source else 1)
                shares = {numbers[key]: share for key, share in by_key.items()}
            marked = self.marks[gpu.address].shares if gpu.address in self.marks else {}
            is_unconfirmed = any(gpu.address in unconfirmed.get(number, ()) for number in marked)
            if is_unconfirmed and shares.keys() <= marked.keys():
                # The mark stays until the job is seen again, is known to have left, or another job comes.
                shares = marked
            elif marked or shares:
                self._move_mark(gpu, source, shares, snapshot.taken_at.boot_seconds, config)
            for number, share in shares.items():
                self.held_ratios[number, gpu.address] = share.held_ratio

    def stop_charging(self, job_number: int) -> None:
        """Takes a job off every card, so that it is not charged for the time since the last reading."""
        for gpu, mark in list(self.marks.items()):
            shares = {number: share for number, share in mark.shares.items() if number != job_number}
            if shares:
                self.marks[gpu] = replace(mark, shares=shares)
            else:
                del self.marks[gpu]

    def _move_mark(
        self,
        gpu: GpuStatus,
        source: EnergySource | None,
        shares: dict[int, Share],
        at_boot_seconds: float,
        config: Config,
    ) -> None:
        """Charges a card's use since its mark, and moves the mark to this reading, unless the card was not read."""
        if gpu.reading is None:
            return
        mark = self.marks.pop(gpu.address, None)
        marked = mark.shares if mark else {}
        meters = meters_of(gpu.reading, source.reading if source else gpu.reading, mark.meters if mark else None)
        new_mark = CardMark(at_boot_seconds, meters, shares)
        if mark:
            self._charge_since(mark, new_mark, config)
            if meters.energy_joules is None and shares.keys() == marked.keys():
                # The counter is missing from this reading, so the next one that has it covers both intervals.
                new_mark = replace(new_mark, meters=replace(meters, energy_joules=mark.meters.energy_joules))
        # A new job is charged for zero seconds, so that each total that can be measured starts at 0 and not at None.
        self._charge({number: shares[number] for number in shares.keys() - marked.keys()}, new_mark, new_mark)
        if shares:
            self.marks[gpu.address] = new_mark

    def _charge_since(self, mark: CardMark, new_mark: CardMark, config: Config) -> None:
        """Charges the time between two marks to the jobs of the first mark.

        If readings were missed in between, only the jobs that are in both marks are charged.
        """
        is_gap = self.is_gap(mark.at_boot_seconds, new_mark.at_boot_seconds, config)
        shares = mark.shares
        if is_gap or shares.keys() == new_mark.shares.keys():
            at_both_ends = shares.keys() & new_mark.shares.keys()
            shares = {number: mean_share(shares[number], new_mark.shares[number]) for number in at_both_ends}
        self._charge(shares, mark, new_mark)

    def is_gap(self, from_boot_seconds: float, to_boot_seconds: float, config: Config) -> bool:
        """Returns True if a reading failed between these times, or they are too far apart to be consecutive."""
        longest_seconds = max(2 * config.sampling.idle_interval, SHORTEST_GAP_SECONDS) + config.sampling.deadline
        return from_boot_seconds < self.previous_reading_at or to_boot_seconds - from_boot_seconds > longest_seconds

    def _charge(self, shares: dict[int, Share], first: CardMark, second: CardMark) -> None:
        """Adds to each job its share of a card's use between two readings."""
        if not shares:
            return
        seconds = max(second.at_boot_seconds - first.at_boot_seconds, 0)
        joules = energy_between(first.meters, second.meters, seconds)
        throttled_seconds = throttled_between(first.meters, second.meters, seconds)
        for number, share in shares.items():
            if job := self._table.running.get(number):
                record = replace(
                    job.record,
                    gpu_seconds=job.record.gpu_seconds + seconds * share.held_ratio,
                    busy_seconds=_plus(job.record.busy_seconds, share.busy_ratio, seconds),
                    energy_joules=_plus(job.record.energy_joules, joules, share.energy_ratio),
                    throttled_seconds=_plus(job.record.throttled_seconds, throttled_seconds, share.held_ratio),
                )
                self._table.store(replace(job, record=record))


def _plus(total: float | None, amount: float | None, factor: float) -> float | None:
    """Returns the total plus `amount * factor`. The total stays None until an amount has been measured."""
    if amount is None:
        return total
    return (total or 0) + amount * factor
