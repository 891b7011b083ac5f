"""The JSON of /health and of `doctor`."""

from msgspec import Struct, field
from msgspec.structs import replace

from exporter.app.gpu_row_record import GpuRow
from exporter.app.gpu_rows import gpu_rows
from exporter.base.clock import current_moment
from exporter.core.check import CheckResult, Status, overall, worst_first
from exporter.core.report import Report
from exporter.doctor.node_report import NodeReport, node_report
from exporter.health.history import recent_findings
from exporter.health.incident_records import Incident
from exporter.health.open_incidents import open_incidents
from exporter.health.state import Drain, Finding, Health, PastFinding, Pending, Tracking
from exporter.health.verdict import Verdict, open_findings, verdict_of


class Summary(Struct):
    """The checks, the verdict with its findings and incidents, and what the node is made of."""

    status: Status
    checks: list[CheckResult]
    simulated: bool = False
    verdict: Verdict | None = None
    findings: list[Finding] = []
    history: dict[str, tuple[PastFinding, ...]] = {}
    node: NodeReport = field(default_factory=NodeReport)
    boot_id: str = ""
    drains: tuple[Drain, ...] = ()
    pending: list[Pending] = []
    incidents: list[Incident] = []
    hostname: str = ""
    read_at_seconds: float | None = None
    gpus: list[GpuRow] = []


def summarize(report: Report) -> Summary:
    snapshot = report.snapshot
    health = snapshot.find(Health)
    return Summary(
        overall(report.results),
        worst_first(report.results),
        snapshot.simulated,
        verdict_of(snapshot, report.config, current_moment()),
        [replace(finding, tracking=Tracking()) for finding in open_findings(snapshot)],
        recent_findings(health.state) if health else {},
        node_report(snapshot),
        health.state.boot_id if health else "",
        health.state.drains if health else (),
        _pending(health) if health and not snapshot.paused_until_seconds else [],
        report.derive(open_incidents),
        hostname=snapshot.hostname,
        read_at_seconds=round(snapshot.taken_at.wall_seconds, 3),
        gpus=gpu_rows(report),
    )


def outside_incidents(summary: Summary) -> list[CheckResult]:
    """Returns the results of the checks, without those that are shown as part of an incident."""
    shown = {(check.name, check.target) for incident in summary.incidents for check in incident.checks}
    return [result for result in summary.checks if (result.name, result.target) not in shown]


def _pending(health: Health) -> list[Pending]:
    suspected = [Pending(unread.suspected, unread.gpu, unread.why) for unread in health.unread if unread.suspected]
    return [*health.pending, *suspected]
