"""Each finding begins and ends by its rule, end to end on the rigs, and healthy cards give none."""

import time

import pytest

from exporter.findings.catalogue import RULES
from tests.rigs.amd.node import AmdNode
from tests.rigs.exporter import doctor, eventually
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import PROFILES, UINT, ecc, field

BRIEF = {
    "window": 2,
    "quiet_time": 0.5,
    "thresholds": {"fabric_not_joined": 0.5, "thermal_slowdown": 1, "power_brake": 1, "gpu_unresponsive": 0.5},
}
# Keys that bring the finding about, and its action and evidence. Undoing them ends it.
NVIDIA_CONDITIONS = {
    "ecc_uncorrectable": (ecc("uncorrected", "sram", 2), "reset", "2 in sram"),
    "ecc_corrected_rising": (ecc("corrected", "dram", 1000), "watch", "1000 corrected errors in dram"),
    "repair_pending": ({"RemappedRows": (0, 1, 1, 0)}, "reset", "row_remap"),
    "repair_failed": ({"RemappedRows": (0, 1, 0, 1)}, "replace", "could not be remapped"),
    "ecc_disabled": ({"EccMode": (1, 0)}, "watch", "after the next reset"),
    "recovery_action": (field("GET_GPU_RECOVERY_ACTION", 2, UINT), "reboot", "reboot_node"),
    "link_down": (field("NVLINK_GET_STATE", 0, UINT, scope=7), "drain", "1 of 18 NVLink links down: port 7"),
    "link_errors_rising": (field("NVLINK_ERROR_DL_CRC", 100, scope=3), "watch", "100 errors on NVLink 3"),
    "link_recovering": (field("NVLINK_ERROR_DL_RECOVERY", 1, scope=4), "watch", "NVLink 4"),
    "fabric_unhealthy": ({"GpuFabricInfo": (3, 0, 2, 3)}, "drain", "unhealthy"),
    "fabric_not_joined": ({"GpuFabricInfo": (2, 0, 0, 3)}, "watch", "in progress"),
    "pcie_narrow": ({"CurrPcieLinkWidth": 8}, "drain", "x8, and 3 of its siblings are x16"),
    "pcie_replays_rising": (field("PCIE_REPLAY_COUNTER", 9 + 80, UINT), "watch", "80 PCIe replays"),
    "thermal_slowdown": (field(270, f"0+{10**9}"), "drain", "hardware_thermal"),
    "power_brake": (field(271, f"0+{10**9}"), "drain", "power_brake"),
}
# A line of the kernel log, and its action. A reset ends the serious ones, and quiet the others.
LOGGED = {
    "xid_serious": ("NVRM: Xid (PCI:{slot}): 119, pid=1, name=python, Timeout after 45s", "reset"),
    "xid_notable": ("NVRM: Xid (PCI:{slot}): 94, pid='<unknown>', name=<unknown>, Contained", "watch"),
    "fell_off_bus": ("NVRM: GPU {gpu}: GPU has fallen off the bus.", "reboot"),
    "reset_failed": ("amdgpu {gpu}: amdgpu: GPU reset(2) failed", "reboot"),
    "fatal_error_logged": (
        "amdgpu {gpu}: {{7}}socket: 2, die: 0, 1 new uncorrectable hardware errors detected in umc block",
        "drain",
    ),
    "driver_recovered": ("amdgpu {gpu}: [drm] *ERROR* ring sdma0 timeout, signaled seq=1, emitted seq=3", "watch"),
}
WITH_TESTS_OF_THEIR_OWN = {"gpus_too_few", "gpu_missing", "gpu_unresponsive", "gpu_slow", "ecc_corrected_storm"}
WITH_TESTS_OF_THEIR_OWN |= {"xgmi_uncorrectable", "xgmi_corrected_rising"}


def until(daemon, expected):
    return daemon.scrape_until(lambda page: page.findings() == expected)


