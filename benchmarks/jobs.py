"""Runs 100,000 short jobs through the accounting. Exits with 1 if anything keeps growing.

The accounting, its file and its collector are the daemon's own. The readings and the clock are simulated.
"""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from exporter.app.rendering import Renderer
from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.gpu import Gpu, Identity
from exporter.core.report import Report
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.jobs.collector import JobCollector
from exporter.jobs.journal import Journal
from exporter.jobs.ledger import Ledger
from exporter.jobs.state import Saved
from exporter.owners.readings import HOOK, Allocation, Allocations, AllocationsBySource, Owner

GPUS = [f"0000:{bus:02x}:00.0" for bus in range(1, 9)]
JOB_SECONDS, BETWEEN_JOBS_SECONDS = 2, 0.25
WATTS = 500
FIRST_JOB_ID = 1_000_000
PARTS = 10
MOST_GROWTH_MIB = 4
MOST_FILE_GROWTH = 1.1
MIB = 1 << 20


class Footprint(NamedTuple):
    """What the jobs take up after one part of the run. The file's size is the largest during that part."""

    series: int
    memory_mib: float
    file_mib: float


class Accounting:
    """Does what the daemon does for each reading, Prolog and Epilog, on a node with one job on each GPU at a time."""

    def __init__(self, folder, boot_id, now):
        self.journal = Journal(folder)
        self.ledger = Ledger(Saved(), boot_id)
        self.largest_file_bytes = 0
        self._config = Config()
        self._renderer = Renderer([JobCollector])
        self._now = now
        self._next_id = FIRST_JOB_ID

    def run_jobs(self, count):
        for first in range(0, count, len(GPUS)):
            held = []
            for gpu in GPUS[: count - first]:
                held.append(Allocation(gpu, Owner("prolog", "ann", str(self._next_id), account="physics")))
                self._next_id += 1
            self._read(held, BETWEEN_JOBS_SECONDS)
            self._read(held, JOB_SECONDS)
            for allocation in held:
                record = self.ledger.end_slurm_job(allocation.owner.slurm_job, self._now)
                assert math.isclose(record.energy_joules, WATTS * JOB_SECONDS), record
                self._save()

    def footprint(self):
        snapshot = Snapshot(self._now, records=(self.ledger.served(self._config, self._now),))
        page = self._renderer.render(Report(snapshot, self._config, (), self._now))
        series = sum(line.startswith(b"gpunode_job_") for line in page.splitlines())
        return Footprint(series, psutil.Process().memory_info().rss / MIB, self.largest_file_bytes / MIB)

    def _read(self, held, seconds_later):
        self._now = self._now.at(self._now.boot_seconds + seconds_later)
        reading = Gpu(
            Identity(),
            utilization_ratio={"compute": 0.9},
            energy_joules_total=WATTS * self._now.boot_seconds,
            throttle_seconds_total={"thermal": 0},
        )
        gpus = tuple(GpuStatus(gpu, "nvidia", reading.identity, reading=reading, partitions=()) for gpu in GPUS)
        records = (AllocationsBySource({HOOK: Allocations(tuple(held))}),)
        self.ledger.update(Snapshot(self._now, gpus, records=records), self._config, self._now)
        self.ledger.served(self._config, self._now)
        self._save()

    def _save(self):
        self.journal.write(self.ledger.to_save(is_complete=self.journal.needs_all_jobs))
        self.largest_file_bytes = max(self.largest_file_bytes, self.journal.path.stat().st_size)


def stays_bounded(folder, jobs):
    """Prints the footprint after each tenth of the jobs, and returns True if the last is no larger than the first."""
    accounting, footprints = Accounting(folder, "boot", Moment(time.time(), 1000)), []
    started = time.process_time()
    for part in range(1, PARTS + 1):
        accounting.largest_file_bytes = 0
        accounting.run_jobs(jobs // PARTS)
        footprints.append(accounting.footprint())
        series, memory_mib, file_mib = footprints[-1]
        done = part * (jobs // PARTS)
        print(f"After {done:,} jobs: {series:,} series, RSS {memory_mib:.1f} MiB, file {file_mib:.1f} MiB", flush=True)
    print(f"CPU for each job: {(time.process_time() - started) / done * 1000:.2f} ms")
    first, last = footprints[0], footprints[-1]
    return (
        last.series <= first.series
        and last.memory_mib <= first.memory_mib + MOST_GROWTH_MIB
        and last.file_mib <= first.file_mib * MOST_FILE_GROWTH
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="benchmarks/run jobs", description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000, help="at least 20,000 (default %(default)s)")
    options = parser.parse_args()
    if options.jobs < 20_000:
        parser.error("--jobs must be at least 20,000, so that the first tenth fills the records")
    with tempfile.TemporaryDirectory() as scratch:
        is_bounded = stays_bounded(Path(scratch, "state"), options.jobs)
    sys.exit(not is_bounded)
