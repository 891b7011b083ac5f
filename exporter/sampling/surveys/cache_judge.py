"""Has a worker judge one subject's caches, and makes a judgement of its silence if it gives none."""

import asyncio
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from exporter.config import Config
from exporter.readings.base import Reason
from exporter.readings.caches import Blindness, Cache, CacheKind, Judgement
from exporter.sampling.errands import Errand, Errands
from exporter.sampling.protocol import Call
from exporter.sources.jit_cache.locks import WATCH_SECONDS
from exporter.sources.jit_cache.subject import Subject

SOURCE = "exporter.sources.jit_cache.source:CacheSource"
FALLBACK_SOURCE = "exporter.sources.jit_cache.fallback:FallbackSource"
BLINDNESS: dict[Reason, Blindness] = {"no_permission": "no_permission", "not_found": "no_such_user"}
# A move cures none of the others.
CURED_BY_MOVING = {
    "no_path",
    "unwritable",
    "index_unwritable",
    "no_locks",
    "lock_stuck",
    "no_space",
    "network_filesystem",
    "unresponsive",
}


class Placement(NamedTuple):
    """The caller's CUDA cache, and what to use instead, or why nothing will do."""

    cache: Cache
    private_path: str = ""
    objection: str = ""


class CacheJudge:
    def __init__(self, errands: Errands) -> None:
        self._errands = errands
        # Caches that were seen to exist, which are still worth reporting when their mount hangs.
        self._seen: set[tuple[str, CacheKind]] = set()
        self._located_when_hung: dict[str, list[tuple[Cache, bool]]] = {}

    async def judge(
        self, subject: Subject, config: Config, *, cuda_only: bool = False, environment: Mapping[str, str] | None = None
    ) -> list[Cache]:
        if subject.process and subject.process.environment is None:
            return _unjudged(subject, "environment_unreadable")
        key = subject.key + (environment or {}).get("CUDA_CACHE_PATH", "")
        many = subject.origin != "self"
        options: dict[str, Any] = {"subject": key, "brief": subject, "environment": environment, "one_of_many": many}
        async with self._errands.start(SOURCE, config, **options) as errand:
            located = await errand.ask(Call("locate"), list[tuple[Cache, bool]], config.jit_cache.timeout)
            # With no worker to be had, a cache that is known to hang must not turn from broken to unknown.
            remembered = self._located_when_hung.pop(key, None) if errand.has_stuck_calls else None
            if located.failure and not remembered:
                return _when_not_located(subject, located.failure.reason)
            stubs = [it for it in located.value or remembered or () if it[0].judgement.kind == "cuda" or not cuda_only]
            caches = await asyncio.gather(*(self._judge_one(errand, config, stub, not cuda_only) for stub, _ in stubs))
        if any(cache.judgement.problems.get("unresponsive") for cache in caches):
            self._located_when_hung[key] = stubs
        else:
            self._located_when_hung.pop(key, None)
        return [
            cache for cache, (_, in_use) in zip(caches, stubs, strict=True) if self._matters(subject, cache, in_use)
        ]

    async def place_cuda_cache(self, config: Config, environment: Mapping[str, str], *, may_move: bool) -> Placement:
        """An explicit path or off switch is left alone."""
        own = Subject("self", ("cuda",), about_to_use=True)
        (cache,) = await self.judge(own, config, cuda_only=True, environment=environment)
        if (
            not may_move
            or environment.get("CUDA_CACHE_PATH")
            or not CURED_BY_MOVING.intersection(cache.judgement.found)
        ):
            return Placement(cache)
        prepared = await self._errands.ask(FALLBACK_SOURCE, config, Call("prepare"), str, config.jit_cache.timeout)
        if not prepared.value:
            return Placement(cache, objection=prepared.failure.detail if prepared.failure else "")
        moved = {**environment, "CUDA_CACHE_PATH": prepared.value}
        (private,) = await self.judge(own, config, cuda_only=True, environment=moved)
        if problems := sorted(CURED_BY_MOVING.intersection(private.judgement.found)):
            return Placement(cache, objection=f"{prepared.value} is no better ({', '.join(problems)})")
        return Placement(cache, prepared.value)

    async def _judge_one(self, errand: Errand, config: Config, stub: Cache, measure: bool) -> Cache:
        settings, kind = config.jit_cache, stub.judgement.kind
        outcome = await errand.ask(Call("judge", kind), Cache, settings.timeout + WATCH_SECONDS * (kind == "cuda"))
        if outcome.value is None:
            if outcome.failure and outcome.failure.reason == "timeout":
                return _unresponsive(stub)
            return replace(stub, judgement=replace(stub.judgement, blind="not_judged"))
        judgement, size = outcome.value.judgement, None
        if judgement.exists is False and not judgement.blind:
            size = (0, 0)
        # A whole fleet walking one shared home would burden its metadata server.
        elif judgement.exists and measure and not judgement.problems.get("network_filesystem"):
            seconds = settings.max_walk_time + settings.timeout
            size = (await errand.ask(Call("measure", kind), tuple[int, int], seconds)).value
        if size:
            judgement = replace(judgement, size_bytes=size[0], entries=size[1])
        return replace(outcome.value, judgement=judgement)

    def _matters(self, subject: Subject, cache: Cache, in_use: bool) -> bool:
        key = subject.key, cache.judgement.kind
        if cache.judgement.exists and subject.origin != "workload":
            self._seen.add(key)
        elif cache.judgement.exists is False:
            self._seen.discard(key)
        return in_use or bool(cache.judgement.exists) or key in self._seen


def _when_not_located(subject: Subject, reason: Reason) -> list[Cache]:
    if reason == "timeout" and subject.origin == "path" and not subject.user:
        # It hung while asking who owns the folder.
        return [_unresponsive(cache) for cache in _unjudged(subject, None)]
    return [] if reason == "lost" else _unjudged(subject, BLINDNESS.get(reason, "not_judged"))


def _unjudged(subject: Subject, why: Blindness | None) -> list[Cache]:
    return [Cache(Judgement(kind, blind=why), subject.origin, subject.user, subject.path) for kind in subject.expected]


def _unresponsive(stub: Cache) -> Cache:
    return replace(stub, judgement=replace(stub.judgement, problems=stub.judgement.problems | {"unresponsive": True}))
