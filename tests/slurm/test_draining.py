"""When the hook drains a node and when it lifts the drain, on the timer and around a job. No return check is set."""

import fcntl

import pytest

from exporter.cli import slurm_check
from exporter.cli.asking import NoAnswer
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.prometheus import free_address
from tests.rigs.simulated_node import SimulatedNode
from tests.rigs.slurm_hook import IN_SERVICE, OURS

DRAINED = ("IDLE+DRAIN", OURS)
MISSING_GRES = "gres/gpu count reported lower than configured (1 < 2)"


@pytest.fixture(autouse=True)
def _without_a_return_check(hook):
    hook.settings["RETURN_CHECK"] = "true"


def become(daemon, verdict):
    """Makes the verdict good, sick or unknown, whatever it is now."""
    if verdict == "good":
        daemon.reset()
    elif verdict == "unknown":
        daemon.node.pause()
    else:
        daemon.fault()


@pytest.mark.parametrize("way", ["URL", "SOCKET"])
def test_through_the_shim_a_real_daemons_fault_drains_and_its_end_lifts_the_drain(make_node, hook, way):
    node = make_node(NvidiaNode, count=2)
    hook.use(node.serve().url)
    if way == "SOCKET":
        hook.settings |= {"URL": "", "SOCKET": node.control_socket}
    assert (hook.run("prolog"), hook.calls, hook.said) == (0, [], "")
    node.log(f"NVRM: Xid (PCI:{node.addresses[0][:-2]}): 119, text")
    assert (hook.run("prolog"), hook.state) == (1, "IDLE+DRAIN")
    assert hook.node[1] == OURS.replace("0000:10:00.0", node.addresses[0])
    assert (hook.run(), "update" in hook.calls) == (0, False)
    node.call("ack", "--all", node.configure())
    assert (hook.run(), hook.node) == (0, IN_SERVICE)


def test_by_default_the_hook_trusts_only_the_control_socket_since_any_user_can_open_a_free_port(hook, monkeypatch):
    def no_daemon(path, _seconds):
        raise NoAnswer(f"no answer on {path}")

    monkeypatch.setattr(slurm_check, "fetch_health_over_socket", no_daemon)
    monkeypatch.setattr(slurm_check, "fetch_health", lambda *_: pytest.fail("the hook asked over HTTP"))
    del hook.settings["URL"], hook.settings["SOCKET"]
    assert hook.after() == IN_SERVICE
    assert "no answer on /run/gpunode-exporter/control.sock" in hook.said


def test_a_daemon_that_has_lost_its_state_lifts_no_drain_until_a_reboot(daemon, hook, drain):
    drain()
    daemon.lose_state()
    assert hook.after() == DRAINED
    assert "scontrol update NodeName=n1 State=UNDRAIN" in hook.said
    # Another fault comes and goes, and the first is still unaccounted for.
    drain(1)
    daemon.reset()
    assert hook.after()[0] == "IDLE+DRAIN"
    daemon.node.reboot()
    assert hook.after() == IN_SERVICE


@pytest.mark.parametrize("fault", ["missing", "hot"])
def test_a_reboot_does_not_make_up_for_lost_state_if_the_fault_could_not_show_again(daemon, hook, fault):
    node = daemon.node
    if fault == "missing":
        node.unplug(node.gpus[1])
    else:
        node.rise(node.gpus[1], {"throttle_seconds_total.hardware_thermal": 1})
    node.wait(900)
    assert hook.after()[0] == "IDLE+DRAIN"
    node.rise(node.gpus[1], {"throttle_seconds_total.hardware_thermal": 0})
    node.reboot()
    daemon.lose_state()
    assert not node.findings()
    assert hook.after()[0] == "IDLE+DRAIN"


def test_failing_closed_drains_without_a_daemon_and_lifts_that_untested_on_its_first_good_verdict(daemon, hook):
    hook.settings |= {"ON_UNKNOWN": "drain", "RETURN_CHECK": "false", "URL": free_address()}
    assert hook.after()[1].startswith("gpunode: unknown: no answer from the daemon")
    hook.settings["URL"] = daemon.url
    assert hook.after() == IN_SERVICE


