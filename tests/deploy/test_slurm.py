"""A node's life under a real Slurm, with real jobs. The GPUs are the NVIDIA rig's, and a reboot is `slurmd -b`.

A test runs on every version of Slurm if it turns on a reboot or a Prolog, which differ between versions.
"""

import json
import re
import shlex
import sys

import pytest

from tests.rigs.exporter import COMMAND, Page, eventually
from tests.rigs.files import pci_device, put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.slurm_cluster import NEWEST, OLDEST, STABLE, SUITES, Cluster
from tests.rigs.slurm_hook import HOOK
from tests.rigs.tools import ROOT, require, run

XID = "gpunode: reset: xid_serious: GPU 0000:18:00.0"
SHELL_HOOK_RELEASE = "b7aeaa6"
DCGMI_FAILED, DCGMI_HAS_NO_HOST_ENGINE = 226, 235

on_every_version = pytest.mark.parametrize("suite", SUITES)


class Diagnostic:
    """A program on the hook's PATH. It records its arguments, and runs until the test gives it an exit code."""

    def __init__(self, cluster, name):
        self._starts, self._code = cluster.folder / "starts", cluster.folder / "code"
        put(self._starts, b"")
        script = f'echo "$*" >>{self._starts}; until [ -e {self._code} ]; do sleep 0.2; done; exit $(cat {self._code})'
        cluster.install_program(name, f"#!/bin/sh\n{script}")

    @property
    def starts(self):
        """The arguments of each run so far."""
        return self._starts.read_text().splitlines()

    def exit_with(self, code):
        put(self._code, code)

    def keep_running(self):
        self._code.unlink()


@pytest.fixture
def node(make_node):
    return make_node(NvidiaNode, count=2)


@pytest.fixture
def suite():
    return STABLE


@pytest.fixture
def cluster(node, suite):
    cluster = Cluster(node, suite)
    yield cluster
    cluster.close()


@pytest.fixture
def dcgmi(cluster):
    return Diagnostic(cluster, "dcgmi")


def log_xid(node):
    node.log(f"NVRM: Xid (PCI:{node.addresses[0][:-2]}): 119, text")


def set_remap_failure(node, has_failed):
    """Sets or clears a fault that calls for another card, and that no reboot cures."""
    node.set(node.addresses[0], {"RemappedRows": (0, 0, 0, int(has_failed))})


def drain_without_the_timer(node, cluster):
    """Logs an Xid and restarts slurmd, which runs the hook once. Returns the reason of the drain."""
    log_xid(node)
    cluster.restart_slurmd()
    return cluster.wait_for("IDLE+DRAIN", XID)


def test_the_scripts_pass_shellcheck():
    require("shellcheck")
    run("shellcheck", *(ROOT / "deploy/slurm").iterdir())


