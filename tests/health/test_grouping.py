"""Each incident is shown once, with its cause first and a step that ends it. Unrelated faults stay apart."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from exporter.app.documents import history_document
from exporter.base.records import Failure
from exporter.core.gpu import Identity
from exporter.core.report import Report
from exporter.doctor.checks import CHECKS as DOCTOR_CHECKS
from exporter.doctor.readings import CudaStart
from exporter.gpus.checks import gpu_readable
from exporter.health.cause_words import LINK_WORDS, WORDS
from exporter.health.causes import LINK_FINDINGS
from exporter.health.incident_text import GpuNames, incidents_in
from exporter.health.open_incidents import open_incidents
from exporter.health.past_incidents import past_incidents
from exporter.health.rules import RULES
from exporter.health.state import Entry, Finding, Tracking
from tests.rigs.incidents import do
from tests.rigs.simulated_faults import REBOOT_REQUEST, break_link, change, fall_off_the_bus, name, started, xid
from tests.rigs.simulated_node import SimulatedNode, address_of


def incidents_of(node):
    node.read(2)
    return open_incidents(Report(node.snapshot, node.settings, (), node.now))


def test_every_finding_has_words():
    assert set(WORDS) == set(RULES)
    assert set(LINK_WORDS) == set(LINK_FINDINGS)


def test_an_xid_79_and_all_that_follows_are_one_incident():
    node = started()
    change(node, 3, identity__slot="6")
    node.read()
    fall_off_the_bus(node, 3)
    (incident,) = incidents_of(node)
    assert incident.cause == f"GPU 3 ({address_of(3)}, slot 6) fell off the bus"
    assert incident.affects == "GPUs 0-7"
    assert incident.action == "reboot"
    assert incident.next_step == "Drain the node and reboot it. If this comes back, reseat or replace the GPU."
    assert len(incident.findings) == len(node.findings()) == 2 + 7 * 3
    assert len(incident.effects) == 4
    assert "GPUs 0-2, 4-7: the driver requests a reboot of the node [recovery_action]" in incident.effects


def test_findings_with_no_readings_name_each_gpu_by_its_address():
    node = started(gpus=3)
    xid(node, 1, "79, GPU has fallen off the bus.")
    xid(node, 0, REBOOT_REQUEST)
    (incident,) = incidents_in(node.tracker.state.open_findings)
    assert incident.cause == f"GPU {address_of(1)} fell off the bus"
    assert incident.affects == f"GPU {address_of(1)} and GPU {address_of(0)}"


def test_unrelated_faults_stay_apart_even_if_they_begin_together():
    node = started()
    fall_off_the_bus(node, 3)
    change(node, 5, ecc_errors_total__dram__uncorrected=1)
    change(node, 6, pcie_width_lanes=8)
    change(node, 5, inforom_corrupt=True)
    assert [incident.cause for incident in incidents_of(node)] == [
        f"{name(3)} fell off the bus",
        f"{name(5)} has uncorrectable memory errors",
        f"{name(6)} has lost PCIe lanes",
        f"{name(5)} has a corrupt InfoROM",
    ]


def test_both_ends_of_a_link_are_one_incident_and_another_link_or_a_memory_error_is_another():
    node = started("mi300x")
    break_link(node, 1, 2)
    break_link(node, 4, 7)
    change(node, 1, ecc_errors_total__umc__uncorrected=1)
    memory, first, second = incidents_of(node)
    assert memory.cause == f"{name(1)} has uncorrectable memory errors"
    assert first.cause == f"The XGMI link between {name(1)} and {name(2)} is down"
    assert second.suspect_link == [address_of(4), address_of(7)]
    assert "The link itself is the likely cause" in first.next_step


def test_two_xgmi_ports_whose_peers_are_not_known_are_one_link():
    node = SimulatedNode("mi300x", 8)
    break_link(node, 1, 2)
    change(node, "all", links__all__peer="")
    node.start()
    assert [incident.suspect_link for incident in incidents_of(node)] == [[address_of(1), address_of(2)]]


@pytest.mark.parametrize(("gpus", "is_link"), [([1], False), ([1, 2], True), ([1, 2, 3], False)])
def test_xgmi_errors_on_just_two_gpus_point_at_their_link_and_need_a_reboot(gpus, is_link):
    node = started("mi300x")
    change(node, gpus, ecc_errors_total__xgmi_wafl__uncorrected=1)
    (incident,) = incidents_of(node)
    assert bool(incident.suspect_link) == is_link
    assert "reboot it" in incident.next_step


@pytest.mark.parametrize("is_bridged", [True, False])
def test_nvlink_errors_on_two_gpus_point_at_a_link_only_if_it_joins_them(is_bridged):
    node = SimulatedNode(gpus=2)
    for gpu in (0, 1) if is_bridged else ():
        change(node, gpu, links__all__peer=address_of(1 - gpu))
    node.start()
    do(node, "rise", {"gpu": "all", "links.2.errors_total.crc": 5})
    node.wait(120)
    (incident,) = incidents_of(node)
    assert bool(incident.suspect_link) == is_bridged


def test_a_gpu_that_has_lost_all_its_links_is_the_suspect():
    node = started("mi300x")
    for peer in (0, 1, 2, 4, 5, 6, 7):
        break_link(node, 3, peer)
    (incident,) = incidents_of(node)
    assert incident.cause.startswith(name(3))
    assert not incident.suspect_link


def test_links_to_a_hung_gpu_follow_from_it_and_a_link_elsewhere_does_not():
    node = started("mi300x")
    break_link(node, 0, 3)
    break_link(node, 5, 6)
    node.fail(node.gpus[3], "timeout", "", "gpu_metrics", "target", False)
    node.wait(120)
    hung, link = incidents_of(node)
    assert hung.cause == f"{name(3)} does not answer"
    assert hung.gpus == [address_of(3), address_of(0)]
    assert link.suspect_link == [address_of(5), address_of(6)]


@pytest.mark.parametrize(("gpus", "command"), [([2], f"reset {address_of(2)}"), ([2, 5], "reset --all")])
def test_the_step_resets_every_gpu_that_needs_it(gpus, command):
    node = started()
    for gpu in gpus:
        xid(node, gpu, "119, Timeout waiting for RPC from GSP")
    (incident,) = incidents_of(node)
    assert incident.cause == f"{name(2)} logged Xid 119 (GSP timeout)"
    assert f"gpunode-exporter {command}," in incident.next_step


def test_the_same_xid_much_later_on_another_gpu_is_another_incident():
    node = started()
    xid(node, 2, "119, Timeout waiting for RPC from GSP")
    node.wait(600)
    xid(node, 5, "119, Timeout waiting for RPC from GSP")
    assert [incident.gpus for incident in incidents_of(node)] == [[address_of(2)], [address_of(5)]]


def test_the_step_is_the_gravest_effects_and_says_what_a_reboot_leaves_open():
    node = started(gpus=2)
    for _ in range(3):
        node.reboot()
        xid(node, 1, "119, Timeout waiting for RPC from GSP")
        node.read(2)
    xid(node, 0, REBOOT_REQUEST)
    (incident,) = incidents_of(node)
    assert incident.next_step.startswith("Drain the node and reboot it.")
    assert f"ack {address_of(1)} --finding repeat_offender" in incident.next_step


def test_a_dead_rail_is_no_part_of_a_gpus_incident():
    node = started(data_path=True)
    node.path("rail0", {"up": False})
    node.wait(600)
    fall_off_the_bus(node, 3)
    assert [incident.findings[0].name for incident in incidents_of(node)] == ["xid_serious", "rdma_port_down"]


def test_gpus_that_share_an_index_are_listed_by_address():
    identities = {"a": Identity(0), "b": Identity(1), "c": Identity(2)}
    assert GpuNames(identities).short(["a", "b", "c"]) == "GPUs 0-2"
    assert GpuNames(identities | {"c": replace(identities["c"], index=0)}).short(["a", "b", "c"]) == "GPUs a, b, c"


def test_a_lost_gpu_explains_its_own_reading_a_peers_timeout_and_cuda_but_not_a_missing_permission():
    node = started(gpus=4)
    xid(node, 0, "79, GPU has fallen off the bus.")
    node.unplug(node.gpus[0])
    node.fail(node.gpus[1], "no_permission")
    node.read()
    node.fail(node.gpus[2], "timeout")
    node.read_after(1)
    cuda = CudaStart(Failure("error", "unknown: cuInit failed"))
    snapshot = replace(node.snapshot, records=(*node.snapshot.records, cuda))
    (incident,) = open_incidents(Report(snapshot, node.settings, (gpu_readable, *DOCTOR_CHECKS), node.now))
    assert {(check.name, check.target) for check in incident.checks if check.name not in RULES} == {
        ("gpu_readable", address_of(0)),
        ("gpu_readable", address_of(2)),
        ("cuda_driver", ""),
    }


def test_a_memory_error_does_not_explain_why_another_gpu_cannot_be_read():
    node = started(gpus=2)
    change(node, 0, ecc_errors_total__dram__uncorrected=1)
    node.fail(node.gpus[1], "error")
    node.read(2)
    (incident,) = open_incidents(Report(node.snapshot, node.settings, (gpu_readable,), node.now))
    assert [check.name for check in incident.checks] == ["ecc_uncorrectable"]


def test_the_history_has_each_incident_once_also_for_a_gpu_that_it_only_affected():
    node = started(gpus=4)
    change(node, 3, inforom_corrupt=True)
    for _ in range(2):
        node.wait(600)
        fall_off_the_bus(node, 3)
        node.read(3)
        node.plug(node.gpus[3])
        change(node, "all", links__3__up=True, recovery_action="none")
        node.reboot()
        node.read(3)
    node.reset_command(node.gpus)
    history = history_document(node.tracker.state, None)
    standing, *fallen = history["incidents"]
    assert standing["next_step"] == RULES["inforom_corrupt"].next_step
    assert [incident["cause"] for incident in fallen] == [f"{name(3)} fell off the bus"] * 2
    assert [incident["ended_by"][0] for incident in fallen] == ["reboot"] * 2
    assert [incident["next_step"] for incident in fallen] == [""] * 2
    assert [reset["text"] for reset in history["interventions"]] == ["Reset of GPUs 0-3"]
    assert history_document(node.tracker.state, address_of(0))["incidents"] == fallen


def test_a_link_is_one_incident_in_the_history_after_a_restart():
    node = started("mi300x")
    break_link(node, 1, 2)
    node.read(2)
    node.ack()
    node.restart()
    (incident,) = history_document(node.tracker.state, None)["incidents"]
    assert incident["suspect_link"] == [address_of(1), address_of(2)]


@pytest.mark.parametrize("ended_by", ["ack", "false_alarm"])
def test_a_fault_just_after_an_ack_is_a_new_incident_in_the_history(ended_by):
    gpu = address_of(0)
    entries = [
        Entry("finding", 10, gpu, name="xid_serious", action="reset", ended_seconds=100, ended_by=ended_by),
        Entry("finding", 101, gpu, name="gpu_missing", action="reboot"),
    ]
    acknowledged, later = past_incidents(entries, entries, GpuNames({}))
    assert acknowledged.ended_by == [ended_by]
    assert later.cause == f"GPU {gpu} is missing"


PLACES = st.sampled_from(["a", "b", "c"])
TRACKINGS = st.builds(
    Tracking,
    events=st.sampled_from([(), ("79",), ("74",)]),
    peers=st.tuples() | st.tuples(PLACES),
    possible_peers=st.tuples() | st.tuples(PLACES, PLACES),
    is_effect=st.booleans(),
)
ROWS = st.tuples(
    st.sampled_from(list(RULES)) | st.sampled_from(LINK_FINDINGS),
    PLACES,
    st.sampled_from([0, 2, 1000]),
    st.sampled_from([None, 1, 500, 2000]),
    TRACKINGS,
)


@settings(max_examples=60)
@given(st.lists(ROWS, min_size=4, max_size=12, unique_by=lambda row: row[:3]))
def test_no_finding_is_lost_or_shown_twice(rows):
    entries, findings = [], {}
    for rule, gpu, began, ended, tracking in rows:
        action = RULES[rule].action
        entries.append(Entry("finding", began, gpu, name=rule, action=action, ended_seconds=ended, tracking=tracking))
        findings[rule, gpu] = Finding(rule, gpu, "", action, "", began, began, tracking=tracking)

    def shown(incidents):
        return sorted((finding.name, finding.gpu) for incident in incidents for finding in incident.findings)

    assert shown(incidents_in(findings.values())) == sorted(findings)
    assert shown(past_incidents(entries, entries, GpuNames({}))) == sorted(row[:2] for row in rows)


def test_a_peers_own_warning_is_no_effect_of_a_lost_gpu_or_of_a_link():
    node = started("mi300x")
    break_link(node, 0, 3)
    break_link(node, 5, 6)
    node.unplug(node.gpus[3])
    do(node, "rise", {"gpu": [0, 5], "pcie_errors_total.replay": 5})
    node.wait(120)
    assert [incident.gpus for incident in incidents_of(node)] == [
        [address_of(3), address_of(0)],
        [address_of(5), address_of(6)],
        [address_of(0), address_of(5)],
    ]


def test_what_both_ends_of_a_link_log_follows_from_the_link():
    node = started("mi300x")
    for gpu in (1, 2):
        node.kernel(f"amdgpu <gpu{gpu}>: amdgpu: 1 uncorrectable hardware errors detected in xgmi_wafl block")
    change(node, [1, 2], ecc_errors_total__xgmi_wafl__uncorrected=1)
    (incident,) = incidents_of(node)
    assert incident.suspect_link == [address_of(1), address_of(2)]
    assert [finding.name for finding in incident.findings[2:]] == ["fatal_error_logged"] * 2


@pytest.mark.parametrize(("seconds_later", "count"), [(60, 1), (3600, 2)])
def test_an_nvlink_error_follows_only_from_a_recent_xid_of_another_gpu(seconds_later, count):
    node = started(gpus=2)
    xid(node, 0, "48, DBE")
    node.wait(seconds_later)
    xid(node, 1, "74, NVLink: fatal error detected on link 3")
    assert len(incidents_of(node)) == count
