"""Looks inside a cache on a local filesystem, for unusable entries, damaged files and stale locks, and measures it."""

import math
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import cast

from exporter.base.mounts import NETWORK_FILESYSTEMS, Mount
from exporter.base.units import printable
from exporter.jit_cache.kinds import NOTHING, Entries, FileFormat
from exporter.jit_cache.readings import Damage
from exporter.jit_cache.source.damage import LoadedFile, is_damaged
from exporter.jit_cache.source.folder import ownership

# Longer than a build takes. The figure is model-labelled.
STALE_LOCK_SECONDS = 3600
MAX_STALE_LOCKS = 32
LOCK_NAME = "lock"
# A linker's output is incomplete for a while. This figure is model-labelled too.
LONGEST_LINK_SECONDS = 600
MAX_DAMAGED_FILES_NAMED = 3
MAX_DAMAGED_FILES_TO_REMOVE = 32
# The filesystem's own folders, and what a writer leaves under a random name. No library comes back to them.
NOT_ENTRIES = re.compile(r"lost\+found|\.snapshot.*|\.zfs|\.Trash.*|tmp\w{8}|tmp\..*|\..*\.tmp")


class OutOfBounds(Exception):
    """A walk has reached its limit of entries or of time."""


class Walk:
    """Lists folders within the limits, and keeps clear of network filesystems that are mounted inside the cache."""

    def __init__(self, max_entries: int, max_seconds: float, mounts: Iterable[Mount]) -> None:
        self._left = max_entries
        self._deadline = time.monotonic() + max_seconds
        self._remote = {mount.point for mount in mounts if mount.filesystem in NETWORK_FILESYSTEMS}
        self._left_in_level = math.inf

    def begin_level(self, max_entries: float) -> None:
        """Sets a further limit on the entries that are listed from now on."""
        self._left_in_level = max_entries

    @property
    def is_over(self) -> bool:
        """Returns True once the walk has reached its overall limit, as opposed to the limit for one level."""
        return self._left < 0 or self.is_out_of_time

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def entries_of(self, folder: str) -> Iterator[os.DirEntry[str]]:
        # Files come and go while a job runs.
        with suppress(FileNotFoundError), os.scandir(folder) as entries:
            for entry in entries:
                self._left -= 1
                self._left_in_level -= 1
                if self._left_in_level < 0 or self._left < 0 or time.monotonic() > self._deadline:
                    raise OutOfBounds
                if entry.path not in self._remote:
                    yield entry


