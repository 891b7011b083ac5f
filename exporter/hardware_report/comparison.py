"""Compares the exporter's metrics with nvidia-smi or amd-smi. Values move, so the GPUs are read while the tool runs."""

import asyncio
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from exporter.app.features import make_report
from exporter.app.rendering import ALL_FAMILIES
from exporter.app.sampler import Sampler
from exporter.core.report import Report
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.gpus.vendor_tool import Theirs, ToolError, Values
from exporter.gpus.vendors import VENDORS

SECONDS_BETWEEN_READINGS = 0.2
# Nothing here may tell whose machine it is.
PRIVATE_LABELS = {"uuid", "serial", "user", "target", "affects", "nvlink_domain"}
Ranges = dict[str, tuple[float, float]]  # the least and the most that each series was


class Row(Struct):
    """A Row compares one series: the range of the exporter's values against the tool's value."""

    series: str
    outcome: Literal["agrees", "differs", "only_ours", "only_theirs", "neither"]
    ours: tuple[float, float] | None
    theirs: float | None


async def ask_tools(gpus: Sequence[GpuStatus]) -> tuple[Values, dict[str, str]]:
    """What the tools say, and by vendor why one said nothing."""
    values: Values = {}
    failures: dict[str, str] = {}
    for vendor in sorted({gpu.vendor for gpu in gpus}):
        try:
            values |= await VENDORS[vendor].ask_tool([gpu for gpu in gpus if gpu.vendor == vendor])
        except ToolError as error:
            failures[vendor] = str(error)
        except Exception as error:  # noqa: BLE001 - another program's output; its text could hold a path
            failures[vendor] = f"the tool's output was not understood ({type(error).__name__})"
    return values, failures


async def read_beside_tools(sampler: Sampler, first: Snapshot) -> tuple[dict[str, Ranges], Values, dict[str, str]]:
    """Each GPU's series from before the tools start until after they end, and what `ask_tools` gives."""
    ranges: dict[str, Ranges] = {}
    add_ranges(ranges, make_report(first, sampler.config))
    asking, is_last = asyncio.create_task(ask_tools(first.gpus)), False
    try:
        while not is_last:
            is_last = asking.done()
            await asyncio.sleep(SECONDS_BETWEEN_READINGS)
            add_ranges(ranges, make_report(await sampler.snapshot(), sampler.config))
        return ranges, *asking.result()
    finally:
        asking.cancel()


def add_ranges(ranges: dict[str, Ranges], report: Report) -> None:
    """A series is named by its family and the values of its labels after `gpu`, with a peer as its number."""
    numbers = {gpu.address: f"gpu{number}" for number, gpu in enumerate(report.snapshot.gpus)}
    for family in ALL_FAMILIES:
        if family.labels[:1] != ("gpu",) or not PRIVATE_LABELS.isdisjoint(map(str.lower, family.labels)):
            continue
        for (address, *labels), value in family.rows(report):
            if value is not None:
                named = zip(family.labels[1:], labels, strict=True)
                words = (numbers.get(text, "unknown") if label == "peer" else text for label, text in named)
                series, own = " ".join([family.short_name, *words]), ranges.setdefault(address, {})
                least, most = own.get(series, (value, value))
                own[series] = float(min(least, value)), float(max(most, value))


def compare(series: str, ours: tuple[float, float] | None, theirs: Theirs) -> Row:
    if theirs.value is None:
        return Row(series, "only_ours" if ours else "neither", ours, None)
    if ours is None:
        return Row(series, "only_theirs", None, theirs.value)
    slack = theirs.tolerance + abs(theirs.value) * 1e-6
    return Row(
        series, "agrees" if ours[0] - slack <= theirs.value <= ours[1] + slack else "differs", ours, theirs.value
    )