@on_every_version
def test_fault_drain_reboot_with_the_gpu_missing_repair_failed_test_passed_test_and_resume(node, cluster, dcgmi):
    lost = node.addresses[0]
    new_card = node.gpus[lost] | {"Serial": "1650924099999", "UUID": "GPU-0018cafe-0000-4000-8000-000000009999"}
    cluster.start(around_jobs=True)
    first = cluster.submit("first", runs_on=True)
    eventually(first.exists)
    node.fault("error 15", lost)
    cluster.wait_for("ALLOCATED+DRAIN", "gpunode: ")
    waiting = cluster.submit("waiting")
    first.unlink()
    cluster.wait_for("IDLE+DRAIN")

    def lose_the_card():
        node.heal()
        node.unplug(lost)
        node.set(node.addresses[1], {"Index": 0})

    cluster.request_reboot()
    cluster.boot(while_off=lose_the_card)
    # From 23.02, Slurm writes its refusal over our reason.
    refused_as = "gpunode: " if cluster.suite == OLDEST else "gres/gpu count reported lower than configured (1 < 2)"
    cluster.wait_for("DOWN+DRAIN+INVALID_REG+REBOOT_ISSUED", refused_as)
    assert dcgmi.starts == []

    def fit_a_new_card():
        pci_device(node.sysfs, lost, "0x10de", "0x030200", "nvidia")
        node.gpus[lost] = new_card | {"Index": 1}
        node.write()

    dcgmi.exit_with(DCGMI_FAILED)
    cluster.boot(while_off=fit_a_new_card)
    failed = cluster.wait_for("IDLE+DRAIN", "gpunode: failed: the RETURN_CHECK exited 226 | ")
    assert f"GPU {lost}" in failed
    assert cluster.after_a_whole_check() == ("IDLE+DRAIN", failed)

    dcgmi.keep_running()
    cluster.reboot()
    cluster.wait_for("IDLE+DRAIN", "gpunode: testing: ")
    cluster.restart_slurmd()
    cluster.after_a_whole_check()
    assert not waiting.exists()
    dcgmi.exit_with(0)
    eventually(waiting.exists)
    assert dcgmi.starts == ["diag -r 2"] * 2
    assert cluster.runs("prolog") == [0, 0]


def test_a_sites_own_check_that_times_out_keeps_the_node_drained(node, cluster):
    cluster.start(RETURN_CHECK="sleep 600", RETURN_CHECK_TIMEOUT=1)
    log_xid(node)
    cluster.wait_for("IDLE+DRAIN", XID)
    waiting = cluster.submit("waiting")
    node.call("ack", "--all", node.configure())
    failed = cluster.wait_for("IDLE+DRAIN", "gpunode: failed: the RETURN_CHECK timed out")
    assert cluster.after_a_whole_check() == ("IDLE+DRAIN", failed)
    assert not waiting.exists()


@pytest.mark.parametrize(
    ("suite", "why"),
    [(OLDEST, "no RETURN_CHECK is installed"), (STABLE, "cannot run"), (NEWEST, "no RETURN_CHECK is installed")],
)
def test_with_no_diagnostic_the_reason_gives_a_command_that_resumes_the_node_for_good(node, cluster, why):
    if why == "cannot run":
        Diagnostic(cluster, "dcgmi").exit_with(DCGMI_HAS_NO_HOST_ENGINE)
    cluster.start(around_jobs=True)
    log_xid(node)
    cluster.wait_for("IDLE+DRAIN", XID)
    waiting = cluster.submit("waiting")
    cluster.reboot()
    eventually(lambda: why in cluster.show()[1])
    state, reason = cluster.after_a_whole_check()
    assert state == "IDLE+DRAIN"
    assert reason.startswith("gpunode: untested: ")
    assert not waiting.exists()

    command = reason.partition("To resume: ")[2].partition(" | ")[0]
    cluster.run(*shlex.split(command))
    eventually(waiting.exists)
    cluster.wait_for("IDLE")
    cluster.reboot()
    eventually(cluster.submit("after-a-reboot").exists)
    assert cluster.runs("prolog") == [0, 0]


@on_every_version
@pytest.mark.parametrize("words", ["nextstate=RESUME", "ASAP", "ASAP nextstate=RESUME reason=firmware"])
def test_a_reboot_that_may_clear_the_drain_starts_no_job_before_the_test_passes(node, cluster, dcgmi, words):
    cluster.start(around_jobs=True)
    log_xid(node)
    cluster.wait_for("IDLE+DRAIN", XID)
    waiting = cluster.submit("waiting")
    cluster.reboot(*words.split())
    cluster.wait_for("IDLE+DRAIN", "gpunode: testing: ")
    assert not waiting.exists()
    dcgmi.exit_with(0)
    cluster.wait_until_started(waiting)
    assert len(dcgmi.starts) == 1


