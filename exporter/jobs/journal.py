"""The file `jobs.jsonl`, which keeps the jobs through a restart or a crash.

Each reading appends one line with the jobs that have changed, so a crash of the daemon loses nothing that was served.
When the file has grown enough, it is replaced by a single line with all jobs.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, json

from exporter.base.files import replace_file
from exporter.health.state_file import PRIVATE
from exporter.jobs.state import Saved
from exporter.jobs.table import JobTable

MAX_APPENDED_BYTES = 2 << 20
MAX_LINE_BYTES = 64 << 20
# A power cut loses at most this many seconds, plus the time between two readings.
SYNC_SECONDS = 30


class Journal:
    """Loads and writes the file. Only the daemon's user can read it, since it has users' names."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "jobs.jsonl"
        self._appended_bytes: int | None = None  # None if the file is not known to be complete
        self._synced_at = 0.0

    @property
    def needs_all_jobs(self) -> bool:
        """Returns True if the next write replaces the file, and so must be given all jobs."""
        return self._appended_bytes is None or self._appended_bytes > MAX_APPENDED_BYTES

    def load(self) -> Saved:
        """Returns what was saved, without any line that is damaged or cut short. Raises OSError."""
        table, last, decoder = JobTable(), Saved(), json.Decoder(Saved)
        with suppress(FileNotFoundError, NotADirectoryError), self.path.open("rb") as file:
            while line := file.readline(MAX_LINE_BYTES):
                with suppress(DecodeError, UnicodeError, RecursionError):
                    last = decoder.decode(line)
                    for job in last.jobs:
                        table.store(job)
        return Saved(last.boot_id, last.marks, tuple(table))

    def write(self, saved: Saved) -> None:
        """Appends a line, or replaces the file with it if `needs_all_jobs`. Raises OSError."""
        line = json.encode(saved) + b"\n"
        appended_bytes = None if self.needs_all_jobs else self._appended_bytes
        self._appended_bytes = None
        if appended_bytes is None:
            self._replace(line)
            self._appended_bytes = 0
        else:
            self._append(line)
            self._appended_bytes = appended_bytes + len(line)

    def _replace(self, line: bytes) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for left_by_a_crash in self.path.parent.glob(f".{self.path.name}.*.tmp"):
            left_by_a_crash.unlink()
        replace_file(self.path, line, mode=PRIVATE)
        self._synced_at = time.monotonic()

    def _append(self, line: bytes) -> None:
        # A file that someone has deleted is not created here, because it would lack the other jobs.
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write(line)
            if time.monotonic() - self._synced_at > SYNC_SECONDS:
                file.flush()
                os.fsync(file.fileno())
                self._synced_at = time.monotonic()