@pytest.mark.parametrize(
    ("verdict", "on_unknown", "context", "code", "reason"),
    [
        ("good", "drain", "prolog", 0, ""),
        ("good", "drain", "epilog", 0, ""),
        ("sick", "leave", "prolog", 1, OURS),
        ("sick", "leave", "epilog", 0, OURS),
        ("unknown", "leave", "prolog", 0, ""),
        ("unknown", "drain", "prolog", 1, "gpunode: unknown: paused"),
        ("unknown", "drain", "epilog", 0, "gpunode: unknown: paused"),
    ],
)
def test_around_a_job_only_a_node_that_must_go_out_involves_slurm(
    daemon, hook, verdict, on_unknown, context, code, reason
):
    hook.settings["ON_UNKNOWN"] = on_unknown
    hook.set_node("MIXED")
    become(daemon, verdict)
    assert (hook.call(context), bool(hook.calls), bool(hook.reason)) == (code, bool(reason), bool(reason))
    assert hook.node[1].startswith(reason)


@pytest.mark.parametrize("trouble", ["the GPU's", "CUDA's"])
def test_a_prolog_turns_a_job_away_for_an_unconfirmed_fault_and_a_good_verdict_lifts_that_untested(
    daemon, hook, trouble
):
    node = daemon.node
    hook.settings["RETURN_CHECK"] = "false"
    if trouble == "CUDA's":
        node.cuda("unknown")
    else:
        node.fail(node.gpus[0], "error")
    node.read()
    assert (hook.call(), hook.call("epilog"), hook.node) == (0, 0, IN_SERVICE)
    assert (hook.call("prolog"), hook.state) == (1, "IDLE+DRAIN")
    assert hook.reason.startswith("gpunode: unknown: not yet confirmed: ")
    assert hook.after()[0] == "IDLE+DRAIN"
    node.cuda("ok")
    node.answer(node.gpus[0])
    node.read(2)
    assert hook.after() == IN_SERVICE


def test_neither_a_watched_fault_nor_the_exporters_own_trouble_stops_a_job(daemon, hook):
    node = daemon.node
    node.kernel("NVRM: Xid (PCI:<slot0>): 92, text")
    node.read()
    assert (node.verdict().action, hook.call("prolog"), hook.calls) == ("watch", 0, [])
    node.fail(node.gpus[0], "error", origin="exporter")
    node.read()
    assert (node.verdict().state, hook.call("prolog"), hook.calls) == ("blind", 0, [])


@pytest.mark.parametrize(
    ("reason", "verdict", "after"),
    [
        ("{}", "sick", ("DOWN+DRAIN", OURS)),
        ("{}", "unknown", ("DOWN+DRAIN", OURS)),
        ("{} | was: firmware", "unknown", ("DOWN+DRAIN", f"{OURS} | was: firmware")),
        ("{}", "good", ("DOWN", OURS)),
        ("reboot requested", "sick", ("DOWN+DRAIN", f"{OURS} | was: reboot requested")),
        ("new\nfirmware", "sick", ("DOWN+DRAIN", f"{OURS} | was: new firmware")),
        ("firmware", "good", ("DOWN", "firmware : reboot issued : reboot timed out")),
    ],
)
def test_a_reboot_that_timed_out_neither_lifts_a_drain_nor_prevents_one(daemon, hook, drain, reason, verdict, after):
    hook.set_node("DOWN", f"{reason.format(drain())} : reboot issued : reboot timed out")
    become(daemon, verdict)
    assert hook.after() == after
    assert (hook.after(), "update" in hook.calls) == (after, False)


@pytest.mark.parametrize(
    ("state", "reason", "verdict", "after"),
    [
        ("IDLE+DRAIN", "{} : reboot issued", "unknown", OURS),
        ("IDLE+DRAIN", "{} : reboot issued", "sick", OURS),
        ("DOWN+REBOOT_ISSUED", "reboot issued", "sick", f"{OURS} | was: reboot: issued"),
        ("DOWN", "reboot timed out", "sick", f"{OURS} | was: reboot: timed out"),
    ],
)
def test_its_reason_keeps_no_words_for_which_the_next_reboot_would_replace_it(
    daemon, hook, drain, state, reason, verdict, after
):
    hook.set_node(state, reason.format(drain()))
    become(daemon, verdict)
    assert (hook.after()[1], "DRAIN" in hook.state) == (after, True)


