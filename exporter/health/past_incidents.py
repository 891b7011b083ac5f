"""Prepares the history for display: past findings grouped into incidents, and the acks and resets."""

import math
from collections.abc import Collection, Iterable

from msgspec.structs import asdict, replace

from exporter.health.causes import SAME_MOMENT_SECONDS, Group, grouped
from exporter.health.incident_records import Intervention, PastIncident
from exporter.health.incident_text import GpuNames, describe_group
from exporter.health.next_steps import incident_step
from exporter.health.state import Entry, Finding


def past_incidents(entries: Iterable[Entry], chosen: Collection[Entry], names: GpuNames) -> list[PastIncident]:
    """Returns each incident among the entries that has one of the chosen entries, oldest first."""
    entry_of = {_as_finding(entry): entry for entry in entries if entry.kind == "finding"}
    acknowledged = {finding for finding, entry in entry_of.items() if entry.ended_by in ("ack", "false_alarm")}
    incidents = []
    for group in _grouped_over_time(entry_of, acknowledged):
        own = [entry_of[finding] for finding in group.findings]
        if any(entry in chosen for entry in own):
            incidents.append(_describe(group, own, names))
    return sorted(incidents, key=lambda incident: incident.since_seconds)


def interventions(entries: Iterable[Entry], names: GpuNames) -> list[Intervention]:
    """Returns the acks and resets, oldest first. The entries that one command left are put together."""
    commands: dict[tuple[str, float, str, str], list[Entry]] = {}
    for entry in entries:
        if entry.kind != "finding":
            commands.setdefault((entry.kind, entry.at_seconds, entry.user, entry.note), []).append(entry)
    result = []
    for (kind, at_seconds, user, note), own in commands.items():
        gpus = names.in_one_line(sorted({entry.gpu for entry in own if entry.gpu}))
        text = f"Reset of {gpus}"
        if kind == "ack":
            text = f"Ack by {user} of {', '.join(dict.fromkeys(entry.name for entry in own))}, on {gpus}"
        result.append(Intervention(kind, at_seconds, text, note))
    return result


def _grouped_over_time(findings: Collection[Finding], acknowledged: Collection[Finding]) -> list[Group]:
    """Returns the findings in groups. Each is grouped with those that were open when it ended."""
    waiting = sorted(findings, key=lambda finding: finding.since_seconds, reverse=True)
    groups: list[Group] = []
    group_of: dict[Finding, Group] = {}
    begun: list[Finding] = []
    for ending in sorted(findings, key=_ended_at):
        if ending in group_of:
            continue
        # One fault can end and be replaced by another at the same moment.
        while waiting and waiting[-1].since_seconds <= _ended_at(ending) + SAME_MOMENT_SECONDS:
            begun.append(waiting.pop())
        begun = [finding for finding in begun if _ended_at(finding) >= _ended_at(ending)]
        # A finding that came back at once begins another incident, so the earlier of the two is taken.
        open_then = {(finding.gpu, finding.name): finding for finding in reversed(begun)}
        if ending in acknowledged:
            # A person ended it, so a fault that began afterwards is a new incident.
            open_then = {key: other for key, other in open_then.items() if other.since_seconds <= _ended_at(ending)}
        open_then[ending.gpu, ending.name] = ending
        for found in grouped(open_then.values()):
            if min(map(_ended_at, found.findings)) > _ended_at(ending):
                continue
            group = group_of.get(found.findings[0])
            if group is None:
                group = Group([], found.link)
                groups.append(group)
            for finding in found.findings:
                if finding not in group_of:
                    group_of[finding] = group
                    group.findings.append(finding)
    return groups


def _describe(group: Group, entries: list[Entry], names: GpuNames) -> PastIncident:
    """Returns the incident with its ending, or else with the next step for those of its findings that are open."""
    incident = PastIncident(**asdict(describe_group(group, names)))
    if still_open := [finding for finding in group.findings if _ended_at(finding) == math.inf]:
        return replace(incident, next_step=incident_step(Group(still_open, group.link)))
    ended_by = list(dict.fromkeys(entry.ended_by or "" for entry in entries))
    return replace(incident, ended_seconds=max(map(_ended_at, group.findings)), ended_by=ended_by)


def _as_finding(entry: Entry) -> Finding:
    """Converts a history entry to a finding whose last-seen time is its end, or infinity if it is still open.

    Its start is on the wall clock, because entries can be from different boots.
    """
    ended_at = math.inf
    if entry.ended_seconds is not None:
        ended_at = max(entry.ended_seconds, entry.at_seconds)  # The clock may have been set back.
    tracking = replace(entry.tracking, since_boot_seconds=entry.at_seconds)
    return Finding(
        entry.name, entry.gpu, entry.serial, entry.action, entry.evidence, entry.at_seconds, ended_at, tracking=tracking
    )


def _ended_at(finding: Finding) -> float:
    return finding.last_seen_seconds
