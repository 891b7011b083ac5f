"""Reads the state files of earlier releases. All have format 1, because every field added since has a default."""

from collections.abc import Iterator

from msgspec import json
from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.base.records import Record
from exporter.health.history import Entries, identity_at, with_entry
from exporter.health.rule import EventRule
from exporter.health.rules import RULES
from exporter.health.rules.logged import EVENTS
from exporter.health.state import Entry, Finding, PastFinding, State


class FirstHistory(Record, frozen=True):
    """The history as the first release kept it, by serial. The second wrote it too, beside `entries`."""

    history: dict[str, tuple[PastFinding, ...]] = {}


def decode(content: bytes) -> State:
    """Returns the state that any release has written, without findings of unknown names. Raises DecodeError."""
    state = json.decode(content, type=State)
    entries: Entries = {}
    for key, group in state.entries.items():
        entries[key] = tuple(replace(entry, incident=max(entry.incident, 0)) for entry in group)
    if not entries:
        for entry in _imported_entries(json.decode(content, type=FirstHistory), state):
            entries = with_entry(entries, entry, state.gpus)
    return replace(
        state,
        findings=tuple(_migrated(finding, state) for finding in state.findings if finding.name in RULES),
        entries=entries,
        has_read_log=state.has_read_log or state.log_read_at_boot_seconds > 0 or state.kernel_log_cursor >= 0,
    )


def with_boot_times(state: State, now: Moment) -> State:
    """Fills in the times on the boot clock that an earlier release did not keep."""
    is_from_first_release = state.running_at_boot_seconds is None
    findings = []
    for finding in state.findings:
        tracking = finding.tracking
        if tracking.since_boot_seconds is None:
            tracking = replace(tracking, since_boot_seconds=now.boot_seconds_at(finding.since_seconds))
        if is_from_first_release:
            # Only a reset from now on is known to come after the fault.
            tracking = replace(tracking, last_seen_boot_seconds=now.boot_seconds)
        findings.append(replace(finding, tracking=tracking))
    if state.paused_until_seconds and state.paused_until_boot_seconds is None:
        state = replace(state, paused_until_boot_seconds=now.boot_seconds_at(state.paused_until_seconds))
    return replace(state, findings=tuple(findings))


def _migrated(finding: Finding, state: State) -> Finding:
    tracking = finding.tracking
    if tracking.incident < 0:
        tracking = replace(tracking, incident=state.last_incident, is_forgiven=True)
    if isinstance(RULES[finding.name], EventRule) and not tracking.events:
        logged = [count.event for count in state.event_counts if count.gpu == finding.gpu]
        tracking = replace(tracking, events=tuple(event for event in logged if _was_opened_by(finding, event)))
    return replace(finding, tracking=tracking)


def _was_opened_by(finding: Finding, event: str) -> bool:
    """Returns True if this event is one of those that opened the finding."""
    return finding.evidence.split()[:2] == ["Xid", event] or (event in EVENTS and EVENTS[event].finding == finding.name)


def _imported_entries(first: FirstHistory, state: State) -> Iterator[Entry]:
    """Yields the first release's past findings. None counts as an incident, since it did not record their causes."""
    for key, group in first.history.items():
        for place, past in enumerate(group):
            serial = key if past.gpu and key != past.gpu else ""
            card = identity_at(state.gpus, past.gpu)
            # With no serial, it was the present card's only if no card has been taken from the slot since.
            was_removed = any(later.ended_by == "removal" for later in group[place:])
            uuid = card.uuid if card.serial == serial and (serial or not was_removed) else ""
            entry = Entry("finding", past.since_seconds, past.gpu, serial, uuid, past.name, past.action, past.evidence)
            yield replace(entry, ended_seconds=past.ended_seconds, ended_by=past.ended_by)
