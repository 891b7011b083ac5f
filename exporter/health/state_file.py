"""Loads and saves the state file. If the file or its disk fails, the daemon continues from memory and reports it."""

import os
import time
from contextlib import suppress
from pathlib import Path

from msgspec import DecodeError, Struct, json

from exporter.base.files import replace_file
from exporter.base.units import printable
from exporter.config.schema import HealthSettings
from exporter.health import migration
from exporter.health.state import STATE_VERSION, State

MAX_BYTES = 64 << 20
PRIVATE = 0o600
EMPTY = State(STATE_VERSION)


def state_folder(settings: HealthSettings) -> Path:
    """Returns the configured folder, or else systemd's, or else the user's own."""
    if named := settings.state_dir or os.environ.get("STATE_DIRECTORY", "").partition(":")[0]:
        return Path(named)
    # The XDG specification says to ignore a path that is not absolute. A container's user may have no home.
    bases = os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state"), "/var/lib"  # noqa: PTH111
    return Path(next(base for base in bases if base.startswith("/")), "gpunode-exporter")


class Header(Struct):
    """The one field that every format has."""

    version: int


class StateFile:
    """Loads and saves `state.json`. It never raises: what went wrong is in `problem`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "state.json"
        self.may_write = True
        self.why_unread = ""  # if the file may hold findings, and could not be loaded
        self._load_problem = self._save_problem = ""

    @property
    def problem(self) -> str:
        return printable("; ".join(filter(None, (self._load_problem, self._save_problem))))

    def load(self, *, read_only: bool) -> State:
        """Returns the saved state, or an empty state if there is none or it cannot be loaded."""
        self.may_write = not read_only
        try:
            with self.path.open("rb") as file:
                content = file.read(MAX_BYTES)
            if (version := json.decode(content, type=Header).version) > STATE_VERSION:
                return self._leave_alone(f"it has format {version}, from a newer release")
            return migration.decode(content)
        except (FileNotFoundError, NotADirectoryError):
            return EMPTY
        except OSError as error:
            return self._leave_alone(f"it cannot be read: {error.strerror}")
        except (DecodeError, UnicodeError, RecursionError) as error:
            return self._set_aside(str(error)[:100]) if self.may_write else self._leave_alone("it is damaged")
        finally:
            if not read_only:
                self._tidy_up()

    def save(self, state: State) -> bool:
        """Returns True if the state was written. Only the daemon's user can read it, since it has people's notes."""
        self._save_problem = ""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(self.path, json.format(json.encode(state)), mode=PRIVATE)
        except OSError as error:
            self._save_problem = f"{self.path} cannot be written: {error.strerror}"
        return not self._save_problem

    def _tidy_up(self) -> None:
        """Removes what a crash has left, and makes private the files that an earlier release left readable."""
        with suppress(OSError):
            for left_by_a_crash in self.path.parent.glob(f".{self.path.name}.*.tmp"):
                left_by_a_crash.unlink()
            for saved in self.path.parent.glob(f"{self.path.name}*"):
                if saved.is_file():
                    saved.chmod(PRIVATE)

    def _leave_alone(self, why: str) -> State:
        self.may_write, self._load_problem = False, f"{self.path} is left untouched, and nothing is saved: {why}"
        self.why_unread = printable(f"the findings in {self.path} are not known, because {why}")
        return EMPTY

    def _set_aside(self, why: str) -> State:
        try:
            aside = self.path.rename(self.path.with_name(f"{self.path.name}.damaged-{time.time():.0f}"))
        except OSError as error:
            return self._leave_alone(f"it is damaged, and cannot be moved: {error.strerror}")
        self._load_problem = f"{self.path} was damaged ({why}), and has been set aside as {aside.name}"
        # The exporter has run here before, so old faults in the log must not be treated as predating it.
        return State(STATE_VERSION, has_read_log=True)
