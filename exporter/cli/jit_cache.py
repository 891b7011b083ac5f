"""Judges the caller's own caches."""

import asyncio
import time
from argparse import Namespace

from msgspec import to_builtins

from exporter.checks import caches, cufft
from exporter.checks.model import STATUS_CODES, Result, overall, worst_first
from exporter.checks.report import make_report
from exporter.cli.settings import read_settings
from exporter.cli.terminal import print_json, print_passed, print_problems
from exporter.config import Config
from exporter.readings.snapshot import Snapshot, Surveys
from exporter.sampling.sampler import Sampler
from exporter.sampling.surveys.cache_judge import CacheJudge
from exporter.sampling.surveys.caches import usual_kinds
from exporter.sampling.surveys.cufft import CufftSurvey
from exporter.sources.jit_cache.subject import Subject

NO_GPU = Result(
    "cufft_plan",
    "",
    "unknown",
    "The cuFFT probe was skipped: no NVIDIA GPU is readable and visible to you",
    "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi lists a GPU.",
)


def run(options: Namespace) -> int:
    config = read_settings(options)
    surveys = asyncio.run(_survey(config, probe=options.probe))
    report = make_report(
        Snapshot(time.time(), surveys=surveys, for_a_person=True), config, (*caches.CHECKS, *cufft.CHECKS)
    )
    if surveys.probes == ():
        report.results.append(NO_GPU)
    if options.json:
        listed = [
            {"name": cache.name, "path": cache.path, "user": cache.user, **to_builtins(cache.judgement)}
            for cache in surveys.caches or ()
        ]
        checks = {"status": overall(report.results), "checks": worst_first(report.results)}
        print_json(checks | {"caches": listed, "probes": surveys.probes or ()})
    else:
        print_problems(report.results)
        print_passed(report.results)
    return STATUS_CODES[overall(report.results)]


async def _survey(config: Config, *, probe: bool) -> Surveys:
    sampler = Sampler(config, for_a_person=True)
    try:
        subject = Subject("self", usual_kinds(sampler.vendors_on_bus()))
        judged = tuple(await CacheJudge(sampler.tools.errands).judge(subject, config))
        if not probe:
            return Surveys(caches=judged)
        return Surveys(caches=judged, probes=(await CufftSurvey(sampler.tools).take(config)).probes)
    finally:
        await sampler.close()
