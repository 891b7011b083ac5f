"""Each job's totals under a real Slurm and a real Prometheus, against what the rig gave the job."""

import json
import time

import pytest

from tests.rigs.amd.node import AmdNode
from tests.rigs.exporter import eventually
from tests.rigs.grafana import expression_of, panels_of
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.prometheus import prometheus
from tests.rigs.slurm_cluster import STABLE
from tests.rigs.slurm_jobs import JobCluster, Totals, watts_at

READING_SECONDS = 2  # the interval of the rig's Prometheus
RUN_SECONDS = 30
HOUR, KWH = 3600, 3.6e6


@pytest.fixture(params=["nvidia", "amd"])
def cluster(request, make_node):
    node = make_node(NvidiaNode, count=6) if request.param == "nvidia" else make_node(AmdNode, library=True)
    node.settings["owners"] = {"user_names": True}
    cluster = JobCluster(node, STABLE)
    try:
        with cluster.running():
            yield cluster
    finally:
        cluster.close()


def fail_gpu(cluster, gpu):
    """Logs a fatal error of the GPU, and returns the name of the finding that it calls for."""
    if cluster.is_nvidia:
        cluster.node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 119, pid=1, Timeout waiting for RPC from GSP")
        return "xid_serious"
    cluster.node.log_for(gpu, "device lost from bus!")
    return "fell_off_bus"


def run_jobs(cluster, *arguments):
    done = cluster.node.run("jobs", f"--socket={cluster.node.control_socket}", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def ask_panel(server, dashboard, title, job=""):
    """Returns the answer to a panel's own query, with this job chosen."""
    (target,) = next(panel["targets"] for panel in panels_of(dashboard) if panel["title"] == title)
    expression = target["expr"].replace("$job", job).replace("$namespace", ".*")
    return server.query(expression_of({"expr": expression}, ".*"))


def totals_on_job_dashboard(server, job):
    def value(title):
        ((_, number),) = ask_panel(server, "job", title, job.id)
        return number

    return Totals(value("GPU-hours") * HOUR, value("Busy GPU-hours") * HOUR, value("kWh") * KWH)


def totals_on_owners_dashboard(server, account):
    def value(measure):
        rows = ask_panel(server, "owners", f"{measure} by account")
        return sum(number for labels, number in rows if labels.get("account") == account)

    held = value("GPU-hours") * HOUR
    return Totals(held, held - value("Idle GPU-hours") * HOUR, value("kWh") * KWH)


def assert_close(name, measured, given, one_reading):
    for field, value, expected, margin in zip(Totals._fields, measured, given, one_reading, strict=True):
        print(f"{name}, {field}: {value:.1f} of {expected:.1f}; one reading is {margin:.1f}")
        assert value == pytest.approx(expected, rel=0.01, abs=margin), f"{name}, {field}"


def test_each_jobs_totals_are_within_one_reading_of_what_it_was_given(cluster, tmp_path):
    # Each job has an account of its own. The last number is the load on each of its cards, with both shards at work.
    plans = {
        "large": ("shard:1", 60, 80),
        "small": ("shard:1", 20, 80),
        "idle": ("gpu:1", None, 0),
        "ended": ("gpu:2", 90, 90),
        "killed": ("gpu:1", 100, 100),
    }
    with prometheus(tmp_path / "prometheus", [cluster.daemon]) as server:
        eventually(lambda: server.query("gpunode_gpu_up"))
        jobs = {account: cluster.start_job(gres, account, percent) for account, (gres, percent, _) in plans.items()}
        assert jobs["large"].gpus == jobs["small"].gpus
        time.sleep(RUN_SECONDS / 2)
        if cluster.is_nvidia:
            cluster.node.log(f"NVRM: Xid (PCI:{jobs['ended'].gpus[0][:-2]}): 31, pid=1, MMU Fault")
        cluster.end_job(jobs["ended"])
        time.sleep(RUN_SECONDS / 2)
        (failed_gpu,) = jobs["killed"].gpus
        finding = fail_gpu(cluster, failed_gpu)
        cluster.end_job(jobs["killed"])

        time.sleep(2 * READING_SECONDS)
        records = {record["account"]: record for record in json.loads(run_jobs(cluster, "--json"))["jobs"]}
        asked_at = server.time = time.time()
        time.sleep(READING_SECONDS)
        # The dashboards cannot know what a running job has used since the last scrape.
        scraped_at = server.value("timestamp(up)")
        assert sorted(records) == sorted(plans)
        for account, job in jobs.items():
            record, card_percent = records[account], plans[account][2]
            assert (record["slurm_job"], record["user"], record["gpus"]) == (job.id, "root", sorted(job.gpus))
            assert (record["ended_seconds"] is None) == (account not in ("ended", "killed"))
            given = cluster.given_to(job, until=asked_at)
            seconds = READING_SECONDS * len(job.gpus)
            one_reading = Totals(seconds, seconds * card_percent / 100, seconds * watts_at(card_percent))
            from_command = Totals(record["gpu_seconds"], record["busy_seconds"], record["energy_joules"])
            assert_close(f"{account} by jobs", from_command, given, one_reading)
            given = cluster.given_to(job, until=scraped_at)
            assert_close(f"{account} by Job", totals_on_job_dashboard(server, job), given, one_reading)
            assert_close(f"{account} by Owners", totals_on_owners_dashboard(server, account), given, one_reading)

            expected = [(finding, failed_gpu)] if account == "killed" else []
            assert [(found["name"], found["gpu"]) for found in record["findings"]] == expected
            rows = ask_panel(server, "job", "Findings during the job", job.id)
            assert [(labels["finding"], labels["gpu"]) for labels, _ in rows] == expected
            assert ask_panel(server, "job", "Hardware faults", job.id) == [({}, len(expected))]

    assert run_jobs(cluster, jobs["killed"].id).startswith("FAULT    The hardware failed during job")
    assert run_jobs(cluster, jobs["ended"].id).split()[0] == ("APP" if cluster.is_nvidia else "NONE")
    assert run_jobs(cluster, jobs["idle"].id).startswith("NONE     No new hardware fault was seen")
    logged = (cluster.folder / "hook.log").read_text()
    assert f"job {jobs['ended'].id}: GPU time" in logged
    assert f"hardware fault: {finding} on GPU {failed_gpu}" in logged
