"""Finds events in kernel messages, matches them with NVML's Xids, and counts each event once. It does no I/O."""

import re
from collections.abc import Collection
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.config import forms
from exporter.core.gpu import XidsSeen
from exporter.core.kernel_event import RESET, RESET_BY_DRIVER, RESET_BY_USER, RESET_FAILED, RESET_SUCCEEDED
from exporter.data_path import device_messages
from exporter.gpus.nvidia.nvrm_messages import FIRST_OF_SEVERAL_LINES, XID
from exporter.gpus.vendors import VENDORS
from exporter.health.kernel_records import BootFinder, KernelRecord, LogPosition, parse_record
from exporter.health.state import EventCount, LogBatch, State

LARGEST_XID = 999
MAX_KINDS = 2048
MAX_LISTENERS = 1024
MAX_JOINED_CHARACTERS = 200
# Lines that are read at the same moment are dated this far apart, to keep their order.
TICK_SECONDS = 1e-7
# The event for a successful reset that a person requested. It is dated at the start of the reset, because a reset
# clears only what was logged before it began.
USER_RESET_DONE = "user_reset_done"


def _gpu_wordings() -> list[tuple[str, str]]:
    """Returns the pattern of each wording in the vendors' tables, with the name of its event."""
    wordings = []
    for vendor in VENDORS.values():
        for event in vendor.kernel_events:
            wordings += [(event.name, wording.pattern) for wording in event.wordings]
    return wordings


@cache
def _gpu_patterns() -> list[tuple[str, re.Pattern[str]]]:
    """Returns the name and compiled pattern of each GPU kernel message. They compile on first use, to start faster."""
    return [(name, re.compile(pattern)) for name, pattern in _gpu_wordings()]


def _any_wording() -> re.Pattern[str]:
    """Returns all the tables as one pattern without group names, so that a line in none of them costs one match."""
    patterns = [pattern for _, pattern in _gpu_wordings()]
    patterns += [compiled.pattern for _, compiled in device_messages.PATTERNS]
    return re.compile(re.sub(r"\(\?P<\w+>", "(?:", "|".join(patterns)))


ANY_XID = re.compile(XID + r"(?P<code>\d{1,4}),")
ANY_WORDING = _any_wording()


class MessageEvent(NamedTuple):
    """An event that one message reports."""

    gpu: str  # empty for the node
    name: str  # an Xid is named by its number
    # If the message gives a running total: the words that say what is counted, and the total.
    subject: str = ""
    total: str = ""


class LoggedEvent(NamedTuple):
    """One or more events of one kind, with the time of the last."""

    gpu: str
    event: str
    boot_seconds: float
    times: int = 1


@lru_cache(maxsize=256)
def pci_address(text: str) -> str:
    """Returns a logged PCI address in its usual form. NVIDIA's lines leave out the function."""
    return forms.pci_address(text if "." in text else f"{text}.0")


def events_in_message(message: str) -> list[MessageEvent]:
    """Returns the events that a kernel message reports, by the vendors' tables."""
    events = []
    if xid := ANY_XID.match(message):
        events.append(MessageEvent(pci_address(xid["gpu"]), str(min(int(xid["code"]), LARGEST_XID))))
    if not ANY_WORDING.match(message):
        return events
    if device_event := device_messages.event_in(message):
        events.append(MessageEvent("", device_event.name))
    by_name = {}
    for name, pattern in _gpu_patterns():
        if match := pattern.match(message):
            by_name[name] = _event_of_match(name, match)
    return [*events, *by_name.values()]


def _event_of_match(name: str, match: re.Match[str]) -> MessageEvent:
    groups = match.groupdict()
    gpu = pci_address(groups["gpu"]) if groups.get("gpu") else ""
    if not groups.get("total"):
        return MessageEvent(gpu, name)
    # The number in braces before the total differs from one query to the next.
    before = match.string[: match.start("total")].rpartition("}")[2]
    after = match.string[match.end("total") : match.end()]
    return MessageEvent(gpu, name, before + after, groups["total"])


class MessageJoiner:
    """Puts together a driver's message that the log gives as several lines."""

    def __init__(self) -> None:
        self._unfinished = ""

    def events_in(self, line: str) -> list[MessageEvent]:
        """Returns the events of a line's message, or of the message that this line completes."""
        if events := events_in_message(line):
            self._unfinished = ""
        elif FIRST_OF_SEVERAL_LINES.fullmatch(line):
            self._unfinished = line
        elif self._unfinished and line.startswith("NVRM: "):
            message = f"{self._unfinished} {line}"
            events = events_in_message(message)
            self._unfinished = "" if events or len(message) > MAX_JOINED_CHARACTERS else message
        return events