@pytest.mark.parametrize("call", ["show", "update"])
def test_when_scontrol_fails_slurm_is_left_to_drain_a_sick_node(daemon, hook, call):
    put(hook.folder / f"{call}-fails", "")
    assert [hook.call("prolog"), hook.call("epilog")] == [0, 0]
    daemon.fault()
    assert [hook.call("prolog"), hook.call("epilog"), hook.call()] == [1, 1, 1]
    assert "Socket timed out" in hook.said


def test_a_job_waits_five_seconds_at_most_and_the_timer_45(hook, monkeypatch):
    waits = []
    monkeypatch.setattr(slurm_check, "ask_until", lambda ask, _, seconds: waits.append(seconds) or ask(30))
    del hook.settings["WAIT"]
    for context in ("prolog", "epilog", None):
        hook.call(context)
    assert waits == [5, 5, 45]


def test_a_prolog_or_an_epilog_never_returns_a_node(daemon, hook, drain):
    drain()
    daemon.reset()
    assert hook.after("epilog") == hook.after("prolog") == DRAINED
    assert hook.after() == IN_SERVICE


def test_the_default_is_a_dry_run_that_affects_no_node_or_job(daemon, hook):
    del hook.settings["DRY_RUN"]
    daemon.fault()
    assert [hook.call("prolog"), hook.call("epilog"), hook.call(), hook.node] == [0, 0, 0, IN_SERVICE]
    reason = hook.said.partition("dry run: would update n1: State=DRAIN Reason=")[2].strip()
    put(hook.folder / "show-fails", "")
    assert hook.call("prolog") == 0
    (hook.folder / "show-fails").unlink()
    hook.set_node("IDLE+DRAIN", reason)
    daemon.reset()
    assert hook.after() == DRAINED
    hook.settings["RETURN_CHECK"] = f"touch {hook.folder}/ran"
    assert hook.after() == DRAINED
    assert "would resume n1 once this has passed: touch" in hook.said
    assert {file.stem for file in hook.state_dir.iterdir()} == {"dry-run"}


def test_a_dry_run_logs_only_when_its_decision_changes(daemon, hook):
    del hook.settings["DRY_RUN"]
    said = []
    for verdict in ("good", "sick", "sick", "sick", "unknown", "unknown"):
        become(daemon, verdict)
        hook.call()
        said.append(hook.said.count("\n"))
    assert said == [0, 1, 0, 0, 1, 0]


def test_an_unknown_verdict_replaces_no_reason_and_lifts_no_drain(daemon, hook, drain):
    ours = drain()
    daemon.node.pause()
    hook.set_node("IDLE")
    assert hook.after() == IN_SERVICE
    hook.settings["ON_UNKNOWN"] = "drain"
    for reason in ("gpunode: unknown: no answer", "bad DIMM", ours):
        hook.set_node("IDLE+DRAIN", reason)
        assert (hook.after()[0], hook.reason) == ("IDLE+DRAIN", reason)
    hook.set_node("IDLE+DRAIN", "gpunode: unknown: no answer")
    daemon.node.resume()
    assert hook.after() == DRAINED


