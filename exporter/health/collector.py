"""The metrics of checks, findings and kernel events."""

from collections import Counter
from collections.abc import Callable, Iterable

from exporter.base.actions import ACTIONS
from exporter.core.check import STATUS_CODES
from exporter.core.family import Family, FamilyCollector, Labels, Values, one_of, per_node
from exporter.core.report import Report
from exporter.data_path.device_messages import DeviceEvent
from exporter.gpus.nvidia.xids import COUNTED_FROM_ZERO
from exporter.gpus.vendors import VENDORS
from exporter.health.causes import is_effect
from exporter.health.incident_records import FindingKey, Incident
from exporter.health.incidents import recent_incidents
from exporter.health.nvlink_faults import has_nvlink_domain, may_be_of_nvlink_domain
from exporter.health.open_incidents import open_incidents
from exporter.health.rules.logged import EVENTS
from exporter.health.rules.rdma import EXPECTED_COUNT
from exporter.health.state import ENDED_BY, EndingCounts, EventCount, Finding, Health, State
from exporter.health.verdict import action_for, open_findings, verdict_of


def _event_counts(report: Report) -> tuple[EventCount, ...]:
    health = report.snapshot.find(Health)
    return health.state.event_counts if health else ()


def _xids(report: Report) -> dict[tuple[str, str], EventCount]:
    return {(count.gpu, count.event): count for count in _event_counts(report) if count.event.isdecimal()}


def _logged_events(report: Report) -> dict[tuple[str, str], EventCount]:
    events = {}
    for count in _event_counts(report):
        if count.event in EVENTS and EVENTS[count.event].is_counted:
            events[count.gpu, count.event] = count
    return events


def _sees_kernel_log(report: Report) -> bool:
    health = report.snapshot.find(Health)
    return health is not None and report.config.health.read_kernel_log and not health.kernel_log_failure


def _xid_totals(report: Report) -> dict[tuple[str, str], int]:
    """Returns each GPU's count of each Xid. A count starts at 0 only where an Xid would have been seen."""
    zeros: dict[tuple[str, str], int] = {}
    for gpu in report.snapshot.gpus:
        if gpu.vendor == "nvidia" and (_sees_kernel_log(report) or (gpu.reading and gpu.reading.xids_seen)):
            zeros |= {(gpu.address, str(code)): 0 for code in COUNTED_FROM_ZERO}
    return zeros | {labels: xid.count for labels, xid in _xids(report).items()}


def _event_totals(report: Report) -> dict[tuple[str, str], int]:
    """Returns each GPU's count of each logged event. A count starts at 0 only if the kernel log can be read."""
    zeros: dict[tuple[str, str], int] = {}
    if _sees_kernel_log(report):
        for gpu in report.snapshot.gpus:
            zeros |= {(gpu.address, event): 0 for event in VENDORS[gpu.vendor].logged_events}
    return zeros | {labels: event.count for labels, event in _logged_events(report).items()}


def _sxid_totals(report: Report) -> Counter[tuple[str, str]]:
    totals: Counter[tuple[str, str]] = Counter()
    if report.config.data_path.nvswitch:
        for count in _event_counts(report):
            event = DeviceEvent.named(count.event)
            if event and event.sxid:
                totals[event.address, event.sxid] += count.count
    return totals


def _kernel_log_overruns(report: Report) -> int | None:
    health = report.snapshot.find(Health)
    if health is None or health.kernel_log_failure:
        return None
    return health.kernel_log_overruns


def _incidents(report: Report) -> dict[str, list[float]]:
    health, window = report.snapshot.find(Health), report.config.health.repeat_window
    if health is None:
        return {}
    addresses = [gpu.address for gpu in report.snapshot.gpus]
    return {address: recent_incidents(health.state, address, window, report.made_at) for address in addresses}


def _findings(report: Report) -> dict[tuple[str, str], Finding]:
    """Returns the open findings by GPU and name, causes first."""
    return {(finding.gpu, finding.name): finding for finding in open_findings(report.snapshot)}


def _of_nvlink_domain(report: Report) -> dict[tuple[str, str], bool]:
    findings = report.derive(_findings)
    if not findings or (health := report.snapshot.find(Health)) is None:
        return {}
    if not has_nvlink_domain(health.state):
        return dict.fromkeys(findings, False)
    return {labels: may_be_of_nvlink_domain(finding, health.state) for labels, finding in findings.items()}


