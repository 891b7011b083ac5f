"""The privileged helper's survey of the caches of running GPU processes, and of those in the config.

It examines at most MAX_PROCESSES processes and MAX_CACHE_USERS distinct environments, and counts the rest as left out.
"""

import asyncio
import time
from functools import partial
from itertools import zip_longest

from msgspec.structs import replace

from exporter.config import Config
from exporter.config.schema import CacheKind
from exporter.jit_cache.checker import CacheChecker
from exporter.jit_cache.readings import CacheStatus, CacheUser
from exporter.jit_cache.source.helper_report import FORMAT_VERSION, HelperReport, checksum
from exporter.jit_cache.source.processes import ProcessSource
from exporter.jit_cache.survey import configured_cache_users
from exporter.workers.one_shot import OneShotWorkers

MAX_PROCESSES = 512
MAX_CACHE_USERS = 64
SCAN_SECONDS = 30


async def survey_workloads(workers: OneShotWorkers, checker: CacheChecker, config: Config) -> HelperReport:
    started = time.monotonic()
    by_uid, left_out = await _find_cache_users(workers, config)
    # Users take turns, so that one with a thousand containers cannot crowd the others out.
    turns = zip_longest(*([(uid, cache_user) for cache_user in cache_users] for uid, cache_users in by_uid.items()))
    workloads = [pair for turn in turns for pair in turn if pair]
    left_out += len(workloads[MAX_CACHE_USERS:])
    configured = configured_cache_users(config, ("cuda", "comgr"))

    async def check_all(cache_users: list[tuple[int, CacheUser]]) -> list[tuple[int, CacheStatus]]:
        groups = await asyncio.gather(*(checker.check(cache_user, config) for _, cache_user in cache_users))
        return [
            (number, cache.status) for (number, _), group in zip(cache_users, groups, strict=True) for cache in group
        ]

    merged: dict[tuple[int, CacheKind], CacheStatus] = {}
    for uid, status in await check_all(workloads[:MAX_CACHE_USERS]):
        earlier = merged.get((uid, status.kind))
        merged[uid, status.kind] = _merge(earlier, status) if earlier else status
    worst_first = sorted(merged.items(), key=lambda item: (not item[1].found, item[0]))
    kept = worst_first[: config.jit_cache.max_workload_caches]
    groups = zip(configured, await checker.check_together(configured, config), strict=True)
    configured_statuses = tuple((checksum(cache_user), it.status) for cache_user, group in groups for it in group)
    now = time.monotonic()
    return HelperReport(
        FORMAT_VERSION,
        expires_at=now + 3 * (config.jit_cache.interval + now - started) + config.jit_cache.timeout,
        workloads=tuple((uid, status) for (uid, _), status in kept),
        configured=configured_statuses,
        left_out=left_out + len(merged) - len(kept),
    )


async def _find_cache_users(workers: OneShotWorkers, config: Config) -> tuple[dict[int, list[CacheUser]], int]:
    """Returns one GPU process for each distinct environment, by uid, and the number of processes that were missed."""
    async with workers.start(partial(ProcessSource, config), config) as worker:
        listed = await worker.call(SCAN_SECONDS, ProcessSource.gpu_pids)
        pids = listed.value or []
        asked = (worker.call(config.jit_cache.timeout, ProcessSource.describe, pid) for pid in pids[:MAX_PROCESSES])
        outcomes = await asyncio.gather(*asked)
    by_uid: dict[int, dict[str, CacheUser]] = {}
    for cache_user in (outcome.value for outcome in outcomes):
        if cache_user and cache_user.process:
            alike = by_uid.setdefault(cache_user.process.uid, {})
            loaded = {*cache_user.expected, *alike.get(cache_user.key, cache_user).expected}
            alike[cache_user.key] = replace(cache_user, expected=tuple(sorted(loaded)))
    missed = len(pids[MAX_PROCESSES:]) + bool(listed.failure) + sum(bool(it.failure) for it in outcomes)
    return {uid: list(cache_users.values()) for uid, cache_users in by_uid.items()}, missed


def _merge(one: CacheStatus, other: CacheStatus) -> CacheStatus:
    """Returns one status for two caches of one user and kind: the problems of both, and the worse one's size."""
    worse = max(one, other, key=lambda it: (len(it.found), it.size_bytes or 0))
    blind = one.blind or other.blind
    problems = {problem: False for problem in one.problems | other.problems if not blind}
    return replace(worse, problems=problems | dict.fromkeys(one.found + other.found, True), blind=blind)
