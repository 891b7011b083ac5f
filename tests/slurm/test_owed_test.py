"""Which returns need a test, which test is the default, and that the node remembers it whatever Slurm does."""

import pytest

from exporter.slurm.hook import KERNEL_BOOT_ID
from tests.rigs.prometheus import free_address
from tests.rigs.simulated_node import SimulatedNode
from tests.rigs.slurm_hook import FAULT, IN_SERVICE

HOW_TO_RESUME = "To resume: scontrol update NodeName=n1 State=RESUME"
UNTESTED = ("IDLE+DRAIN", f"gpunode: untested: no RETURN_CHECK is installed. {HOW_TO_RESUME} | {FAULT}")


def install(hook, name, code):
    hook.install(name, f'#!/bin/sh\necho "$*" >>{hook.folder}/arguments\nexit {code}\n')


def after_a_check(hook):
    hook.run()
    hook.wait_for_check()
    return hook.after()


@pytest.mark.parametrize(("code", "words"), [(0, None), (226, "failed: the RETURN_CHECK exited 226"), (205, "failed")])
def test_dcgmi_is_the_default_test_after_a_reboot(daemon, hook, drain, code, words):
    install(hook, "dcgmi", code)
    drain()
    daemon.node.reboot()
    state, reason = after_a_check(hook)
    assert (state, reason) == IN_SERVICE if words is None else reason.startswith(f"gpunode: {words}")
    assert (hook.folder / "arguments").read_text() == "diag -r 2\n"


def test_agfhc_is_the_default_on_amd(daemon, hook):
    install(hook, "dcgmi", 0)
    install(hook, "agfhc", 1)
    daemon.use(node := SimulatedNode("mi300x", gpus=2))
    node.kernel("amdgpu <gpu0>: amdgpu: GPU reset(1) failed")
    node.read()
    assert hook.after()[0] == "IDLE+DRAIN"
    node.reboot()
    assert after_a_check(hook)[1].startswith("gpunode: failed: the RETURN_CHECK exited 1")
    assert (hook.folder / "arguments").read_text().startswith("-r all_lvl5")


def test_a_dcgmi_with_no_host_engine_has_not_failed_and_is_tried_again(daemon, hook, drain):
    install(hook, "dcgmi", 255)
    drain()
    daemon.reset()
    assert after_a_check(hook)[1] == f"gpunode: untested: dcgmi diag -r 2 cannot run. {HOW_TO_RESUME} | {FAULT}"
    hook.wait_for_check()
    install(hook, "dcgmi", 0)
    assert after_a_check(hook) == IN_SERVICE


def test_with_no_test_installed_only_a_person_returns_the_node(daemon, hook, drain):
    drain()
    daemon.node.reboot()
    assert hook.after() == hook.after() == UNTESTED
    hook.set_node("IDLE")
    assert (hook.call("prolog"), hook.calls, hook.after()) == (0, [], IN_SERVICE)
    daemon.node.reboot()
    assert hook.after() == IN_SERVICE


@pytest.mark.parametrize(("code", "state"), [(None, "IDLE"), (255, "IDLE"), (226, "IDLE+DRAIN")])
def test_an_ack_returns_the_node_only_if_there_is_no_test_to_run(daemon, hook, drain, code, state):
    if code:
        install(hook, "dcgmi", code)
    drain()
    daemon.node.ack()
    assert after_a_check(hook)[0] == state


def test_an_ack_of_one_gpu_does_not_answer_for_another_that_was_reset(daemon, hook, drain):
    drain(0)
    drain(1)
    daemon.node.reset_command(daemon.node.gpus[:1])
    daemon.node.ack()
    assert hook.after()[1].startswith("gpunode: untested: ")


@pytest.mark.parametrize("context", [None, "prolog"])
@pytest.mark.parametrize("had_failed", [False, True])
def test_a_drain_that_slurm_drops_in_a_reboot_is_put_back(daemon, hook, drain, context, had_failed):
    install(hook, "dcgmi", 226)
    drain()
    if had_failed:
        daemon.reset()
        assert after_a_check(hook)[1].startswith("gpunode: failed: ")
    daemon.node.reboot()
    hook.set_node("ALLOCATED" if context else "IDLE")
    assert (hook.run(context), "DRAIN" in hook.state) == (1 if context else 0, True)
    hook.set_node("IDLE+DRAIN", hook.reason)
    hook.wait_for_check()
    assert after_a_check(hook)[1].startswith("gpunode: failed: ")


