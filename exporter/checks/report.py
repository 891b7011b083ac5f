"""Runs every check on a Snapshot."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, field

from exporter.checks import blind_spots, caches, cufft, environments, host, hub, models, owners, reach, verdict
from exporter.checks.model import Check, Result, Status, overall, worst_first
from exporter.checks.node_report import NodeReport, node_report
from exporter.checks.owners import Ownership, ownership
from exporter.checks.verdict import Verdict
from exporter.config import Config
from exporter.readings.health import Finding, PastFinding
from exporter.readings.snapshot import Snapshot

ALL_CHECKS: tuple[Check, ...] = tuple(
    check
    for subject in (reach, verdict, host, caches, cufft, hub, environments, models, owners, blind_spots)
    for check in subject.CHECKS
)


class Summary(Struct):
    """The JSON of /health and of `doctor`."""

    status: Status
    checks: list[Result]
    simulated: bool = False
    verdict: Verdict | None = None
    findings: list[Finding] = []
    history: dict[str, tuple[PastFinding, ...]] = {}
    node: NodeReport = field(default_factory=NodeReport)


class Report(NamedTuple):
    snapshot: Snapshot
    results: list[Result]
    config: Config
    owners: Ownership

    def summary(self) -> Summary:
        return Summary(
            overall(self.results),
            worst_first(self.results),
            self.snapshot.simulated,
            verdict.verdict_of(self.snapshot, self.config),
            verdict.open_findings(self.snapshot),
            self.snapshot.health.state.history if self.snapshot.health else {},
            node_report(self.snapshot),
        )


def make_report(
    snapshot: Snapshot, config: Config, checks: Iterable[Check] = (*verdict.FINDING_CHECKS, *ALL_CHECKS)
) -> Report:
    return Report(
        snapshot,
        [result for check in checks for result in _run(check, snapshot, config)],
        config,
        ownership(snapshot, config),
    )


def _run(check: Check, snapshot: Snapshot, config: Config) -> list[Result]:
    try:
        return [Result(check.name, **opinion._asdict()) for opinion in check.judge(snapshot, config)]
    except Exception as error:  # noqa: BLE001 - a broken check must not take the others with it
        return [Result(check.name, "", "unknown", f"The check failed: {error!r}", "Please report this as a bug.")]