class EntryInspection:
    """Finds the first entry that the library could not use, stale locks and damaged files.

    It can run on 100,000 files, so the patterns are compiled once.
    """

    def __init__(self, top: Path, rules: Entries, walk: Walk, *, is_shared: bool) -> None:
        """`is_shared` says that other programs keep their folders in `top` too."""
        self.obstacle = ""
        self.stale_locks: list[str] = []
        self.is_complete = False
        self._top = str(top)
        self._rules = rules
        self._walk = walk
        self._is_shared = is_shared
        self._uid = os.geteuid()
        self._own_names = re.compile(rules.own_names)
        self._rewritten = re.compile(rules.rewritten)
        named_groups = [f"(?P<{file_format}>{pattern})" for file_format, pattern in rules.loaded.items()]
        self._loaded = re.compile("|".join(named_groups) or NOTHING)
        self._loaded_files: list[LoadedFile] = []
        # No writer has survived the last boot, however recent that was.
        self._settled_before = time.time() - min(LONGEST_LINK_SECONDS, time.clock_gettime(time.CLOCK_BOOTTIME))

    def examine(self, max_entries_in_a_level: float = math.inf) -> None:
        """Walks the cache level by level, so that the walk's limits cut off the deepest entries first.

        If a level has too many entries, it goes on into the folders that it did see there. It opens no file.
        """
        self.is_complete = True
        folders = [self._top]
        for level in range(1, self._rules.depth + 1):
            self._walk.begin_level(max_entries_in_a_level)
            if self._rules.has_lock_files and level > 1:
                self._record_stale_locks(folders)
            folders = self._examine_level(folders, level)
            if not self.is_complete and self._walk.is_over:
                return
        if self._rules.deeper_file:
            self._record_deeper_files(folders)

    def find_damage(self, max_files_read: int | None) -> Damage | None:
        """Reads the files that `examine` found, newest first, until the walk's time is up. An empty one needs no read.

        Returns None if it found no damage and cannot rule it out.
        """
        damaged = []
        has_read_all = self.is_complete and bool(self._rules.loaded)
        newest_first = sorted(self._loaded_files, key=attrgetter("modified_ns"), reverse=True)
        may_read = True
        for number, file in enumerate(newest_first):
            may_read = may_read and number != max_files_read and not self._walk.is_out_of_time
            if file.size and not may_read:
                has_read_all = False
            elif is_damaged(file):
                damaged.append(file.path)
        if not damaged:
            return Damage() if has_read_all else None
        description = ", ".join(map(printable, damaged[:MAX_DAMAGED_FILES_NAMED]))
        if len(damaged) > MAX_DAMAGED_FILES_NAMED:
            description += f" and {len(damaged) - MAX_DAMAGED_FILES_NAMED} more"
        return Damage(description, self._files_to_remove(damaged))

    def _files_to_remove(self, damaged: list[str]) -> tuple[bytes, ...]:
        """Returns the damaged files and their build records, or nothing if that fix is too long or would fail."""
        if len(damaged) > MAX_DAMAGED_FILES_TO_REMOVE:
            return ()
        files = set(damaged)
        for path in map(Path, damaged):
            if not _may(str(path.parent), os.W_OK | os.X_OK):
                return ()
            record = path.parent / self._rules.build_record.format(stem=path.stem)
            if self._rules.build_record and os.path.lexists(record):
                files.add(str(record))
        return tuple(map(os.fsencode, sorted(files)))

    def _is_the_librarys(self, entry: os.DirEntry[str], level: int) -> bool:
        if NOT_ENTRIES.fullmatch(entry.name):
            return False
        if level > 1 or self._own_names.fullmatch(entry.name):
            return True
        if not (self._rules.marker and entry.is_dir(follow_symlinks=False)):
            return False
        return not self._is_shared or os.path.lexists(f"{entry.path}/{self._rules.marker}")

    def _examine_level(self, folders: list[str], level: int) -> list[str]:
        """Examines the entries of these folders until a limit is reached, and returns those that are folders."""
        inner_folders = []
        try:
            for folder in folders:
                # A folder that cannot be listed may still be usable, since a library knows its entries' names.
                with suppress(PermissionError, NotADirectoryError, FileNotFoundError):
                    for inner_folder in self._examine_folder(folder, level):
                        inner_folders.append(inner_folder)
        except OutOfBounds:
            self.is_complete = False
        return inner_folders

    def _examine_folder(self, folder: str, level: int) -> Iterator[str]:
        """Examines the library's entries in one folder, and yields those that are folders."""
        # Naming each file from its folder saves the kernel from following the whole path again.
        descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        try:
            for entry in self._walk.entries_of(folder):
                if not self._is_the_librarys(entry, level):
                    continue
                try:
                    if entry.is_file(follow_symlinks=False):
                        self._examine_file(entry, descriptor)
                    elif entry.is_dir(follow_symlinks=False):
                        if not _may(entry.path, os.W_OK | os.X_OK) and not self._is_finished(entry.path):
                            self._record_obstacle(entry.path, "not writable")
                        yield entry.path
                except (FileNotFoundError, PermissionError):  # a running job has removed it, or its folder is closed
                    continue
        finally:
            os.close(descriptor)

    def _examine_file(self, entry: os.DirEntry[str], folder_descriptor: int) -> None:
        name = entry.name
        if self._rules.has_lock_files and name == LOCK_NAME and _is_lock_by_existing(entry.stat()):
            return
        is_known_readable = False
        if match := self._loaded.fullmatch(name):
            status = os.lstat(name, dir_fd=folder_descriptor)
            self._record_loaded_file(entry.path, status, match)
            is_known_readable = status.st_uid == self._uid and bool(status.st_mode & stat.S_IRUSR)
        if not is_known_readable and not os.access(name, os.R_OK, dir_fd=folder_descriptor, effective_ids=True):
            self._record_obstacle(entry.path, "not readable")
        elif self._rewritten.fullmatch(name) and not _may(entry.path, os.W_OK):
            self._record_obstacle(entry.path, "not writable")

    def _record_stale_locks(self, folders: list[str]) -> None:
        """Looks for each folder's lock by name, so that it is found even if that folder is never listed."""
        for folder in folders:
            path = f"{folder}/{LOCK_NAME}"
            with suppress(OSError):
                status = os.lstat(path)
                is_stale = _is_lock_by_existing(status) and time.time() - status.st_mtime > STALE_LOCK_SECONDS
                if is_stale and len(self.stale_locks) < MAX_STALE_LOCKS:
                    self.stale_locks.append(path)

    def _record_deeper_files(self, folders: list[str]) -> None:
        match = self._loaded.fullmatch(Path(self._rules.deeper_file).name)
        assert match
        for folder in folders:
            path = f"{folder}/{self._rules.deeper_file}"
            with suppress(OSError):
                self._record_loaded_file(path, os.lstat(path), match)

    def _record_loaded_file(self, path: str, status: os.stat_result, match: re.Match[str]) -> None:
        """Keeps a file for `find_damage`, unless it may still be being written. `match` is of its name."""
        if stat.S_ISREG(status.st_mode) and status.st_mtime < self._settled_before:
            file_format = cast(FileFormat, match.lastgroup)
            self._loaded_files.append(LoadedFile(path, file_format, status.st_size, status.st_mtime_ns))

    def _is_finished(self, folder: str) -> bool:
        if self._rules.finished_by == NOTHING or not _may(folder, os.R_OK | os.X_OK):
            return False
        inside = (entry.path.removeprefix(self._top).lstrip("/") for entry in self._walk.entries_of(folder))
        return any(re.fullmatch(self._rules.finished_by, path) for path in inside)

    def _record_obstacle(self, path: str, fault: str) -> None:
        self.obstacle = self.obstacle or f"{path} is {fault} {ownership(Path(path))}"


def _is_lock_by_existing(status: os.stat_result) -> bool:
    """Returns True if this `lock` file blocks a PyTorch extension build just by existing.

    Up to PyTorch 2.13 the lock is an empty file with execute bits, which a killed build leaves behind. From 2.14 it is
    a flock on a file without them, which stays after every build. That file is treated as healthy, although it would
    block an older PyTorch that shared the folder.
    """
    return stat.S_ISREG(status.st_mode) and bool(status.st_mode & 0o111) and status.st_size == 0


def _may(path: str, mode: int) -> bool:
    return os.access(path, mode, effective_ids=True)


def measure(path: Path, walk: Walk) -> tuple[int, int] | None:
    """Returns the cache's size in bytes and its number of files, or None if some of it could not be listed."""
    size = files = 0
    try:
        top = path.stat()
        if stat.S_ISREG(top.st_mode):
            return top.st_size, 1
        folders = [str(path)]
        while folders:
            for entry in walk.entries_of(folders.pop()):
                with suppress(FileNotFoundError):
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode) and status.st_dev == top.st_dev:
                        folders.append(entry.path)
                    elif stat.S_ISREG(status.st_mode):
                        size, files = size + status.st_size, files + 1
    except (OSError, OutOfBounds):
        return None
    return size, files