def _finding_starts(report: Report) -> dict[tuple[str, str, str], float]:
    return {(*labels, finding.action): finding.since_seconds for labels, finding in report.derive(_findings).items()}


def _first_fault_starts(report: Report) -> dict[tuple[str, str, str], float]:
    starts: dict[tuple[str, str, str], float] = {}
    for finding in report.derive(_findings).values():
        if first := finding.tracking.first_fault:
            starts[first.gpu, first.name, first.action] = first.since_seconds
    return starts


def _incident_of_each_finding(report: Report) -> dict[tuple[str, ...], int]:
    series: dict[tuple[str, ...], int] = {}
    for incident in report.derive(open_incidents):
        for finding in incident.findings:
            words = incident.cause, incident.affects, incident.next_step
            series[(finding.gpu, finding.name, _role(finding, incident), *words)] = 1
    return series


def _role(finding: FindingKey, incident: Incident) -> str:
    cause = incident.findings[0]
    if incident.suspect_link and finding.name == cause.name:
        return "link" if finding == cause else "link_far_end"
    return "cause" if finding == cause else "effect"


def _devices(report: Report) -> dict[tuple[str, str], int]:
    devices = {}
    for finding in report.derive(_findings).values():
        for part in finding.tracking.parts:
            if part != EXPECTED_COUNT:
                devices[finding.name, part.partition("/")[0]] = 1
    return devices


def _gpu_actions(report: Report) -> dict[tuple[str, str], bool]:
    actions = {}
    for gpu in report.snapshot.gpus:
        for action, applies in one_of(ACTIONS, action_for(gpu, report.snapshot)).items():
            actions[gpu.address, action] = applies
    return actions


def _node_action(report: Report) -> dict[str, bool]:
    verdict = verdict_of(report.snapshot, report.config, report.made_at)
    return one_of(ACTIONS, verdict.action if verdict.state == "current" else None)


def _ending_totals(counts: EndingCounts, open_names: Iterable[str]) -> dict[tuple[str, str], int]:
    """Returns the counts, with a 0 for each ending of what is open, so that `increase` sees the first ending."""
    totals: dict[tuple[str, str], int] = {}
    for name in open_names:
        totals |= {(name, ended_by): 0 for ended_by in ENDED_BY}
    for name, endings in counts.items():
        totals |= {(name, ended_by): count for ended_by, count in endings.items()}
    return totals


def _findings_ended(state: State) -> dict[tuple[str, str], int]:
    return _ending_totals(state.totals.findings_ended, [finding.name for finding in state.open_findings])


def _drains_ended(state: State) -> dict[tuple[str, str], int]:
    drain = state.totals.open_drain
    return _ending_totals(state.totals.drains_ended, [drain.finding] if drain else [])


def _from_state(name: str, help: str, read: Callable[[State], Values], by: Labels = ()) -> Family:
    """Declares a metric family that is read from the saved state, so that it keeps its series during a pause."""

    def values(report: Report) -> Values:
        health = report.snapshot.find(Health)
        return read(health.state) if health else None

    return per_node(name, help, values, by)


