"""Splits log text into segments: runs of lines that are from one boot, and from one file or one section of a file.

A segment keeps only the last line of each kind of event, so its size does not depend on the length of the log.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import compress, count, islice
from operator import sub
from typing import NamedTuple

from exporter.explain.files import Damaged, Refused
from exporter.health.events import EventInterpreter, LoggedEvent, MessageJoiner
from exporter.health.kernel_lines import (
    DRIVER_MESSAGE,
    EVENT_WORDS,
    FIELDS,
    FIELDS_PROBLEM,
    MAX_DISORDER_SECONDS,
    KernelLine,
    LineSelector,
    parse_line,
)
from exporter.health.kernel_records import counts_from_zero_again

MAX_SEGMENTS = 2000
MAX_EVENT_KINDS = 20_000  # in all segments together
MAX_MESSAGE_CHARACTERS = 300
MAX_QUOTED_CHARACTERS = 80
MAX_HOSTS = 8
OPENING_LINES = 8  # of the drivers, kept to recognise a segment that repeats another
LINES_TO_TRY = 100  # of each block, until one of them is the kernel's

# An nvidia-bug-report has a line of underscores before each section, and a heading before each log.
SECTION_RULE = b"_" * 44
LOG_HEADING = re.compile(
    rb"[\s>]*(?:(?P<dmesg>dmesg)|journalctl -b -(?P<boots_ago>\d)"
    rb"|/var/log/(?:messages|syslog|kern\w*\.log|dmesg)\S*):\s*"
)
HEADING_WORDS = (SECTION_RULE, b"dmesg:", b"journalctl -b -", b" /var/log/")
# The whole seconds of an uptime, in dmesg's form and in /dev/kmsg's. They only pick lines to parse, so they are loose.
UPTIMES = (
    re.compile(rb"\[(?<!\]: \[) *(\d{1,12})\.\d+[\] ]"),
    re.compile(rb"\n\d,\d+,(\d{0,12}?)\d{1,6},"),
)
QUOTED_FAULT = re.compile(rb"NVRM: Xid \(|SXid \(|fallen off the bus|amdgpu [0-9a-f]{4}:")
# The end of dmesg's time, with at most one word before that time. A program's line in a log has more.
DAMAGED_PREFIX = re.compile(rb'[\s>]*(?:[^\s"<]+\s+)?[\\*+]*\[?[\w .:]{1,30}\d\\?\] +(?=NVRM|nvidia-nvswitch|amdgpu)')
XID_START = "NVRM: Xid ("
XID_WITH_CODE = re.compile(r"NVRM: Xid \([^)]*\): \d")


class LastEvent(NamedTuple):
    """The last line of one kind of event."""

    number: float  # its place among the segment's events
    line: KernelLine


class Segment:
    """Consecutive lines of one boot. `boots_ago` is known only from a heading of an nvidia-bug-report."""

    def __init__(self, file: str, section: int, boots_ago: int | None, *, starts_boot: bool) -> None:
        self.file = file
        self.section = section
        self.boots_ago = boots_ago
        self.starts_boot = starts_boot
        self.has_banner = False  # or journalctl's marker
        self.has_lines = False
        self.last_events: dict[tuple[str, str], LastEvent] = {}  # by GPU and event, in the order of their first lines
        self.opening_lines: list[KernelLine] = []
        self.first_date = self.last_date = b""
        self.first_timed: KernelLine | None = None  # of the lines that give an uptime
        self.last_timed: KernelLine | None = None

    def add_line(self, line: KernelLine) -> None:
        self.has_lines = True
        if line.date:
            self.first_date, self.last_date = self.first_date or line.date, line.date
        if line.uptime is not None:
            self.first_timed, self.last_timed = self.first_timed or line, line
        if len(self.opening_lines) < OPENING_LINES and DRIVER_MESSAGE.match(line.message):
            self.opening_lines.append(line)

    def add_event(self, event: LoggedEvent, number: int, line: KernelLine) -> None:
        if event.boot_seconds != number:
            # The end of a user's reset has the time of its start.
            line = next((seen.line for seen in self.last_events.values() if seen.number == event.boot_seconds), line)
        self.last_events[event.gpu, event.event] = LastEvent(event.boot_seconds, line)


class SegmentReader:
    """Reads the files of one machine into `segments`."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.hosts: set[bytes] = set()  # the first few that logged an event
        self.quoted_lines = 0  # that quote a driver, and that the kernel did not write
        self.damaged_line = ""  # the first that names a fault, and was changed so that it cannot be read
        self._section = self._event_kinds = self._event_lines = 0
        self._is_in_log = True  # and not in another section of an nvidia-bug-report
        self._has_kernel_lines = False
        self._joiner = MessageJoiner()
        self._interpreter = EventInterpreter()

    def read(self, file: str, blocks: Iterable[bytes]) -> None:
        """Adds one file's segments. Raises Damaged if it has no kernel lines."""
        self._begin_section(file, None, is_log=True)
        self._has_kernel_lines = False
        selector = LineSelector()
        for number, block in enumerate(_with_last_line_break(blocks)):
            if number == 0 and FIELDS.match(block):
                raise Refused(FIELDS_PROBLEM)
            text = selector.complete_lines(block)
            for line in selector.select(text, EVENT_WORDS + HEADING_WORDS, self._boundary_offsets(text)).values():
                self._add_text(line)
        if not self._has_kernel_lines:
            raise Damaged("it has no kernel lines. Give the output of dmesg or journalctl -k, as text or gzip")

    def _boundary_offsets(self, text: bytes) -> Iterator[int]:
        """Yields an offset in each line that may show where a boot or a section begins or ends."""
        yield 0
        if b"kernel: " in text:
            yield from (text.find(b"kernel: "), text.rfind(b"kernel: "))
        for pattern in UPTIMES:
            yield from _offsets_around_falls(pattern, text)
        if not self._has_kernel_lines:
            yield from (line_break.start() for line_break in islice(re.finditer(b"\n", text), LINES_TO_TRY))

    def _add_text(self, text: bytes) -> None:
        file = self.segments[-1].file
        if line := parse_line(text):
            if len(line.message) > MAX_MESSAGE_CHARACTERS:
                line = line._replace(message=line.message[:MAX_MESSAGE_CHARACTERS])
            self._add_line(line)
        elif heading := LOG_HEADING.fullmatch(text):
            boots_ago = b"0" if heading["dmesg"] else heading["boots_ago"]
            self._begin_section(file, int(boots_ago) if boots_ago else None, is_log=True)
        elif text.strip(b" \t\r>") == SECTION_RULE:
            self._begin_section(file, None, is_log=False)
        elif QUOTED_FAULT.search(text):
            if DAMAGED_PREFIX.match(text):
                self._record_damaged(text.decode(errors="replace"))
            else:
                self.quoted_lines += 1

    def _record_damaged(self, text: str) -> None:
        self.damaged_line = self.damaged_line or text.strip()[:MAX_QUOTED_CHARACTERS]

    def _add_line(self, line: KernelLine) -> None:
        # The other sections have a copy of the banner, and Xorg's log, which looks like dmesg's.
        if not (self._is_in_log or DRIVER_MESSAGE.match(line.message)):
            return
        self._has_kernel_lines = True
        segment = self.segments[-1]
        has_banner = line.starts_boot
        if has_banner or (segment.last_timed and counts_from_zero_again(segment.last_timed, line)):
            segment = self._begin(Segment(segment.file, segment.section, segment.boots_ago, starts_boot=True))
            segment.has_banner = has_banner
        segment.add_line(line)
        if reported := self._joiner.events_in(line.message):
            self._event_lines += 1
            kinds_before = len(segment.last_events)
            for event in self._interpreter.interpret(reported, self._event_lines):
                segment.add_event(event, self._event_lines, line)
            self._event_kinds += len(segment.last_events) - kinds_before
            if self._event_kinds > MAX_EVENT_KINDS:
                raise Refused(f"it has more than {MAX_EVENT_KINDS:,} different events. Give the last part of it")
            if line.host and len(self.hosts) < MAX_HOSTS:
                self.hosts.add(line.host)
        elif _is_damaged_xid(line.message):
            self._record_damaged(line.message)

    def _begin_section(self, file: str, boots_ago: int | None, *, is_log: bool) -> None:
        self._section += 1
        self._is_in_log = is_log
        self._begin(Segment(file, self._section, boots_ago, starts_boot=False))

    def _begin(self, segment: Segment) -> Segment:
        if self.segments and not self.segments[-1].has_lines:
            self.segments.pop()
        if len(self.segments) >= MAX_SEGMENTS:
            raise Refused(
                f"it has more than {MAX_SEGMENTS:,} boots. Give the last part of it, with the oldest line first"
            )
        self.segments.append(segment)
        self._joiner, self._interpreter = MessageJoiner(), EventInterpreter()
        return segment


