"""Dates each kernel line, and decides which lines are from this boot and have not been counted."""

import zlib
from collections import Counter
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.health.kernel_lines import MAX_DISORDER_SECONDS, KernelLine, parse_date, parse_line
from exporter.health.state import LineMark, LogBatch, State

# The log's clock can start before the boot clock, and no time server corrects its rate.
MAX_CLOCK_OFFSET_SECONDS = 60
MAX_CLOCK_DRIFT_RATIO = 0.0005


class KernelRecord(NamedTuple):
    """One line of this node's log, with its time on the boot clock."""

    line: KernelLine
    boot_seconds: float  # when it was logged, if it is in the backlog and says so, or else when it was read
    # For a syslog line in the backlog: its date does not exist, or is not between the boot and now.
    is_dated_outside_boot: bool


def parse_record(text: bytes, batch: LogBatch, now: Moment) -> KernelRecord | None:
    """Returns the line with its time, or None if the kernel did not write it."""
    line = parse_line(text)
    if line is None:
        return None
    logged_at = line.uptime
    is_dated_outside_boot = False
    if line.is_syslog_date and batch.is_backlog:
        try:
            dated_at = _boot_seconds_of_date(line.date, now)
        except (ValueError, OverflowError):
            dated_at, is_dated_outside_boot = None, True
        if dated_at is not None:
            is_dated_outside_boot = not 0 <= dated_at <= now.boot_seconds + MAX_DISORDER_SECONDS
        if logged_at is None:
            logged_at = dated_at
    if logged_at is None or not batch.is_backlog:
        logged_at = now.boot_seconds
    return KernelRecord(line, min(logged_at, now.boot_seconds), is_dated_outside_boot)


def _boot_seconds_of_date(text: bytes, now: Moment) -> float | None:
    """Converts a syslog date to the boot clock. One that names no year is taken to be within the last twelve months."""
    year = datetime.fromtimestamp(now.wall_seconds).year
    date = parse_date(text, year)
    if date and date.timestamp() > now.wall_seconds + MAX_DISORDER_SECONDS:
        date = parse_date(text, year - 1)
    return now.boot_seconds_at(date.timestamp()) if date else None


def counts_from_zero_again(previous: KernelLine, line: KernelLine) -> bool:
    """Returns True if the sequence number or the uptime falls between two lines, as it does when a boot starts."""
    if previous.sequence is not None and line.sequence is not None:
        return line.sequence < previous.sequence
    if previous.uptime is None or line.uptime is None:
        return False
    return line.uptime < previous.uptime - MAX_DISORDER_SECONDS


class BootFinder:
    """Finds which lines of a log file are from this boot, since the file can also contain earlier boots."""

    def __init__(self, last_read_at_boot_seconds: float) -> None:
        self._last_read_at = last_read_at_boot_seconds  # by an earlier run in this boot, or 0
        self._previous: KernelLine | None = None  # the last that had an uptime
        self._has_seen_boot_start = False

    def ends_earlier_boot(self, line: KernelLine, now: Moment) -> bool:
        """Returns True if this line shows that all the lines before it are from an earlier boot."""
        if line.uptime is None:
            return line.starts_boot
        previous, self._previous = self._previous, line
        if _is_ahead_of(line.uptime, now.boot_seconds):
            self._has_seen_boot_start = False
            return True
        starts_boot = line.starts_boot or (previous is not None and counts_from_zero_again(previous, line))
        self._has_seen_boot_start |= starts_boot
        return starts_boot

    def is_from_earlier_boot(self, record: KernelRecord, file_modified_seconds: float, now: Moment) -> bool:
        """Returns True if the file's age, the line's uptime or its syslog date puts the line in an earlier boot."""
        if file_modified_seconds < now.wall_seconds_at(0):
            return True
        if record.line.uptime is None:
            return record.is_dated_outside_boot
        if _is_ahead_of(record.line.uptime, now.boot_seconds):
            return True
        # The clock or the time zone may be wrong. So an uptime outweighs the date if it runs from a boot's start, or if
        # it falls in the time for which the daemon was stopped.
        is_since_last_read = self._last_read_at > 0 and not _is_ahead_of(self._last_read_at, record.line.uptime)
        return record.is_dated_outside_boot and not (self._has_seen_boot_start or is_since_last_read)


