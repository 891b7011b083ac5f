"""Puts segments in order, and groups them into boots. A segment that repeats another is part of the same boot."""

from collections.abc import Iterable
from typing import NamedTuple

from exporter.explain.calendar import Calendar, Period
from exporter.explain.files import log_name
from exporter.explain.segments import Segment
from exporter.health.events import TICK_SECONDS, LoggedEvent
from exporter.health.kernel_lines import MAX_DISORDER_SECONDS, KernelLine
from exporter.health.kernel_records import counts_from_zero_again
from exporter.health.rules.logged import EVENTS

LONGEST_SECONDS = 1e8  # three years; beyond this, a float is too coarse to add TICK_SECONDS


class TimedEvent(NamedTuple):
    """The last event of one kind in a boot, and its line."""

    event: LoggedEvent
    line: KernelLine


class Marks(NamedTuple):
    """A segment's lines and dates, which are compared to tell whether two segments are from the same boot."""

    faults: set[object]
    other_lines: set[object]
    period: Period | None


class Boot:
    """The segments of one boot, from the oldest to the newest."""

    def __init__(self, calendar: Calendar) -> None:
        self.segments: list[Segment] = []
        self._calendar = calendar
        self.boots_ago: int | None = None
        self._has_banner = False
        self._lines: set[object] = set()
        self._periods: dict[int, Period] = {}  # by section

    def add_earlier(self, segment: Segment, marks: Marks) -> None:
        self.segments.insert(0, segment)
        if segment.boots_ago is not None:
            self.boots_ago = segment.boots_ago
        self._has_banner |= segment.has_banner
        self._lines |= marks.faults | marks.other_lines
        if marks.period:
            self._periods.setdefault(segment.section, marks.period)

    def is_repeated_by(self, segment: Segment, marks: Marks) -> bool:
        """Returns True if the segment has this boot's heading or one of its lines, or another log has the same time."""
        if segment.boots_ago is not None and self.boots_ago is not None:
            return segment.boots_ago == self.boots_ago
        if not self._lines.isdisjoint(marks.faults):
            return True
        # Two boots can log their first lines at the same uptimes.
        if not (self._has_banner and segment.has_banner) and not self._lines.isdisjoint(marks.other_lines):
            return True
        if marks.period is None or segment.section in self._periods:
            return False
        return any(first < marks.period.last and marks.period.first < last for first, last in self._periods.values())

    def follows_on_from(self, segment: Segment) -> bool:
        """Returns True if nothing shows a new boot between the segment and the first segment of this boot."""
        following = self.segments[0]
        if any(own.starts_boot for own in self.segments) or None not in (segment.boots_ago, self.boots_ago):
            return False
        if segment.last_timed and following.first_timed:
            return not counts_from_zero_again(segment.last_timed, following.first_timed)
        return True

    def runs_backwards(self) -> bool:
        """Returns True if the dates fall, as with journalctl -r. After a banner, the clock may just have been set."""
        for segment in self.segments:
            period = self._calendar.period(segment)
            if period and period.first > period.last + MAX_DISORDER_SECONDS and not segment.starts_boot:
                return True
        return False

    def events(self) -> list[TimedEvent]:
        """Returns the last event of each kind, in the order of their first lines, with times that keep their order."""
        keys, lines, dates = [], [], []
        for segment in self.segments:
            for key, last_event in sorted(segment.last_events.items(), key=lambda item: item[1].number):
                keys.append(key)
                lines.append(last_event.line)
                dates.append(self._calendar.seconds(last_event.line.date, segment))
        timed = list(zip(_times(lines, dates), keys, lines, strict=True))
        # Within a segment the order of the lines is more reliable than their times, since a clock can be set back.
        if sum(bool(segment.last_events) for segment in self.segments) > 1:
            timed.sort(key=lambda item: item[0])
        latest, seconds = {}, 0.0
        for own_seconds, key, line in timed:
            seconds = max(own_seconds, seconds + TICK_SECONDS)
            latest[key] = TimedEvent(LoggedEvent(*key, seconds), line)
        first_seen = [key for segment in self.segments for key in segment.last_events]
        return [latest[key] for key in dict.fromkeys(first_seen)]


def _times(lines: list[KernelLine], dates: list[float | None]) -> list[float]:
    """Returns the lines' uptimes if all have one, or else their seconds since the first date, or else zeros."""
    uptimes = [min(line.uptime, LONGEST_SECONDS) for line in lines if line.uptime is not None]
    if len(uptimes) == len(lines):
        return uptimes
    known_dates = [date for date in dates if date is not None]
    if len(known_dates) == len(lines):
        first = min(known_dates)
        return [min(date - first, LONGEST_SECONDS) for date in known_dates]
    return [0] * len(lines)


def boots_of(segments: Iterable[Segment]) -> list[Boot]:
    """Returns the boots, from the latest to the earliest."""
    segments = [segment for segment in segments if segment.has_lines]
    calendar = Calendar(segments)
    boots: list[Boot] = []
    following: Boot | None = None
    for segment in reversed(_oldest_first(segments, calendar)):
        marks = _marks_of(segment, calendar)
        boot = next((boot for boot in boots if boot.is_repeated_by(segment, marks)), None)
        if boot is None and following and following.follows_on_from(segment):
            boot = following
        if boot is None:
            boot = Boot(calendar)
            boots.append(boot)
        boot.add_earlier(segment, marks)
        following = boot
    return sorted(boots, key=lambda boot: boot.boots_ago != 0)


def is_order_assumed(boots: list[Boot]) -> bool:
    """Returns True if only the order of the arguments says which boot is the latest."""
    if len(boots) < 2:
        return False
    later, earlier = boots[0].segments[0], boots[1].segments[-1]
    return log_name(later.file) != log_name(earlier.file) and not (later.last_date and earlier.last_date)


def _oldest_first(segments: list[Segment], calendar: Calendar) -> list[Segment]:
    """Sorts the segments that have dates by their ends, and then those of a bug report by their headings.

    The others keep their places. The end is used because the clock may have been wrong when the boot began.
    """
    ends = {segment: period.last for segment in segments if (period := calendar.period(segment))}
    segments = _sorted_in_place(segments, ends)
    return _sorted_in_place(segments, {own: -own.boots_ago for own in segments if own.boots_ago is not None})


def _sorted_in_place(segments: list[Segment], keys: dict[Segment, float]) -> list[Segment]:
    in_order = iter(sorted(keys, key=keys.__getitem__))
    return [next(in_order) if segment in keys else segment for segment in segments]


def _marks_of(segment: Segment, calendar: Calendar) -> Marks:
    faults: set[object] = set()
    other_lines: set[object] = set()
    for line in segment.opening_lines:
        other_lines |= _identities(line, calendar.seconds(line.date, segment))
    for (_, event), (_, line) in segment.last_events.items():
        identities = _identities(line, calendar.seconds(line.date, segment))
        if event in EVENTS and not EVENTS[event].finding:
            other_lines |= identities
        else:
            faults |= identities
    return Marks(faults, other_lines, calendar.period(segment))


def _identities(line: KernelLine, date: float | None) -> set[object]:
    """Returns the line's message with each time that it gives. A copy of the line in any log has one of these."""
    times = {"uptime": line.uptime, "date": date}
    return {(line.message.rstrip(), clock, time) for clock, time in times.items() if time}