class HealthCollector(FamilyCollector):
    """The [checks](checks.md) and the [findings](findings.md).

    Their messages are in `/health` and on the status page.
    """

    title = "Health"
    families = (
        per_node(
            "check_status",
            "A check's result: 0 ok, 1 warn, 2 error, 3 unknown.",
            lambda report: {(result.name, result.target): STATUS_CODES[result.status] for result in report.results},
            by=("check", "target"),
        ),
        per_node(
            "gpu_action",
            "1 for the action that the GPU's most severe finding needs. Absent while the GPU's health is unknown.",
            _gpu_actions,
            by=("gpu", "action"),
        ),
        per_node(
            "node_action", "1 for the action that the node's most severe finding needs.", _node_action, by=("action",)
        ),
        per_node(
            "finding_start_timestamp_seconds",
            "When an open finding began. The gpu label is empty for a finding of the node.",
            _finding_starts,
            by=("gpu", "finding", "action"),
        ),
        per_node(
            "finding_rank",
            "The rank of an open finding among the node's findings. The likeliest cause has rank 1.",
            lambda report: {labels: rank for rank, labels in enumerate(report.derive(_findings), 1)},
            by=("gpu", "finding"),
        ),
        per_node(
            "finding_is_effect",
            "1 if an open finding is often caused by another fault, or concerns all the node's GPUs.",
            lambda report: {labels: is_effect(finding) for labels, finding in report.derive(_findings).items()},
            by=("gpu", "finding"),
        ),
        per_node(
            "finding_may_be_of_nvlink_domain",
            "1 if a switch of the node's NVLink domain could have caused an open finding, so other nodes may have it "
            "too.",
            _of_nvlink_domain,
            by=("gpu", "finding"),
        ),
        per_node(
            "first_fault_start_timestamp_seconds",
            "When the first fault of an open incident began. The labels keep their first values, so that the "
            "incident raises only one alert.",
            _first_fault_starts,
            by=("gpu", "finding", "action"),
        ),
        per_node(
            "finding_incident_info",
            "The incident that an open finding belongs to, with the text that alerts show. The role label is cause "
            "or effect, or link and link_far_end for the two ends of a suspect link.",
            _incident_of_each_finding,
            by=("gpu", "finding", "role", "cause", "affects", "next_step"),
        ),
        per_node(
            "finding_device_info",
            "The PCI address of the network card, NVSwitch or bridge that an open finding is about. For a PCIe link, "
            "it is the end further from the CPU.",
            _devices,
            by=("finding", "device"),
        ),
        _from_state(
            "findings_ended_total",
            "Findings that have ended, by how they ended. The count survives a reboot, and starts at 0 when a "
            "finding opens.",
            _findings_ended,
            by=("finding", "ended_by"),
        ),
        _from_state(
            "drain_open",
            "1 from when a finding needs the node drained until the verdict is healthy again. It stays 1 during a "
            "pause, and does not show whether a scheduler drained the node.",
            lambda state: state.totals.open_drain is not None,
        ),
        _from_state(
            "drains_total",
            "Drains of the node, by the finding that began each one. The count survives a reboot. A series first "
            "appears with the value 1.",
            lambda state: state.totals.drains,
            by=("finding",),
        ),
        _from_state(
            "drain_seconds_total",
            "How long the node's drains have lasted, by the finding that began each one. It includes any pause, "
            "restart or reboot.",
            lambda state: state.totals.drain_seconds,
            by=("finding",),
        ),
        _from_state(
            "drains_ended_total",
            "Drains that have ended. The ended_by label is the biggest intervention that any of a drain's findings "
            "needed, such as a reboot.",
            _drains_ended,
            by=("finding", "ended_by"),
        ),
        per_node(
            "gpu_incidents",
            "The card's incidents within health.repeat_window. An ack of repeat_offender restarts the count.",
            lambda report: {gpu: len(starts) for gpu, starts in report.derive(_incidents).items()},
            by=("gpu",),
        ),
        per_node(
            "gpu_last_incident_timestamp_seconds",
            "When the card's latest incident within health.repeat_window began.",
            lambda report: {gpu: starts[-1] for gpu, starts in report.derive(_incidents).items() if starts},
            by=("gpu",),
        ),
        per_node(
            "xid_errors_total",
            "Xids since the boot, from NVML's events and the kernel log. The most common serious codes start at 0.",
            _xid_totals,
            by=("gpu", "xid"),
        ),
        per_node(
            "xid_last_timestamp_seconds",
            "When the Xid was last seen.",
            lambda report: {labels: xid.last_at_seconds for labels, xid in _xids(report).items()},
            by=("gpu", "xid"),
        ),
        per_node(
            "sxid_errors_total",
            "SXids of an NVSwitch since the boot, from the kernel log. The device label is its PCI address.",
            _sxid_totals,
            by=("device", "sxid"),
        ),
        per_node(
            "gpu_events_total",
            "Events in the kernel log since the boot, such as fell_off_bus, nvlink_fatal, reset or ras_uncorrectable.",
            _event_totals,
            by=("gpu", "event"),
        ),
        per_node(
            "gpu_event_last_timestamp_seconds",
            "When the kernel log event was last seen.",
            lambda report: {labels: event.last_at_seconds for labels, event in _logged_events(report).items()},
            by=("gpu", "event"),
        ),
        per_node(
            "kernel_log_overruns_total",
            "Times that the kernel overwrote log records before the exporter read them.",
            _kernel_log_overruns,
        ),
        per_node(
            "exporter_paused",
            "1 while the exporter is paused for maintenance. The GPUs then have no readings, gpu_up or findings.",
            lambda report: bool(report.snapshot.paused_until_seconds),
        ),
    )
