"""Holds the exporter against this machine's GPUs, and writes one file to attach to a bug report."""

import asyncio
import os
import sys
import time
from argparse import Namespace
from collections import Counter
from typing import Any

from msgspec import json
from msgspec.structs import replace

from exporter import __version__
from exporter.checks.report import make_report
from exporter.cli.settings import read_settings
from exporter.cli.terminal import say
from exporter.config import Config, ConfigError
from exporter.hardware.cache_experiments import Experiments
from exporter.hardware.comparison import compare, series_of
from exporter.hardware.vendor_tools import Values, ask_amd_smi, ask_nvidia_smi
from exporter.readings.snapshot import GpuStatus, Snapshot
from exporter.sampling.gpu_sources import AMD_SYSFS, AMDSMI, NVML
from exporter.sampling.protocol import Call
from exporter.sampling.sampler import Sampler
from exporter.sampling.surveys.cufft import CufftSurvey, Stopped, visible_gpus
from exporter.sources.atomic import replace_file
from exporter.sources.call_timer import Timing

TOOLS = {"nvidia": ask_nvidia_smi, "amd": ask_amd_smi}
SOURCES = {kind.name: kind.source_class for kind in (NVML, AMDSMI, AMD_SYSFS)}
# No experiment starts after this, which leaves the last one time to end within five minutes.
EXPERIMENTS_UNTIL_SECONDS = 220


def run(options: Namespace) -> int:
    config = read_settings(options)
    document = asyncio.run(_gather(replace(config, sampling=replace(config.sampling, share_window=0))))
    try:
        replace_file(options.output, json.format(json.encode(document)) + b"\n", mode=0o644)
    except OSError as error:
        raise ConfigError(f"cannot write {options.output}: {error.strerror}") from None
    rows = [(number, row) for number, gpu in enumerate(document["gpus"]) for row in gpu["comparison"]]
    for number, row in rows:
        if row["outcome"] in ("differs", "only_theirs"):
            say(f"GPU {number}: {row['series']}: ours {row['ours'] or 'is missing'}, theirs {row['theirs']}")
    for vendor, problem in document["tool_failures"].items():
        say(f"The {vendor} tool gave nothing to compare with: {problem}")
    counts = Counter(row["outcome"] for _, row in rows)
    say(f"{counts['agrees']} values agree, {counts['differs']} differ and {counts['only_theirs']} are missing.")
    say(f"Wrote {options.output}")
    return 1 if counts["differs"] or counts["only_theirs"] else 0 if counts["agrees"] else 3


async def _gather(config: Config) -> dict[str, Any]:
    deadline = time.monotonic() + EXPERIMENTS_UNTIL_SECONDS
    sampler = Sampler(config, for_a_person=True)
    try:
        before = await sampler.first_snapshot()
        theirs: Values = {}
        failures = {}
        for vendor in sorted({gpu.vendor for gpu in before.gpus}):
            try:
                theirs |= await asyncio.to_thread(TOOLS[vendor])
            except Exception as error:  # noqa: BLE001 - another program's output; its text could hold a path
                failures[vendor] = type(error).__name__
        await asyncio.sleep(0.2)
        after = await sampler.snapshot()
        return {
            "format": 1,
            "exporter_version": __version__,
            "system": {"kernel": os.uname().release, "machine": os.uname().machine, "python": sys.version.split()[0]},
            "libraries": {
                it.source: replace(it.driver, library_path="", binding_path="") for it in after.sources if it.driver
            },
            "tool_failures": failures,
            "gpus": [_describe(gpu, (before, after), theirs, config) for gpu in after.gpus],
            "calls": {
                it.source: await _time_calls(sampler, it)
                for it in {gpu.source: gpu for gpu in after.gpus if gpu.reading}.values()
            },
            "cufft": await _experiment(sampler, after, deadline),
        }
    finally:
        await sampler.close()


def _describe(gpu: GpuStatus, snapshots: tuple[Snapshot, Snapshot], theirs: Values, config: Config) -> dict[str, Any]:
    before, after = (series_of(make_report(snapshot, config), gpu.address) for snapshot in snapshots)
    return {
        "identity": replace(gpu.identity, uuid="", serial=""),
        "comparison": compare(before, theirs.get(gpu.address, {}), after),
        "series": after,
    }


async def _time_calls(sampler: Sampler, gpu: GpuStatus) -> object:
    timer, brief = "exporter.sources.call_timer:CallTimer", Timing(SOURCES[gpu.source], gpu.address)
    async with sampler.tools.errands.start(timer, sampler.config, brief=brief, in_driver=True) as errand:
        outcome = await errand.ask(Call("time_calls"), object, 30)
    return outcome.failure.reason if outcome.failure else outcome.value


async def _experiment(sampler: Sampler, snapshot: Snapshot, deadline: float) -> object:
    probe = CufftSurvey(sampler.tools)
    if not (gpus := visible_gpus(snapshot)):
        return None
    try:
        gpu = await probe.first_idle(gpus)
    except Stopped as stopped:
        return {"stopped": stopped.probe.reason}
    print("Timing cuFFT plans on an idle GPU. This takes up to four minutes.", file=sys.stderr)
    return await Experiments(probe, sampler.config, gpu, deadline).run_all()
