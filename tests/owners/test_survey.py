"""When owners are looked up, and what a lookup that hangs costs."""

import asyncio
import pwd
import shutil
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from exporter.base.waiting import comes_true
from exporter.config import Config
from exporter.config.schema import Owners, Sampling
from exporter.core.survey import Schedule, SurveyContext
from exporter.owners.survey import ProcessOwnerSurvey
from exporter.workers.one_shot import OneShotWorkers
from tests.rigs.exporter import PATIENCE_SECONDS
from tests.rigs.files import put


class Host:
    """One GPU, the processes on it, and a name service. The lookup of a uid in `hung` waits for `released`."""

    def __init__(self, procfs):
        self.names, self.hung, self.released = {}, set(), threading.Event()
        self.procfs, self.workers = procfs, OneShotWorkers()
        self.gpu = SimpleNamespace(address="0000:05:00.0", reading=True, processes=[])
        self.snapshot = SimpleNamespace(gpus=[self.gpu])
        context = SurveyContext(self.workers, self._recent_snapshot, None, False)
        self.survey = ProcessOwnerSurvey(context)
        self.schedule = Schedule([self.survey])

    def config(self, timeout=PATIENCE_SECONDS, interval=3600):
        return Config(sampling=Sampling(procfs=str(self.procfs)), owners=Owners(timeout=timeout, interval=interval))

    def getpwuid(self, uid):
        if uid in self.hung:
            self.released.wait()
        return SimpleNamespace(pw_name=self.names[uid])

    def start_job(self, pid, uid):
        put(self.procfs / f"{pid}/cgroup", f"0::/system.slice/slurmstepd.scope/job_{pid}/step_0")
        put(self.procfs / f"{pid}/status", f"Uid:\t{uid}")
        self.gpu.processes.append(SimpleNamespace(pid=pid, partition=None))

    async def take(self, **settings):
        (owners,) = await self.survey.take(self.config(**settings))
        return {pid: owner and (owner.slurm_job, owner.user) for pid, owner in owners.items()}

    def served(self):
        records, _ = self.schedule.current()
        return records[0] if records else None

    @asynccontextmanager
    async def following(self):
        self.schedule.follow(self.config(), paused=False)
        assert await comes_true(lambda: self.served() is not None, PATIENCE_SECONDS)
        yield
        self.schedule.stop()

    async def _recent_snapshot(self):
        return self.snapshot


@pytest.fixture
def host(tmp_path, monkeypatch):
    host = Host(tmp_path)
    monkeypatch.setattr(pwd, "getpwuid", host.getpwuid)
    yield host
    host.released.set()


def test_the_next_job_of_a_renamed_user_has_the_new_name_and_starts_no_process(host):
    async def run():
        host.workers.pool.start = None
        for pid, name in ((1, "ann"), (2, "anne")):
            host.names[1000] = name
            host.start_job(pid, 1000)
            assert (await host.take())[pid] == (str(pid), name)

    asyncio.run(run())


def test_a_lookup_that_hangs_costs_only_that_name_until_a_worker_finds_it(host):
    async def run():
        host.names[1000], host.hung = "ann", {0}
        host.start_job(1, 0)
        host.start_job(2, 1000)
        assert await host.take(timeout=0.5, interval=0) == {1: ("1", ""), 2: ("2", "ann")}
        # The thread is still stuck. The worker asks the real name service.
        assert (await host.take())[1] == ("1", "root")
        await host.workers.pool.close()

    asyncio.run(run())


def test_a_reading_starts_the_lookup_of_a_new_process(host):
    async def run():
        async with host.following():
            host.start_job(1, 1000)
            host.schedule.record_reading(host.snapshot)
            assert await comes_true(lambda: 1 in host.served(), PATIENCE_SECONDS)

    asyncio.run(run())


def test_a_listed_process_that_has_exited_has_no_owner_in_that_very_reading(host):
    async def run():
        host.start_job(1, 1000)
        async with host.following():
            assert host.served()[1].slurm_job == "1"
            shutil.rmtree(host.procfs / "1")
            host.schedule.record_reading(host.snapshot)
            assert host.served() == {1: None}

    asyncio.run(run())
