"""Compares the dates of a log's lines, which often name no year."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from exporter.explain.files import log_name
from exporter.explain.segments import Segment
from exporter.health.kernel_lines import parse_date

LEAP_YEAR = 2000  # in which every day that a log can name exists
EPOCH = datetime(1970, 1, 1)
# A date with no year is from the year before if it is further ahead of the lines after it than this.
LEAD_OF_MISPLACED_TEXT = timedelta(days=45)
LEAD_OF_WRONG_CLOCK = timedelta(days=1)


class Period(NamedTuple):
    """The first and last dates of a segment, as seconds on the machine's own clock."""

    first: float
    last: float


class Calendar:
    """Gives a year to the dates in each segment. It assumes that all logs end within six months of each other."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._ends: dict[Segment, datetime] = {}
        reference: datetime | None = None
        following: Segment | None = None
        for segment in reversed(segments):
            if following and _are_one_log(segment, following):
                end = _date_before(segment.last_date, self._start(following), LEAD_OF_MISPLACED_TEXT)
            else:
                end = _date_near(segment.last_date, reference)
            if end:
                self._ends[segment] = end
                reference, following = reference or end, segment

    def seconds(self, text: bytes, segment: Segment) -> float | None:
        """Returns the date of one of the segment's lines, or None if it cannot be read."""
        if segment in self._ends and (date := self._date_in(segment, text)):
            return (date - EPOCH).total_seconds()
        return None

    def period(self, segment: Segment) -> Period | None:
        if segment not in self._ends:
            return None
        return Period((self._start(segment) - EPOCH).total_seconds(), (self._ends[segment] - EPOCH).total_seconds())

    def _start(self, segment: Segment) -> datetime:
        return self._date_in(segment, segment.first_date) or self._ends[segment]

    def _date_in(self, segment: Segment, text: bytes) -> datetime | None:
        lead = LEAD_OF_WRONG_CLOCK if segment.starts_boot else LEAD_OF_MISPLACED_TEXT
        return _date_before(text, self._ends[segment], lead)


def _are_one_log(segment: Segment, following: Segment) -> bool:
    if segment.file == following.file:
        return segment.section == following.section
    return log_name(segment.file) == log_name(following.file)


def _date_near(text: bytes, reference: datetime | None) -> datetime | None:
    near = reference or datetime(LEAP_YEAR, 7, 1)
    return min(_possible_dates(text, near.year), key=lambda date: abs(date - near), default=None)


def _date_before(text: bytes, later: datetime, lead: timedelta) -> datetime | None:
    dates = _possible_dates(text, later.year)
    return max((date for date in dates if date - later <= lead), default=min(dates, default=None))


def _possible_dates(text: bytes, year: int) -> list[datetime]:
    """Returns the date in the given year, the one before and the one after. All are equal if the text has a year."""
    dates = []
    for near_year in (year - 1, year, year + 1):
        with suppress(ValueError):
            if date := parse_date(text, near_year):
                dates.append(date.replace(tzinfo=None))
    return dates