@pytest.mark.parametrize(("exporter", "code"), [("/no/such", 127), ("/bin/true", 0), ("/bin/false", 1)])
def test_with_a_broken_install_the_shim_fails_closed_only_if_it_was_told_to(hook, exporter, code):
    hook.settings["EXPORTER"] = exporter
    assert (hook.run("prolog"), hook.node) == (0, IN_SERVICE)
    hook.more_settings = f"touch {hook.folder}/ran\r\nA=$(touch {hook.folder}/ran)\r\nexport ON_UNKNOWN='drain' # x\r"
    assert hook.run("prolog") == 1
    assert hook.node == ("IDLE+DRAIN", f"gpunode: unknown: {exporter} gave no verdict, and exited {code}")
    assert not (hook.folder / "ran").exists()
    for state in ("IDLE+DRAIN", "DOWN"):
        hook.set_node(state, "bad DIMM")
        assert (hook.run(), hook.reason) == (0, "bad DIMM")


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ("IDLE+DRAIN", "bad DIMM"),
        ("IDLE+DRAIN", "NHC: gpunode: reset: text"),
        ("IDLE+DRAIN", "bad DIMM\nReason=gpunode: reset: text\nState=IDLE"),
        ("IDLE+DRAIN", MISSING_GRES),
        ("MIXED+DRAIN+REBOOT_REQUESTED", "Reboot ASAP"),
        ("DOWN+NOT_RESPONDING", "on loan"),
        ("DOWN*+DRAIN", "Not responding"),
        ("ALLOCATED+FAIL", "fan"),
    ],
)
def test_a_node_that_another_has_taken_out_is_left_alone(daemon, hook, state, reason):
    hook.set_node(state, reason)
    for verdict in ("sick", "sick", "good"):
        become(daemon, verdict)
        assert hook.after() == (state, reason)


@pytest.mark.parametrize("reason", ["bad DIMM", "gres/gpu 0 is flaky"])
def test_a_drain_that_a_person_has_taken_over_is_never_lifted(daemon, hook, drain, reason):
    drain()
    hook.set_node("IDLE+DRAIN", reason)
    daemon.node.reboot()
    assert hook.after() == hook.after() == ("IDLE+DRAIN", reason)
    hook.set_node("IDLE+DRAIN", MISSING_GRES)
    assert hook.after() == ("IDLE+DRAIN", MISSING_GRES)


@pytest.mark.parametrize(
    ("reason", "is_slurms"),
    [
        ("gres/gpu:h100 count too low (7 < 8)", True),
        ("gres/gpu type (h200) reported but not configured", True),
        ("gres/gpu GRES core specification 0-3 for node n1 doesn't match socket boundaries.", True),
        ("Invalid GRES Links value (0,1) on node n1: i=7 >= link_len=7.", True),
        ("Could not unpack gres data", True),
        ("RestrictedCoresPerGPU=2 but no gpus on node n1", True),
        ("Reported active features (a) are not a superset of currently active changeable features (b)", True),
        ("Low RealMemory (reported:1000 < 100.00% of configured:2000), Low TmpDisk", True),
        ("CoreSpec differ", True),
        ("Failed to set topology 'tree:s1'", True),
        ("gres/gpu is broken, keep this node out", False),
    ],
)
def test_only_slurms_own_words_for_a_refused_registration_are_written_over(hook, drain, reason, is_slurms):
    drain()
    hook.set_node("IDLE+DRAIN", reason)
    assert hook.after() == (DRAINED if is_slurms else ("IDLE+DRAIN", reason))


def test_our_reason_is_removed_from_a_resumed_node_so_that_no_later_drain_inherits_it(daemon, hook, drain):
    reason = drain()
    daemon.reset()
    hook.set_node("IDLE", reason)
    assert hook.after() == ("IDLE", "none")
    drain()
    assert hook.node == DRAINED


def test_the_update_that_lifts_our_drain_replaces_our_reason_too(daemon, hook, drain):
    drain()
    daemon.reset()
    hook.call()
    assert "State=UNDRAIN Reason=none" in hook.said


def test_a_drain_whose_reason_slurm_replaced_is_ours_again_once_the_node_registers_complete(daemon, hook):
    node = daemon.node
    hook.settings["RETURN_CHECK"] = "exit 3"
    node.unplug(node.gpus[1])
    node.read(3)
    assert "gpu_missing" in hook.after()[1]
    node.reboot()
    refused = ("DOWN+DRAIN+INVALID_REG+REBOOT_ISSUED", MISSING_GRES)
    hook.set_node(*refused)
    assert hook.after() == refused
    node.plug(node.gpus[1])
    node.reboot()
    node.wait(900)
    hook.set_node("IDLE+DRAIN", MISSING_GRES)
    assert hook.after()[1].startswith("gpunode: testing: ")
    hook.wait_for_check()
    assert hook.after()[1].startswith("gpunode: failed: the RETURN_CHECK exited 3 | reboot: gpu_missing")


