"""Checks JIT caches in workers. A cache that does not answer in time is `unresponsive`."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from exporter.base.mounts import NETWORK_FILESYSTEMS, Mount, read_mounts
from exporter.base.records import Reason
from exporter.config import Config
from exporter.config.schema import CacheKind, JitCache
from exporter.jit_cache.readings import Blindness, Cache, CacheStatus, CacheUser
from exporter.jit_cache.source.caches import CacheSource
from exporter.jit_cache.source.identity import OWN_MOUNTS
from exporter.jit_cache.source.locks import WATCH_SECONDS
from exporter.workers.one_shot import OneShotWorker, OneShotWorkers
from exporter.workers.threads import ThreadWorker

BLINDNESS: dict[Reason, Blindness] = {"no_permission": "no_permission", "not_found": "no_such_user"}
# The calls of one worker share its interpreter, so more at once would only use up each other's time.
MAX_CHECKS_AT_ONCE = 32
MAX_WALKS_AT_ONCE = 2
# Each call that hangs holds a thread, so a remote mount with this many is not asked about its other caches.
MAX_HUNG_ON_A_MOUNT = 16
# The server's threads check only small caches, on filesystems that depend on no other process or machine.
LOCAL_FILESYSTEMS = ("bcachefs", "btrfs", "erofs", "ext2", "ext3", "ext4", "overlay", "squashfs", "tmpfs", "xfs", "zfs")
MAX_ENTRIES_IN_THREADS = 1000


class WorkerCalls:
    """Calls one worker, a limited number of calls at a time, and turns each answer or timeout into a Cache."""

    def __init__(
        self, worker: OneShotWorker[CacheSource] | ThreadWorker[CacheSource], settings: JitCache, *, with_size: bool
    ) -> None:
        self._worker = worker
        self._settings = settings
        self._with_size = with_size
        self._checks = asyncio.Semaphore(MAX_CHECKS_AT_ONCE)
        self._walks = asyncio.Semaphore(MAX_WALKS_AT_ONCE)
        self._hung_on: Counter[str] = Counter()

    async def locate(self, cache_user: CacheUser) -> list[Cache] | Reason:
        async with self._checks:
            located = await self._worker.call(self._settings.timeout, CacheSource.locate, cache_user.key)
        return located.failure.reason if located.failure else located.value or []

    async def check(self, cache_user: CacheUser, stub: Cache) -> Cache | None:
        """Returns the checked cache, or None if a thread with its user's permissions is not enough to check it."""
        cache = await self._check_folder(cache_user, stub)
        if cache is None:
            return None
        if cache.status.exists is False and not cache.status.blind:
            return replace(cache, status=replace(cache.status, size_bytes=0, entries=0))
        if not cache.can_be_walked:
            return cache
        # One walk for the entries, and one for the size.
        seconds = 2 * self._settings.max_walk_time + self._settings.timeout
        async with self._walks:
            arguments = cache_user.key, stub.status.kind, self._with_size
            contents = (await self._worker.call(seconds, CacheSource.look_inside, *arguments)).value
        return cache.with_contents(contents) if contents else cache

    async def _check_folder(self, cache_user: CacheUser, stub: Cache) -> Cache | None:
        kind, filesystem = stub.status.kind, stub.status.filesystem
        seconds = self._settings.timeout + (WATCH_SECONDS if kind == "cuda" else 0)
        async with self._checks:
            if self._hung_on[stub.mount_point] >= MAX_HUNG_ON_A_MOUNT:
                return _unresponsive(stub)
            outcome = await self._worker.call(seconds, CacheSource.check, cache_user.key, kind)
            reason = outcome.failure.reason if outcome.failure else None
            if reason == "timeout" and (filesystem in NETWORK_FILESYSTEMS or filesystem == "fuse"):
                self._hung_on[stub.mount_point] += 1
        if reason == "no_permission":
            return None
        if reason == "timeout":
            return _unresponsive(stub)
        return outcome.value or replace(stub, status=replace(stub.status, blind="not_judged"))


