"""Captures what a GPU showed in an incident: once when the incident opens, and once more a minute later."""

import re
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from msgspec import json
from msgspec.structs import replace

from exporter.base.actions import takes_out_of_service
from exporter.base.clock import Moment
from exporter.core.snapshot import Snapshot
from exporter.data_path.readings import DataPath
from exporter.health.causes import causes_first
from exporter.health.events import pci_address
from exporter.health.evidence_files import Capture, CardFile, EvidenceFiles, NewCapture
from exporter.health.kernel_records import parse_record
from exporter.health.state import Finding, Health, LogBatch, State

SECOND_CAPTURE_SECONDS = 60
OLDEST_LINE_SECONDS = 3600
MAX_LINES = 200
MAX_LINE_CHARACTERS = 1024
# Among lines that differ only in their numbers, this many of the first and of the last are kept.
FIRST_OF_A_KIND = 15
LAST_OF_A_KIND = 5
MAX_ADDRESSES = 128
# With these limits, five captures and the history stay under 1 MiB.
KERNEL_LINE_BYTES = 32 << 10
METRIC_BYTES = 48 << 10

ADDRESS = re.compile(r"\b[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?")
DRIVERS = re.compile(rb"NVRM|nvidia |amdgpu|pcieport")
# NVIDIA's serial and firmware dumps follow an Xid, and name no address.
CONTINUATION = re.compile(r"NVRM: GPU(?:\d+| Board) ")
XID_LINE = re.compile(r"NVRM: Xid \([^)]*\): \d+")
WITHOUT_HEX_DIGITS = str.maketrans("", "", "0123456789abcdefABCDEF")

_cached_pci_address = lru_cache(maxsize=MAX_ADDRESSES)(pci_address)


class Line(NamedTuple):
    """One kernel message, numbered in the order of the log."""

    number: int
    boot_seconds: float
    text: str


class RecentLines:
    """Keeps one GPU's latest kernel lines.

    A flood of one kind of line pushes out neither the first lines of that kind nor lines of other kinds.
    """

    def __init__(self) -> None:
        self._lines_by_kind: dict[str, deque[Line]] = {}  # the kind that was logged last comes last
        self._count = 0

    def add(self, text: str, boot_seconds: float) -> None:
        xid = XID_LINE.match(text)
        kind = xid[0] if xid else text.translate(WITHOUT_HEX_DIGITS)[:80]
        lines = self._lines_by_kind.pop(kind, None) or deque()
        self._lines_by_kind[kind] = lines
        while lines and lines[0].boot_seconds < boot_seconds - OLDEST_LINE_SECONDS:
            lines.popleft()
        self._count += 1
        lines.append(Line(self._count, boot_seconds, text))
        if len(lines) > FIRST_OF_A_KIND + LAST_OF_A_KIND:
            del lines[FIRST_OF_A_KIND]
        if len(self._lines_by_kind) > MAX_LINES:
            del self._lines_by_kind[next(iter(self._lines_by_kind))]

    def since(self, boot_seconds: float) -> list[str]:
        """Returns the lines logged since that time, in order. If there are too many, each kind keeps its earliest."""
        by_place_in_kind: list[tuple[int, Line]] = []
        for lines in self._lines_by_kind.values():
            by_place_in_kind += enumerate(line for line in lines if line.boot_seconds >= boot_seconds)
        chosen = [line for _, line in sorted(by_place_in_kind)[:MAX_LINES]]
        return [line.text for line in sorted(chosen)]


@dataclass
class NewIncident:
    """An incident of one GPU that is still waiting for its second capture."""

    first_finding: Finding
    opened_at: Moment
    health: Health  # the latest in which the incident was open
    reading: Snapshot | None
    may_have_been_reset: bool = False


