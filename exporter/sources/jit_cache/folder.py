"""What the filesystem says about a cache. Any of this can hang."""

import errno
import os
import stat
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

from exporter.readings.caches import Problem
from exporter.sources.jit_cache import locks
from exporter.sources.jit_cache.standpoint import Standpoint
from exporter.sources.mounts import NETWORK_FILESYSTEMS, Mount, mount_of

NO_ANSWER = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.ECONNABORTED)
# Less than one small kernel needs.
NO_SPACE_BYTES = 64 << 10


class Examination:
    """One look at one cache. `problems` gains a key only for what could be judged."""

    def __init__(self, standpoint: Standpoint, lock_table: locks.LockTable | None = None) -> None:
        self.problems: dict[Problem, bool] = {"unresponsive": False}
        self.details: dict[Problem, str] = {}
        self.exists: bool | None = None
        self.mount: Mount | None = None
        self.lookup_seconds: float | None = None
        self.free_bytes: int | None = None
        self.refused = not standpoint.same_rights
        self._standpoint = standpoint
        self._lock_table = lock_table

    def examine(self, path: Path, *, is_file: bool, has_index: bool) -> None:
        try:
            nearest = self._nearest_existing(path)
            if nearest:
                self._examine_filesystem(nearest)
                self._examine_writing(nearest, is_file=is_file and bool(self.exists))
            if nearest and has_index and not self.problems.get("unwritable"):
                self._examine_cuda_layout(nearest)
        except OSError as error:
            if error.errno not in NO_ANSWER:
                raise
            self._found("unresponsive", f"the filesystem says: {error.strerror}")

    def _nearest_existing(self, path: Path) -> Path | None:
        """The cache, or the folder that it would be made in, with symlinks resolved."""
        closed_off = False
        for place in (path, *path.parents):
            try:
                place.lstat()
            except OSError as error:
                if error.errno in NO_ANSWER:
                    raise
                if error.errno == errno.ENAMETOOLONG:
                    self._found("unwritable", "the path is too long")
                    return None
                closed_off |= error.errno == errno.EACCES
                continue
            self.exists = None if closed_off else place == path
            try:
                return Path(os.path.realpath(place, strict=True))
            except PermissionError:
                self._denied("unwritable", f"{place} leads into a folder that is closed to this user")
                return None
            except OSError as error:
                if error.errno in NO_ANSWER:
                    raise
                self._found("unwritable", f"{place} is a symlink that leads nowhere")
                return None
        return None

    def _examine_filesystem(self, place: Path) -> None:
        self.mount = mount_of(str(place), self._standpoint.mounts, place.stat().st_dev)
        if self.exists is None and not self._standpoint.same_rights:
            # Behind the closed folder a symlink or a mount may lead to quite another filesystem.
            self.mount = None
            return
        if self.mount:
            self.problems["network_filesystem"] = self.mount.filesystem in NETWORK_FILESYSTEMS
        space = os.statvfs(place)
        # Some filesystems keep no count, and give 0 for the total as well.
        self.free_bytes = space.f_bavail * space.f_frsize if space.f_blocks else None
        self.problems["no_space"] = False
        if self.free_bytes is not None and self.free_bytes < NO_SPACE_BYTES:
            self._found("no_space", "no free blocks")
        elif space.f_files and not space.f_favail:
            self._found("no_space", "no free inodes")

    def _examine_writing(self, place: Path, *, is_file: bool) -> None:
        if self.mount and self.mount.read_only_everywhere:
            self._found("unwritable", f"{place} is on a read-only filesystem")
        elif not (place.is_file() if is_file else place.is_dir()):
            self._found("unwritable", f"{place} is not a {'file' if is_file else 'folder'}")
        elif not os.access(place, os.W_OK if is_file else os.W_OK | os.X_OK, effective_ids=True):
            read_only = os.statvfs(place).f_flag & os.ST_RDONLY
            self._denied("unwritable", f"{place} is {'mounted read-only' if read_only else _ownership(place)}")
        elif self._standpoint.same_rights:
            self.problems["unwritable"] = False

    def _examine_cuda_layout(self, folder: Path) -> None:
        """Even a hit opens `index` for writing and locks it. Entries go in folders named by a hex digit."""
        index = Path(os.path.realpath(folder / "index"))
        try:
            status = index.stat() if self.exists else None
        except FileNotFoundError:
            status = None
        except OSError as error:
            if error.errno in NO_ANSWER:
                raise
            return self._denied("index_unwritable", f"{folder}/index cannot be opened: {error.strerror}")
        if self.exists is not None:
            self.problems["lock_stuck"] = False
            if self.mount and not self.mount.filesystem.startswith(("fuse", *NETWORK_FILESYSTEMS)):
                self.problems["no_locks"] = False
        if self._standpoint.same_rights:
            self.problems["index_unwritable"] = False
        for inner in (folder / digit for digit in "0123456789abcdef" if self.exists):
            if inner.is_dir() and not os.access(inner, os.W_OK | os.X_OK, effective_ids=True):
                self._denied("unwritable", f"{inner} is {_ownership(inner)}")
        return self._examine_index(index, status) if status else None

    def _examine_index(self, index: Path, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            return self._found("index_unwritable", f"{index} is not a regular file")
        if not os.access(index, os.R_OK | os.W_OK, effective_ids=True):
            self._denied("index_unwritable", f"{index} is {_ownership(index)}")
        del self.problems["lock_stuck"]
        try:
            self.lookup_seconds = locks.look_up(str(index)).seconds
            devices = {status.st_dev, self.mount.device if self.mount else 0}
            self.problems["lock_stuck"] = locks.is_stuck(str(index), self._lock_table, devices, status.st_ino)
            self.problems["no_locks"] = False
        except OSError as error:
            if error.errno in locks.NO_LOCKS:
                self._found("no_locks", str(error.strerror))
            elif error.errno not in (errno.EACCES, errno.ENOENT):
                raise
        return None

    def _found(self, problem: Problem, detail: str) -> None:
        self.problems[problem] = True
        self.details[problem] = detail

    def _denied(self, problem: Problem, detail: str) -> None:
        """A refusal counts only if the cache's user would get it too."""
        if self._standpoint.same_rights:
            self._found(problem, detail)


def _ownership(path: Path) -> str:
    status = path.stat()
    return f"not writable (owner uid {status.st_uid}, mode {stat.S_IMODE(status.st_mode):04o})"


def measure(path: Path, max_entries: int, max_seconds: float) -> tuple[int, int] | None:
    """Bytes and files; or nothing if the walk had to stop or was shut out, since a part is not the size."""
    deadline = time.monotonic() + max_seconds
    size = files = visited = 0
    try:
        # Resolved as text, because the kernel would follow a link such as /proc/1/root out of a workload's root.
        path = Path(os.path.realpath(path))
        top = path.stat()
        if stat.S_ISREG(top.st_mode):
            return top.st_size, 1
        folders = [str(path)]
        while folders:
            # Files come and go while a job runs.
            with suppress(FileNotFoundError), os.scandir(folders.pop()) as entries:
                for entry in islice(entries, max_entries + 1):
                    if (visited := visited + 1) > max_entries or time.monotonic() > deadline:
                        return None
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        if stat.S_ISDIR(status.st_mode) and status.st_dev == top.st_dev:
                            folders.append(entry.path)
                        elif stat.S_ISREG(status.st_mode):
                            size, files = size + status.st_size, files + 1
    except OSError:
        return None
    return size, files