def test_reboot_asap_of_a_resumed_node_that_has_had_no_job_since_needs_no_test(node, cluster):
    """Slurm 24.11 leaves the reason on a resumed node, and the drain of `reboot ASAP` keeps any reason."""
    cluster.start()
    log_xid(node)
    cluster.wait_for("IDLE+DRAIN", XID)
    cluster.reboot()
    cluster.wait_for("IDLE+DRAIN", "gpunode: untested: ")
    cluster.scontrol("update", "NodeName=n1", "State=RESUME")
    cluster.after_a_whole_check()
    cluster.reboot("ASAP")
    assert cluster.after_a_whole_check()[0] == "IDLE"


def test_a_fault_while_reboot_asap_waits_for_a_job_is_tested_after_the_reboot(node, cluster, dcgmi):
    cluster.start(around_jobs=True)
    first = cluster.submit("first", runs_on=True)
    eventually(first.exists)
    cluster.scontrol("reboot", "ASAP", "n1")
    log_xid(node)
    assert cluster.after_a_whole_check() == ("ALLOCATED+DRAIN+REBOOT_REQUESTED", "Reboot ASAP")
    waiting = cluster.submit("waiting")
    first.unlink()
    eventually(lambda: "REBOOT_ISSUED" in cluster.show()[0])
    cluster.boot()
    cluster.wait_for("IDLE+DRAIN", "gpunode: testing: ")
    assert not waiting.exists()


@on_every_version
def test_the_prolog_turns_a_job_away_for_an_unconfirmed_fault_and_a_good_verdict_lifts_that(node, cluster, dcgmi):
    node.settings["health"]["thresholds"] = {"gpu_unresponsive": 3600}
    cluster.start(around_jobs=True, interval=3600, WAIT=1)
    node.fault("error 999", node.addresses[0])
    job = cluster.submit("job")
    cluster.wait_for("IDLE+DRAIN", "gpunode: unknown: not yet confirmed: ")
    assert cluster.runs("prolog") == [1]
    assert not job.exists()

    node.heal()
    cluster.configure()
    cluster.restart_slurmd()
    cluster.wait_until_started(job)
    assert dcgmi.starts == []


@on_every_version
@pytest.mark.parametrize("how", ["by Slurm", "after a crash"])
def test_a_node_that_boots_sick_is_drained_before_it_takes_the_waiting_job(node, cluster, how):
    # There is no Prolog, and no timer after the one run at slurmd's start.
    cluster.start(interval=3600, slurm="ReturnToService=2")
    if how == "by Slurm":
        cluster.request_reboot()
    else:
        cluster.stop_slurmd()
        cluster.scontrol("update", "NodeName=n1", "State=DOWN", "Reason=Not responding")
    waiting = cluster.submit("waiting")
    cluster.boot(while_off=lambda: set_remap_failure(node, True))
    cluster.wait_for("IDLE+DRAIN", "gpunode: replace: ")
    assert not waiting.exists()


@on_every_version
@pytest.mark.parametrize("fault", ["before the reboot", "during the reboot"])
def test_a_reboot_that_outlasts_resume_timeout_lets_no_job_onto_a_sick_or_untested_node(node, cluster, dcgmi, fault):
    cluster.start(interval=3600, slurm="ReturnToService=2\nResumeTimeout=1")
    was_drained = fault == "before the reboot"
    if was_drained:
        drain_without_the_timer(node, cluster)
    cluster.request_reboot()
    cluster.stop_slurmd()
    # Slurm 22.05 drops the drain here, and later versions keep it.
    timed_out = cluster.wait_for("DOWN+DRAIN" if was_drained and cluster.suite != OLDEST else "DOWN")
    assert timed_out.endswith(" : reboot timed out")
    waiting = cluster.submit("waiting")
    cluster.boot(while_off=lambda: set_remap_failure(node, not was_drained))
    cluster.wait_for("IDLE+DRAIN", "gpunode: testing: " if was_drained else "gpunode: replace: ")
    assert not waiting.exists()


