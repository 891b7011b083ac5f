"""The daemon's survey of JIT caches: its own, those in the config, and those in the helper's report."""

import asyncio
from functools import partial

from exporter.config import Config
from exporter.config.schema import CacheKind
from exporter.core.gpu import Vendor
from exporter.core.survey import Records, Survey, SurveyContext
from exporter.jit_cache.checker import CacheChecker
from exporter.jit_cache.moves import check_for_a_person
from exporter.jit_cache.readings import Cache, Caches, CacheUser, HelperStatus
from exporter.jit_cache.source.helper_report import HelperReport, ReportSource, checksum


def usual_kinds(vendors: set[Vendor]) -> tuple[CacheKind, ...]:
    """Returns the kind of cache that every GPU program uses: comgr's on a node with only AMD GPUs, or else CUDA's."""
    return ("comgr",) if vendors == {"amd"} else ("cuda",)


def configured_cache_users(config: Config, usual: tuple[CacheKind, ...]) -> list[CacheUser]:
    users = (CacheUser("user", usual, user) for user in config.jit_cache.users)
    paths = (CacheUser("path", (it.kind,), it.user or "", it.path) for it in config.jit_cache.paths)
    return list(dict.fromkeys([*users, *paths]))


class CacheSurvey(Survey):
    """Checks the exporter's own caches and the configured ones, and adds those in the helper's report."""

    name = "jit_cache"

    def __init__(self, context: SurveyContext) -> None:
        super().__init__(context)
        self._checker = CacheChecker(context.workers)

    def settings(self, config: Config) -> object:
        return config.jit_cache

    def interval_seconds(self, config: Config) -> float | None:
        return config.jit_cache.interval if config.jit_cache.enabled else None

    def early_seconds(self, config: Config) -> float:
        """Returns a little over the time between readings, unless an earlier run would start more workers."""
        settings = config.jit_cache
        if not self._checker.are_own_caches_light or settings.users or settings.paths or settings.workloads:
            return 0
        return min(1.1 * config.sampling.idle_interval, settings.interval / 4)

    async def take(self, config: Config) -> Records:
        vendors = {gpu.vendor for gpu in (await self.context.recent_snapshot()).gpus}
        usual = usual_kinds(vendors)
        helper, report, workloads = await self._read_report(config) if config.jit_cache.workloads else (None, None, [])

        # The helper can take on a user's identity, so its result is the better one.
        by_helper = {it: _reported(it, report) for it in configured_cache_users(config, usual)}
        # The exporter's own cache matters only to its cuFFT probe.
        own_kinds: tuple[CacheKind, ...] = ("cuda",) if "cuda" in usual else ()
        own, others = await asyncio.gather(
            check_for_a_person(self.context.workers, config, own_kinds)
            if self.context.checks_callers_home
            else self._checker.check_own(own_kinds, config),
            self._checker.check_together([it for it, reported in by_helper.items() if not reported], config),
        )
        caches = {cache.name: cache for group in (own, *by_helper.values(), *others, workloads) for cache in group}
        return (Caches(caches.values()), helper) if helper else (Caches(caches.values()),)

    async def _read_report(self, config: Config) -> tuple[HelperStatus, HelperReport | None, list[Cache]]:
        seconds = config.jit_cache.timeout
        async with self.context.workers.start(partial(ReportSource, config), config) as worker:
            read = await worker.call(seconds, ReportSource.read)
            if read.value is None:
                return HelperStatus(read.failure), None, []
            named = (await worker.call(seconds, ReportSource.workload_caches)).value
        by_uid = [Cache(status, "workload", str(uid)) for uid, status in read.value.workloads]
        return HelperStatus(left_out=read.value.left_out), read.value, named or by_uid


def _reported(cache_user: CacheUser, report: HelperReport | None) -> list[Cache]:
    own_number = checksum(cache_user)
    return [
        Cache(status, cache_user.origin, cache_user.user, cache_user.path)
        for number, status in (report.configured if report else ())
        if number == own_number
        and (status.kind in cache_user.expected or status.exists or "unresponsive" in status.found)
    ]