def test_every_finding_has_a_test():
    assert set(RULES) == {*NVIDIA_CONDITIONS, *LOGGED, *WITH_TESTS_OF_THEIR_OWN}


def test_each_condition_raises_its_finding_and_no_other_and_then_ends(make_node):
    node = make_node(NvidiaNode, count=4)
    daemon = node.serve(health=BRIEF)
    # Four at a time, each on a GPU of its own.
    names = list(NVIDIA_CONDITIONS)
    for batch in (
        dict(zip(names[start : start + 4], node.addresses, strict=False)) for start in range(0, len(names), 4)
    ):
        healthy = {gpu: dict(node.gpus[gpu]) for gpu in node.addresses}
        for name, gpu in batch.items():
            node.gpus[gpu] |= NVIDIA_CONDITIONS[name][0]
        node.write()
        page = until(daemon, {(name, gpu): NVIDIA_CONDITIONS[name][1] for name, gpu in batch.items()})
        checks = {check["name"]: check for check in daemon.health()["checks"]}
        for name, gpu in batch.items():
            _, action, evidence = NVIDIA_CONDITIONS[name]
            assert [key for key, on in page.by("action", "gpu_action", gpu=gpu).items() if on] == [action]
            assert (checks[name]["action"], checks[name]["status"]) == (
                action,
                "warn" if action == "watch" else "error",
            )
            assert all(
                words in checks[name]["message"] for words in (gpu, healthy[gpu]["Serial"], evidence, "since 20")
            )
        node.gpus = healthy
        node.write()
        until(daemon, {})


@pytest.mark.parametrize("name", LOGGED)
def test_each_logged_event_raises_its_finding_until_a_reset_or_quiet(make_node, name):
    line, action = LOGGED[name]
    node = make_node(NvidiaNode, count=1) if "NVRM" in line else make_node(AmdNode)
    daemon, gpu = node.serve(health=BRIEF), node.addresses[-1]
    node.log(line.format(gpu=gpu, slot=gpu[:-2]))
    assert daemon.scrape().findings() == {(name, gpu): action}
    if action != "watch":
        time.sleep(BRIEF["quiet_time"])
        assert daemon.scrape().findings()
        node.reset(gpu)
    until(daemon, {})
    ((past,),) = daemon.health()["history"].values()
    assert (past["name"], past["ended_by"]) == (name, "quiet time" if action == "watch" else "reset")


def test_amd_findings_name_both_ends_of_a_link(mi300x):
    wire, (_, _, second, third, fourth, *_) = mi300x.wires()[0], mi300x.addresses
    daemon = mi300x.serve(health=BRIEF | {"window": 4})
    mi300x.down_links = {(wire.gpu, wire.port)}
    mi300x.write()
    mi300x.set_ecc(second, "xgmi_wafl", uncorrected=1)
    mi300x.set_ecc(third, "xgmi_wafl", corrected=10)
    mi300x.set_bad_pages(fourth, "RPF")
    expected = {("link_down", wire.gpu): "drain", ("xgmi_uncorrectable", second): "drain"}
    expected |= {("xgmi_corrected_rising", third): "watch", ("repair_pending", fourth): "reset"}
    until(daemon, expected | {("repair_failed", fourth): "replace"})
    assert f"port {wire.port} to {wire.peer}" in daemon.checks("link_down")[wire.gpu]["message"]
    mi300x.down_links = set()
    mi300x.write()
    mi300x.set_ecc(second, "xgmi_wafl")
    mi300x.set_bad_pages(fourth, "RRR")
    until(daemon, {})


