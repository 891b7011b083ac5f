"""Examines a cache's folder and its filesystem. Any call here can hang on a bad mount."""

import errno
import os
import stat
from pathlib import Path

from exporter.base.mounts import NETWORK_FILESYSTEMS, Mount, mount_of, read_mounts
from exporter.jit_cache.readings import Problem
from exporter.jit_cache.source import locks
from exporter.jit_cache.source.identity import OWN_MOUNTS, UserContext

NO_ANSWER = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EHOSTDOWN, errno.ECONNABORTED)
# Less than one small kernel needs.
NO_SPACE_BYTES = 64 << 10


class FolderInspection:
    """Examines one cache's folder, once. `problems` gains a key only for what could be checked."""

    def __init__(self, user_context: UserContext, lock_table: locks.LockTable | None = None) -> None:
        self.problems: dict[Problem, bool] = {"unresponsive": False}
        self.details: dict[Problem, str] = {}
        self.exists: bool | None = None
        self.mount: Mount | None = None
        self.lookup_seconds: float | None = None
        self.free_bytes: int | None = None
        self.is_full = False
        self.was_shut_out = False
        self.refused = not user_context.same_rights
        self._user_context = user_context
        self._lock_table = lock_table

    def examine(self, path: Path, *, is_file: bool, has_index: bool, loads_code: bool = False) -> None:
        try:
            nearest = self._nearest_existing(path)
            if nearest:
                self._examine_filesystem(nearest, loads_code=loads_code)
                self._examine_writing(nearest, is_file=is_file and bool(self.exists))
            if nearest and is_file and self.problems.get("unwritable") is False:
                self._examine_database_folder(nearest.parent if self.exists else path.parent)
            if nearest and has_index and not self.problems.get("unwritable"):
                self._examine_cuda_layout(nearest)
        except OSError as error:
            if error.errno not in NO_ANSWER:
                raise
            self._found("unresponsive", f"the filesystem says: {error.strerror}")

    def _nearest_existing(self, path: Path) -> Path | None:
        """Returns the cache's path if it exists, or else its nearest existing parent, with symlinks resolved."""
        for place in (path, *path.parents):
            try:
                place.lstat()
            except OSError as error:
                if error.errno in NO_ANSWER:
                    raise
                if error.errno == errno.ENAMETOOLONG:
                    self._found("unwritable", "the path is too long")
                    return None
                self.was_shut_out |= error.errno == errno.EACCES
                continue
            self.exists = None if self.was_shut_out else place == path
            try:
                return Path(os.path.realpath(place, strict=True))
            except PermissionError:
                self.was_shut_out = True
                self._denied("unwritable", f"{place} leads into a folder that is closed to this user")
                return None
            except OSError as error:
                if error.errno in NO_ANSWER:
                    raise
                self._found("unwritable", f"{place} is a symlink that leads nowhere")
                return None
        return None

    def _examine_filesystem(self, place: Path, *, loads_code: bool) -> None:
        device = place.stat().st_dev
        self.mount = mount_of(str(place), self._user_context.mounts, device)
        if self.mount and self.mount.device != device and self._user_context.has_own_mounts:
            # The look itself may have made autofs mount it.
            self.mount = mount_of(str(place), read_mounts(OWN_MOUNTS), device)
        if self.exists is None and not self._user_context.same_rights:
            # Behind the closed folder a symlink or a mount may lead to quite another filesystem.
            self.mount = None
            return
        if self.mount:
            self.problems["network_filesystem"] = self.mount.filesystem in NETWORK_FILESYSTEMS
        space = os.statvfs(place)
        # Some filesystems keep no count, and give 0 for the total as well.
        self.free_bytes = space.f_bavail * space.f_frsize if space.f_blocks else None
        self.is_full = self.free_bytes == 0 or bool(space.f_files and not space.f_favail)
        if loads_code:
            self.problems["noexec"] = bool(space.f_flag & os.ST_NOEXEC)
        self.problems["no_space"] = False
        if self.free_bytes is not None and self.free_bytes < NO_SPACE_BYTES:
            self._found("no_space", "no free blocks")
        elif self.is_full:
            self._found("no_space", "no free inodes")

    def _examine_writing(self, place: Path, *, is_file: bool) -> None:
        if self.mount and self.mount.read_only_everywhere:
            self._found("unwritable", f"{place} is on a read-only filesystem")
        elif not (place.is_file() if is_file else place.is_dir()):
            self._found("unwritable", f"{place} is not a {'file' if is_file else 'folder'}")
        elif not os.access(place, os.W_OK if is_file else os.W_OK | os.X_OK, effective_ids=True):
            read_only = os.statvfs(place).f_flag & os.ST_RDONLY
            fault = "mounted read-only" if read_only else f"not writable {ownership(place)}"
            self._denied("unwritable", f"{place} is {fault}")
        elif self._user_context.same_rights:
            self.problems["unwritable"] = False

    def _examine_database_folder(self, folder: Path) -> None:
        """Checks the folder of an SQLite cache, which must exist and be writable for SQLite's journal."""
        if folder.is_dir():
            self._examine_writing(Path(os.path.realpath(folder)), is_file=False)
        else:
            self._found("unwritable", f"{folder} does not exist")

    def _examine_cuda_layout(self, folder: Path) -> None:
        """Checks the index and the entry folders of CUDA's cache.

        Even a hit opens `index` for writing and locks it. Entries go in folders named by a hex digit.
        """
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
        if self._user_context.same_rights:
            self.problems["index_unwritable"] = False
        for inner in (folder / digit for digit in "0123456789abcdef" if self.exists):
            if inner.is_dir() and not os.access(inner, os.W_OK | os.X_OK, effective_ids=True):
                self._denied("unwritable", f"{inner} is not writable {ownership(inner)}")
        return self._examine_index(index, status) if status else None

    def _examine_index(self, index: Path, status: os.stat_result) -> None:
        if not stat.S_ISREG(status.st_mode):
            return self._found("index_unwritable", f"{index} is not a regular file")
        if not os.access(index, os.R_OK | os.W_OK, effective_ids=True):
            self._denied("index_unwritable", f"{index} is not writable {ownership(index)}")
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
        """Records a permission error as this problem, but only if the cache's user would get the same error."""
        if self._user_context.same_rights:
            self._found(problem, detail)


def ownership(path: Path) -> str:
    status = path.stat()
    return f"(owner uid {status.st_uid}, mode {stat.S_IMODE(status.st_mode):04o})"
