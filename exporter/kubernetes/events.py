"""Decides which Kubernetes events to create for incidents, and what they say. It does no I/O."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from exporter.base.actions import takes_out_of_service
from exporter.base.clock import Moment
from exporter.base.units import printable
from exporter.core.report import Report
from exporter.health.incident_records import Incident
from exporter.health.open_incidents import open_incidents
from exporter.health.state import Finding, Health
from exporter.kubernetes.conditions import UNHEALTHY, Condition, reason_for, timestamp
from exporter.owners.kubelet_history import Pod, pods_since
from exporter.owners.ownership import MAX_NAMED

COMPONENT = "gpunode-exporter"
LONGEST_MESSAGE = 1000
LONGEST_NAME_PREFIX = 200
FindingId = tuple[str, str]  # its name and its GPU


class Announcement(NamedTuple):
    """What the event of an incident said: its cause, and whether it drained the node."""

    cause: Finding
    drained: bool


class Opening(NamedTuple):
    """An incident that has opened, or that has spread to more GPUs."""

    incident: Incident
    cause: Finding
    gpus: frozenset[str]  # the GPUs whose pods have had no event yet
    began_at_boot_seconds: float  # when the fault began on those GPUs
    is_new: bool  # False if it has only spread
    may_be_a_repeat: bool  # it was found as the daemon started, so an earlier run may have announced it


class Event(NamedTuple):
    """An event that is yet to be created."""

    opening: Opening
    pod: Pod | None  # None for the node
    message: str
    at: Moment


class IncidentWatch:
    """Compares each Report with the previous ones, to detect when an incident opens or spreads to more GPUs."""

    def __init__(self) -> None:
        self._announced: dict[FindingId, Announcement] = {}  # for each open finding that an event has covered
        self._is_starting = True

    def update(self, report: Report) -> list[Opening]:
        """Returns what has opened or spread since the previous Report."""
        health = report.snapshot.find(Health)
        if health is None:
            return []
        # A pause hides the incidents and leaves the findings open, so only the state says what has ended.
        findings = {(finding.name, finding.gpu): finding for finding in health.state.open_findings}
        self._announced = {key: value for key, value in self._announced.items() if key in findings}
        openings = []
        for incident in open_incidents(report):
            members = [findings[key.name, key.gpu] for key in incident.findings]
            if opening := self._opening(incident, members, report):
                openings.append(opening)
        is_reading = not report.snapshot.paused_until_seconds and any(gpu.reading for gpu in report.snapshot.gpus)
        if is_reading and not (health.pending or health.is_kernel_log_behind):
            self._is_starting = False
        return openings

    def _opening(self, incident: Incident, members: list[Finding], report: Report) -> Opening | None:
        """Records an incident as announced, and returns the part of it that needs events, or None.

        An incident that was only watched counts as new again when it begins to drain the node.
        """
        drains = takes_out_of_service(incident.action)
        cause, is_new = members[0], True
        told_gpus, untold = set(), []
        for finding in members:
            announced = self._announced.get((finding.name, finding.gpu))
            if announced and (announced.drained or not drains):
                cause, is_new = announced.cause, False
                told_gpus.add(finding.gpu)
            else:
                untold.append(finding)
        for finding in members:
            self._announced[finding.name, finding.gpu] = Announcement(cause, drains)
        gpus = set(incident.gpus) - told_gpus
        if is_new and drains and not cause.gpu:
            gpus = {gpu.address for gpu in report.snapshot.gpus}
        if not (is_new or gpus):
            return None
        # A finding that was only watched can be hours older than the one that has made the incident drain.
        faults = [finding for finding in untold if finding.drains] or untold
        began_at = min(finding.tracking.since_boot_seconds or 0 for finding in faults)
        return Opening(incident, cause, frozenset(gpus), began_at, is_new, self._is_starting)


def events_for(opening: Opening, report: Report, now: Moment) -> list[Event]:
    """Returns the node's event, and one for each pod that has held an affected GPU since the fault began."""
    pods = pods_since(opening.began_at_boot_seconds, opening.gpus, report.snapshot, report.config)
    events = []
    if opening.is_new:
        events.append(Event(opening, None, _message(opening.incident, pods), now))
    # A pod's event is read by its own team, so it names no other pod.
    events += [Event(opening, pod, _message(opening.incident, []), now) for pod in pods]
    return events


def was_announced(opening: Opening, at_start: Mapping[str, Condition]) -> bool:
    """Returns True if the conditions that the daemon found on the node show that an earlier run knew of the incident.

    The events themselves cannot show it, because the API server deletes them after an hour.
    """
    unhealthy = at_start.get(UNHEALTHY)
    if not (opening.may_be_a_repeat and unhealthy and unhealthy.last_heartbeat_time):
        return False
    if takes_out_of_service(opening.incident.action) and unhealthy.status != "True":
        return False
    if timestamp(opening.incident.since_seconds) <= unhealthy.last_heartbeat_time:
        return True
    # If the state was lost, a logged fault keeps its start time, which comes from the log. A fault that only a reading
    # shows gets a new start time, so it is recognised by the condition's reason instead.
    return not opening.cause.tracking.events and unhealthy.reason == reason_for(opening.cause.name)


def event_body(event: Event, node: str, uid: str) -> dict[str, object]:
    """Returns the Event object. `uid` is that of its node or pod, without which `kubectl describe` hides it."""
    involved = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid}
    if event.pod:
        involved |= {"kind": "Pod", "name": event.pod.name, "namespace": event.pod.namespace}
    cause, incident = event.opening.cause, event.opening.incident
    # The name is the same at each attempt, so the API server refuses a second copy if its first answer was lost.
    identity = (uid, cause.name, cause.gpu, cause.since_seconds, takes_out_of_service(incident.action))
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    at = timestamp(event.at.wall_seconds)
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{involved['name'][:LONGEST_NAME_PREFIX].rstrip('.-')}.{digest}"},
        "involvedObject": involved,
        "type": "Warning",
        "reason": reason_for(incident.findings[0].name),
        "message": event.message,
        "source": {"component": COMPONENT, "host": node},
        "reportingComponent": COMPONENT,
        "reportingInstance": node,
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    }


def _message(incident: Incident, pods: list[Pod]) -> str:
    sentences = [f"{incident.action.upper()}: {incident.cause}.", f"Evidence: {incident.evidence}."]
    if len(incident.gpus) > 1:
        sentences.append(f"Affects: {incident.affects}.")
    if pods:
        names = ", ".join(f"{pod.namespace}/{pod.name}" for pod in pods[:MAX_NAMED])
        if len(pods) > MAX_NAMED:
            names += f" and {len(pods) - MAX_NAMED} more"
        sentences.append(f"Pods: {names}.")
    sentences.append(f"Next step: {incident.next_step}")
    message = printable(" ".join(sentences))
    if len(message) > LONGEST_MESSAGE:
        return f"{message[: LONGEST_MESSAGE - 4]} ..."
    return message