@pytest.mark.parametrize(
    ("state", "reason", "kept"),
    [
        ("MIXED+REBOOT_REQUESTED", "firmware", "firmware"),
        ("ALLOCATED@", "firmware", "firmware"),
        ("DOWN+REBOOT_ISSUED", "firmware : reboot issued", "firmware"),
        ("DOWN+NOT_RESPONDING", "Not responding", "Not responding"),
        (
            "IDLE+MAINTENANCE+RESERVED",
            'it\'s "$(id)" `id` \\c *\n\033[2J | was: é',
            'it\'s "$(id)" `id` \\c *  [2J | was: é',
        ),
    ],
)
def test_a_node_that_can_take_jobs_is_drained_and_keeps_the_others_words(daemon, hook, state, reason, kept):
    hook.set_node(state, reason)
    daemon.fault()
    assert hook.after() == (f"{state}+DRAIN", f"{OURS} | was: {kept}")
    assert (hook.call(), "update" in hook.calls) == (0, False)
    daemon.node.kernel("NVRM: Xid (PCI:<slot0>): 79, text")
    daemon.node.read()
    assert hook.after()[1].startswith("gpunode: reboot: ")
    assert hook.node[1].endswith(f"[ID] | was: {kept}")


@pytest.mark.parametrize(
    ("state", "is_lifted"),
    [
        ("MIXED+DRAIN", True),
        ("DOWN*+DRAIN", True),
        ("IDLE+DRAIN+MAINTENANCE+RESERVED", True),
        ("MIXED+DRAIN+REBOOT_REQUESTED", False),
        ("DOWN+DRAIN+REBOOT_ISSUED", False),
        ("MIXED@+DRAIN", False),
        ("IDLE+DRAIN+POWERED_DOWN", False),
        ("IDLE#+DRAIN", False),
    ],
)
def test_a_drain_outlasts_its_fault_only_for_a_reboot_or_a_change_of_power(daemon, hook, drain, state, is_lifted):
    hook.set_node(state, drain())
    daemon.reset()
    assert ("DRAIN" not in hook.after()[0]) == is_lifted


def test_while_another_run_holds_the_lock_a_drain_goes_ahead_and_a_return_waits(daemon, hook, monkeypatch):
    monkeypatch.setattr("exporter.slurm.hook.LOCK_SECONDS", 0.1)
    hook.call()
    with (hook.state_dir / "hook.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        daemon.fault()
        assert hook.after("prolog") == DRAINED
        daemon.reset()
        assert hook.after() == DRAINED
    assert hook.after() == IN_SERVICE


def test_without_a_return_check_the_hook_needs_no_state_dir(daemon, hook, drain):
    hook.settings["STATE_DIR"] = "/etc/passwd/state"
    drain()
    daemon.reset()
    assert hook.after() == IN_SERVICE


def test_a_node_that_was_down_as_not_responding_gets_that_reason_back(daemon, hook):
    hook.settings["ON_UNKNOWN"] = "drain"
    hook.set_node("DOWN", "Not responding")
    daemon.node.pause()
    assert hook.after()[0] == "DOWN+DRAIN"
    daemon.node.resume()
    assert hook.after() == ("DOWN", "Not responding")


def test_a_long_reason_is_cut_at_a_word_and_has_one_id(daemon, hook):
    daemon.use(node := SimulatedNode(gpus=8))
    words = "the driver gave an unexpectedly long explanation " * 20
    for gpu in node.gpus[:7]:
        node.fail(gpu, "error", words)
    node.wait(900)
    start, _, end = hook.after()[1].rpartition("...")
    assert start.startswith("gpunode: drain: gpu_unresponsive: GPU 0000:10:00.0: ")
    assert start.split()[-1] in words.split()
    assert end.endswith(" [ID]")
    assert (hook.reason.count("["), len(hook.reason) < 256) == (1, True)
