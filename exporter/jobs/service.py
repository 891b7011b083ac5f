"""Runs the job accounting in the daemon: gives the ledger each reading, and saves the jobs to disk."""

import asyncio
import logging
import time
from functools import partial

from msgspec.structs import replace

from exporter.base.clock import current_moment
from exporter.base.sysfs import optional_text
from exporter.base.waiting import in_thread
from exporter.config import Config
from exporter.core.snapshot import Snapshot
from exporter.health.service import Role
from exporter.health.state_file import state_folder
from exporter.jobs.journal import Journal
from exporter.jobs.ledger import Ledger
from exporter.jobs.readings import JobRecord
from exporter.jobs.state import Saved, ServedJobs

SAVE_WAIT_SECONDS = 0.1
CLOSE_WAIT_SECONDS = 1
RETRY_SECONDS = 30

log = logging.getLogger(__name__)


class JobService:
    """Keeps the totals of this node's jobs. An error here is logged, and never affects the verdict.

    Only the daemon reads and writes the file. Other commands take a single reading, which is too few for totals.
    """

    def __init__(self, config: Config, role: Role, *, simulated: bool) -> None:
        self.served = ServedJobs()
        self._is_counting = role != "command"
        self._journal = Journal(state_folder(config.health)) if role == "daemon" and not simulated else None
        self._saving: asyncio.Future[None] | None = None
        self._is_disk_slow = self._has_failed = False
        self._retry_at: float | None = None  # while the last save has failed
        boot_id = optional_text(f"{config.sampling.procfs}/sys/kernel/random/boot_id")
        self._ledger = Ledger(self._load(), boot_id)

    def records(self) -> list[JobRecord]:
        """Returns the last 1,000 ended jobs and the running ones, oldest first, always with their users' names."""
        return [job.record for job in sorted(self._ledger.table, key=lambda job: job.number)]

    def end_slurm_job(self, job_id: str) -> JobRecord | None:
        """Ends a Slurm job now, and returns its final record, or None if it held no GPU here."""
        record = self._ledger.end_slurm_job(job_id, current_moment())
        self._start_saving()
        return record

    def with_totals(self, snapshot: Snapshot, config: Config) -> Snapshot:
        """Adds a Snapshot to the jobs' totals, starts to save them, and returns the Snapshot with the new totals."""
        if not self._is_counting:
            return snapshot
        now = current_moment()
        try:
            self._ledger.update(snapshot, config, now)
        except Exception as error:  # noqa: BLE001 - a fault in the accounting must not stop the readings
            if not self._has_failed:
                log.error("the jobs' totals could not be updated", extra={"error": repr(error)})
            self._has_failed = True
        self.served = self._ledger.served(config, now)
        self._start_saving()
        others = [record for record in snapshot.records if not isinstance(record, ServedJobs)]
        return replace(snapshot, records=(*others, self.served))

    async def wait_until_saved(self) -> None:
        """Waits briefly for the current save, so that `/metrics` does not show a total that a crash would lose."""
        if self._saving and not self._is_disk_slow:
            _, unfinished = await asyncio.wait([self._saving], timeout=SAVE_WAIT_SECONDS)
            self._is_disk_slow = bool(unfinished)

    async def close(self) -> None:
        if self._retry_at is not None:
            self._retry_at = 0
        self._start_saving()
        give_up_at = time.monotonic() + CLOSE_WAIT_SECONDS
        while self._saving and time.monotonic() < give_up_at:
            await asyncio.wait([self._saving], timeout=give_up_at - time.monotonic())

    def _load(self) -> Saved:
        if self._journal is None:
            return Saved()
        try:
            return self._journal.load()
        except OSError as error:
            log.warning("the saved jobs cannot be read", extra={"path": str(self._journal.path), "error": str(error)})
            return Saved()

    def _start_saving(self) -> None:
        """Starts to save the changed jobs on a thread, since a disk can hang. It does nothing during another save."""
        if self._journal is None or self._saving:
            return
        is_due = self._ledger.table.has_changes if self._retry_at is None else time.monotonic() >= self._retry_at
        if not is_due:
            return
        saved = self._ledger.to_save(is_complete=self._journal.needs_all_jobs or self._retry_at is not None)
        try:
            self._saving = in_thread(partial(self._journal.write, saved))
        except RuntimeError as error:
            self._record_failed_save(error)
        else:
            self._saving.add_done_callback(self._finish_saving)

    def _finish_saving(self, saving: asyncio.Future[None]) -> None:
        self._saving, self._is_disk_slow = None, False
        if error := saving.exception():
            self._record_failed_save(error)
        else:
            self._retry_at = None
            self._start_saving()

    def _record_failed_save(self, error: BaseException) -> None:
        if self._retry_at is None:
            log.warning("the jobs' totals cannot be saved, so a restart would lose them", extra={"error": str(error)})
        self._retry_at = time.monotonic() + RETRY_SECONDS
