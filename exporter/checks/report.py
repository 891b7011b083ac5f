"""Runs every check on a Snapshot."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, field

from exporter.checks import blind_spots, caches, cufft, environments, host, hub, models, reach
from exporter.checks.model import Check, Result, Status, overall, worst_first
from exporter.checks.node_report import NodeReport, node_report
from exporter.config import Config
from exporter.readings.snapshot import Snapshot

ALL_CHECKS: tuple[Check, ...] = tuple(
    check
    for subject in (reach, host, caches, cufft, hub, environments, models, blind_spots)
    for check in subject.CHECKS
)


class Summary(Struct):
    """The JSON of /health and of `doctor`."""

    status: Status
    checks: list[Result]
    simulated: bool = False
    node: NodeReport = field(default_factory=NodeReport)


class Report(NamedTuple):
    snapshot: Snapshot
    results: list[Result]
    config: Config

    def summary(self) -> Summary:
        return Summary(
            overall(self.results), worst_first(self.results), self.snapshot.simulated, node_report(self.snapshot)
        )


def make_report(snapshot: Snapshot, config: Config, checks: Iterable[Check] = ALL_CHECKS) -> Report:
    return Report(snapshot, [result for check in checks for result in _run(check, snapshot, config)], config)


def _run(check: Check, snapshot: Snapshot, config: Config) -> list[Result]:
    try:
        return [Result(check.name, **opinion._asdict()) for opinion in check.judge(snapshot, config)]
    except Exception as error:  # noqa: BLE001 - a broken check must not take the others with it
        return [Result(check.name, "", "unknown", f"The check failed: {error!r}", "Please report this as a bug.")]