def test_a_decaying_gpu_is_found_by_rate_and_latency_and_going_idle_clears_neither(make_node):
    node = make_node(NvidiaNode, count=2)
    health = {"window": 2, "quiet_time": 4, "thresholds": {"gpu_slow": 0.5, "ecc_corrected_storm": 5000}}
    daemon, gpu = node.serve(health=health, sampling={"deadline": 1}), node.addresses[1]
    node.set(gpu, ecc("corrected", "dram", "0+5000"))
    daemon.scrape_until(lambda page: page.findings().get(("ecc_corrected_storm", gpu)) == "drain")
    node.fault("hang", gpu)
    expected = daemon.scrape_until(lambda page: ("gpu_slow", gpu) in page.findings()).findings()
    assert daemon.get("/-/healthy").status == 200
    node.set(gpu, ecc("corrected", "dram", 10**6))
    node.heal()
    assert daemon.scrape_until(lambda page: not page.down()).findings() == expected
    until(daemon, {})


def test_a_hung_gpu_is_unknown_at_first_and_then_drained_until_it_answers(make_node):
    node = make_node(NvidiaNode, count=2)
    daemon = node.serve(health={"thresholds": {"gpu_unresponsive": 2}}, sampling={"deadline": 1})
    node.fault("hang", node.addresses[0])
    page = daemon.scrape()
    assert page.find("gpu_action", gpu=node.addresses[0]) == page.find("node_action") == []
    until(daemon, {("gpu_unresponsive", node.addresses[0]): "drain"})
    node.heal()
    until(daemon, {})


@pytest.mark.parametrize("fault", ["error 999", "error 4", "error 18"])
def test_an_exporter_that_goes_blind_drains_nothing(h100, fault):
    daemon = h100.serve(health={"thresholds": {"gpu_unresponsive": 0}})
    h100.system["generation"] += 1
    h100.fault(fault, "init")
    assert [(page.value("gpus_usable"), page.findings()) for page in (daemon.scrape() for _ in range(4))] == [
        (0, {})
    ] * 4


def test_a_lost_gpu_stays_missing_through_restarts_until_it_is_back_or_written_off(h100):
    gone, serial = h100.addresses[5], h100.gpus[h100.addresses[5]]["Serial"]
    health = {"state_dir": str(h100.folder / "state")}

    def assert_missing(daemon):
        page = until(daemon, {("gpu_missing", gone): "reboot"})
        assert (page.value("gpus_expected"), page.value("gpus_usable")) == (8, 7)
        assert serial in daemon.checks("gpu_missing")[gone]["message"]

    daemon = h100.serve(health=health)
    h100.fault("error 15", gone)
    assert_missing(daemon)
    h100.heal()
    until(daemon, {})
    daemon.stop()

    h100.unplug(gone)
    h100.reboot()
    daemon = h100.serve(health=health)
    assert_missing(daemon)
    assert h100.run("ack", "--removed", h100.addresses[0], h100.configure()).returncode == 1
    assert h100.run("ack", "--removed", gone, h100.configure()).returncode == 0
    assert until(daemon, {}).value("gpus_expected") == 7
    daemon.stop()

    daemon = h100.serve(health=health | {"expected_gpus": 8})
    assert until(daemon, {("gpus_too_few", ""): "drain"}).value("gpus_expected") == 8
    h100.configure(health=health | {"expected_gpus": 7})
    daemon.reload()
    until(daemon, {})


def test_every_nvlink_down_from_the_start_is_found_through_the_siblings(h100):
    for link in range(18):
        h100.gpus[h100.addresses[2]] |= field("NVLINK_GET_STATE", 0, UINT, scope=link)
    h100.write()
    check = doctor(h100).check("link_down")
    assert (check["target"], check["action"], "18 of 18" in check["message"]) == (h100.addresses[2], "drain", True)


@pytest.mark.parametrize("model", PROFILES)
def test_real_cards_give_no_finding(make_node, model):
    node = make_node(NvidiaNode, model, count=2)
    daemon = node.serve(health=BRIEF)
    assert [daemon.scrape().findings() for _ in range(3)] == [{}] * 3
    assert daemon.scrape().by("gpu", "gpu_action", action="none") == dict.fromkeys(node.addresses, 1)


