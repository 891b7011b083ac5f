"""Looks at the locks on the CUDA cache's index, without taking one."""

import errno
import fcntl
import os
import struct
import threading
import time
import weakref
from typing import NamedTuple

FLOCK = struct.Struct("hhqqi4x")
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
# The driver holds the lock for moments. One waiter seen at every look over this long is not in an ordinary queue.
WATCH_SECONDS = 1.0
LOOKS = 10


class Lookup(NamedTuple):
    """The result of one query of the index's lock: its duration, the lock's type and the holder's pid."""

    seconds: float
    lock_type: int
    holder: int


class LockTable:
    """/proc/locks, opened before a change of root puts it out of reach."""

    def __init__(self, procfs: str) -> None:
        self._one_reader = threading.Lock()
        try:
            self._descriptor = os.open(f"{procfs}/locks", os.O_RDONLY)
        except OSError:
            self._descriptor = os.open(os.devnull, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def waiters(self, devices: set[int], inode: int) -> set[str] | None:
        """Returns the pids that wait for a lock on the file, or None if the table has no lock on it."""
        with self._one_reader:
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            text = b"".join(iter(lambda: os.read(self._descriptor, 1 << 16), b"")).decode()
        names = {f"{os.major(device):02x}:{os.minor(device):02x}:{inode}" for device in devices}
        rows = [row for row in map(str.split, text.splitlines()) if len(row) > 4 and row[-3] in names]
        return {row[-4] for row in rows if row[1] == "->"} if rows else None


def look_up(index: str) -> Lookup:
    """Times one open and one question about the lock, which is about a tenth of what a cuFFT plan does."""
    question = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
    started = time.perf_counter()
    descriptor = os.open(index, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
    try:
        lock_type, *_, holder = FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_GETLK, question))
    finally:
        os.close(descriptor)
    return Lookup(time.perf_counter() - started, lock_type, holder)


def is_stuck(index: str, table: LockTable | None, devices: set[int], inode: int) -> bool:
    """Returns True if one process holds the index's lock, and another waits for it, for all of WATCH_SECONDS.

    Waiters cannot be seen if the holder is on another node or in another pid namespace, or if there is no `table`. A
    write lock whose holder never changes then counts as stuck.
    """
    lasting: set[tuple[int, str]] | None = None
    for look in range(LOOKS + 1):
        time.sleep(WATCH_SECONDS / LOOKS if look else 0)
        lookup = look_up(index)
        if lookup.lock_type == fcntl.F_UNLCK:
            return False
        waiters = table.waiters(devices, inode) if table else None
        if waiters is None:
            waiters = {"unseen"} if lookup.lock_type == fcntl.F_WRLCK else set()
        seen = {(lookup.holder, waiter) for waiter in waiters}
        lasting = seen if lasting is None else lasting & seen
        if not lasting:
            return False
    return True
