"""GPU events in the kernel log. Reading /dev/kmsg without blocking cannot hang, so this runs in the server."""

import errno
import os
import re
import stat
import time
from typing import NamedTuple

from exporter.readings.base import Failure
from exporter.sources.base import SourceError

READS_PER_BATCH = 1000
BYTES_PER_BATCH = 1 << 19
MAX_LINE_BYTES = 8192
LARGEST_XID = 999

# /dev/kmsg's own prefix, or else that of dmesg or syslog. Patterns match from the start of the message, because the
# names of processes appear further on, and users choose those.
RECORD = re.compile(rb"(\d{1,4}),(\d{1,19}),(\d{1,19}),[^;]*;|(?:[^\[]{0,80}? kernel: )?(?:\[[^\]]{1,40}\] )?")
ADDRESS = r"([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})(\.[0-7])?"
XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{ADDRESS}[^)]*\): (\d{{1,4}}),(.*)", re.IGNORECASE)
FALLEN = re.compile(rf"NVRM: (?:GPU (?:at )?|The NVIDIA GPU ){ADDRESS}.{{0,120}}?fallen off the bus", re.IGNORECASE)
AMDGPU = re.compile(rf"amdgpu {ADDRESS}: (?:amdgpu: |\[drm[^ ]*( \[amdgpu\]\])? |\*ERROR\* |\{{\d+\}} ?)*(.*)")
AMDGPU_EVENTS = {
    "reset": re.compile(r"GPU reset begin"),
    "reset_failed": re.compile(r"GPU reset\(\d+\) failed|GPU Recovery Failed"),
    "ring_timeout": re.compile(r"ring \S+ timeout"),
    # This one is logged against every GPU of a hive, so it is counted and blames none of them.
    "ras_fatal": re.compile(r"uncorrectable hardware error ?\(ERREVENT"),
}
# Newer drivers log each change twice, as "new" and "in total". Older ones log only a total, at every query.
RAS = re.compile(
    r"(?:socket: \d+,? )?(?:die: \d+,? )?([1-9]\d{0,18}) (new )?"
    r"(un)?correctable hardware errors detected in (\w+) block"
)


class LoggedEvent(NamedTuple):
    gpu: str
    event: str
    at_seconds: float


class KernelLog:
    def __init__(self, path: str, cursor: int) -> None:
        """Records up to the cursor, which is a sequence number, have been dealt with in an earlier run."""
        self.path = path
        self.cursor = cursor
        self.failure: Failure | None = None
        self.overruns = 0
        self.has_more = False
        self._descriptor: int | None = None
        self._unfinished = b""
        self._lines_read = 0
        self._in_backlog = True
        self._ras_totals: dict[tuple[str, ...], str] = {}

    def read_batch(self) -> list[LoggedEvent]:
        try:
            *lines, self._unfinished = (self._unfinished + self._read()).split(b"\n")
            self.failure = None
        except OSError as error:
            reason = (
                "no_permission" if error.errno == errno.EPERM else SourceError.from_os_error(error, "").failure.reason
            )
            self.failure, self.has_more = Failure(reason, f"{self.path}: {error.strerror}"), False
            self.close()
            return []
        self._unfinished = self._unfinished[:MAX_LINE_BYTES]
        events = [event for line in lines for event in self.events_in(line)]
        self._in_backlog &= self.has_more
        return events

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._lines_read = None, 0

    def _read(self) -> bytes:
        """The device gives one record for each read."""
        descriptor, data = self._open(), bytearray()
        self.has_more = True
        for _ in range(READS_PER_BATCH):
            try:
                chunk = os.read(descriptor, MAX_LINE_BYTES)
            except BrokenPipeError:
                self.overruns += 1
                continue
            except BlockingIOError:
                chunk = b""
            data += chunk
            if not chunk or len(data) > BYTES_PER_BATCH:
                self.has_more = bool(chunk)
                break
        return bytes(data)

    def _open(self) -> int:
        if self._descriptor is not None and stat.S_ISREG((opened := os.fstat(self._descriptor)).st_mode):
            named = os.stat(self.path)  # noqa: PTH116
            if named.st_ino != opened.st_ino or named.st_size < os.lseek(self._descriptor, 0, os.SEEK_CUR):
                # The file has been rotated.
                self.close()
                self.cursor = -1
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        return self._descriptor

    def events_in(self, line: bytes) -> list[LoggedEvent]:
        self._lines_read += 1
        if (b"NVRM" not in line and b"amdgpu" not in line) or not (prefix := RECORD.match(line)):
            return []
        priority, sequence, microseconds = (int(number or 0) for number in prefix.groups())
        position = sequence if prefix[2] else self._lines_read
        # From priority 8 up, a record was written by a program and not by the kernel.
        # And what a syslog file already holds may be from an earlier boot.
        if priority >= 8 or (self._in_backlog and b" kernel: " in prefix[0]):
            return []
        events = self._parse(line[prefix.end() : MAX_LINE_BYTES].decode(errors="replace"))
        if not events or (self._in_backlog and position <= self.cursor):
            return []
        self.cursor = position
        age = max(time.monotonic() - microseconds / 1e6, 0) if self._in_backlog and prefix[3] else 0
        return [LoggedEvent(gpu, event, round(time.time() - age, 3)) for gpu, event in events]

    def _parse(self, message: str) -> list[tuple[str, str]]:
        if xid := XID.match(message):
            code, text = int(xid[3]), re.sub(r"name=.*?, ", "", xid[4])
            is_fatal_link = 144 <= code <= 150 and re.search(r"\bFatal\b", text)
            return [
                (_address(xid), event)
                for event in [str(min(code, LARGEST_XID))] + ["nvlink_fatal"] * bool(is_fatal_link)
            ]
        if fallen := FALLEN.match(message):
            return [(_address(fallen), "fell_off_bus")]
        if not (amdgpu := AMDGPU.match(message)):
            return []
        gpu, text = _address(amdgpu), amdgpu[4]
        if ras := RAS.match(text):
            key = gpu, ras[3] or "", ras[4]
            if not ras[2] and (self._ras_totals.get(key) == ras[1] or len(self._ras_totals) > 4096):
                return []
            self._ras_totals |= {} if ras[2] else {key: ras[1]}
            return [(gpu, "ras_uncorrectable" if ras[3] else "ras_correctable")]
        return [(gpu, event) for event, pattern in AMDGPU_EVENTS.items() if pattern.match(text)]


def _address(match: re.Match[str]) -> str:
    domain, _, rest = match[1].lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}{match[2] or '.0'}"
