"""The hook tells a real daemon of each job, and no fault of the socket changes what becomes of the job."""

import socket
import time

import pytest

from exporter.cli import job_report
from tests.rigs.amd.node import AmdNode
from tests.rigs.exporter import PATIENCE_SECONDS
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.prometheus import free_address

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "1", "SLURM_JOB_USER": "ann", "SLURM_JOB_ACCOUNT": "physics"}


def held(page):
    return sorted(page.by(("slurm_job", "gpu", "partition"), "gpu_owner_info", source="prolog"))


def test_a_job_is_held_from_its_prolog_to_its_epilog_in_a_dry_run_and_through_a_restart(make_node, hook, monkeypatch):
    monkeypatch.setattr(job_report, "REPLY_SECONDS", PATIENCE_SECONDS)
    node = make_node(NvidiaNode, count=2)
    for number, address in enumerate(node.addresses):
        node.set(address, {"Index": number, "MinorNumber": 1 - number})
    put(hook.folder / "gres.conf", "AutoDetect=nvml")
    put(node.folder / "jobs/0", "7")
    put(node.folder / "jobs/1", "7")
    daemon = node.serve(owners={"user_names": True})
    hook.settings |= {"URL": "", "SOCKET": node.control_socket, "DRY_RUN": 1, "WAIT": 5}
    hook.environment |= JOB
    assert hook.call("prolog") == 0
    page = daemon.scrape_until(held)
    assert held(page) == [("7", node.addresses[1], "")]
    assert page.labels("gpu_owner_info")["user"] == "ann"
    assert daemon.logs("control request") == []

    daemon.stop()
    daemon = node.serve(owners={"prolog_dir": str(node.folder / "jobs")})
    page = daemon.scrape_until(lambda page: page.find("owner_source_up"))
    assert held(page) == [("7", node.addresses[1], "")]
    assert page.labels("gpu_owner_info")["user"] == ""
    assert page.labels("job_info")["account"] == "physics"
    assert hook.call("epilog") == 0
    assert hook.said.startswith("job 7: GPU time")
    assert ("7", node.addresses[0], "") in held(daemon.scrape())  # Only the files are left.
    hook.environment["SLURM_JOB_ID"] = "8"
    assert hook.call("epilog") == 0
    assert hook.said == ""


def test_an_allocation_ends_with_its_cgroup_or_when_its_prolog_turns_it_away(make_node, hook):
    node = make_node(AmdNode, partitions=8)
    put(hook.folder / "gres.conf", "AutoDetect=rsmi")
    cgroup = node.sysfs / "fs/cgroup/system.slice/slurmstepd.scope/job_7"
    cgroup.mkdir(parents=True)
    daemon = node.serve(owners={"interval": 0.01}, health={"state_dir": str(node.folder)}, compat={"amd": True})
    saved = node.folder / "slurm-allocations.json"
    hook.settings |= {"URL": "", "SOCKET": node.control_socket, "WAIT": 5}
    hook.environment |= JOB | {"SLURM_JOB_GPUS": "10", "SLURM_JOB_PARTITION": "batch"}
    assert hook.call("prolog") == 0
    page = daemon.scrape_until(lambda _: saved.exists() and '"has_had_cgroup":true' in saved.read_text())
    assert held(page) == [("7", node.addresses[1], "2")]
    assert {sample.labels["gpu_id"] for sample in page.find(job_id=7, job_partition="batch")} == {"10"}
    cgroup.rmdir()
    daemon.scrape_until(lambda page: not held(page))

    node.set_ecc(node.addresses[0], "umc", uncorrected=1)
    hook.environment["SLURM_JOB_ID"] = "8"
    assert hook.call("prolog") == 1
    daemon.scrape_until(lambda page: not held(page))


@pytest.mark.parametrize("socket_is", ["missing", "hung", "too long"])
@pytest.mark.parametrize("context", ["prolog", "epilog"])
def test_a_socket_that_does_not_answer_changes_nothing(hook, monkeypatch, socket_is, context):
    monkeypatch.setattr(job_report, "REPLY_SECONDS", 0.01)
    hook.environment |= JOB
    with socket.socket(socket.AF_UNIX) as listener:
        if socket_is == "hung":
            listener.bind(str(hook.settings["SOCKET"]))
            listener.listen(0)
        elif socket_is == "too long":
            hook.settings["SOCKET"] = hook.folder / ("x" * 200)
        # The second run finds the hung socket's queue full.
        assert [hook.call(context), hook.call(context)] == [0, 0]
    assert (hook.said, hook.calls) == ("", [])


def test_an_epilog_does_not_wait_for_the_totals_of_a_daemon_that_gave_no_verdict(hook, monkeypatch):
    monkeypatch.setattr(job_report, "REPLY_SECONDS", PATIENCE_SECONDS)
    hook.environment |= JOB
    hook.settings["URL"] = free_address()
    with socket.socket(socket.AF_UNIX) as hung:
        hung.bind(str(hook.settings["SOCKET"]))
        hung.listen()
        started = time.monotonic()
        assert hook.call("epilog") == 0
    assert time.monotonic() - started < PATIENCE_SECONDS
