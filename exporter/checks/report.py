"""Runs every check on a Snapshot."""

from collections.abc import Iterable
from typing import NamedTuple

from exporter.checks import caches, cufft, reach
from exporter.checks.model import Check, Result, overall, worst_first
from exporter.config import Config
from exporter.readings.snapshot import Snapshot

ALL_CHECKS: tuple[Check, ...] = (*reach.CHECKS, *caches.CHECKS, *cufft.CHECKS)


class Report(NamedTuple):
    snapshot: Snapshot
    results: list[Result]
    config: Config

    def summary(self) -> dict[str, object]:
        """The JSON of /health."""
        return {
            "status": overall(self.results),
            "checks": worst_first(self.results),
            "simulated": self.snapshot.simulated,
        }


def make_report(snapshot: Snapshot, config: Config, checks: Iterable[Check] = ALL_CHECKS) -> Report:
    return Report(snapshot, [result for check in checks for result in _run(check, snapshot, config)], config)


def _run(check: Check, snapshot: Snapshot, config: Config) -> list[Result]:
    try:
        return [
            Result(check.name, opinion.target, opinion.status, opinion.message, opinion.suggestion)
            for opinion in check.judge(snapshot, config)
        ]
    except Exception as error:  # noqa: BLE001 - a broken check must not take the others with it
        return [Result(check.name, "", "unknown", f"The check failed: {error!r}", "Please report this as a bug.")]