def test_a_fault_during_the_drain_of_reboot_asap_needs_a_test_too(daemon, hook):
    hook.set_node("MIXED+DRAIN+REBOOT_REQUESTED", "Reboot ASAP")
    daemon.fault()
    hook.call()
    daemon.node.reboot()
    hook.set_node("IDLE")
    assert hook.after() == UNTESTED


def test_it_is_put_back_before_the_daemon_has_started_too(daemon, hook, drain):
    drain()
    daemon.node.reboot()
    daemon.node.pause()
    hook.set_node("ALLOCATED")
    assert (hook.call("prolog"), hook.state) == (1, "ALLOCATED+DRAIN")


def test_a_fault_that_cleared_with_no_reset_or_reboot_needs_no_test(daemon, hook):
    hook.settings["RETURN_CHECK"] = "false"
    daemon.use(node := SimulatedNode(data_path=True))
    node.path(["rail1"], {"up": False})
    node.wait(300)
    assert "rdma_port_down" in hook.after()[1]
    node.path(["rail1"], {"up": True})
    node.wait(3600)
    assert hook.after() == IN_SERVICE


def test_a_fault_that_was_reset_between_two_runs_of_a_drain_needs_one(daemon, hook):
    node = daemon.node
    node.fail(node.gpus[0], "error")
    node.wait(300)
    assert hook.after()[0] == "IDLE+DRAIN"
    node.answer(node.gpus[0])
    node.wait(3600)
    daemon.fault(1)
    daemon.reset()
    assert hook.after()[1].startswith("gpunode: untested: ")


@pytest.mark.parametrize("first", [None, "prolog"])
def test_every_job_that_slurm_sent_before_the_drain_was_back_is_turned_away(daemon, hook, drain, first):
    drain()
    daemon.node.reboot()
    hook.set_node("MIXED")
    hook.call(first)
    assert [hook.call("prolog"), hook.call("prolog")] == [1, 1]
    hook.set_node("MIXED")
    assert [hook.call("prolog"), hook.call("prolog"), hook.calls] == [0, 0, []]


def test_an_acknowledged_fault_still_owes_its_test_while_the_daemon_is_late_after_a_reboot(daemon, hook, drain):
    install(hook, "dcgmi", 226)
    drain()
    daemon.node.ack()
    hook.set_node("MIXED+DRAIN", hook.reason)
    hook.call()
    record = hook.state_dir / "drain.json"
    record.write_text(record.read_text().replace(KERNEL_BOOT_ID.read_text().strip(), "an earlier boot"))
    hook.settings["URL"] = free_address()
    hook.set_node("MIXED")
    assert (hook.call("prolog"), hook.state) == (1, "MIXED+DRAIN")


@pytest.mark.parametrize("repair", ["by hand in a pause", "a reset of every GPU", "a reboot that it outlasts"])
def test_a_condition_that_goes_away_after_a_repair_needs_one(daemon, hook, repair):
    node = daemon.node
    node.cuda("unknown")
    node.wait(300)
    assert hook.after()[0] == "IDLE+DRAIN"
    if repair == "by hand in a pause":
        node.pause()
        node.resume()
    elif repair == "a reset of every GPU":
        daemon.reset()
    else:
        node.reboot()
        node.wait(200)
    node.cuda("ok")
    node.wait(1500)
    assert hook.after()[1].startswith("gpunode: untested: ")


def test_a_drain_that_a_person_lifts_during_a_dry_run_stays_lifted(daemon, hook, drain):
    drain()
    daemon.reset()
    hook.settings["DRY_RUN"] = 1
    hook.set_node("IDLE")
    hook.call()
    daemon.node.reboot()
    hook.settings["DRY_RUN"] = 0
    assert (hook.call("prolog"), hook.node) == (0, IN_SERVICE)
