"""The allocations that the Slurm hook reports: when they end, what is kept of them, and which GPUs they name."""

import asyncio
import stat
import time

import pytest
from msgspec.structs import replace

from exporter.app import hook_allocations
from exporter.app.hook_allocations import FILE_NAME, HookAllocations
from exporter.app.settings import load_config
from exporter.config import Config
from exporter.core.gpu import Identity, Partition
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.owners.hook_jobs import HookJob, after_look
from exporter.owners.ownership import device_places, place_of
from exporter.owners.readings import Owner
from exporter.owners.source.prolog import PrologSource
from tests.rigs.exporter import Node
from tests.rigs.files import put

HOUR = 3600
JOB = HookJob(Owner("prolog", slurm_job="7"), ("any#0",), started_at=0, time_limit_at=10 * HOUR, sluid="sABC")
NO_CGROUPS, NO_JOB, RUNNING = None, set(), {"7"}


@pytest.mark.parametrize(
    ("job", "looks"),
    [
        (JOB, [(1, NO_JOB, "held"), (30, RUNNING, "held"), (60, NO_JOB, "gone"), (25 * HOUR, NO_JOB, "forgotten")]),
        (JOB, [(299, NO_JOB, "held"), (301, NO_JOB, "gone"), (HOUR, RUNNING, "held"), (99 * HOUR, {"sABC"}, "held")]),
        (JOB, [(9 * HOUR, NO_CGROUPS, "held"), (11 * HOUR, NO_CGROUPS, "gone")]),
        (JOB, [(1, RUNNING, "held"), (30, NO_CGROUPS, "gone")]),
        (replace(JOB, may_have_no_cgroup=True), [(9 * HOUR, NO_JOB, "held"), (11 * HOUR, NO_JOB, "gone")]),
    ],
)
def test_when_an_allocation_ends_without_its_epilog(job, looks):
    for now, with_cgroup, expected in looks:
        job = after_look(job, with_cgroup, now)
        if expected == "forgotten":
            assert job is None
        else:
            assert (job.gone_since is None) == (expected == "held"), now


@pytest.fixture
def node(make_node):
    return make_node(Node)


def config_of(node, **config):
    node.configure(**{"health": {"state_dir": str(node.folder / "state")}} | config)
    return load_config(node.config_file)


def after_adding(config, *job_ids):
    """Returns the jobs that a daemon holds once it has started and been told of these."""

    async def run():
        allocations = HookAllocations(config, "daemon", simulated=False)
        for job_id in job_ids:
            allocations.add(replace(JOB, owner=Owner("prolog", slurm_job=job_id)))
        await allocations.close()
        return allocations.job_ids()

    return asyncio.run(run())


def test_allocations_are_bounded_and_private_and_survive_a_restart_but_not_a_reboot(node, monkeypatch):
    monkeypatch.setattr(hook_allocations, "MAX_JOBS", 2)
    monkeypatch.setattr(hook_allocations, "CLOSE_SECONDS", None)
    config = config_of(node)
    after_adding(config, "1", "2", "3", "3")
    assert after_adding(config) == {"2", "3"}
    assert stat.S_IMODE((node.folder / "state" / FILE_NAME).stat().st_mode) == 0o600
    node.reboot()
    assert after_adding(config) == set()


def test_a_damaged_or_unwritable_file_costs_only_what_it_held(node):
    put(node.folder / "state" / FILE_NAME, b'{"boot_id": \xff')
    assert after_adding(config_of(node), "1") == {"1"}
    put(node.folder / "file", "not a folder")
    assert after_adding(config_of(node, health={"state_dir": str(node.folder / "file")}), "2") == {"2"}


def test_autodetect_numbers_each_mig_instance_in_place_of_its_card():
    def gpu(index, minor, instances=0):
        partitions = tuple(Partition(number) for number in range(instances))
        identity = Identity(index=index, minor=minor)
        return GpuStatus(address=f"gpu{index}", vendor="nvidia", identity=identity, partitions=partitions)

    places = device_places(Snapshot(taken_at=0, gpus=(gpu(0, 2), gpu(1, 0, instances=3), gpu(2, 1))), Config())
    assert [place_of(f"nvml#{number}", places) for number in (0, 2, 4)] == [("gpu0", ""), None, ("gpu2", "")]
    assert place_of("nvidia#2", places) == ("gpu0", "")


def test_a_file_of_jobstats_has_one_job_and_its_user_and_one_of_dcgm_exporter_has_a_job_a_line(node):
    files = {"0": "247609 0", "GPU-abc": "247609 0", "1": "247610 223456", "2": "11\r\n\n12", "3": "1 2 3"}
    for name, content in files.items():
        put(node.folder / "jobs" / name, content)
    found = PrologSource(config_of(node, owners={"prolog_dir": str(node.folder / "jobs")})).allocations()
    assert {(held.device, held.owner.slurm_job, held.owner.user) for held in found.held} == {
        ("any#GPU-abc", "247609", "root"),
        ("any#1", "247610", "223456"),
        ("any#2", "11", ""),
        ("any#2", "12", ""),
    }
    assert found.problems == ("3 does not hold job ids",)


def test_the_cgroup_of_a_job_that_starts_between_two_regular_looks_is_seen_at_the_next_reading(node):
    config = config_of(node, owners={"interval": HOUR})
    scope = node.sysfs / "fs/cgroup/system.slice/slurmstepd.scope"

    async def run():
        allocations = HookAllocations(config, "collector", simulated=False)
        for job_id in ("7", "8"):
            allocations.add(replace(JOB, owner=Owner("prolog", slurm_job=job_id), started_at=time.monotonic()))
            (scope / f"job_{job_id}").mkdir(parents=True)
            allocations.look_if_due(config)
            await allocations._looking
        last_look = allocations._looking
        allocations.look_if_due(config)
        assert allocations._looking is last_look
        return [job.has_had_cgroup for job in allocations._jobs.values()]

    assert asyncio.run(run()) == [True, True]
