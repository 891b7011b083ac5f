"""The report's file, filled in step by step so that a run that is cut short keeps what it has."""

import os
import sys
from functools import partial
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from exporter import __version__
from exporter.app.sampler import Sampler
from exporter.config import Config
from exporter.core.gpu import Driver, Identity
from exporter.core.snapshot import Snapshot
from exporter.gpus.source import BackendSpec
from exporter.gpus.vendors import VENDORS
from exporter.hardware_report.call_timer import CallTimer
from exporter.hardware_report.comparison import Ranges, Row, compare, read_beside_tools

TIMER_SECONDS = 30


class GpuEntry(Struct):
    """This is one GPU in the report, without its UUID and serial."""

    identity: Identity
    comparison: list[Row]
    series: Ranges


def _system() -> dict[str, str]:
    return {"kernel": os.uname().release, "machine": os.uname().machine, "python": sys.version.split()[0]}


class Document(Struct):
    """The JSON that `hardware-report` writes. `disagreements` concern entire GPUs, and `notes` list skipped work."""

    format: int = 1
    exporter_version: str = __version__
    system: dict[str, str] = field(default_factory=_system)
    libraries: dict[str, Driver | str] = {}
    disagreements: list[str] = []
    notes: list[str] = []
    gpus: list[GpuEntry] = []
    calls: dict[str, object] = {}
    cufft: dict[str, Any] = {}


async def add_comparison(document: Document, sampler: Sampler, snapshot: Snapshot) -> None:
    for source in snapshot.sources:
        if source.driver:
            document.libraries[source.source] = replace(source.driver, library_path="", binding_path="")
        elif source.failure and source.source in _backends(sampler.config) and not source.target:
            document.libraries[source.source] = source.failure.reason
    ranges, theirs, failures = await read_beside_tools(sampler, snapshot)
    document.notes += [f"Nothing to compare with: {failure}." for failure in failures.values()]
    for number, gpu in enumerate(snapshot.gpus):
        ours, rows = ranges.get(gpu.address, {}), []
        if gpu.failure:
            document.disagreements.append(f"GPU {number} could not be read: {gpu.failure.reason}.")
        elif gpu.address in theirs:
            rows = [compare(series, ours.get(series), value) for series, value in theirs[gpu.address].items()]
        elif gpu.vendor not in failures:
            document.disagreements.append(f"GPU {number} is not listed by the vendor's tool.")
        document.gpus.append(GpuEntry(replace(gpu.identity, uuid="", serial="", nvlink_domain=""), rows, ours))
    # amd-smi lists a partition as a further PCI function of its card.
    known = {it[:-2] for it in (*(gpu.address for gpu in snapshot.gpus), *sampler.config.sampling.ignore_gpus)}
    if others := {address[:-2] for address in theirs} - known:
        document.disagreements.append(f"GPUs that only the vendor's tool lists: {len(others)}.")


async def add_call_times(document: Document, sampler: Sampler, snapshot: Snapshot) -> None:
    for source, address in {gpu.source: gpu.address for gpu in snapshot.gpus if gpu.reading}.items():
        timer = partial(CallTimer, _backends(sampler.config)[source].make_source, sampler.config)
        async with sampler.context.workers.start(timer, sampler.config, in_driver=True) as worker:
            outcome = await worker.call(TIMER_SECONDS, CallTimer.time_calls, address)
        document.calls[source] = outcome.failure.reason if outcome.failure else outcome.value


def _backends(config: Config) -> dict[str, BackendSpec]:
    return {spec.name: spec for row in VENDORS.values() for spec in row.backends(config)}
