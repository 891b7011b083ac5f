"""Finds a private, local folder for each of the caller's caches that is unusable where it is."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from exporter.base.units import printable
from exporter.config import Config
from exporter.config.schema import CacheKind
from exporter.jit_cache.checker import CacheChecker
from exporter.jit_cache.kinds import KINDS
from exporter.jit_cache.readings import Cache, CacheUser, Move
from exporter.jit_cache.source.locks import WATCH_SECONDS
from exporter.jit_cache.source.private import PrivateFolderSource
from exporter.workers.one_shot import OneShotWorkers


async def check_for_a_person(workers: OneShotWorkers, config: Config, usual: tuple[CacheKind, ...]) -> list[Cache]:
    """Returns the caller's caches that are in use, and those that would fail if they were used. It writes nothing."""

    def matters(cache: Cache) -> bool:
        # A node with AMD GPUs alone is not faulted for lacking CUDA's.
        would_fail = cache.needs_moving and cache.status.kind != "cuda"
        return cache.in_use or bool(cache.status.exists) or would_fail

    caches = await CacheChecker(workers).check_every_kind(CacheUser("self", usual), config, with_size=True)
    return await with_moves(workers, config, list(filter(matters, caches)), os.environ, create=False)


async def with_moves(
    workers: OneShotWorkers, config: Config, caches: Sequence[Cache], environment: Mapping[str, str], *, create: bool
) -> list[Cache]:
    """Returns the caches, with a private folder in `move` for each that needs one. `create` creates the folders."""
    parents = list(dict.fromkeys(filter(None, ("/var/tmp", environment.get("TMPDIR"), "/tmp"))))
    seconds = config.jit_cache.timeout + config.jit_cache.max_walk_time + WATCH_SECONDS
    async with workers.start(partial(PrivateFolderSource, config), config, environment=environment) as worker:

        async def move(kind: CacheKind) -> Move:
            if KINDS[kind].needed_if:
                return Move()
            objections: list[str] = []
            for parent in parents:
                outcome = await worker.call(seconds, PrivateFolderSource.find, kind, parent, create)
                if outcome.failure is None:
                    return Move(outcome.value or b"", tuple(objections))
                is_hung = outcome.failure.reason == "timeout"
                objections.append(f"{printable(parent)} does not answer" if is_hung else outcome.failure.detail)
            return Move(objections=tuple(objections))

        async def placed(cache: Cache) -> Cache:
            return replace(cache, move=await move(cache.status.kind)) if cache.needs_moving else cache

        return await asyncio.gather(*map(placed, caches))
