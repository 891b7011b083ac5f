"""Whose caches are to be judged."""

from typing import Literal

from exporter.readings.base import Record
from exporter.readings.caches import CacheKind


class Process(Record, frozen=True):
    """What the helper needs of a running process in order to stand in its place."""

    pid: int
    start_ticks: int
    uid: int
    gid: int
    groups: tuple[int, ...]
    overrides_permissions: bool
    in_user_namespace: bool
    view: str  # equal for processes that see the same files
    environment: dict[str, bytes] | None  # the cache variables alone, or None if it could not be read


class Subject(Record, frozen=True):
    origin: Literal["self", "user", "path", "workload"]
    # Kinds that are judged even if they have neither a folder nor a variable.
    expected: tuple[CacheKind, ...] = ()
    user: str = ""
    path: str = ""
    process: Process | None = None
    # The subject would be the first to wait for a lock, so one that is merely held counts as stuck.
    about_to_use: bool = False

    @property
    def key(self) -> str:
        if process := self.process:
            variables = None if process.environment is None else sorted(process.environment.items())
            return repr(
                (process.uid, process.gid, process.groups, process.overrides_permissions, process.view, variables)
            )
        return repr((self.origin, self.user, self.path, self.path and self.expected))
