"""RETURN_CHECK: when it starts, what its result is good for, and how it is stopped."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests.rigs.exporter import eventually
from tests.rigs.files import put
from tests.rigs.slurm_hook import FAULT, IN_SERVICE, OURS

TESTING = ("IDLE+DRAIN", f"gpunode: testing: the RETURN_CHECK is running | {FAULT}")


class Diagnostic:
    """This is the site's command. It notes each start, and runs until the test gives it an exit code."""

    def __init__(self, hook):
        self._hook, self._starts, self._code = hook, hook.folder / "starts", hook.folder / "code"
        put(self._starts, b"")
        self.set(
            f"until [ -e {self._code} ]; do sleep 0.1; done; code=$(cat {self._code}); rm {self._code}; exit $code"
        )

    def set(self, command):
        self._hook.settings["RETURN_CHECK"] = f"echo $$ >>{self._starts}; {command}"

    @property
    def pids(self):
        return [int(pid) for pid in self._starts.read_text().split()]

    def end(self, code):
        put(self._code, code)
        self._hook.wait_for_check()


@pytest.fixture
def diagnostic(daemon, hook, drain):
    """The node is drained for a fault that a reset has ended."""
    diagnostic = Diagnostic(hook)
    drain()
    daemon.reset()
    return diagnostic


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_it_starts_once_outlives_the_hook_and_its_pass_serves_one_return(daemon, hook, drain, diagnostic):
    hook.write_settings()
    for process in [hook.start() for _ in range(3)]:
        process.communicate()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert hook.after() == TESTING
    diagnostic.end(0)
    assert hook.after() == IN_SERVICE
    assert len(diagnostic.pids) == 1
    drain()
    daemon.reset()
    assert hook.after() == TESTING


def test_a_failure_is_in_the_reason_and_stands_until_a_reboot_or_a_new_drain(daemon, hook, drain, diagnostic):
    failed = ("IDLE+DRAIN", f"gpunode: failed: the RETURN_CHECK exited 226 | {FAULT} | was: firmware")
    diagnostic.set("echo GPU 3 failed >&2; exit 226")
    hook.set_node("IDLE+DRAIN", f"{hook.reason} | was: firmware")
    for starts, steps in enumerate([[], [daemon.node.reboot], [drain, daemon.reset]], 1):
        for step in steps:
            step()
        hook.run()
        hook.wait_for_check()
        assert hook.after() == hook.after() == failed
        assert len(diagnostic.pids) == starts
    eventually(lambda: (hook.state_dir / "output").read_text() == "GPU 3 failed\n")


@pytest.mark.parametrize(
    ("command", "seconds", "words"),
    [
        ("trap 'exit 0' TERM; sleep 600 & wait", 1, "timed out"),
        ("trap '' TERM; sleep 600", 1, "timed out"),
        ("exit 124", 600, "exited 124"),
        ("gpunode-no-such-command", 600, "exited 127"),
        ("if then", 600, "exited 2"),
    ],
)
def test_only_exit_0_in_time_is_a_pass(hook, diagnostic, command, seconds, words):
    diagnostic.set(command)
    hook.settings["RETURN_CHECK_TIMEOUT"] = seconds
    hook.run()
    hook.wait_for_check()
    assert hook.after() == ("IDLE+DRAIN", f"gpunode: failed: the RETURN_CHECK {words} | {FAULT}")
    eventually(lambda: not any(map(is_alive, diagnostic.pids)))


def test_what_it_leaves_running_is_killed_and_its_output_is_bounded(hook, diagnostic):
    # `timeout` makes a process group of its own.
    diagnostic.set(f"timeout 600 sleep 600 & echo $! >{hook.folder}/child; head -c 3000000 /dev/zero")
    hook.run()
    hook.wait_for_check()
    assert hook.after() == IN_SERVICE
    eventually(lambda: not is_alive(int((hook.folder / "child").read_text())))
    assert (hook.state_dir / "output").stat().st_size == 1 << 20


@pytest.mark.parametrize(
    ("state", "starts"),
    [
        ("MIXED+DRAIN", False),
        ("ALLOCATED+DRAIN", False),
        ("IDLE+COMPLETING+DRAIN", False),
        ("UNKNOWN+DRAIN", False),
        ("IDLE+DRAIN+REBOOT_REQUESTED", False),
        ("REBOOT+DRAIN", False),
        ("IDLE+DRAIN+POWERED_DOWN", False),
        ("IDLE*+DRAIN", True),
        ("IDLE+DRAIN+MAINTENANCE+RESERVED", True),
        ("MAINT+DRAIN", True),
        ("RESERVED+DRAIN", True),
    ],
)
def test_it_starts_only_on_a_node_with_no_job_and_no_reboot_to_come(hook, diagnostic, state, starts):
    diagnostic.set("true")
    hook.set_node(state, hook.reason)
    assert hook.after()[0] == state
    hook.wait_for_check()
    assert bool(diagnostic.pids) == starts