class EventInterpreter:
    """Interprets messages that depend on earlier ones in the same boot: running error totals, and resets."""

    def __init__(self) -> None:
        self._totals: dict[tuple[str, str], str] = {}
        self._reset_start: LoggedEvent | None = None
        self._own_reset_starts: dict[str, LoggedEvent] = {}  # by GPU, since cards in no hive are reset side by side
        self._gpus_reset: set[str] = set()

    def forget_totals(self) -> None:
        self._totals.clear()

    def interpret(self, reported: list[MessageEvent], boot_seconds: float) -> list[LoggedEvent]:
        """Returns a message's events, leaving out any that repeats an unchanged total.

        If the message completes a reset that a person requested, USER_RESET_DONE is added.
        """
        events = []
        for gpu, name, subject, total in reported:
            if total:
                if self._totals.get((gpu, subject)) == total:
                    continue
                self._totals[gpu, subject] = total
                if len(self._totals) > MAX_KINDS:
                    del self._totals[next(iter(self._totals))]
            event = LoggedEvent(gpu, name, boot_seconds)
            events.append(event)
            if user_reset := self._pair_reset(event):
                events.append(user_reset)
        return events

    def _pair_reset(self, event: LoggedEvent) -> LoggedEvent | None:
        """Follows amdgpu's resets, and returns USER_RESET_DONE when one that a person asked for has succeeded.

        One GPU of a hive logs the start of a reset, and then each logs its own result.
        """
        if event.event in (RESET, RESET_BY_USER, RESET_BY_DRIVER):
            self._reset_start = self._own_reset_starts[event.gpu] = event
            self._gpus_reset.clear()
        elif event.event in (RESET_FAILED, RESET_SUCCEEDED) and event.gpu not in self._gpus_reset:
            self._gpus_reset.add(event.gpu)
            start = self._own_reset_starts.pop(event.gpu, self._reset_start)
            if event.event == RESET_SUCCEEDED and start and start.event == RESET_BY_USER:
                return LoggedEvent(event.gpu, USER_RESET_DONE, start.boot_seconds)
        return None


class KernelLineParser:
    """Turns batches of lines into the events of this boot that have not been counted yet.

    While a log is read from its start, a later line can show that the earlier ones were counted before, or belong to
    an earlier boot. So their events are buffered, as one count for each kind, until the reader has caught up.
    """

    def __init__(self, saved: State) -> None:
        self.is_behind = False  # the log has lines whose events have not been returned yet
        self._position = LogPosition(saved)
        self._last_run_read_at = saved.log_read_at_boot_seconds
        self._boots = BootFinder(self._last_run_read_at)
        self._buffered: dict[tuple[str, str], LoggedEvent] = {}
        self._has_read_backlog = False
        # Events that the last run did not count are dated after its last read of the log, because logged uptimes drift.
        self._last_event_at = self._committed_event_at = saved.log_read_at_boot_seconds
        self._joiner = MessageJoiner()
        self._interpreter = EventInterpreter()

    def events_in(self, batch: LogBatch, now: Moment) -> list[LoggedEvent]:
        """Returns the new events of this batch and of any earlier batches whose events were buffered."""
        if batch.is_from_start:
            self._position.rewind()
            self._boots = BootFinder(self._last_run_read_at)
            if self._buffered:
                self._interpreter.forget_totals()
            self._drop_buffered()
        for line, number in zip(batch.lines, batch.line_numbers or count(1), strict=False):
            if record := parse_record(line, batch, now):
                self._add_line(line, number, record, batch, now)
        self.is_behind = batch.is_incomplete
        must_buffer = batch.is_incomplete and (batch.is_catching_up or self._position.is_searching)
        if must_buffer and len(self._buffered) <= MAX_KINDS:
            return []
        if not must_buffer:
            self._position.commit()
            self._has_read_backlog = True
        self._committed_event_at = self._last_event_at
        events = list(self._buffered.values())
        self._buffered.clear()
        return events

    def with_position(self, state: State) -> State:
        """Returns the state with the position up to which `events_in` has returned the events."""
        if not self._has_read_backlog:
            return state
        mark = self._position.mark
        # If `counted_lines` were None, the next run would mistake the cursor for the first release's line number.
        return replace(state, kernel_log_cursor=self._position.cursor, last_counted_line=mark, counted_lines={})

    def _add_line(self, line: bytes, number: int, record: KernelRecord, batch: LogBatch, now: Moment) -> None:
        # Only a file's backlog can be from an earlier boot.
        modified_at = batch.file_modified_seconds if batch.is_backlog and not self._position.is_past_mark else None
        if modified_at is not None and self._boots.ends_earlier_boot(record.line, now):
            self._drop_buffered()
            self._interpreter = EventInterpreter()
            self._position.forget_earlier_boot()
        reported = self._joiner.events_in(record.line.message)
        if not reported:
            return
        was_counted = self._position.was_counted(line, number, record, batch)
        if not was_counted and modified_at is not None and self._boots.is_from_earlier_boot(record, modified_at, now):
            self._position.advance(record)
            self._position.forget_earlier_boot()
            return
        logged_at = max(record.boot_seconds, self._last_event_at + TICK_SECONDS)
        events = self._interpreter.interpret(reported, record.boot_seconds if was_counted else logged_at)
        if was_counted:
            self._drop_buffered()
        else:
            self._position.advance(record)
            self._last_event_at = logged_at
            for event in events:
                self._buffer(event)

    def _buffer(self, event: LoggedEvent) -> None:
        key = event.gpu, event.event
        if before := self._buffered.get(key):
            event = LoggedEvent(*key, event.boot_seconds, before.times + 1)
        self._buffered[key] = event

    def _drop_buffered(self) -> None:
        self._buffered.clear()
        self._last_event_at = self._committed_event_at


