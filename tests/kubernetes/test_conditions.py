"""What the conditions say."""

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from exporter.app.health_line import PLAIN, status_of
from exporter.app.publishing import verdict_line
from exporter.config.schema import HealthSettings
from exporter.health.rules import RULES
from exporter.health.rules.shared import LET_THE_JOB_FINISH
from exporter.health.verdict import verdict_of
from exporter.kubernetes.conditions import wanted_conditions
from tests.kubernetes.conftest import READY, PublishingNode
from tests.rigs.incidents import do

# GPUUnhealthy, GPUNeedsReboot, GPUNeedsReplacement and the ready condition.
HEALTHY = "False False False True"
UNKNOWN = "Unknown Unknown Unknown Unknown"
ONLY_UNHEALTHY = "True False False True"
REBOOT = "True True False False"
REPLACE = "True False True False"
REBOOT_WHILE_UNKNOWN = "True True Unknown False"
MISMATCH = {"gpu": "all", "reason": "version_mismatch", "origin": "library"}
BLINDNESS = {"gpu": "all", "reason": "no_permission", "origin": "exporter"}
ROW_FAILED = {"gpu": 0, "row_remap_failed": True}


def without_heartbeat(condition):
    return {key: value for key, value in condition.items() if key != "lastHeartbeatTime"}


@pytest.mark.parametrize(
    ("verb", "argument", "statuses", "reason"),
    [
        ("kernel", "NVRM: Xid (PCI:<slot1>): 63, text", HEALTHY, "NoFinding"),
        ("kernel", "NVRM: Xid (PCI:<slot1>): 119, text", REBOOT, "XidSerious"),
        ("kernel", "NVRM: Xid (PCI:<slot1>): 54, text", ONLY_UNHEALTHY, "XidSerious"),
        ("unplug", 1, REBOOT, "GpuMissing"),
        ("set", ROW_FAILED, REPLACE, "RepairFailed"),
        ("set", {"gpu": 0, "repair_pending.row_remap": True}, ONLY_UNHEALTHY, "RepairPending"),
        ("set", {"gpu": 0, "recovery_action": "drain_and_reset"}, ONLY_UNHEALTHY, "RecoveryAction"),
        ("set", {"gpu": 0, "recovery_action": "reset_gpu"}, REBOOT, "RecoveryAction"),
        ("fail", MISMATCH, ONLY_UNHEALTHY, "GpuUnresponsive"),
        ("cuda", "driver_mismatch", ONLY_UNHEALTHY, "CudaUnusable"),
        ("cuda", "ecc_uncorrectable", REBOOT, "CudaUnusable"),
        ("fail", BLINDNESS, UNKNOWN, "VerdictUnknown"),
        ("pause", "1h", UNKNOWN, "VerdictUnknown"),
    ],
)
def test_each_kind_of_fault_sets_its_conditions(node, verb, argument, statuses, reason):
    do(node, verb, argument)
    node.read(8)
    assert node.statuses() == statuses
    assert node.condition()["reason"] == reason


FATAL_LINK = "NVRM: Xid (PCI:<slot1>): 149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 01 (0x021425c6)"
ASKS_FOR_A_RESET = (
    "NVRM: Xid (PCI:<slot1>): 154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"
)


@pytest.mark.parametrize(
    ("domain", "lines", "statuses"),
    [
        ("rack.1", [FATAL_LINK, ASKS_FOR_A_RESET], ONLY_UNHEALTHY),
        ("", [FATAL_LINK, ASKS_FOR_A_RESET], REBOOT),
        ("rack.1", [ASKS_FOR_A_RESET], REBOOT),
        ("rack.1", [FATAL_LINK, "NVRM: Xid (PCI:<slot1>): 119, text"], REBOOT),
    ],
)
def test_a_switch_trays_fault_reboots_no_node_of_its_rack(node, domain, lines, statuses):
    do(node, "set", {"gpu": "all", "identity.nvlink_domain": domain})
    node.read()
    for line in lines:
        do(node, "kernel", line)
    do(node, "set", {"gpu": 1, "recovery_action": "reset_gpu"})
    node.read(8)
    assert node.statuses() == statuses


def test_a_board_of_eight_gpus_is_rebooted_even_if_the_driver_names_a_domain():
    node = PublishingNode(gpus=8)
    node.start()
    do(node, "set", {"gpu": "all", "identity.nvlink_domain": "board.1"})
    node.read()
    do(node, "kernel", FATAL_LINK)
    node.read(8)
    assert node.statuses() == REBOOT


def test_a_switch_outage_reboots_no_node_even_if_its_action_is_raised():
    node = PublishingNode(health=HealthSettings(actions={"rdma_port_down": "reboot"}), data_path=True)
    node.start()
    do(node, "path", {"at": "rail0", "up": False})
    node.read(12)
    assert node.verdict().action == "reboot"
    assert node.statuses() == ONLY_UNHEALTHY


def test_the_findings_that_let_the_job_finish_are_those_that_the_manual_lists():
    names = {name for name, rule in RULES.items() if rule.next_step.startswith(LET_THE_JOB_FINISH)}
    assert names == {"repair_pending", "pcie_narrow", "pcie_path_narrow", "pcie_path_slow"}


def test_a_repeat_offender_needs_replacing(node):
    for _ in range(3):
        node.xid(0, 119)
        node.read()
        node.reset_command(node.gpus[:1])
        node.wait(7200)
    assert node.statuses() == REPLACE
    assert node.condition(READY)["reason"] == "RepeatOffender"