def _is_damaged_xid(message: str) -> bool:
    """Returns True for an Xid that was cut before its code, or joined to the end of another line of a driver."""
    return XID_START in message and bool(DRIVER_MESSAGE.match(message)) and not XID_WITH_CODE.match(message)


def _with_last_line_break(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yields the blocks and then a line break. A lone carriage return ends a line only in text with no line feed."""
    has_line_feeds = False
    for block in blocks:
        has_line_feeds = has_line_feeds or b"\n" in block
        yield block if has_line_feeds else block.replace(b"\r", b"\n")
    yield b"\n"


def _offsets_around_falls(pattern: re.Pattern[bytes], text: bytes) -> Iterator[int]:
    """Yields the offsets of the first and last uptimes, and of those on each side of a fall.

    A log has too many lines to parse them all, so this loops in Python only if there is a fall.
    """
    found = pattern.findall(text)
    if not found:
        return
    seconds = list(map(int, map(b"0".__add__, found)))
    drops = map(sub, seconds, seconds[1:])
    wanted = {0, len(seconds) - 1}
    for index in compress(count(), map(MAX_DISORDER_SECONDS.__le__, drops)):
        wanted |= {index, index + 1}
    matches, taken = pattern.finditer(text), 0
    for index in sorted(wanted):
        yield next(islice(matches, index - taken, None)).end() - 1
        taken = index + 1
