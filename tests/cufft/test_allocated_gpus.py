"""The probe makes no context on a GPU that a scheduler has allocated, though no process is on it yet."""

import asyncio
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import msgspec
import psutil
import pytest
import yaml

from exporter.app.hook_allocations import FILE_NAME, SavedJobs
from exporter.app.sampler import Sampler
from exporter.app.settings import load_config
from exporter.cufft.survey import CufftSurvey
from exporter.owners.hook_jobs import HookJob
from exporter.owners.readings import Owner
from tests.rigs.exporter import eventually
from tests.rigs.files import put
from tests.rigs.kubelet import kubelet, pod
from tests.rigs.tools import ROOT

CONTEXT = "cuDevicePrimaryCtxRetain"
SCOPE = "system.slice/slurmstepd.scope"


@pytest.fixture
def node(idle_node):
    (idle_node.sysfs / f"fs/cgroup/{SCOPE}/system").mkdir(parents=True)
    return idle_node


def start_job(node, number):
    cgroup = node.sysfs / f"fs/cgroup/{SCOPE}/job_{number}"
    cgroup.mkdir()
    return cgroup


def pod_on(node, address):
    return pod("train", "nvidia.com/gpu", node.gpus[address]["UUID"])


def daemons_probe(node, **config):
    """Runs the daemon's survey once, in this process."""

    async def take(settings):
        sampler = Sampler(settings)
        try:
            return await CufftSurvey(sampler.context).probe_each_model(settings)
        finally:
            await sampler.close()

    node.configure(**config)
    with patch.dict(os.environ, node.environment, clear=True):
        (probe,) = asyncio.run(take(load_config(node.config_file)))
    return probe


def persons_probe(node):
    (probe,) = json.loads(node.call("jit-cache", "--probe", "--json", node.configure()).stdout)["probes"]
    return probe


def test_the_shipped_config_probes_only_once_the_job_has_ended(node):
    node.settings = yaml.safe_load((ROOT / "systemd/config.yaml").read_text())
    job = start_job(node, 7)
    daemon = node.serve(cufft={"interval": 0.2})
    page = daemon.scrape_until(lambda page: page.find("cufft_probe_outcome_info"))
    assert page.value("cufft_probe_outcome_info", outcome="skipped", reason="allocated") == 1
    assert node.calls("cu") == []
    (check,) = daemon.checks("cufft_plan").values()
    assert (check["status"], check["advisory"]) == ("unknown", True)
    shutil.rmtree(job)
    daemon.scrape_until(lambda page: page.find("cufft_probe_outcome_info", outcome="ok"))


