from collections.abc import Iterator

from exporter.checks.model import STATUS_CODES
from exporter.checks.report import Report
from exporter.checks.verdict import action_for, open_findings, verdict_of
from exporter.collectors.family import Subject, one_of, per_node
from exporter.findings.xids import COUNTED_FROM_ZERO
from exporter.readings.health import ACTIONS, Tally

LOGGED_EVENTS = {
    "nvidia": ("fell_off_bus", "nvlink_fatal"),
    "amd": ("reset", "reset_failed", "ring_timeout", "ras_uncorrectable", "ras_correctable", "ras_fatal"),
}


def _tallies(report: Report, *, xids: bool) -> Iterator[Tally]:
    tallies = report.snapshot.health.state.tallies if report.snapshot.health else ()
    return (tally for tally in tallies if tally.event.isdecimal() == xids)


def _counts(report: Report, *, xids: bool) -> dict[tuple[str, str], int]:
    """A count starts at 0 only where an event would have been seen."""
    health = report.snapshot.health
    zeros: dict[tuple[str, str], int] = {}
    sees_log = health and report.config.health.read_kernel_log and not health.kernel_log_failure
    for gpu in report.snapshot.gpus:
        if xids and gpu.vendor == "nvidia" and (sees_log or (gpu.reading and gpu.reading.xids_seen)):
            zeros |= {(gpu.address, str(code)): 0 for code in COUNTED_FROM_ZERO}
        elif not xids and sees_log:
            zeros |= {(gpu.address, event): 0 for event in LOGGED_EVENTS[gpu.vendor]}
    return zeros | {(tally.gpu, tally.event): tally.count for tally in _tallies(report, xids=xids)}


def _gpu_actions(report: Report) -> dict[tuple[str, str], bool]:
    return {
        (gpu.address, action): applies
        for gpu in report.snapshot.gpus
        for action, applies in one_of(ACTIONS, action_for(gpu, report.snapshot)).items()
    }


def _node_action(report: Report) -> dict[str, bool]:
    verdict = verdict_of(report.snapshot, report.config)
    return one_of(ACTIONS, verdict.action if verdict.state == "current" else None)


class HealthCollector(Subject):
    """The [checks](checks.md) and the [findings](findings.md). Their messages are at `/health` and `/`."""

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
            "1 for what the GPU's worst finding calls for. There are no series while that is not known.",
            _gpu_actions,
            by=("gpu", "action"),
        ),
        per_node("node_action", "1 for what the node's worst finding calls for.", _node_action, by=("action",)),
        per_node(
            "finding_start_timestamp_seconds",
            "When an open finding began. gpu is empty for one of the whole node.",
            lambda report: {(it.gpu, it.name, it.action): it.since_seconds for it in open_findings(report.snapshot)},
            by=("gpu", "finding", "action"),
        ),
        per_node(
            "xid_errors_total",
            "Xids since the boot, from NVML's events and the kernel log. The commonest serious codes start at 0.",
            lambda report: _counts(report, xids=True),
            by=("gpu", "xid"),
        ),
        per_node(
            "xid_last_timestamp_seconds",
            "When the Xid was last seen.",
            lambda report: {(it.gpu, it.event): it.last_at_seconds for it in _tallies(report, xids=True)},
            by=("gpu", "xid"),
        ),
        per_node(
            "gpu_events_total",
            "Lines of the kernel log since the boot: fell_off_bus and nvlink_fatal on NVIDIA; reset, reset_failed, "
            "ring_timeout, ras_correctable, ras_uncorrectable and ras_fatal on AMD.",
            lambda report: _counts(report, xids=False),
            by=("gpu", "event"),
        ),
        per_node(
            "gpu_event_last_timestamp_seconds",
            "When the event was last seen.",
            lambda report: {(it.gpu, it.event): it.last_at_seconds for it in _tallies(report, xids=False)},
            by=("gpu", "event"),
        ),
        per_node(
            "kernel_log_overruns_total",
            "Times that the kernel overwrote records before they were read.",
            lambda report: (
                it.kernel_log_overruns if (it := report.snapshot.health) and not it.kernel_log_failure else None
            ),
        ),
        per_node(
            "exporter_paused",
            "1 while the GPUs are released for maintenance. They then have no readings, gpu_up or findings.",
            lambda report: bool(report.snapshot.paused_until_seconds),
        ),
    )
