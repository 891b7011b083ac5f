"""Numbers each GPU's incidents, and decides which ones count towards `repeat_offender`.

Here an incident is a period in which a GPU has findings that drain the node. Incidents are identified by number rather
than by time, so that a step of the wall clock neither joins two nor splits one.
"""

from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.gpus.nvidia import xids
from exporter.gpus.vendors import VENDORS
from exporter.health.causes import AT_ONCE_SECONDS, RELOAD, began_within, may_cause
from exporter.health.history import REPEAT_OFFENDER, entry_for, identity_at, keys_of
from exporter.health.state import Entry, Finding, State

# A job can cause these, so they never count against the GPU, even if the config makes them drain the node.
JOB_FINDINGS = ("driver_recovered",)
JOB_XIDS = {"109", *(str(code) for code, xid in xids.XIDS.items() if xid.action == "none")} - {"154"}
FOLLOW_ON_EVENTS = {"74", *(event.name for row in VENDORS.values() for event in row.kernel_events if event.is_effect)}


class Incidents(NamedTuple):
    """The incidents that count against a card."""

    starts: tuple[float, ...] = ()  # on the wall clock, oldest first
    was_repeat_offender: bool = False  # it was a repeat offender when it was taken out of a slot


def incidents_of(state: State, address: str, leave_out: Callable[[Entry], bool] = lambda _: False) -> Incidents:
    """Returns the incidents that count against the card at this address, ignoring entries that match `leave_out`."""
    card = identity_at(state.gpus, address)
    entries = [entry for key in keys_of(address, card) for entry in state.entries.get(key, ())]
    entries += [entry_for(finding, card) for finding in state.findings_by_gpu.get(address, ())]
    starts: dict[int, float] = {}
    for entry in entries:
        if entry.incident and not leave_out(entry):
            start = entry.at_seconds + state.clock_corrections.get(entry.incident, 0)
            starts[entry.incident] = min(start, starts.get(entry.incident, start))
    was_repeat_offender = any((entry.name, entry.ended_by) == (REPEAT_OFFENDER, "removal") for entry in entries)
    return Incidents(tuple(sorted(starts.values())), was_repeat_offender)


def recent_incidents(state: State, address: str, window_seconds: float, now: Moment) -> list[float]:
    """Returns the start time of each of the card's incidents that began within `window_seconds` of now."""
    return [start for start in incidents_of(state, address).starts if abs(now.wall_seconds - start) <= window_seconds]


def after_clock_step(state: State, step_seconds: float, last_unaffected: int) -> State:
    """Returns the state with the later incidents dated by the corrected wall clock.

    Nothing changes while a GPU is a repeat offender, so that no step can end that finding.
    """
    if any(finding.name == REPEAT_OFFENDER for finding in state.findings):
        return state
    numbers = {entry.incident for entry in chain.from_iterable(state.entries.values())}
    numbers |= {finding.tracking.incident for finding in state.findings}
    corrections = {}
    for number in numbers:
        if correction := state.clock_corrections.get(number, 0) + (step_seconds if number > last_unaffected else 0):
            corrections[number] = correction
    return replace(state, clock_corrections=corrections)


def numbered(
    findings: Collection[Finding], before: Iterable[Finding], gpu_count: int, last_incident: int, now: Moment
) -> tuple[list[Finding], int]:
    """Returns the findings with their incidents filled in, and the last number that has been used.

    `before` are the findings from before this step. A GPU that had one that drained is still in that incident.
    """
    going_on = {}
    for finding in filter(_is_part_of_an_incident, (*before, *findings)):
        if finding.tracking.incident:
            going_on[finding.gpu] = finding.tracking.incident, finding.tracking.is_forgiven
    draining = [finding for finding in findings if finding.drains]
    draining_by_name: dict[str, list[Finding]] = {}
    for finding in draining:
        draining_by_name.setdefault(finding.name, []).append(finding)
    result = []
    for finding in findings:
        tracking = finding.tracking
        if _is_part_of_an_incident(finding):
            if finding.gpu not in going_on:
                # It comes from the clock so that a number is not used again after the state file is lost.
                last_incident = max(last_incident + 1, int(now.wall_seconds))
                going_on[finding.gpu] = last_incident, False
            incident, is_forgiven = going_on[finding.gpu]
            is_excused = (
                tracking.is_excused
                or _has_another_cause(finding, draining)
                or _hit_all_gpus_at_once(finding, draining_by_name[finding.name], gpu_count)
            )
            tracking = replace(tracking, incident=incident, is_forgiven=is_forgiven, is_excused=is_excused)
        elif not finding.suspended:
            tracking = replace(tracking, incident=0, is_forgiven=False, is_excused=False)
        result.append(replace(finding, tracking=tracking))
    return result, last_incident


def _is_part_of_an_incident(finding: Finding) -> bool:
    return bool(finding.gpu) and finding.drains and finding.name != REPEAT_OFFENDER


def _has_another_cause(finding: Finding, draining: list[Finding]) -> bool:
    """Returns True if a job, the node or another GPU caused this finding."""
    events = finding.tracking.events
    if finding.name in JOB_FINDINGS or (events and JOB_XIDS.issuperset(events)):
        return True
    if finding.tracking.next_step == RELOAD:
        return True  # The driver's library and its kernel module differ.
    if finding.name == "gpu_unresponsive":
        # One GPU that has failed can hold the driver's lock for all.
        others = (other for other in draining if other.name != finding.name)
        return any(began_within(AT_ONCE_SECONDS, other, finding) and may_cause(other, finding) for other in others)
    return finding.tracking.is_effect and any(may_cause(other, finding) for other in draining)


def _hit_all_gpus_at_once(finding: Finding, same_name: list[Finding], gpu_count: int) -> bool:
    """Returns True if every GPU has this finding, and most got it at the same time and from the same event."""
    if len(same_name) < max(gpu_count, 2):
        return False
    # A GPU that had the finding long before the others is not excused when they follow.
    alike = [other for other in same_name if began_within(AT_ONCE_SECONDS, other, finding)]
    # Every GPU logs the Xid that asks for a reboot. The one that also logged a cause is to blame.
    causes = set(finding.tracking.events) - FOLLOW_ON_EVENTS - JOB_XIDS
    sharers = [sum(cause in other.tracking.events for other in alike) for cause in causes]
    return min(sharers, default=len(alike)) * 2 > gpu_count
