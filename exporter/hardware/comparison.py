"""Compares the page with a vendor's tool. Values move, so the tool runs between two readings."""

from typing import Any

from exporter.checks.report import Report
from exporter.collectors.page import ALL_FAMILIES
from exporter.hardware.vendor_tools import Field

# Nothing here may tell whose machine it is.
PRIVATE_LABELS = {"uuid", "serial", "user", "target", "peer"}


def series_of(report: Report, address: str) -> dict[str, float]:
    """One GPU's part of the page, each series as its family and the values of its other labels."""
    return {
        " ".join([family.short_name, *labels[1:]]): float(value)
        for family in ALL_FAMILIES
        if family.labels[:1] == ("gpu",) and PRIVATE_LABELS.isdisjoint(map(str.lower, family.labels))
        for labels, value in family.rows(report)
        if labels[0] == address and value is not None
    }


def compare(
    before: dict[str, float], theirs: dict[Field, float | None], after: dict[str, float]
) -> list[dict[str, Any]]:
    rows = []
    for field, value in theirs.items():
        ours = [series[field.series] for series in (before, after) if field.series in series]
        if ours and value is not None:
            slack = field.tolerance + abs(value) * 1e-6
            outcome = "agrees" if min(ours) - slack <= value <= max(ours) + slack else "differs"
        else:
            outcome = "only_ours" if ours else "only_theirs" if value is not None else "neither"
        rows.append({"series": field.series, "outcome": outcome, "ours": ours, "theirs": value})
    return rows