@on_every_version
def test_a_drain_stays_the_hooks_own_over_two_reboots(node, cluster):
    cluster.start(interval=3600)
    reason = drain_without_the_timer(node, cluster)
    for _ in range(2):
        cluster.reboot()
        state, now = cluster.show()
        assert state == "IDLE+DRAIN"
        assert now.startswith("gpunode: ")
        assert now.endswith(reason.removeprefix("gpunode: "))


@on_every_version
def test_the_epilog_drains_and_the_prolog_requeues_a_job_without_holding_it(node, cluster):
    cluster.start(around_jobs=True, interval=3600)
    first = cluster.submit("first", runs_on=True)
    eventually(first.exists)
    log_xid(node)
    first.unlink()
    cluster.wait_for("IDLE+DRAIN", XID)
    assert cluster.runs("epilog") == [0]

    # Slurm clears the drain at this kind of reboot, whatever the hook does.
    set_remap_failure(node, True)
    second = cluster.submit("second")
    cluster.reboot("ASAP", "nextstate=RESUME")
    eventually(lambda: cluster.runs("prolog") == [0, 1])
    cluster.wait_for("IDLE+DRAIN", "gpunode: replace: ")
    job = cluster.scontrol("show", "job", "2")
    assert "JobState=PENDING" in job
    assert "Held" not in job
    assert not second.exists()


@on_every_version
def test_anothers_drain_is_left_alone_and_their_reboot_is_waited_for(node, cluster):
    cluster.start()
    cluster.scontrol("update", "NodeName=n1", "State=DRAIN", "Reason=bad DIMM\nReason=gpunode: reset: no")
    log_xid(node)
    assert cluster.after_a_whole_check() == ("IDLE+DRAIN", "bad DIMM")
    node.call("ack", "--all", node.configure())
    assert cluster.after_a_whole_check() == ("IDLE+DRAIN", "bad DIMM")

    cluster.scontrol("update", "NodeName=n1", "State=RESUME")
    job = cluster.submit("job", runs_on=True)
    eventually(job.exists)
    cluster.scontrol("reboot", 'reason=Ann\'s "new" $(firmware)\n\033[2Jtoday', "n1")
    set_remap_failure(node, True)
    reason = cluster.wait_for("ALLOCATED+DRAIN+REBOOT_REQUESTED", "gpunode: replace: ")
    assert reason.endswith('] | was: Ann\'s "new" $(firmware)  [2Jtoday')
    set_remap_failure(node, False)
    node.call("ack", "--all", node.configure())
    assert cluster.after_a_whole_check()[0] == "ALLOCATED+DRAIN+REBOOT_REQUESTED"
    job.unlink()
    eventually(lambda: "REBOOT_ISSUED" in cluster.show()[0])
    cluster.boot()
    cluster.wait_for("IDLE")


def test_failing_closed_holds_jobs_while_the_daemon_is_down(cluster):
    cluster.start(ON_UNKNOWN="drain", WAIT=3)
    cluster.daemon.stop()
    cluster.wait_for("IDLE+DRAIN", "gpunode: unknown: no answer on ")
    job = cluster.submit("job")
    cluster.after_a_whole_check()
    assert not job.exists()
    cluster.start_daemon()
    eventually(job.exists)


def test_the_third_incident_holds_the_node_until_an_ack_with_a_note(node, cluster, dcgmi):
    dcgmi.exit_with(0)
    cluster.start(around_jobs=True)
    for incident in (1, 2, 3):
        eventually(cluster.submit(f"before-{incident}").exists)
        cluster.wait_for("IDLE")
        log_xid(node)
        cluster.wait_for("IDLE+DRAIN", "gpunode: reset: ")
        cluster.reboot()
    job = cluster.submit("held")
    reason = cluster.wait_for("IDLE+DRAIN", "gpunode: drain: repeat_offender: GPU 0000:18:00.0")
    assert cluster.after_a_whole_check() == ("IDLE+DRAIN", reason)
    assert not job.exists()

    note = 'reseated "twice"\n\033[2J'
    assert node.call("ack", node.addresses[0], "--note", note, node.configure()).returncode == 0
    eventually(job.exists)
    entries = json.loads(node.call("history", node.addresses[0], "--json", node.configure()).stdout)["entries"]
    acks = [(entry["name"], entry["note"]) for entry in entries if entry["kind"] == "ack"]
    assert acks == [("repeat_offender", note)]