class CacheChecker:
    """Runs the checks of JIT caches in workers, and remembers the caches it has seen in case their mount hangs."""

    def __init__(self, workers: OneShotWorkers) -> None:
        self._workers = workers
        # Caches that were seen to exist, which are still worth reporting when their mount hangs.
        self._seen: set[tuple[str, CacheKind]] = set()
        self._located_when_hung: dict[str, list[Cache]] = {}
        self.are_own_caches_light = False  # small and local, at the last `check_own`
        self._other_mounts: set[Mount] = set()  # those that were not local then

    async def check_own(self, kinds: tuple[CacheKind, ...], config: Config) -> list[Cache]:
        """Returns the daemon's own caches. It starts no worker if they were small and local the last time.

        A new mount may cover them, so a worker checks first. A thread that hung there could stop the daemon exiting.
        """
        other_mounts = {mount for mount in read_mounts(OWN_MOUNTS) if mount.filesystem not in LOCAL_FILESYSTEMS}
        may_use_threads = self.are_own_caches_light and other_mounts <= self._other_mounts
        cache_user = CacheUser("self", kinds)
        start = self._workers.start_in_threads if may_use_threads else self._workers.start
        async with start(partial(CacheSource, config, [cache_user]), config, target=cache_user.key) as worker:
            calls = WorkerCalls(worker, config.jit_cache, with_size=True)
            caches = await self._check_user(calls, cache_user, None) or []
        self._other_mounts = other_mounts
        self.are_own_caches_light = _are_small_and_local(caches)
        return [cache for cache in caches if self._matters(cache_user, cache)]

    async def check(self, cache_user: CacheUser, config: Config) -> list[Cache]:
        """Returns the caches that this user is known to use."""
        (caches,) = await self.check_together([cache_user], config)
        return caches

    async def check_together(self, cache_users: Sequence[CacheUser], config: Config) -> list[list[Cache]]:
        """Returns the caches in use by each of these configured users. One worker checks them all."""
        groups = await self._check_in_one_worker(cache_users, config, with_size=True)
        return [
            [cache for cache in caches if self._matters(cache_user, cache)]
            for cache_user, caches in zip(cache_users, groups, strict=True)
        ]

    async def check_every_kind(
        self,
        cache_user: CacheUser,
        config: Config,
        *,
        with_size: bool = False,
        wanted: Callable[[Cache], bool] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> list[Cache]:
        """Returns a user's caches of every kind, since a library that cannot write leaves no sign of use."""
        (caches,) = await self._check_in_one_worker([cache_user], config, with_size, wanted, environment)
        return caches

    async def _check_in_one_worker(
        self,
        cache_users: Sequence[CacheUser],
        config: Config,
        with_size: bool,
        wanted: Callable[[Cache], bool] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> list[list[Cache]]:
        if not cache_users:
            return []
        first = cache_users[0]
        if first.process and first.process.environment is None:
            return [_unchecked(first, "environment_unreadable")]
        async with self._workers.start(
            partial(CacheSource, config, cache_users),
            config,
            target=first.key if len(cache_users) == 1 else "configured",
            environment=environment,
            one_of_many=first.origin != "self",
        ) as worker:
            calls = WorkerCalls(worker, config.jit_cache, with_size=with_size)
            groups = await asyncio.gather(*(self._check_user(calls, it, wanted) for it in cache_users))

        async def alone(cache_user: CacheUser, caches: list[Cache] | None) -> list[Cache]:
            return (await self._check_in_one_worker([cache_user], config, with_size))[0] if caches is None else caches

        return await asyncio.gather(*map(alone, cache_users, groups))

    async def _check_user(
        self, calls: WorkerCalls, cache_user: CacheUser, wanted: Callable[[Cache], bool] | None
    ) -> list[Cache] | None:
        """Returns the user's checked caches, or None if they must be checked in a worker of that user's own."""
        located = await calls.locate(cache_user)
        # With no worker to be had, a cache that is known to hang must not turn from broken to unknown.
        remembered = self._located_when_hung.pop(cache_user.key, None)
        if isinstance(located, str):
            if not remembered or located not in ("error", "timeout"):
                return _when_not_located(cache_user, located)
            located = remembered
        stubs = list(filter(wanted, located))
        answers = await asyncio.gather(*(calls.check(cache_user, stub) for stub in stubs))
        caches = [cache for cache in answers if cache]
        if len(caches) < len(stubs):
            return None
        if any("unresponsive" in cache.status.found for cache in caches):
            self._located_when_hung[cache_user.key] = located
        return caches

    def _matters(self, cache_user: CacheUser, cache: Cache) -> bool:
        key = cache_user.key, cache.status.kind
        if cache.status.exists and cache_user.origin != "workload":
            self._seen.add(key)
        elif cache.status.exists is False:
            self._seen.discard(key)
        return cache.in_use or bool(cache.status.exists) or key in self._seen


def _are_small_and_local(caches: list[Cache]) -> bool:
    entries = 0
    for cache in caches:
        status = cache.status
        if status.blind or "unresponsive" in status.found or (status.exists and status.entries is None):
            return False
        if status.filesystem and status.filesystem not in LOCAL_FILESYSTEMS:
            return False
        entries += status.entries or 0
    return bool(caches) and entries <= MAX_ENTRIES_IN_THREADS


def _when_not_located(cache_user: CacheUser, reason: Reason) -> list[Cache]:
    if reason == "timeout" and cache_user.origin == "path" and not cache_user.user:
        # It hung while asking who owns the folder.
        return [_unresponsive(cache) for cache in _unchecked(cache_user, None)]
    return [] if reason == "lost" else _unchecked(cache_user, BLINDNESS.get(reason, "not_judged"))


def _unchecked(cache_user: CacheUser, why: Blindness | None) -> list[Cache]:
    return [
        Cache(CacheStatus(kind, blind=why), cache_user.origin, cache_user.user, cache_user.path, in_use=True)
        for kind in cache_user.expected
    ]


def _unresponsive(stub: Cache) -> Cache:
    return replace(stub, status=replace(stub.status, problems=stub.status.problems | {"unresponsive": True}))
