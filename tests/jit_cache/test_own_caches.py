"""When the daemon checks its own caches on its threads, and when in a worker."""

import asyncio
import os
from unittest.mock import patch

import pytest

from exporter.base.mounts import Mount, mount_of, read_mounts
from exporter.config import Config
from exporter.config.schema import JitCache
from exporter.jit_cache import checker
from exporter.jit_cache.source.identity import OWN_MOUNTS
from exporter.workers.one_shot import OneShotWorkers
from tests.rigs.exporter import PATIENCE_SECONDS
from tests.rigs.files import put

CONFIG = Config(jit_cache=JitCache(timeout=PATIENCE_SECONDS, max_walk_time=PATIENCE_SECONDS))


@pytest.mark.parametrize(("is_local", "started"), [(True, [1, 1, 1, 2]), (False, [1, 2, 3, 4])])
def test_each_check_sees_the_new_files_and_only_a_small_local_cache_needs_no_worker(tmp_path, is_local, started):
    async def four_checks():
        workers, seen = OneShotWorkers(), []
        cache_checker = checker.CacheChecker(workers)
        with patch.object(workers.pool, "start", wraps=workers.pool.start) as start:
            for number in range(4):
                put(tmp_path / f".nv/ComputeCache/0/{number}", "kernel")
                (cache,) = await cache_checker.check_own(("cuda",), CONFIG)
                seen.append((cache.status.entries, start.call_count))
        await workers.pool.close()
        return seen

    local = {mount.filesystem for mount in read_mounts(OWN_MOUNTS)}
    if not is_local:
        local.remove(mount_of(str(tmp_path), read_mounts(OWN_MOUNTS)).filesystem)
    with (
        patch.dict(os.environ, {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}, clear=True),
        patch.multiple(checker, MAX_ENTRIES_IN_THREADS=2, LOCAL_FILESYSTEMS=local),
    ):
        assert asyncio.run(four_checks()) == list(zip([1, 2, 3, 4], started, strict=True))


def test_a_worker_checks_first_after_a_mount_that_could_hang_a_thread(tmp_path):
    mounts = [Mount("/", 1, "ext4", read_only_everywhere=False)]

    async def workers_after_each_mount():
        workers, started = OneShotWorkers(), []
        cache_checker = checker.CacheChecker(workers)
        with patch.object(workers.pool, "start", wraps=workers.pool.start) as start:
            for filesystem in ("tmpfs", "tmpfs", "fuse", "tmpfs"):
                mounts.append(Mount(f"/mnt/{len(mounts)}", len(mounts), filesystem, read_only_everywhere=False))
                await cache_checker.check_own(("cuda",), CONFIG)
                started.append(start.call_count)
        await workers.pool.close()
        return started

    local = {"tmpfs", *(mount.filesystem for mount in read_mounts(OWN_MOUNTS))} - {"fuse"}
    with (
        patch.dict(os.environ, {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}, clear=True),
        patch.multiple(checker, LOCAL_FILESYSTEMS=local, read_mounts=lambda _: mounts),
    ):
        assert asyncio.run(workers_after_each_mount()) == [1, 1, 2, 2]
