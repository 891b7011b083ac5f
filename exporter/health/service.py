"""Connects the tracker to the clock, the kernel log, the state file and the evidence."""

import asyncio
import select
import time
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from exporter.base.clock import current_moment
from exporter.base.sysfs import optional_text
from exporter.base.waiting import in_thread
from exporter.config import Config
from exporter.core.gpu import XidsSeen
from exporter.core.snapshot import Snapshot
from exporter.health.evidence import EvidenceRecorder
from exporter.health.evidence_files import EvidenceFiles
from exporter.health.kernel_log import KernelLog
from exporter.health.state import Finding, Health, State, Unread
from exporter.health.state_file import EMPTY, StateFile, state_folder
from exporter.health.totals import without_times
from exporter.health.tracker import Tracker

SAVE_WAIT_SECONDS = 0.4
COMMAND_WAIT_SECONDS = 10
# Values that change with every reading are saved this often, and whenever anything else is saved.
ROUTINE_SAVE_SECONDS = 300
# A log that is busy with other messages is read at most this often.
LOG_GAP_SECONDS = 0.2
# In a storm, the log is read for this long and then left for as long, so that the server has time for scrapes.
STORM_TURN_SECONDS = 0.03
# Only the daemon writes the state file. A command takes one reading, so it cannot wait for another to confirm a fault.
Role = Literal["daemon", "collector", "command"]