def test_a_node_that_stays_down_says_that_it_has_passed(hook, diagnostic):
    hook.set_node("DOWN+DRAIN", f"{hook.reason} : reboot issued")
    hook.run()
    diagnostic.end(0)
    assert hook.after() == ("DOWN", f"gpunode: passed: the RETURN_CHECK exited 0 | {FAULT}")


def test_without_a_verdict_it_runs_on_and_its_pass_waits(daemon, hook, diagnostic):
    hook.settings["ON_UNKNOWN"] = "drain"
    hook.run()
    daemon.node.pause()
    assert hook.after() == TESTING
    diagnostic.end(0)
    assert hook.after() == TESTING
    daemon.node.resume()
    put(hook.folder / "update-fails", "")
    assert hook.after() == TESTING
    (hook.folder / "update-fails").unlink()
    assert (hook.after(), len(diagnostic.pids)) == (IN_SERVICE, 1)


@pytest.mark.parametrize("has_passed", [False, True])
@pytest.mark.parametrize(
    ("node", "context"),
    [(("IDLE+DRAIN", "bad DIMM"), None), (IN_SERVICE, None), (("MIXED", ""), "prolog"), (None, None)],
    ids=["taken over", "resumed by hand", "a job starts", "a new fault"],
)
def test_the_end_of_its_drain_stops_it_and_voids_its_pass(daemon, hook, diagnostic, has_passed, node, context):
    reason = hook.reason
    hook.run()
    eventually(lambda: diagnostic.pids)
    if has_passed:
        diagnostic.end(0)
    if node:
        hook.set_node(*node)
    else:
        daemon.fault()
    assert hook.after(context) == (node or ("IDLE+DRAIN", OURS))
    hook.wait_for_check()
    assert not is_alive(diagnostic.pids[0])
    daemon.reset()
    hook.set_node("IDLE+DRAIN", reason)
    assert hook.after() == TESTING


def test_a_fault_that_the_hook_did_not_see_stops_it(daemon, hook, diagnostic):
    hook.run()
    daemon.fault(1)
    daemon.reset()
    assert hook.after() == TESTING
    hook.wait_for_check()
    hook.run()
    diagnostic.end(0)
    assert (hook.after(), len(diagnostic.pids)) == (IN_SERVICE, 2)


def test_a_pass_is_void_after_a_reboot_or_a_fault_that_came_and_went_whatever_the_clock_did(daemon, hook, diagnostic):

    def run_and_pass():
        assert hook.after() == TESTING
        diagnostic.end(0)

    run_and_pass()
    daemon.node.clock_step(8 * 3600)
    daemon.node.reboot()
    daemon.node.clock_step(-8 * 3600)
    run_and_pass()
    daemon.fault(1)
    daemon.node.ack()
    run_and_pass()
    assert (hook.after(), len(diagnostic.pids)) == (IN_SERVICE, 3)


def test_one_that_is_killed_with_slurmd_starts_again_and_never_beside_what_is_left(hook, diagnostic):
    hook.run()
    command = psutil.Process(eventually(lambda: diagnostic.pids)[0])
    timeout = command.parent()
    supervisor = timeout.parent()
    for process in (supervisor, *(child for child in supervisor.children() if child != timeout)):
        process.kill()
    assert (hook.after(), len(diagnostic.pids)) == (TESTING, 1)
    diagnostic.end(0)
    assert hook.after() == TESTING
    eventually(lambda: len(diagnostic.pids) == 2)


def test_an_unwritable_state_dir_keeps_the_node_drained_and_says_so(hook, diagnostic):
    hook.settings["STATE_DIR"] = "/etc/passwd/state"
    assert (hook.run(), hook.node[1]) == (1, f"gpunode: untested: cannot write to STATE_DIR | {FAULT}")
    assert "cannot write to /etc/passwd/state" in hook.said
    assert not diagnostic.pids


def test_a_check_that_fills_the_disk_keeps_its_result_and_the_next_waits_for_room(space, hook, diagnostic):
    space.shell(f"mount -t tmpfs -o size=64k none {hook.state_dir}")
    hook.wrapper = space.enter
    diagnostic.set("cat /dev/zero >junk; head -c 200000 /dev/zero; exit 205")
    hook.run()
    hook.wait_for_check()
    assert hook.after()[1].startswith("gpunode: failed: the RETURN_CHECK exited 205")
    # Removing the old result frees a page, which another program takes at once.
    space.shell(f"cd {hook.state_dir}; rm status.*; cat /dev/zero >more || true")
    assert hook.after()[1].startswith("gpunode: untested: cannot write to STATE_DIR")
    assert len(diagnostic.pids) == 1
