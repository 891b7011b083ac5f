"""The records that describe JIT caches, their problems and their users."""

from typing import Literal

from msgspec.structs import replace

from exporter.base.records import Failure, Record
from exporter.config.schema import CacheKind
from exporter.jit_cache.kinds import KINDS

Problem = Literal[
    "disabled",
    "no_path",
    "maxsize_too_small",
    "maxsize_invalid",
    "unwritable",
    "index_unwritable",
    "no_locks",
    "lock_stuck",
    "no_space",
    "network_filesystem",
    "unresponsive",
    "noexec",
    "stale_lock",
    "switch_invalid",
    "bad_path",
    "empty_entry",
]
# The other problems are caused by a variable's value, so a new folder would not fix them.
FIXED_BY_MOVING: frozenset[str] = frozenset({
    "no_path", "unwritable", "index_unwritable", "no_locks", "lock_stuck", "no_space", "network_filesystem",
    "unresponsive", "noexec", "stale_lock", "bad_path", "empty_entry",
})  # fmt: skip
Blindness = Literal["no_permission", "no_such_user", "environment_unreadable", "not_judged"]


class CacheStatus(Record, frozen=True):
    """Says what a check of one cache found. A problem that could not be checked has no key.

    It holds only enums and numbers, so that the privileged helper can hand it over.
    """

    kind: CacheKind
    problems: dict[Problem, bool] = {}
    blind: Blindness | None = None
    filesystem: str = ""  # one of `base.mounts.FILESYSTEMS`, or "other"
    exists: bool | None = None
    size_bytes: int | None = None
    entries: int | None = None
    limit_bytes: int | None = None
    limit_assumed: bool | None = None
    lookup_seconds: float | None = None

    @property
    def found(self) -> list[Problem]:
        return [problem for problem, present in self.problems.items() if present]


class Damage(Record, frozen=True):
    """Describes the files of a cache that a crash left empty, cut short or filled with zeros."""

    # The newest of them, in words.
    description: str = ""
    # What to remove so that the library builds them again. Empty if they are too many, or the user may not.
    files_to_remove: tuple[bytes, ...] = ()


class Contents(Record, frozen=True):
    """The result of examining the files inside a cache."""

    # The first entry that the library could not use, in words.
    obstacle: str = ""
    # None if nothing was found in a look that was cut short, or if the library checks its own files.
    damage: Damage | None = None
    stale_locks: tuple[bytes, ...] = ()
    is_complete: bool = False
    size: tuple[int, int] | None = None  # bytes and files


class Move(Record, frozen=True):
    """The private folder that was chosen for a cache, and the reason why each earlier candidate was rejected."""

    folder: bytes = b""
    objections: tuple[str, ...] = ()

    @property
    def has_failed(self) -> bool:
        return bool(self.objections) and not self.folder


class Cache(Record, frozen=True):
    """A cache's status, with its user, its path, and the details that a person needs to fix it."""

    status: CacheStatus
    origin: Literal["self", "user", "path", "workload"]
    user: str = ""
    path: str = ""
    details: dict[Problem, str] = {}
    stale_locks: tuple[bytes, ...] = ()
    # What to remove to fix `empty_entry`.
    files_to_remove: tuple[bytes, ...] = ()
    # Whether a variable of the library's own places it.
    is_chosen: bool = False
    # Whether there is a sign, other than its folder, that the library is used.
    in_use: bool = False
    mount_point: str = ""
    # Only a person's own caches get one.
    move: Move | None = None

    @property
    def needs_moving(self) -> bool:
        return not FIXED_BY_MOVING.isdisjoint(self.status.found)

    @property
    def can_be_walked(self) -> bool:
        """Whether to list the cache's files. A fleet that did so on a network filesystem would overload it."""
        return bool(self.status.exists) and {"network_filesystem", "unresponsive"}.isdisjoint(self.status.found)

    def with_contents(self, contents: Contents) -> "Cache":
        problems, details = dict(self.status.problems), dict(self.details)
        # A cache that is switched off, and that its library does not open, has not been judged for writing.
        if contents.obstacle and problems.get("unwritable") is False and not problems.get("index_unwritable"):
            problems["unwritable"], details["unwritable"] = True, contents.obstacle
        # Only a look that was not cut short shows that a thing is absent.
        rules = KINDS[self.status.kind].entries
        if contents.stale_locks or (contents.is_complete and rules.has_lock_files):
            problems["stale_lock"] = bool(contents.stale_locks)
        damage = contents.damage or Damage()
        if damage.description:
            problems["empty_entry"], details["empty_entry"] = True, damage.description
        elif contents.damage:
            problems["empty_entry"] = False
        size_bytes, entries = contents.size or (None, None)
        status = replace(self.status, problems=problems, size_bytes=size_bytes, entries=entries)
        return replace(
            self,
            status=status,
            details=details,
            stale_locks=contents.stale_locks,
            files_to_remove=damage.files_to_remove,
        )

    @property
    def name(self) -> str:
        if self.origin == "self":
            return f"self:{self.status.kind}"
        return f"{self.origin}:{self.path if self.origin == 'path' else self.user}:{self.status.kind}"


class HelperStatus(Record, frozen=True):
    """Says why the helper's report could not be used, or how much the helper left out of it."""

    failure: Failure | None = None
    left_out: int = 0


class Process(Record, frozen=True):
    """Holds the identity, mounts and variables that the helper needs to see a cache as a running process does."""

    pid: int
    start_ticks: int
    uid: int
    gid: int
    groups: tuple[int, ...]
    overrides_permissions: bool
    in_user_namespace: bool
    view: str  # equal for processes that see the same files
    environment: dict[str, bytes] | None  # the cache variables alone, or None if it could not be read


class CacheUser(Record, frozen=True):
    """Says whose caches to check: the exporter's own, a user's, a path's owner's, or a running process's."""

    origin: Literal["self", "user", "path", "workload"]
    # Kinds that are checked even if they have neither a folder nor a variable.
    expected: tuple[CacheKind, ...] = ()
    user: str = ""
    path: str = ""
    process: Process | None = None
    # This user would be the first to wait for a lock, so one that is merely held counts as stuck. A job is
    # waiting for the answer, so only part of a large cache is examined.
    about_to_use: bool = False

    @property
    def key(self) -> str:
        if process := self.process:
            variables = None if process.environment is None else sorted(process.environment.items())
            return repr(
                (process.uid, process.gid, process.groups, process.overrides_permissions, process.view, variables)
            )
        return repr((self.origin, self.user, self.path, self.path and self.expected))


class Caches(tuple[Cache, ...]):
    """Every cache that a survey checked."""
