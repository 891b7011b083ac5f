"""Moves the caller's unusable JIT caches for `exec` and `jit-cache --env`, and says why on stderr."""

import asyncio
import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

from exporter.cli.terminal import inert
from exporter.config import Config
from exporter.core.check import Status
from exporter.jit_cache.checker import CacheChecker
from exporter.jit_cache.checks import BLIND_SPOTS, PROBLEMS, describe, problem_message, sharing_a_result
from exporter.jit_cache.kinds import KINDS
from exporter.jit_cache.moves import with_moves
from exporter.jit_cache.readings import Cache, CacheUser
from exporter.workers.forking import forking_allowed
from exporter.workers.one_shot import OneShotWorkers


class Moved(NamedTuple):
    """Holds the variables to set. The status is an error if a cache had nowhere to go."""

    exports: dict[str, str]
    status: Status


@forking_allowed()
def move_caches(config: Config, environment: Mapping[str, str], *, chosen_too: bool) -> Moved:
    """Creates a private folder for each unusable cache, and returns the variables that point the libraries to them.

    Unless `chosen_too` is set, it skips caches that the user has placed with a variable, and does not mention caches
    that are turned off.
    """
    caches = asyncio.run(_judge(config, environment, chosen_too=chosen_too))
    for problem in PROBLEMS:
        if chosen_too or problem != "disabled":
            for group in sharing_a_result(caches, problem):
                tell(f"{problem_message(group, problem)}.")
    exports: dict[str, str] = {}
    status: Status = "ok"
    for cache in caches:
        if cache.move and cache.move.has_failed:
            tell(f"{describe(cache)} was not moved, as no other folder is usable: {'; '.join(cache.move.objections)}.")
            status = "error"
        elif cache.move:
            for objection in cache.move.objections:
                tell(f"Skipping a folder, because {objection}.")
            exports |= KINDS[cache.status.kind].exports(os.fsdecode(cache.move.folder))
        elif cache.status.blind:
            tell(f"{describe(cache)} could not be checked: {BLIND_SPOTS[cache.status.blind][0]}.")
            status = "unknown" if status == "ok" else status
    if exports:
        tell(f"Using {' '.join(f'{name}={value}' for name, value in exports.items())} instead.")
    return Moved(exports, status)


async def _judge(config: Config, environment: Mapping[str, str], *, chosen_too: bool) -> list[Cache]:
    workers = OneShotWorkers()
    try:
        caches = await CacheChecker(workers).check_every_kind(
            CacheUser("self", ("cuda",), about_to_use=True),
            config,
            wanted=lambda cache: chosen_too or not cache.is_chosen,
            environment=environment,
        )
        return await with_moves(workers, config, caches, environment, create=True)
    finally:
        await workers.pool.close(grace_seconds=0.2)


def tell(message: str) -> None:
    print(f"gpunode-exporter: {inert(message)}", file=sys.stderr, flush=True)
