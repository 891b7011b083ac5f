"""Reads the kernel log. Reading /dev/kmsg without blocking cannot hang, so this runs in the server."""

import asyncio
import errno
import glob
import os
import select
import stat
from contextlib import suppress
from pathlib import Path

from exporter.base.records import ERRNO_REASONS, Failure
from exporter.base.waiting import poll_in_thread
from exporter.health.kernel_lines import EVENT_WORDS, FIELDS, FIELDS_PROBLEM, MAX_LINE_BYTES, LineSelector
from exporter.health.state import LogBatch

BYTES_PER_BATCH = 1 << 17
FILE_POLL_SECONDS = 0.75
KMSG_PATH = Path("/dev/kmsg")
KMSG_DEVICE = os.makedev(1, 11)
# A device has no size. This is the largest buffer that CONFIG_LOG_BUF_SHIFT allows.
MAX_DEVICE_BYTES = 1 << 25
# These lines are only kept as evidence. PCIe errors can fill a disk, so they are dropped while far from the end.
EVIDENCE_WORDS = (b"nvidia ", b"pcieport")
EVIDENCE_BYTES = 1 << 22


class KernelLog:
    """/dev/kmsg, or a file of its lines, dmesg's or syslog's, read a bounded batch at a time.

    Each time it has caught up, it measures where the log ends, and no batch goes past that point. So a batch never
    mixes lines that were there when the log was opened with lines that were added later.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.failure: Failure | None = None
        self.overruns = 0
        self.is_behind = False  # the last batch did not reach the end of the log
        self._descriptor: int | None = None
        self._offset = self._end = 0
        self._last_bytes = b""
        self._selector = LineSelector()
        self._has_fields = False
        self._is_backlog = self._is_catching_up = True
        self._modified_at: float | None = None  # as it was when the file was opened
        self._read_versions: object = None
        self._must_look = asyncio.Event()  # set by a new line, and when the log is opened or closed

    @property
    def is_the_kernels_own(self) -> bool:
        """Returns True for /dev/kmsg itself. A file may be filled late, or with only some of the kernel's lines."""
        return self._descriptor is not None and os.fstat(self._descriptor).st_rdev == KMSG_DEVICE

    def may_have_news(self) -> bool:
        """Returns True if `read_batch` is worth calling. It changes nothing, so any thread may call it."""
        descriptor = self._descriptor
        if self.is_behind or self._versions() != self._read_versions:
            return True
        if descriptor is None or _file_version(descriptor):
            return False
        readiness = select.poll()
        readiness.register(descriptor, select.POLLIN)
        return bool(readiness.poll(0))

    async def wait_for_news(self, watcher: select.epoll) -> None:
        """Returns once `read_batch` is worth calling. Pass the same watcher each time.

        A device or a pipe wakes the caller itself. A regular file cannot, so it is polled.
        """
        if not self._start_watching(watcher):
            await poll_in_thread(self.may_have_news, FILE_POLL_SECONDS)
            return
        loop = asyncio.get_running_loop()
        self._must_look.clear()
        loop.add_reader(watcher.fileno(), self._must_look.set)
        try:
            await self._must_look.wait()
        finally:
            loop.remove_reader(watcher.fileno())
        watcher.poll(0)

    def read_batch(self) -> LogBatch:
        """Returns the next lines that may be a driver's. If the log cannot be read, `failure` says why."""
        self.failure = None
        try:
            return self._read_batch()
        except OSError as error:
            self._record_failure(error)
            self.close()
            return LogBatch(is_catching_up=True, is_incomplete=True)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._must_look.set()
        self._descriptor = None
        self.is_behind = False

    def _start_watching(self, watcher: select.epoll) -> bool:
        """Adds the open log to the watcher, and returns False if the log must be polled instead."""
        if self._descriptor is None:
            # Polling can notice only a file. Each reading tries the device again.
            return self.path == KMSG_PATH
        try:
            # Edge-triggered, because a pipe whose writer has left is always ready.
            watcher.register(self._descriptor, select.EPOLLIN | select.EPOLLET)
        except OSError as error:
            return error.errno == errno.EEXIST
        return True

    def _read_batch(self) -> LogBatch:
        self._read_versions = self._versions()
        self._handle_truncation()
        is_from_start = self._descriptor is None
        descriptor = self._open() if self._descriptor is None else self._descriptor
        # Check this before measuring the old file, so that the last lines written to it are read.
        is_replaced = self._is_replaced(descriptor)
        file = os.fstat(descriptor)
        is_file = stat.S_ISREG(file.st_mode)
        if self._offset >= self._end:
            self._end = file.st_size if is_file else self._offset + MAX_DEVICE_BYTES
        data = self._read(descriptor, is_file=is_file)

        words: tuple[bytes, ...] = EVENT_WORDS
        if not is_file or self._end - self._offset < EVIDENCE_BYTES:
            words += EVIDENCE_WORDS
        lines = self._selector.select(self._selector.complete_lines(data), words)
        if is_file and self._offset == len(data):
            self._has_fields = FIELDS.match(data) is not None
        if self._has_fields:
            self.failure = Failure("unsupported", f"{self.path}: {FIELDS_PROBLEM}")
            lines = {}
        batch = LogBatch(
            tuple(lines.values()),
            is_backlog=self._is_backlog,
            is_from_start=is_from_start,
            is_catching_up=self._is_catching_up,
            is_incomplete=self._offset < self._end,
            line_numbers=tuple(lines),
            file_modified_seconds=self._modified_at,
        )
        if not batch.is_incomplete:
            self._is_backlog = self._is_catching_up = False
        # A device that has given more than MAX_DEVICE_BYTES without running dry is past `_end`, and still behind.
        self.is_behind = self._offset != self._end or self._offset < file.st_size
        if is_replaced and not self.is_behind:
            self.close()
            self.is_behind = True
        return batch

    def _open(self) -> int:
        self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        self._must_look.set()
        file = os.fstat(self._descriptor)
        self._modified_at = file.st_mtime if stat.S_ISREG(file.st_mode) else None
        self._offset = self._end = 0
        self._last_bytes = b""
        self._selector = LineSelector()
        self._has_fields = False
        self._is_catching_up = True
        self._read_versions = self._versions()
        return self._descriptor

    def _read(self, descriptor: int, *, is_file: bool) -> bytes:
        """Reads one batch of bytes, and moves `_end` back if the log ends sooner."""
        data = bytearray()
        while len(data) < BYTES_PER_BATCH and self._offset < self._end:
            # The device gives one record for each call, and refuses a buffer that is too small for it.
            size = min(BYTES_PER_BATCH, self._end - self._offset) if is_file else MAX_LINE_BYTES
            try:
                chunk = os.read(descriptor, size)
            except BrokenPipeError:
                self.overruns += 1
                continue
            except BlockingIOError:
                chunk = b""
            data += chunk
            self._offset += len(chunk)
            if not chunk:
                self._end = self._offset
        self._last_bytes = (self._last_bytes + data[-MAX_LINE_BYTES:])[-MAX_LINE_BYTES:]
        return bytes(data)

    def _is_replaced(self, descriptor: int) -> bool:
        """Returns True if the path now names another log, and that has been written to.

        After a rotation by renaming, syslog writes to the old file until it is told to open the new one.
        """
        try:
            named = self.path.stat()
        except OSError as error:
            self._record_failure(error)
            return False
        is_empty = stat.S_ISREG(named.st_mode) and named.st_size == 0
        return not is_empty and not os.path.samestat(named, os.fstat(descriptor))

    def _handle_truncation(self) -> None:
        """Closes a file that was truncated or written anew. If logrotate left a copy, reading continues in that."""
        if self._descriptor is None or not _file_version(self._descriptor) or self._has_last_bytes(self._descriptor):
            return
        self.close()
        for copy in filter(Path.is_file, self.path.parent.glob(f"{glob.escape(self.path.name)}[.-]*")):
            with suppress(OSError), copy.open("rb", buffering=0) as file:
                if self._has_last_bytes(file.fileno()):
                    file.seek(self._offset)
                    self._descriptor = os.dup(file.fileno())
                    return

    def _has_last_bytes(self, descriptor: int) -> bool:
        """Returns True if this file has the bytes that were read last, at the same offset."""
        length = len(self._last_bytes)
        return os.pread(descriptor, length, self._offset - length) == self._last_bytes

    def _versions(self) -> tuple[object, object]:
        """Returns values that change whenever the named file or the open file does."""
        descriptor = self._descriptor
        return _file_version(self.path), descriptor is not None and _file_version(descriptor)

    def _record_failure(self, error: OSError) -> None:
        reason = "no_permission" if error.errno == errno.EPERM else ERRNO_REASONS.get(error.errno, "error")
        self.failure = Failure(reason, f"{self.path}: {error.strerror}")


def _file_version(path_or_descriptor: Path | int) -> tuple[int, int, int] | None:
    """Returns a regular file's inode, size and change time, or None for a device or a missing file."""
    try:
        file = os.stat(path_or_descriptor)  # noqa: PTH116
    except OSError:
        return None
    return (file.st_ino, file.st_size, file.st_ctime_ns) if stat.S_ISREG(file.st_mode) else None