class Unmatched(NamedTuple):
    """Events that the kernel log or NVML has reported, and that the other has not reported yet."""

    source: str
    number: int
    boot_seconds: float  # of the last one, or of the last match


class EventCounter:
    """Counts new events. An Xid that both the kernel log and NVML report within `match_seconds` counts once."""

    def __init__(self) -> None:
        self.match_seconds = 0.0
        self._new: dict[tuple[str, str], tuple[int, float]] = {}  # how many, and the boot time of the last
        self._unmatched: dict[tuple[str, str], Unmatched] = {}
        self._known_gpus: Collection[str] = ()
        self._nvml_totals: dict[tuple[str, str], dict[int, int]] = {}  # by GPU and listener

    def add_logged(self, event: LoggedEvent) -> None:
        self._add("kernel", event.gpu, event.event, event.times, event.boot_seconds)

    def add_totals(self, gpu: str, seen: XidsSeen, now: Moment) -> bool:
        """Adds NVML's running totals, and returns True if any has grown. They may come twice, or out of order."""
        totals = self._nvml_totals.pop((gpu, seen.listener), {})
        grown = {code: total for code, total in seen.counts.items() if total > totals.get(code, 0)}
        for code, total in grown.items():
            self._add("nvml", gpu, str(code), total - totals.get(code, 0), now.boot_seconds)
        self._nvml_totals[gpu, seen.listener] = totals | grown
        if len(self._nvml_totals) > MAX_LISTENERS:
            del self._nvml_totals[next(iter(self._nvml_totals))]
        return bool(grown)

    def take(self, gpus: Collection[str], now: Moment) -> list[EventCount]:
        """Returns the new events of the node and of these GPUs. The rest are kept, as their GPUs may yet be found."""
        self._known_gpus = gpus
        taken = {key: self._new.pop(key) for key in list(self._new) if key[0] in gpus or not key[0]}
        oldest = now.boot_seconds - self.match_seconds
        self._unmatched = {key: waiting for key, waiting in self._unmatched.items() if waiting.boot_seconds > oldest}
        return [EventCount(*key, times, now.wall_seconds_at(at), at) for key, (times, at) in taken.items()]

    def waiting(self) -> Collection[tuple[str, str]]:
        """Returns the address and name of each event that has not been taken yet."""
        return self._new.keys()

    def _add(self, source: str, gpu: str, event: str, times: int, at: float) -> None:
        key = gpu, event
        # Lines about other addresses must not crowd out those about our GPUs.
        if gpu not in self._known_gpus and key not in self._new and len(self._new) >= MAX_KINDS:
            return
        other, waiting, since = self._unmatched.get(key, Unmatched(source, 0, at))
        if at - since > self.match_seconds:
            waiting = 0
        if other != source:
            matched = min(waiting, times)
            self._unmatched[key] = Unmatched(other, waiting - matched, at)
            times, waiting = times - matched, 0
        if times:
            self._unmatched[key] = Unmatched(source, waiting + times, at)
            self._new[key] = times + self._new.get(key, (0, 0))[0], at