def test_what_only_looks_bad_is_healthy(make_node):
    node = make_node(NvidiaNode, count=4)
    idle, capped, repaired, unbridged = node.addresses
    node.gpus[idle] |= {"CurrPcieLinkGeneration": 1} | field("PCIE_REPLAY_COUNTER", 5000, UINT)
    node.gpus[capped] |= {"CurrentClocksEventReasons": 0x4} | field("PERF_POLICY_POWER", f"0+{10**9}")
    node.gpus[repaired] |= ecc("uncorrected", "dram", 3, lifetime=True) | {"RemappedRows": (2, 3, 0, 0)}
    for gpu in node.gpus.values():
        gpu["Name"] = "NVIDIA H100 PCIe"
    for link in range(18):
        node.gpus[unbridged] |= field("NVLINK_GET_STATE", 0, UINT, scope=link)
    node.write()
    daemon = node.serve(health=BRIEF | {"quiet_time": 99})
    for code in (13, 31, 43, 45):
        node.log(f"NVRM: Xid (PCI:{idle[:-2]}): {code}, pid=7, name=NVRM: Xid (PCI:{idle[:-2]}): 79, Fatal")
    node.log(f"NVRM: Xid (PCI:{idle[:-2]}): 79, written by a program", priority=12)
    node.log(f"NVRM: Xid (PCI:{idle[:-2]}): 145, RLW_CTRL Nonfatal XC0 i0 Link 02", priority=12)
    deadline = time.monotonic() + 2
    eventually(lambda: daemon.scrape().findings() or time.monotonic() > deadline)
    assert daemon.scrape().findings() == {}
    assert daemon.scrape().value("xid_errors_total", gpu=idle, xid=45) == 1


@pytest.mark.parametrize("version", ["1.3", "1.5", "1.9"])
def test_the_unused_port_and_a_virtual_functions_links_are_healthy(make_node, version):
    node = make_node(AmdNode, version)
    put(node.device(node.addresses[0]) / "device", "0x74b5")
    node.set(node.addresses[0], status=[0] * 8)
    node.log(f"amdgpu {node.addresses[1]}: {{1}}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!")
    page = node.read()
    assert page.by("gpu", "gpu_action", action="none") == dict.fromkeys(node.addresses, 1)
    assert page.value("gpu_events_total", gpu=node.addresses[1], event="ras_fatal") == 1


def test_one_bad_reading_is_no_finding_and_an_unreadable_value_ends_none(make_node):
    node = make_node(NvidiaNode, count=1)
    daemon, (gpu,) = node.serve(), node.addresses
    seen = []
    for answer in ((0, 0, 0, 1), (0, 0, 0, 0), (0, 0, 0, 1), (0, 0, 0, 1), "!999", (0, 0, 0, 0)):
        node.set(gpu, {"RemappedRows": answer})
        seen.append(bool(daemon.scrape().findings()))
    assert seen == [False, False, False, True, True, False]


def test_a_spike_in_a_counter_is_no_storm(make_node):
    node = make_node(NvidiaNode, count=1)
    daemon = node.serve()
    for count in (0, 500_000, 0, 0):
        node.set(node.addresses[0], ecc("corrected", "dram", count))
        assert daemon.scrape().findings() == {}


def test_the_policy_is_data(h100):
    first, second, third = h100.addresses[:3]
    h100.set(first, {"EccMode": (0, 0)})
    h100.set(second, ecc("uncorrected", "dram", 1))
    h100.log(f"NVRM: Xid (PCI:{third[:-2]}): 63, row remapped")
    policy = {"actions": {"ecc_disabled": "none", "ecc_uncorrectable": "watch"}, "xids": {63: "drain"}}
    assert h100.read(health=policy).findings() == {
        ("ecc_uncorrectable", second): "watch",
        ("xid_serious", third): "drain",
    }
    done = h100.run("metrics", h100.configure(health={"actions": {"link_dwn": "none"}}))
    assert "the nearest is link_down" in done.stderr
