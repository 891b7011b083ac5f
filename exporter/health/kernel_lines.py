"""Finds the kernel's lines in log text, in each form that /dev/kmsg, dmesg, journalctl and syslog give them."""

import re
from collections.abc import Iterable
from datetime import datetime, timezone
from functools import lru_cache
from typing import NamedTuple

BOOT_BANNER = "Linux version "
# A line with none of these words has no event, and starts no boot.
EVENT_WORDS = (b"NVRM", b"amdgpu", b"SXid", b"mlx5_core", BOOT_BANNER.encode(), b"-- Boot ", b"-- Reboot --")
MAX_LINE_BYTES = 8192
# Lines from different CPUs can be slightly out of order.
MAX_DISORDER_SECONDS = 5
# A record with a higher priority value has another facility than the kernel's, so a program wrote it.
LAST_KERNEL_PRIORITY = 7
MONTHS = (b"Jan", b"Feb", b"Mar", b"Apr", b"May", b"Jun", b"Jul", b"Aug", b"Sep", b"Oct", b"Nov", b"Dec")

NAME = rb"[^\s:\[\]<>]{1,12}"  # of a weekday or a month, in any language
CLOCK = rb"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
DATE = (
    rb"(?:%(name)s )?\d{4}-\d\d-\d\d[T ]%(clock)s(?:Z|[+-]\d\d:?\d\d)?"
    rb"|(?:%(name)s +)??%(name)s +\d\d? %(clock)s(?: \d{4})?"
    rb"|\d{10}\.\d{6}"
) % {b"name": NAME, b"clock": CLOCK}
SECONDS = rb"\d{1,12}\.\d{1,9}"
# What an editor, a mail program or Markdown puts before a pasted line. The last three are byte order marks.
QUOTING = rb"(?:[\s>|`\"']|[-*]\x20|\xef\xbb\xbf|\xff\xfe|\xfe\xff)*"
ONLY_QUOTING = re.compile(QUOTING)
PREFIX = re.compile(
    rb"""%(quoting)s(?:
        (?P<kmsg_priority>\d{1,4}),(?P<sequence>\d{1,19}),(?P<microseconds>\d{1,19}),[^;]*;  # /dev/kmsg
      | (?:<(?P<priority>\d{1,4})>(?:1\ (?=\d{4}-))? | kern\ *:\w+\ *:\ )?  # dmesg --raw or RFC 5424, or --decode
        (?:  # syslog, or journalctl
            (?: (?P<syslog_date>(?-x:%(date)s)(?:\ [A-Z]{2,5}|\ [+-]\d{2,4})?)\ +
              | \[\ *(?P<journal_uptime>%(seconds)s)(?:\ <[ \d.*]+>|\ +)?\]\ +  # short-monotonic, or short-delta
            )?
            (?:(?P<host>\w[\w.-]{0,253})\ +)?? (?:kern\.\w+\ )? kernel(?::|\ -\ -\ -\ )\ *
        )?
        (?: \[ (?: \ *(?P<uptime>%(seconds)s) | (?P<ctime>(?-x:%(date)s))
                 | \ *\+%(seconds)s | %(name)s\ {0,2}\d\d?\ \d\d:\d\d  # dmesg --reltime
                 | (?=<)
               ) (?:\ ?<\ *-?%(seconds)s>)? \]\ *  # dmesg --show-delta
          | (?P<iso_time>\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{6}[+-]\d\d:?\d\d)\ +  # dmesg --time-format iso
        )?
        (?:\[\ *[TC]\d+\]\ *)?  # the calling thread or CPU
    )"""
    % {b"quoting": QUOTING, b"date": DATE, b"seconds": SECONDS, b"name": NAME},
    re.VERBOSE,
)
DRIVER_MESSAGE = re.compile(
    r"NVRM[: ]|SXid \(|nvidia-(?:nvswitch|nvlink|modeset|uvm|peermem)|\[drm|amdgpu: "
    r"|(?:amdgpu|nvidia|mlx5_core|pcieport) [0-9a-fA-F]{4,8}:"
)
BOOT_START = re.compile(rf"{BOOT_BANNER}\d|-- Boot [0-9a-f]+ --|-- Reboot --")
COLOUR = re.compile(rb"\x1b\[[\d;]*[mK]")
NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
# The file name or line number that grep puts before a line.
GREP_PREFIX = re.compile(QUOTING + rb"(?:[A-Za-z./][^\s:]*:(?:\d+:)?|\d+:)")

# dmesg and journalctl indent the further lines of a message by the width of its prefix, which is at least this.
INDENT = rb"(?:> ?)* {14}"
CONTINUATION = re.compile(INDENT)
LAST_FIRST_LINE = re.compile(rb"(?s:.*)^(?!%s)(.*)\n" % INDENT, re.MULTILINE)
# How a log's line begins, whoever wrote it.
LOG_LINE = re.compile(rb"%s(?:%s|\[ *[\d<+]|<\d+>|\w+ *:\w+ *: )" % (QUOTING, DATE))
# How the output of dmesg --json begins, and that of journalctl's json, export and verbose.
FIELDS = re.compile(
    rb'(?:-- .*\n)?(?:(?:data: |\x1e)?\{\s*"(?:dmesg|[A-Z_]+)" ?:|__CURSOR=|.{0,60} \[s=[0-9a-f]{32};i=)'
)
FIELDS_PROBLEM = "it holds records as JSON or as fields, which are not read. Save plain lines of dmesg or journalctl -k"

ISO_DATE = re.compile(rb"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)[.,\d]*(?: ?(Z|UTC|[+-]\d\d):?(\d\d)?)?")
NAMED_DATE = re.compile(rb"(%s) +(\d\d?) (\d\d):(\d\d):(\d\d)[.,\d]*(?: (\d{4}))?" % b"|".join(MONTHS))
UNIX_DATE = re.compile(rb"\d{10}")