class EvidenceRecorder:
    """Keeps each GPU's recent kernel lines and last good reading, and hands captures of them to `files`.

    `render_metrics` returns a snapshot's series of hardware and health, as `/metrics` has them.
    """

    def __init__(self, files: EvidenceFiles, render_metrics: Callable[[Snapshot], str]) -> None:
        self._files = files
        self._render_metrics = render_metrics
        self._lines: defaultdict[str, RecentLines] = defaultdict(RecentLines)
        self._last_logged_address = ""
        self._last_good_readings: dict[str, Snapshot] = {}
        # An incident is known by its GPU's address and its number.
        self._open_incidents: set[tuple[str, int]] = set()
        self._new_incidents: dict[tuple[str, int], NewIncident] = {}

    def record_log(self, batch: LogBatch, now: Moment) -> None:
        for line in filter(DRIVERS.search, batch.lines):
            record = parse_record(line, batch, now)
            if record is None:
                continue
            text = record.line.message[:MAX_LINE_CHARACTERS]
            for address in self._addresses_in(text):
                if address in self._lines or address in self._last_good_readings or len(self._lines) < MAX_ADDRESSES:
                    self._lines[address].add(text, record.boot_seconds)

    def record_reading(self, snapshot: Snapshot) -> None:
        for gpu in snapshot.gpus:
            if gpu.reading and not gpu.reading.is_empty:
                self._last_good_readings[gpu.address] = snapshot

    def update(self, health: Health, now: Moment) -> None:
        """Captures each incident that has just opened, and each that opened a minute ago."""
        incidents = _findings_by_incident(health.state)
        for key, findings in incidents.items():
            if key not in self._open_incidents:
                reading = self._last_good_readings.get(findings[0].gpu)
                self._new_incidents[key] = NewIncident(findings[0], now, health, reading)
                self._capture(key)
            if key in self._new_incidents:
                self._choose_reading(self._new_incidents[key], findings, health)
        self._open_incidents = set(incidents)

        for key, incident in list(self._new_incidents.items()):
            if now.boot_seconds - incident.opened_at.boot_seconds >= SECOND_CAPTURE_SECONDS:
                self._capture(key)
                del self._new_incidents[key]

    async def cards(self) -> list[CardFile]:
        """Returns every card's captures, up to date. Raises OSError, or asyncio's TimeoutError."""
        for key in self._new_incidents:
            self._capture(key)
        return await self._files.cards()

    async def close(self) -> None:
        """Makes the second captures that are still to come, and saves them."""
        for key in self._new_incidents:
            self._capture(key)
        await self._files.close()

    def _addresses_in(self, text: str) -> set[str]:
        """Returns the devices that a kernel line is about."""
        addresses = [_cached_pci_address(address) for address in ADDRESS.findall(text)]
        if text.startswith("pcieport"):
            return set(addresses[1:])  # the first is the port's own
        if addresses:
            self._last_logged_address = addresses[0]
        elif not CONTINUATION.match(text):
            return set()
        return {self._last_logged_address}

    def _choose_reading(self, incident: NewIncident, findings: list[Finding], health: Health) -> None:
        """Keeps the first good reading after the newest finding began, since a counter can lag behind the log.

        It takes none after a pause or a reset, which can wipe the counters.
        """
        address = incident.first_finding.gpu
        reset_at = health.state.gpus[address].reset_at_boot_seconds
        if health.state.paused_until_seconds or reset_at != incident.health.state.gpus[address].reset_at_boot_seconds:
            incident.may_have_been_reset = True
        if incident.may_have_been_reset:
            return
        incident.health = health
        newest_seconds = max(finding.since_seconds for finding in findings)
        if incident.reading is None or incident.reading.taken_at.wall_seconds <= newest_seconds:
            incident.reading = self._last_good_readings.get(address)

    def _capture(self, key: tuple[str, int]) -> None:
        (address, number), incident = key, self._new_incidents[key]
        finding, opened_at = incident.first_finding, incident.opened_at
        began_boot_seconds = opened_at.boot_seconds - max(opened_at.wall_seconds - finding.since_seconds, 0)
        kernel_lines = self._lines[address].since(began_boot_seconds - OLDEST_LINE_SECONDS)
        capture = Capture(
            at_seconds=finding.since_seconds,
            finding=finding.name,
            kernel_lines=_first_within(kernel_lines, KERNEL_LINE_BYTES),
            metrics="".join(_first_within(self._series_of(address, incident), METRIC_BYTES)),
        )
        self._files.add(NewCapture(address, incident.health.state.gpus[address].identity, number, capture))

    def _series_of(self, address: str, incident: NewIncident) -> list[str]:
        """Returns the GPU's lines of `/metrics`, with nothing from a reading of another card in its slot."""
        snapshot = incident.reading or Snapshot(incident.opened_at)
        uuid = incident.health.state.gpus[address].identity.uuid
        card = tuple(gpu for gpu in snapshot.gpus if (gpu.address, gpu.identity.uuid) == (address, uuid))
        text = self._render_metrics(replace(snapshot, gpus=card, records=(incident.health, snapshot.find(DataPath))))
        return [f"{line}\n" for line in text.split("\n") if f'gpu="{address}"' in line or f'device="{address}"' in line]


def _findings_by_incident(state: State) -> dict[tuple[str, int], list[Finding]]:
    """Returns the findings of each open incident, the likeliest cause first."""
    incidents: dict[tuple[str, int], list[Finding]] = {}
    for finding in causes_first(state.findings):
        if finding.tracking.incident > 0 and finding.gpu in state.gpus:
            incidents.setdefault((finding.gpu, finding.tracking.incident), []).append(finding)

    # A fatal error that may be any GPU's is a finding of the node, which has no incident number. It is captured
    # for each GPU that logged it and has no incident of its own, under a number made from its time.
    captured = {address for address, _ in incidents}
    for finding in state.open_findings:
        if finding.gpu or not takes_out_of_service(finding.action):
            continue
        for count in state.event_counts:
            if count.event in finding.tracking.events and count.gpu in state.gpus and count.gpu not in captured:
                captured.add(count.gpu)
                incidents[count.gpu, int(finding.since_seconds * 1000)] = [replace(finding, gpu=count.gpu)]
    return incidents


def _first_within(lines: list[str], limit_bytes: int) -> list[str]:
    """Returns as many of the first lines as fit in that many bytes of JSON."""
    for count, line in enumerate(lines):
        limit_bytes -= len(json.encode(line))
        if limit_bytes < 0:
            return lines[:count]
    return lines
