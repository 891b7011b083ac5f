"""The daemon's survey of JIT caches: its own, those in the config, and those in the helper's report."""

import asyncio

from exporter.config import Config
from exporter.readings.base import Vendor
from exporter.readings.caches import Cache, CacheKind, HelperStatus
from exporter.readings.snapshot import Surveys
from exporter.sampling.protocol import Call
from exporter.sampling.surveys.cache_judge import CacheJudge
from exporter.sampling.surveys.schedule import Survey, Tools
from exporter.sources.jit_cache.report import HelperReport, checksum
from exporter.sources.jit_cache.subject import Subject

REPORT_SOURCE = "exporter.sources.jit_cache.report:ReportSource"


def usual_kinds(vendors: set[Vendor]) -> tuple[CacheKind, ...]:
    """The cache that every GPU program uses. A node with AMD GPUs alone is not faulted for lacking CUDA's."""
    return ("comgr",) if vendors == {"amd"} else ("cuda",)


def configured_subjects(config: Config, usual: tuple[CacheKind, ...]) -> list[Subject]:
    users = (Subject("user", usual, user) for user in config.jit_cache.users)
    paths = (Subject("path", (it.kind,), it.user or "", it.path) for it in config.jit_cache.paths)
    return list(dict.fromkeys([*users, *paths]))


class CacheSurvey(Survey):
    name = "jit_cache"

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._judge = CacheJudge(tools.errands)

    def settings(self, config: Config) -> object:
        return config.jit_cache

    def interval_seconds(self, config: Config) -> float | None:
        return config.jit_cache.interval if config.jit_cache.enabled else None

    async def take(self, config: Config) -> Surveys:
        vendors = {gpu.vendor for gpu in (await self.tools.recent_snapshot()).gpus}
        usual = usual_kinds(vendors)
        helper, report, workloads = await self._read_report(config) if config.jit_cache.workloads else (None, None, [])

        async def judge(subject: Subject) -> list[Cache]:
            # The helper can take on a user's identity, so its judgement is the better one.
            by_helper = [
                Cache(judgement, subject.origin, subject.user, subject.path)
                for number, judgement in (report.configured if report else ())
                if number == checksum(subject)
                and (judgement.kind in subject.expected or judgement.exists or "unresponsive" in judgement.found)
            ]
            return by_helper or await self._judge.judge(subject, config)

        # The exporter's own cache matters only to its cuFFT probe.
        own = Subject("self", ("cuda",) if "cuda" in usual else ())
        groups = await asyncio.gather(*map(judge, [own, *configured_subjects(config, usual)]))
        caches = {cache.name: cache for group in (*groups, workloads) for cache in group}
        return Surveys(caches=tuple(caches.values()), helper=helper)

    async def _read_report(self, config: Config) -> tuple[HelperStatus, HelperReport | None, list[Cache]]:
        seconds = config.jit_cache.timeout
        async with self.tools.errands.start(REPORT_SOURCE, config) as errand:
            read = await errand.ask(Call("read"), HelperReport, seconds)
            if read.value is None:
                return HelperStatus(read.failure), None, []
            named = (await errand.ask(Call("workload_caches"), list[Cache], seconds)).value
        by_uid = [Cache(judgement, "workload", str(uid)) for uid, judgement in read.value.workloads]
        return HelperStatus(left_out=read.value.left_out), read.value, named or by_uid