def _is_ahead_of(seconds: float, other_seconds: float) -> bool:
    """Compares a time on the log's clock with one on the boot clock, allowing for the difference between them."""
    return seconds > other_seconds * (1 + MAX_CLOCK_DRIFT_RATIO) + MAX_CLOCK_OFFSET_SECONDS


class LogPosition:
    """Remembers the last line with an event, and recognises it when the log is read from the start again.

    A record of /dev/kmsg is recognised by its sequence number. Any other line is recognised by its `LineMark`, and a
    line with an earlier uptime than the mark's came before it. `cursor` and `mark` change only in `commit`.
    """

    def __init__(self, saved: State) -> None:
        self.cursor = saved.kernel_log_cursor
        self.mark = saved.last_counted_line
        # Earlier releases saved a checksum of each recent line, or at first only the number of the last.
        self._old_checksums = saved.counted_lines or {}
        self._old_line_number = saved.kernel_log_cursor if saved.counted_lines is None else -1
        self.rewind()

    def rewind(self) -> None:
        """Prepares to read the log from its start, and drops whatever has not been committed."""
        self._next_cursor = self.cursor
        self._next_mark = self._wanted = self.mark
        self.is_past_mark = False  # the lines that follow were logged since the last run, and so in this boot
        self._index = self._checksum = self._previous_checksum = 0
        self._old_occurrences: Counter[str] = Counter()

    @property
    def is_searching(self) -> bool:
        """Returns True while a later line may still show that the lines read so far were counted before."""
        return self._wanted is not None

    def was_counted(self, line: bytes, number: int, record: KernelRecord, batch: LogBatch) -> bool:
        """Returns True if this line, and so every line before it, has already been counted.

        Call it for every line that has an event, in order.
        """
        if record.line.sequence is not None:
            return batch.is_catching_up and record.line.sequence <= self.cursor
        self._index += 1
        self._previous_checksum, self._checksum = self._checksum, zlib.crc32(line.rstrip())
        # With no prefix, a new line can have the same text as one that was rotated away.
        may_be_repeat = record.line.has_prefix or batch.is_catching_up
        if (may_be_repeat and self._is_at_mark()) or (batch.is_backlog and self._was_counted_by_old_release(number)):
            self.is_past_mark = True
            # The line's own uptime is not taken, because the mark may be on a skipped line of an earlier boot.
            uptime = self._wanted.uptime if self._wanted else None
            self._next_mark = LineMark(self._checksum, self._previous_checksum, self._index, uptime)
            return True
        if self.is_past_mark or self._wanted is None or self._wanted.uptime is None or record.line.uptime is None:
            return False
        return record.line.uptime < self._wanted.uptime

    def advance(self, record: KernelRecord) -> None:
        """Moves the position to the line that `was_counted` saw last."""
        if record.line.sequence is None:
            self._next_mark = LineMark(self._checksum, self._previous_checksum, self._index, record.line.uptime)
        else:
            self._next_cursor = record.line.sequence

    def forget_earlier_boot(self) -> None:
        """Drops the sequence number and the uptime reached so far, since both start again with each boot."""
        self._next_cursor = self.cursor
        if self._next_mark:
            self._next_mark = replace(self._next_mark, uptime=None)

    def commit(self) -> None:
        """Makes the position reached so far the one to save."""
        if self.is_past_mark or self._next_mark != self.mark:
            self._wanted = None
        self.cursor, self.mark = self._next_cursor, self._next_mark

    def _is_at_mark(self) -> bool:
        mark = self._wanted
        if mark is None or self._checksum != mark.checksum:
            return False
        if self._index > 1 and self._previous_checksum != mark.previous_checksum:
            return False
        # Of several lines with this text, it is the last one that is no further into the file than the mark was.
        return self._index <= mark.index or not self.is_past_mark

    def _was_counted_by_old_release(self, line_number: int) -> bool:
        if not self._old_checksums:
            return line_number <= self._old_line_number
        checksum = f"{self._checksum:08x}"
        if checksum not in self._old_checksums:
            return False
        self._old_occurrences[checksum] += 1
        return self._old_occurrences[checksum] <= self._old_checksums[checksum]