def test_a_gpu_that_repeats_only_a_shared_fault_is_not_replaced(node):
    for _ in range(3):
        do(node, "set", {"gpu": [0, 1], "fabric_health": "unhealthy"})
        node.read(2)
        do(node, "set", {"gpu": [0, 1], "fabric_health": "healthy"})
        node.wait(7200)
    assert node.condition()["reason"] == "RepeatOffender"
    assert node.statuses() == ONLY_UNHEALTHY


def test_driver_upgrades_make_no_repeat_offender_of_a_nodes_only_gpu():
    node = PublishingNode(gpus=1)
    node.start()
    for _ in range(3):
        do(node, "fail", MISMATCH)
        node.read(8)
        do(node, "answer", "all")
        node.reboot()
        node.wait(7200)
    assert node.statuses() == HEALTHY


def test_amds_pending_repair_reboots_no_node_even_if_its_action_is_raised():
    node = PublishingNode("mi300x", health=HealthSettings(actions={"repair_pending": "reset"}))
    node.start()
    do(node, "set", {"gpu": 0, "bad_pages.pending": 1})
    node.read(2)
    assert node.statuses() == ONLY_UNHEALTHY


def test_each_condition_has_the_reason_of_its_own_finding_and_the_line_of_health(node):
    node.xid(1, 119)
    do(node, "set", ROW_FAILED)
    node.read(2)
    document = {"verdict": to_builtins(node.verdict()), "simulated": False, "checks": []}
    assert node.condition("GPUNeedsReboot")["reason"] == "XidSerious"
    assert node.condition("GPUNeedsReplacement")["reason"] == "RepairFailed"
    assert node.condition()["message"] == PLAIN.line(*status_of(document, acts_on_it=False))


@pytest.mark.parametrize("loses_state", [False, True])
@pytest.mark.parametrize(("verb", "argument"), [("pause", "1h"), ("fail", BLINDNESS)])
def test_a_true_is_kept_as_it_is_through_an_unknown_verdict_and_a_restart(node, verb, argument, loses_state):
    do(node, "set", ROW_FAILED)
    node.read(2)
    before = without_heartbeat(node.condition("GPUNeedsReplacement"))
    assert before["status"] == "True"
    do(node, verb, argument)
    node.wait(400)
    assert without_heartbeat(node.condition("GPUNeedsReplacement")) == before
    node.stop()
    if loses_state:
        node.lose_state()
    node.start()
    node.wait(400)
    after = node.condition("GPUNeedsReplacement")
    assert after["status"] == "True"
    assert after["lastTransitionTime"] == before["lastTransitionTime"]


def test_a_true_that_outlived_the_state_ends_once_the_verdict_is_known(node):
    node.xid(0, 119)
    node.stop()
    node.reboot()
    node.lose_state()
    do(node, "fail", BLINDNESS)
    node.start()
    assert node.statuses() == REBOOT_WHILE_UNKNOWN
    do(node, "answer", "all")
    node.read()
    assert node.statuses() == HEALTHY


def test_with_the_state_lost_a_true_waits_for_its_finding_to_be_confirmed_behind_another(node):
    node.xid(1, 119)
    do(node, "set", ROW_FAILED)
    node.read(2)
    since = node.condition("GPUNeedsReplacement")["lastTransitionTime"]
    node.stop()
    node.lose_state()
    node.start()
    assert node.condition("GPUNeedsReplacement")["lastTransitionTime"] == since


@pytest.mark.parametrize("is_repaired", [False, True])
@pytest.mark.parametrize(
    ("failure", "statuses"),
    [("driver_mismatch", ONLY_UNHEALTHY), ("ecc_uncorrectable", REBOOT), ("system_not_ready", ONLY_UNHEALTHY)],
)
def test_with_the_state_lost_a_true_that_cuda_caused_waits_for_cuda_to_start(node, failure, statuses, is_repaired):
    node.cuda(failure)
    node.wait(400)
    node.stop()
    node.lose_state()
    node.cuda("untried")
    node.start()
    assert node.statuses() == statuses
    node.cuda("ok" if is_repaired else failure)
    node.wait(400)
    assert node.statuses() == (HEALTHY if is_repaired else statuses)


def test_a_reboot_that_ends_the_finding_is_not_asked_for_again_while_the_driver_is_missing(node):
    node.xid(0, 119)
    do(node, "fail", BLINDNESS)
    node.reboot()
    assert node.statuses() == UNKNOWN


def test_a_verdict_that_goes_stale_is_unknown_and_keeps_a_true(node):
    node.xid(0, 119)
    node.skip(100)
    node.send()
    assert node.statuses() == REBOOT_WHILE_UNKNOWN


def test_the_transition_time_moves_only_with_the_status(node):
    node.read()
    node.xid(0, 119)
    since = node.condition()["lastTransitionTime"]
    assert since > node.condition("GPUNeedsReplacement")["lastTransitionTime"]
    do(node, "set", {"gpu": 1, "row_remap_failed": True})
    node.read(2)
    assert node.condition()["reason"] == "RepairFailed"
    assert node.condition()["lastTransitionTime"] == since


def test_outside_text_stays_on_one_short_line(node):
    do(node, "fail", {"gpu": 0, "reason": "lost", "detail": "a\n\x1b[2J" + "b " * 3000})
    node.read(2)
    for message in (node.condition()["message"], *(event["message"] for event in node.api.events.values())):
        assert "a\\n\\x1b[2J" in message
        assert len(message) <= 1000


def test_a_simulated_report_has_no_conditions(node):
    report = node.report()
    report.snapshot = replace(report.snapshot, simulated=True)
    assert verdict_of(report.snapshot, report.config, node.now).state == "current"
    assert wanted_conditions(report, {}, node.now, verdict_line) == []
