"""The hook takes over the drains and return checks of release b7aeaa6, whose forms are written out here."""

import fcntl
import zlib

import pytest

from tests.rigs.files import put
from tests.rigs.slurm_hook import IN_SERVICE


def checksum(text):
    return f"{zlib.crc32(text.encode()):08x}"


@pytest.fixture
def cause(daemon, hook):
    """The words with which that release's hook has drained the node for an Xid."""
    hook.settings["RETURN_CHECK"] = f"touch {hook.folder}/ran; exit 7"
    daemon.fault()
    (finding,) = daemon.node.findings()
    mark = f"[{checksum('boot-0')}@{int(finding.since_seconds)}:{checksum(f'xid_serious {finding.gpu}')[:5]}]"
    cause = f"reset: xid_serious: GPU {finding.gpu} (serial 1): Xid 119 {mark}"
    hook.set_node("IDLE+DRAIN", f"gpunode: {cause}")
    return cause


def leave_a_check(daemon, hook, cause, status):
    """The fault has ended, and that release's hook has started a return check."""
    daemon.reset()
    (past,) = daemon.document()["history"].popitem()[1]
    put(hook.state_dir / f"status.{status}", f"{cause} [{checksum('boot-0')}@{past['ended_seconds']:.3f}]")
    put(hook.state_dir / "check.lock", b"")
    hook.set_node("IDLE+DRAIN", f"gpunode: testing: the return check is running | {cause}")


@pytest.mark.parametrize("is_seen_while_open", [False, True])
@pytest.mark.usefixtures("cause")
def test_its_drain_is_tested_once_the_fault_has_ended(daemon, hook, is_seen_while_open):
    if is_seen_while_open:
        assert hook.after()[1].endswith("[ID]")
    daemon.reset()
    hook.run()
    hook.wait_for_check()
    assert hook.after()[1].startswith("gpunode: failed: the RETURN_CHECK exited 7 | reset: xid_serious")


@pytest.mark.parametrize("false_alarm", [False, True])
@pytest.mark.usefixtures("cause")
def test_its_drain_is_lifted_by_an_ack_if_no_check_is_installed(daemon, hook, false_alarm):
    del hook.settings["RETURN_CHECK"]
    daemon.node.ack(false_alarm=false_alarm)
    assert hook.after() == IN_SERVICE


@pytest.mark.parametrize("has_mark", [False, True])
def test_its_drain_stands_while_the_daemon_has_forgotten_the_fault(daemon, hook, cause, has_mark):
    hook.settings["RETURN_CHECK"] = "true"
    hook.set_node("IDLE+DRAIN", f"gpunode: {cause if has_mark else cause.partition(' [')[0]}")
    daemon.lose_state()
    assert hook.after()[0] == "IDLE+DRAIN"
    daemon.node.reboot()
    assert (hook.after() == IN_SERVICE) == has_mark


@pytest.mark.parametrize(("status", "words"), [("226", "exited 226"), ("timeout", "timed out")])
def test_its_failed_check_stands(daemon, hook, cause, status, words):
    leave_a_check(daemon, hook, cause, status)
    assert hook.after() == hook.after() == ("IDLE+DRAIN", f"gpunode: failed: the RETURN_CHECK {words} | {cause}")
    assert not (hook.folder / "ran").exists()


def test_its_running_check_goes_on_and_its_pass_counts(daemon, hook, cause):
    leave_a_check(daemon, hook, cause, "running")
    with (hook.state_dir / "check.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert hook.after() == ("IDLE+DRAIN", f"gpunode: testing: the RETURN_CHECK is running | {cause}")
        (hook.state_dir / "status.running").rename(hook.state_dir / "status.0")
    assert hook.after() == IN_SERVICE
    assert not (hook.folder / "ran").exists()