class KernelLine(NamedTuple):
    """One line that the kernel wrote, with its prefix taken apart."""

    message: str
    has_prefix: bool = False
    uptime: float | None = None
    sequence: int | None = None  # only /dev/kmsg numbers its records
    date: bytes = b""  # as the prefix gives it
    is_syslog_date: bool = False  # dmesg works out its dates from the uptime, so they drift
    host: bytes = b""

    @property
    def starts_boot(self) -> bool:
        """Returns True for the kernel's banner, and for journalctl's marker between two boots."""
        return BOOT_START.match(self.message) is not None


def parse_line(line: bytes) -> KernelLine | None:
    """Returns the line's parts, or None if the kernel did not write it.

    A line with no prefix is the kernel's only if it begins as a driver's message or the start of a boot does.
    """
    line = COLOUR.sub(b"", line).replace(NO_BREAK_SPACE, b" ").rstrip(b"\r")
    parsed = _parse_plain_line(line)
    if parsed is None and (grep_prefix := GREP_PREFIX.match(line)):
        rest = line[grep_prefix.end() :]
        # A program's name and a colon would be followed by a space.
        if not rest.startswith(b" ") and (parsed := _parse_plain_line(rest)) and not parsed.has_prefix:
            return None
    return parsed


def _parse_plain_line(line: bytes) -> KernelLine | None:
    prefix = PREFIX.match(line)
    if prefix is None:
        return None
    kmsg_priority, sequence, microseconds, priority, syslog_date, journal_uptime, host, uptime, ctime, iso_time = (
        prefix.groups()
    )
    if int(kmsg_priority or priority or 0) > LAST_KERNEL_PRIORITY:
        return None
    message = line[prefix.end() :].decode(errors="replace")
    if sequence:
        return KernelLine(message, True, int(microseconds) / 1e6, int(sequence))
    if ONLY_QUOTING.fullmatch(line, 0, prefix.end()):
        return KernelLine(message) if DRIVER_MESSAGE.match(message) or BOOT_START.match(message) else None
    uptime = uptime or journal_uptime
    date = syslog_date or ctime or iso_time or b""
    return KernelLine(message, True, float(uptime) if uptime else None, None, date, bool(syslog_date), host or b"")


@lru_cache(maxsize=16)
def parse_date(text: bytes, year: int) -> datetime | None:
    """Returns the date of a line's prefix, in `year` if it names none, or None if its month is not in English.

    It has a time zone only if the text gives an offset. Raises ValueError for a day that does not exist.
    """
    if iso := ISO_DATE.search(text):
        day, clock, zone_hours, zone_minutes = iso.groups()
        zone = b""
        if zone_hours in (b"Z", b"UTC"):
            zone = b"+00:00"
        elif zone_hours:
            zone = b"%s:%s" % (zone_hours, zone_minutes or b"00")
        return datetime.fromisoformat((day + b"T" + clock + zone).decode())
    if named := NAMED_DATE.search(text):
        month, day, hour, minute, second, own_year = named.groups()
        return datetime(int(own_year or year), MONTHS.index(month) + 1, int(day), int(hour), int(minute), int(second))
    if unix := UNIX_DATE.match(text):
        return datetime.fromtimestamp(int(unix[0]), timezone.utc)
    return None


class LineSelector:
    """Cuts a stream of bytes into lines, and picks out the few that are worth parsing."""

    def __init__(self) -> None:
        self._line_count = 0
        self._unfinished_line = b""
        self._first_line = b""  # the last line that was not the continuation of another

    def complete_lines(self, data: bytes) -> bytes:
        """Returns the lines that this data completes, and keeps the start of the next."""
        # A writer that keeps its offset after a truncation leaves a run of zero bytes before its next line.
        # Without its zero bytes, UTF-16 text reads as ASCII too.
        text = self._unfinished_line + data.replace(b"\0", b"")
        end = text.rfind(b"\n") + 1
        self._unfinished_line = text[end : end + MAX_LINE_BYTES]
        return text[:end]

    def select(self, text: bytes, words: Iterable[bytes], offsets: Iterable[int] = ()) -> dict[int, bytes]:
        """Returns the lines that contain one of the words or byte offsets, by line number.

        `text` must come from `complete_lines`. The last line is always included, because its uptime can show that the
        others are from an earlier boot. A line that continues another program's message is left out.
        """
        if not text:
            return {}
        starts = {text.rfind(b"\n", 0, offset) + 1 for offset in (*offsets, len(text) - 1)}
        for word in words:
            found = text.find(word)
            while found >= 0:
                starts.add(text.rfind(b"\n", 0, found) + 1)
                found = text.find(word, text.index(b"\n", found))
        lines = {}
        counted_to = 0
        for start in sorted(starts):
            end = text.index(b"\n", start)
            self._line_count += text.count(b"\n", counted_to, start) + 1
            line = text[start : min(end, start + MAX_LINE_BYTES)]
            is_continuation = CONTINUATION.match(line) is not None
            if not is_continuation:
                self._first_line = line
            elif earlier := LAST_FIRST_LINE.match(text, counted_to, start):
                self._first_line = earlier[1][:MAX_LINE_BYTES]
            if not (is_continuation and _begins_other_message(self._first_line)):
                lines[self._line_count] = line
            counted_to = end + 1
        return lines


def _begins_other_message(line: bytes) -> bool:
    """Returns True for a log line that is not from a GPU or network driver.

    Text that is not a log line at all, such as a note above a pasted log, gives False.
    """
    if parsed := parse_line(line):
        return DRIVER_MESSAGE.match(parsed.message) is None
    return LOG_LINE.match(COLOUR.sub(b"", line)) is not None