@pytest.fixture(scope="session")
def old_release(tmp_path_factory):
    """A folder with the sources of the last release whose hook was a shell script."""
    require("git", "pkill")
    folder = tmp_path_factory.mktemp("release")
    run(
        "git", "-C", ROOT, "archive", "--output", folder / "sources.tar", SHELL_HOOK_RELEASE, "exporter", "deploy/slurm"
    )
    run("tar", "--extract", "--file", "sources.tar", cwd=folder)
    return folder


@pytest.mark.parametrize("left", ["a drain", "a running check", "a failed check"])
def test_an_upgrade_takes_over_what_the_shell_hook_left(node, cluster, old_release, left):
    check = Diagnostic(cluster, "site-check")
    cluster.install_program("old-exporter", f'#!/bin/sh\nPYTHONPATH={old_release} exec {COMMAND} "$@"')
    cluster.install_hook(old_release / "deploy/slurm/gpunode-health-check")
    node.environment["PYTHONPATH"] = str(old_release)
    cluster.start(around_jobs=True, RETURN_CHECK="site-check", EXPORTER="old-exporter")
    log_xid(node)
    reason = cluster.wait_for("IDLE+DRAIN", XID)
    assert re.search(r"\[\w+@\d+:\w+\]$", reason), "this is not the old release's mark"
    waiting = cluster.submit("waiting")
    if left != "a drain":
        cluster.reboot()
        reason = cluster.wait_for("IDLE+DRAIN", "gpunode: testing: ")
    if left == "a failed check":
        check.exit_with(1)
        reason = cluster.wait_for("IDLE+DRAIN", "gpunode: failed: the return check exited 1")
        check.keep_running()

    cluster.daemon.stop()
    del node.environment["PYTHONPATH"]
    cluster.configure(RETURN_CHECK="site-check")
    cluster.install_hook(HOOK)
    cluster.start_daemon()
    state, now = cluster.after_a_whole_check()
    assert state == "IDLE+DRAIN"
    assert now.startswith(XID if left == "a drain" else reason.replace("return check", "RETURN_CHECK"))

    if left != "a running check":
        cluster.reboot()
        cluster.wait_for("IDLE+DRAIN", "gpunode: testing: ")
    assert not waiting.exists()
    check.exit_with(0)
    eventually(waiting.exists)
    assert len(check.starts) == (2 if left == "a failed check" else 1)


@on_every_version
def test_a_job_that_never_opens_its_gpu_holds_it_from_its_prolog_to_its_epilog(node, cluster):
    def holders():
        fetch = f"import urllib.request as web; print(web.urlopen('{cluster.daemon.url}/metrics').read().decode())"
        return set(
            Page(cluster.run(sys.executable, "-c", fetch)).by(("slurm_job", "gpu"), "gpu_owner_info", source="prolog")
        )

    # Slurm gives the number 0 for the first line of gres.conf, which is now /dev/nvidia1.
    for address, minor in zip(node.addresses, (1, 0), strict=True):
        node.set(address, {"MinorNumber": minor})
    cluster.start(around_jobs=True, DRY_RUN=1)
    job = cluster.submit("idle", runs_on=True)
    cluster.wait_until_started(job)
    assert eventually(holders) == {("1", node.addresses[0])}
    job.unlink()
    assert eventually(lambda: cluster.runs("epilog")) == [0]
    eventually(lambda: not holders())
