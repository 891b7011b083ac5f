"""The report of `jit-cache`: each problem of the caller's caches with its fix, and the cuFFT probe."""

import asyncio
from argparse import Namespace

from msgspec import to_builtins

from exporter.app.sampler import Sampler
from exporter.base.clock import current_moment
from exporter.cli.check_results import print_passed, print_problems
from exporter.cli.terminal import print_json
from exporter.config import Config
from exporter.core.check import STATUS_CODES, CheckResult, overall, worst_first
from exporter.core.report import Report
from exporter.core.snapshot import Snapshot
from exporter.cufft.checks import CHECKS as CUFFT_CHECKS
from exporter.cufft.readings import Probes
from exporter.cufft.survey import CufftSurvey
from exporter.jit_cache.checks import CHECKS as CACHE_CHECKS
from exporter.jit_cache.moves import check_for_a_person
from exporter.jit_cache.readings import Caches
from exporter.jit_cache.survey import usual_kinds
from exporter.workers.forking import forking_allowed

NO_GPU = CheckResult(
    "cufft_plan",
    "",
    "unknown",
    "The cuFFT probe was skipped: no NVIDIA GPU is readable and visible to you",
    "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists a GPU.",
)


@forking_allowed()
def print_report(options: Namespace, config: Config) -> int:
    """Checks the caches, prints the results, and returns the exit code."""
    caches, probes = asyncio.run(_survey(config, probe=options.probe))
    snapshot = Snapshot(current_moment(), records=(caches, probes), for_a_person=True)
    report = Report(snapshot, config, (*CACHE_CHECKS, *CUFFT_CHECKS), snapshot.taken_at)
    if probes == ():
        report.results.append(NO_GPU)
    if options.json:
        listed = [
            {"name": cache.name, "path": cache.path, "user": cache.user, **to_builtins(cache.status)}
            for cache in caches
        ]
        checks = {"status": overall(report.results), "checks": worst_first(report.results)}
        print_json(checks | {"caches": listed, "probes": probes or ()})
    else:
        print_problems(report.results)
        print_passed(report.results)
    return STATUS_CODES[overall(report.results)]


async def _survey(config: Config, *, probe: bool) -> tuple[Caches, Probes | None]:
    sampler = Sampler(config, for_a_person=True)
    try:
        usual = usual_kinds(sampler.vendors_on_bus())
        caches = Caches(await check_for_a_person(sampler.context.workers, config, usual))
        return caches, await CufftSurvey(sampler.context).probe_each_model(config) if probe else None
    finally:
        await sampler.close()