def test_the_daemon_does_not_probe_inside_a_job_of_its_own(node):
    start_job(node, 7)
    node.environment |= {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0"}
    assert daemons_probe(node).reason == "allocated"


def test_a_prologs_file_counts_before_the_job_has_a_cgroup(node):
    put(node.folder / "jobs/0", "7")
    probe = daemons_probe(node, owners={"prolog_dir": str(node.folder / "jobs")})
    assert (probe.reason, probe.detail) == ("allocated", "Slurm job 7 is on this node")
    assert node.calls("cu") == []


def test_only_a_gpu_that_no_pod_has_is_probed(node):
    first, second = node.addresses
    with kubelet(node, lambda: pod_on(node, first) + pod_on(node, second)) as owners:
        assert daemons_probe(node, owners=owners).reason == "allocated"
    assert node.calls("cu") == []
    with kubelet(node, lambda: pod_on(node, first)) as owners:
        assert daemons_probe(node, owners=owners).outcome == "ok"
    assert {line for line, *_ in node.calls("CUDA_VISIBLE")} == {f"CUDA_VISIBLE_DEVICES={node.gpus[second]['UUID']}"}


@pytest.mark.parametrize("key", ["kubelet_socket", "prolog_dir"])
def test_a_configured_scheduler_that_does_not_answer_stops_the_probe(node, key):
    probe = daemons_probe(node, owners={key: str(node.folder / "absent")})
    assert (probe.outcome, probe.reason) == ("skipped", "allocation_unknown")
    assert "absent: it does not exist" in probe.detail
    assert node.calls("cu") == []


def test_a_pods_device_that_cannot_be_matched_may_be_any_gpu(node):
    with kubelet(node, lambda: pod("train", "nvidia.com/gpu", "accelerator-0")) as owners:
        assert daemons_probe(node, owners=owners).reason == "allocation_unknown"


@pytest.mark.parametrize("cgroup", ["kubepods.slice", "devices/kubepods"])
def test_the_daemon_does_not_probe_beside_a_kubelet_that_it_cannot_ask(node, cgroup):
    (node.sysfs / "fs/cgroup" / cgroup).mkdir(parents=True)
    assert "owners.kubelet_socket is not set" in daemons_probe(node).detail
    assert node.calls("cu") == []


@pytest.mark.parametrize("scheduler", ["slurm", "kubelet"])
def test_a_running_probe_ends_when_a_job_arrives(node, scheduler):
    node.fault("hang", "cufft/96")
    pods = []

    def allocate_once_the_probe_has_a_context():
        eventually(lambda: node.calls(CONTEXT))
        if scheduler == "slurm":
            start_job(node, 7)
        else:
            pods.append(pod_on(node, node.addresses[0]))
        pid = int(node.calls(CONTEXT)[0][-1])
        eventually(lambda: not psutil.pid_exists(pid))

    with kubelet(node, lambda: b"".join(pods)) as owners, ThreadPoolExecutor() as threads:
        allocating = threads.submit(allocate_once_the_probe_has_a_context)
        probe = daemons_probe(node, owners=owners)
        allocating.result()
    assert (probe.outcome, probe.reason, probe.failures) == ("skipped", "allocated", 0)
    assert len(node.calls(CONTEXT)) == 1


@pytest.mark.parametrize(
    ("jobs", "variables", "outcome"),
    [
        pytest.param([7], {}, "skipped", id="outside any job"),
        pytest.param([7], {"CUDA_VISIBLE_DEVICES": "1"}, "skipped", id="outside any job, naming a GPU"),
        pytest.param([7], {"SLURM_JOB_ID": "8", "CUDA_VISIBLE_DEVICES": "1"}, "skipped", id="a job elsewhere"),
        pytest.param([7], {"SLURM_JOB_ID": "7"}, "ok", id="in the only job"),
        pytest.param([7, 8], {"SLURM_JOB_ID": "7"}, "skipped", id="beside another job, with no GPU of its own"),
        pytest.param([7, 8], {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "1"}, "ok", id="on the job's own GPU"),
    ],
)
def test_a_person_may_probe_inside_their_own_job(node, jobs, variables, outcome):
    for number in jobs:
        start_job(node, number)
    node.environment |= variables
    assert persons_probe(node)["outcome"] == outcome
    assert bool(node.calls(CONTEXT)) == (outcome == "ok")


def test_a_login_that_slurm_has_adopted_is_inside_its_job(node):
    (node.sysfs / f"fs/cgroup/{SCOPE}/sEKNKTV3WPV500").mkdir()
    put(node.procfs / "self/cgroup", f"0::/{SCOPE}/sEKNKTV3WPV500/step_extern/user/task_special")
    assert persons_probe(node)["outcome"] == "ok"


def test_the_hardware_report_times_no_plan_beside_another_persons_job(node):
    start_job(node, 7)
    done = node.run("hardware-report", node.configure(), cwd=node.folder)
    assert "cuFFT plans were not timed: allocated." in done.stdout
    assert node.calls("cu") == []


def test_the_probe_keeps_off_a_job_that_only_the_hook_has_reported(node):
    job = HookJob(Owner("prolog", slurm_job="7"), ("any#0",), started_at=time.monotonic(), time_limit_at=0)
    boot_id = (node.procfs / "sys/kernel/random/boot_id").read_text().strip()
    put(node.folder / FILE_NAME, msgspec.json.encode(SavedJobs(boot_id, [job])))
    probe = daemons_probe(node, health={"state_dir": str(node.folder)})
    assert (probe.reason, probe.detail) == ("allocated", "Slurm job 7 is on this node")
    assert node.calls("cu") == []