class HealthService:
    """Runs the tracker, and saves its state before anything new is reported. It never waits long for the disk.

    `on_event` is called for each event that arrives between readings: a kernel line, or an Xid from NVML.
    """

    def __init__(
        self,
        config: Config,
        role: Role,
        on_event: Callable[[], None],
        *,
        simulated: bool,
        render_metrics: Callable[[Snapshot], str] | None = None,
    ) -> None:
        self._on_event = on_event
        settings = config.health
        folder = None if simulated else state_folder(settings)
        file = StateFile(folder) if folder else None
        self.saved = file.load(read_only=role != "daemon") if file else EMPTY
        if role == "collector":
            # An embedded collector would never learn of the daemon's `resume`, so it ignores a saved pause.
            self.saved = replace(self.saved, paused_until_seconds=0, paused_until_boot_seconds=None)
        self._unread_state = (Unread(file.why_unread),) if file and file.why_unread else ()
        self._file = file if role == "daemon" else None
        self.evidence: EvidenceRecorder | None = None
        if role == "daemon" and render_metrics:
            self.evidence = EvidenceRecorder(EvidenceFiles(folder / "evidence" if folder else None), render_metrics)
        self._keeps_no_state = role == "collector"
        self._log = KernelLog(settings.kernel_log) if settings.read_kernel_log and not simulated else None
        boot_id = optional_text(f"{config.sampling.procfs}/sys/kernel/random/boot_id")
        self.tracker = Tracker(self.saved, boot_id, config, current_moment(), is_daemon=role != "command")
        self._saved_at = time.monotonic()
        self._saving: asyncio.Future[bool] | None = None
        self._publications = self._reported_number = 0
        self._thread_problem = ""
        self._has_new_events = self._is_disk_slow = False
        self._was_log_behind = False  # when events were last judged
        self.reported = self._with_problems(self.tracker.health)

    async def catch_up(self, deadline: float) -> None:
        """Reads the kernel log to its end, or until this time on the monotonic clock. Other tasks run meanwhile."""
        self._read_log()
        while self._is_log_behind and time.monotonic() < deadline:
            await asyncio.sleep(0)
            self._read_log()

    @property
    def sees_every_xid(self) -> bool:
        return self._log is not None and self._log.is_the_kernels_own

    async def follow_kernel_log(self) -> None:
        """Reads lines as they come, so that an event is known at once and a storm overruns no buffer."""
        with select.epoll() as watcher:
            while self._log:
                read_at = time.monotonic()
                await self.catch_up(read_at + STORM_TURN_SECONDS)
                if self._is_log_behind:
                    await asyncio.sleep(STORM_TURN_SECONDS)
                else:
                    await self._log.wait_for_news(watcher)
                    await asyncio.sleep(read_at + LOG_GAP_SECONDS - time.monotonic())

    async def publish_new_events(self) -> bool:
        """Judges and saves new events without waiting for a reading, so that a power cut loses none.

        Returns True if there were any.
        """
        if not self._has_new_events:
            return False
        self.apply_events()
        await self.publish()
        return True

    async def publish_latest_lines(self) -> None:
        """Updates `reported` to cover everything logged so far, or to say that the log has not been fully read."""
        if self._log and self._log.may_have_news():
            await self.catch_up(time.monotonic() + STORM_TURN_SECONDS)
        if self._has_new_events or self._publications > self._reported_number:
            self.apply_events()
            await self.publish()

    def apply_events(self) -> None:
        self._read_log_for_judging()
        self.tracker.apply_events(current_moment())

    def add_xids(self, gpu: str, seen: XidsSeen) -> None:
        """Adds Xids that NVML reported outside a reading: from polling, a failed GPU or a worker that exits."""
        if self.tracker.add_xids(gpu, seen, current_moment()):
            self._announce_event()

    async def apply_reading(self, snapshot: Snapshot) -> None:
        self._read_log_for_judging()
        self.tracker.apply_reading(snapshot, current_moment())
        if self.evidence:
            self.evidence.record_reading(snapshot)
        await self.publish()

    async def publish(self, *, always_save: bool = False) -> None:
        """Saves the tracker's state if it has changed, and then makes it the `reported` one."""
        health = replace(self.tracker.health, is_kernel_log_behind=self._was_log_behind)
        state = health.state
        if self.evidence:
            self.evidence.update(health, current_moment())
        self._publications += 1
        number = self._publications
        is_due = always_save or time.monotonic() - self._saved_at > ROUTINE_SAVE_SECONDS
        if self._file and self._file.may_write and (is_due or persistent_part(state) != persistent_part(self.saved)):
            await self._save(self._file, state)
        if number > self._reported_number:
            self.reported, self._reported_number = self._with_problems(health), number

    async def why_unsaved(self) -> str:
        """Saves the state, and returns why a restart would lose a part of it, or an empty string if it would not.

        It waits longer for the disk than a reading does.
        """
        if self._file is None:
            return ""
        await self._finish_saving()
        state = self.tracker.state
        if self._file.may_write and persistent_part(state) != persistent_part(self.saved):
            await self._save(self._file, state)
            await self._finish_saving()
        is_saved = self._file.may_write and persistent_part(state) == persistent_part(self.saved)
        return "" if is_saved else self._with_problems(self.tracker.health).state_problem

    async def _finish_saving(self) -> None:
        if self._saving:
            await asyncio.wait([self._saving], timeout=COMMAND_WAIT_SECONDS)

    async def close(self) -> None:
        self.apply_events()
        if self._log:
            self._log.close()
        await self.publish(always_save=True)
        if self.evidence:
            await self.evidence.close()

    def _announce_event(self) -> None:
        self._has_new_events = True
        self._on_event()

    @property
    def _is_log_behind(self) -> bool:
        return self._log is not None and self._log.is_behind

    def _read_log_for_judging(self) -> None:
        """Reads one more batch, and records that the tracker is about to judge all that has been read."""
        self._read_log()
        self._has_new_events = False
        self._was_log_behind = self._is_log_behind

    def _read_log(self) -> None:
        """Reads one batch of the kernel log.

        Falling behind or catching up changes the verdict, so it calls `on_event` just as a new event does.
        """
        if self._log is None:
            return
        batch, now = self._log.read_batch(), current_moment()
        has_events = self.tracker.add_log(batch, now)
        if has_events or self._is_log_behind != self._was_log_behind:
            self._announce_event()
        if self.evidence:
            self.evidence.record_log(batch, now)
        self.tracker.has_kernel_log = self._log.failure is None

    def _with_problems(self, health: Health) -> Health:
        file_problem = self._thread_problem or (self._file.problem if self._file else "")
        return replace(
            health,
            unread=(*health.unread, *self._unread_state),
            kernel_log_failure=self._log.failure if self._log else None,
            kernel_log_overruns=self._log.overruns if self._log else 0,
            state_problem="its disk has not finished a write" if self._saving else file_problem,
            keeps_no_state=self._keeps_no_state,
        )

    async def _save(self, file: StateFile, state: State) -> None:
        """Saves the state on a thread that nothing waits long for, since a disk can hang."""
        if self._saving:
            await asyncio.wait([self._saving], timeout=0 if self._is_disk_slow else SAVE_WAIT_SECONDS)
        if self._saving:
            self._is_disk_slow = True
            return

        def finish(saving: asyncio.Future[bool]) -> None:
            if saving.result():
                self.saved, self._saved_at = state, time.monotonic()
            self._saving = None

        try:
            self._saving = saving = in_thread(lambda: file.save(state))
        except RuntimeError:
            self._thread_problem = "no thread could be started to write it"
            return
        saving.add_done_callback(finish)
        self._thread_problem = ""
        await asyncio.wait([saving], timeout=SAVE_WAIT_SECONDS)
        self._is_disk_slow = not saving.done()


def persistent_part(state: State) -> State:
    """Returns the state without the values that change with every reading. Any other change is saved at once."""

    def steady(finding: Finding) -> Finding:
        tracking = replace(
            finding.tracking, last_seen_boot_seconds=0, clean_readings=0, clean_seconds=0, loaded_seconds=0
        )
        return replace(finding, last_seen_seconds=0, evidence="", tracking=tracking)

    gpus = {address: replace(gpu, read_at_boot_seconds=0) for address, gpu in state.gpus.items()}
    findings = tuple(map(steady, state.findings))
    return replace(
        state,
        gpus=gpus,
        path=replace(state.path, read_at_boot_seconds=0),
        findings=findings,
        totals=without_times(state.totals),
        running_at_boot_seconds=None,
        kernel_log_cursor=0,
        last_counted_line=None,
        log_read_at_boot_seconds=0,
        drained_at_boot_seconds=None,
    )
