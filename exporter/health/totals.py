"""Counts the findings that have ended, and the node's drains. The counts are saved, and never fall.

A drain is counted from its first finding until the verdict is healthy again, which is how long a scheduler keeps the
node drained. A fault that appears after a reboot or a reset, while the verdict is unknown, is part of the same drain.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.health.causes import causes_first
from exporter.health.state import ENDED_BY, EndedBy, EndingCounts, Finding, OpenDrain, Totals

# If the wall clock says that a reboot took longer than this, the clock is taken to be wrong.
LONGEST_REBOOT_SECONDS = 90 * 86400


def with_ended_finding(totals: Totals, name: str, ended_by: EndedBy) -> Totals:
    return replace(totals, findings_ended=_with_ending(totals.findings_ended, name, ended_by))


def with_remedy(totals: Totals, finding: Finding, ended_by: EndedBy) -> Totals:
    """Records how a finding stopped draining the node. The open drain keeps the ending that is latest in ENDED_BY."""
    if totals.open_drain is None or not finding.drains:
        return totals
    if ended_by == "cleared" and finding.tracking.was_reset:
        was_seen_in_this_boot = finding.tracking.last_seen_boot_seconds > 0
        ended_by = "reset" if was_seen_in_this_boot else "reboot"
    ended_by = max(ended_by, totals.open_drain.ended_by, key=ENDED_BY.index)
    return replace(totals, open_drain=replace(totals.open_drain, ended_by=ended_by))


def after_step(totals: Totals, findings: Iterable[Finding], now: Moment) -> Totals:
    """Adds the time since the last step to the open drain, or else begins a drain if a finding calls for one."""
    if drain := totals.open_drain:
        return _with_time(totals, drain, now.boot_seconds - drain.counted_at_boot_seconds, now)
    draining = [finding for finding in findings if finding.drains]
    if not draining:
        return totals
    name = causes_first(draining)[0].name
    totals = replace(totals, drains=totals.drains | {name: totals.drains.get(name, 0) + 1})
    return _with_time(totals, OpenDrain(name), 0, now)


def after_reboot(totals: Totals, now: Moment) -> Totals:
    """Adds the time that the node was down to the open drain. Only the wall clock can measure that."""
    drain = totals.open_drain
    if drain is None:
        return totals
    seconds = now.wall_seconds - drain.counted_at_seconds
    if not now.boot_seconds <= seconds <= LONGEST_REBOOT_SECONDS:
        seconds = now.boot_seconds
    return _with_time(totals, drain, seconds, now)


def after_good_verdict(totals: Totals) -> Totals:
    """Ends the open drain, if there is one."""
    drain = totals.open_drain
    if drain is None:
        return totals
    ended = _with_ending(totals.drains_ended, drain.finding, drain.ended_by)
    return replace(totals, drains_ended=ended, open_drain=None)


def without_times(totals: Totals) -> Totals:
    """Returns the totals without the values that change with every reading during a drain."""
    drain = totals.open_drain
    if drain:
        drain = OpenDrain(drain.finding, drain.ended_by)
    return replace(totals, drain_seconds={}, open_drain=drain)


def _with_time(totals: Totals, drain: OpenDrain, seconds: float, now: Moment) -> Totals:
    total_seconds = totals.drain_seconds.get(drain.finding, 0) + max(seconds, 0)
    return replace(
        totals,
        drain_seconds=totals.drain_seconds | {drain.finding: total_seconds},
        open_drain=replace(drain, counted_at_seconds=now.wall_seconds, counted_at_boot_seconds=now.boot_seconds),
    )


def _with_ending(counts: EndingCounts, name: str, ended_by: EndedBy) -> EndingCounts:
    own = counts.get(name, {})
    return counts | {name: own | {ended_by: own.get(ended_by, 0) + 1}}
