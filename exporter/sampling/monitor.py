"""Feeds each reading to the ledger, and saves the state before anything new in it is reported."""

import asyncio
import os
import threading
import time
from pathlib import Path

from msgspec.structs import replace

from exporter.config import Config
from exporter.findings.ledger import Ledger
from exporter.readings.health import Health, State
from exporter.readings.snapshot import Snapshot
from exporter.sampling.events import Events
from exporter.sources.kernel_log import KernelLog
from exporter.sources.state_file import EMPTY, StateFile
from exporter.sources.sysfs import optional_text

SAVE_WAIT_SECONDS = 0.4
# Figures that move with every reading are saved this often, and whenever something else is.
ROUTINE_SAVE_SECONDS = 300


class Monitor:
    def __init__(self, config: Config, *, is_daemon: bool, simulated: bool) -> None:
        settings = config.health
        folder = None if simulated else settings.state_dir or os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
        self._file = StateFile(Path(folder)) if folder else None
        self._keeps_state = is_daemon and not simulated
        self.saved = self._file.load(read_only=not is_daemon) if self._file else EMPTY
        boot_id = optional_text(f"{config.sampling.procfs}/sys/kernel/random/boot_id")
        self.has_rebooted = self.saved.boot_id != boot_id
        self.paused_until_seconds = 0 if self.has_rebooted else self.saved.paused_until_seconds
        self.ledger = Ledger(self.saved, boot_id, readings_to_confirm=2 if is_daemon else 1)
        cursor = -1 if self.has_rebooted else self.saved.kernel_log_cursor
        kernel_log = KernelLog(settings.kernel_log, cursor) if settings.read_kernel_log and not simulated else None
        self.events = Events(kernel_log, match_seconds=2 * config.sampling.idle_interval + 30)
        self._cursor = cursor
        self._saved_at = time.monotonic()
        self._saving: asyncio.Future[None] | None = None
        self.reported = self._health(self._state())

    async def follow(self, snapshot: Snapshot, config: Config) -> Health:
        self.ledger.advance(snapshot, self.events.take(snapshot), config.health)
        self._cursor = self.events.kernel_log.cursor if self.events.kernel_log else self._cursor
        return await self.publish()

    async def publish(self, *, always_save: bool = False) -> Health:
        state = self._state()
        is_due = always_save or time.monotonic() - self._saved_at > ROUTINE_SAVE_SECONDS
        if self._file and self._keeps_state and (is_due or _essence(state) != _essence(self.saved)):
            await self._save(self._file, state)
        self.reported = self._health(state)
        return self.reported

    def _state(self) -> State:
        return replace(
            self.ledger.state, kernel_log_cursor=self._cursor, paused_until_seconds=self.paused_until_seconds
        )

    def _health(self, state: State) -> Health:
        log, file = self.events.kernel_log, self._file if self._keeps_state else None
        return Health(
            state,
            kernel_log_failure=log.failure if log else None,
            kernel_log_overruns=log.overruns if log else 0,
            state_problem="its disk has not finished a write" if self._saving else file.problem if file else "",
            lacks_state_dir=self._keeps_state and file is None,
        )

    async def _save(self, file: StateFile, state: State) -> None:
        """On a thread that nothing waits long for, since a disk can hang."""
        if self._saving:
            return
        loop = asyncio.get_running_loop()
        self._saving = saving = loop.create_future()

        def finish(succeeded: bool) -> None:
            if succeeded:
                self.saved, self._saved_at = state, time.monotonic()
            self._saving = None
            saving.set_result(None)

        def write() -> None:
            succeeded = file.save(state)
            if not loop.is_closed():
                loop.call_soon_threadsafe(finish, succeeded)

        threading.Thread(target=write, daemon=True).start()
        await asyncio.wait([saving], timeout=SAVE_WAIT_SECONDS)


def _essence(state: State) -> State:
    return replace(
        state,
        gpus={address: replace(gpu, energy_joules=0) for address, gpu in state.gpus.items()},
        findings=tuple(replace(finding, last_seen_seconds=0, evidence="") for finding in state.findings),
    )
