"""What the real sources read reaches the rules, and findings reach the pages. tests/incidents has the rules' logic."""

import ast

import pytest

from tests.rigs.amd.node import AmdNode
from tests.rigs.exporter import HANG_SECONDS
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import PROFILES, UINT, ecc, field
from tests.rigs.tools import ROOT

AT_ONCE = {"thresholds": {"fabric_not_joined": 0, "thermal_slowdown": 1, "power_brake": 1, "gpu_unresponsive": 0}}
# Keys that bring the finding about, and its action and evidence.
NVIDIA_CONDITIONS = {
    "ecc_uncorrectable": (ecc("uncorrected", "sram", 2), "reset", "2 in sram"),
    "ecc_corrected_rising": (ecc("corrected", "dram", 1000), "watch", "1000 corrected errors in dram"),
    "repair_pending": ({"RemappedRows": (0, 1, 1, 0)}, "reset", "row_remap"),
    "repair_failed": ({"RemappedRows": (0, 1, 0, 1)}, "replace", "could not be remapped"),
    "ecc_disabled": ({"EccMode": (1, 0)}, "watch", "after the next reset"),
    "recovery_action": (field("GET_GPU_RECOVERY_ACTION", 2, UINT), "reboot", "requests a reboot of the node"),
    "link_down": (field("NVLINK_GET_STATE", 0, UINT, scope=7), "drain", "1 of 18 NVLink links down: port 7"),
    "link_errors_rising": (field("NVLINK_ERROR_DL_CRC", 100, scope=3), "watch", "100 errors on NVLink 3"),
    "link_recovering": (field("NVLINK_ERROR_DL_RECOVERY", 1, scope=4), "watch", "NVLink 4"),
    "fabric_unhealthy": ({"GpuFabricInfo": (3, 0, 2, 3)}, "drain", "unhealthy"),
    "fabric_not_joined": ({"GpuFabricInfo": (2, 0, 0, 3)}, "watch", "in progress"),
    "pcie_narrow": ({"CurrPcieLinkWidth": 8}, "drain", "x8, while 14 other GPUs have x16"),
    "pcie_replays_rising": (field("PCIE_REPLAY_COUNTER", 9 + 80, UINT), "watch", "80 PCIe replays"),
    "thermal_slowdown": (field(270, 5 * 10**9), "drain", "hardware_thermal"),
    "power_brake": (field(271, 5 * 10**9), "drain", "power_brake"),
}


def until(daemon, expected):
    return daemon.scrape_until(lambda page: page.findings() == expected)


def test_each_nvml_condition_raises_its_finding_and_no_other(make_node):
    node = make_node(NvidiaNode, count=len(NVIDIA_CONDITIONS))
    daemon, places = node.serve(health=AT_ONCE), dict(zip(NVIDIA_CONDITIONS, node.addresses, strict=True))
    for name, gpu in places.items():
        node.gpus[gpu] |= NVIDIA_CONDITIONS[name][0]
    node.write()
    page = until(daemon, {(name, gpu): NVIDIA_CONDITIONS[name][1] for name, gpu in places.items()})
    checks = {check["name"]: check for check in daemon.health()["checks"]}
    for name, gpu in places.items():
        _, action, evidence = NVIDIA_CONDITIONS[name]
        assert [key for key, on in page.by("action", "gpu_action", gpu=gpu).items() if on] == [action]
        assert (checks[name]["action"], checks[name]["status"]) == (action, "warn" if action == "watch" else "error")
        assert all(words in checks[name]["message"] for words in (gpu, node.gpus[gpu]["Serial"], evidence, "since 20"))


def test_each_amdgpu_condition_raises_its_finding_and_then_ends(mi300x):
    wire, (_, _, second, third, fourth, *_) = mi300x.wires()[0], mi300x.addresses
    daemon = mi300x.serve()
    mi300x.down_links = {(wire.gpu, wire.port)}
    mi300x.write()
    mi300x.set_ecc(second, "xgmi_wafl", uncorrected=1)
    mi300x.set_ecc(third, "xgmi_wafl", corrected=10)
    mi300x.set_bad_pages(fourth, "RPF")
    lasting = {("xgmi_uncorrectable", second): "drain", ("xgmi_corrected_rising", third): "watch"}
    passing = {
        ("link_down", wire.gpu): "drain",
        ("repair_pending", fourth): "watch",
        ("repair_failed", fourth): "replace",
    }
    until(daemon, lasting | passing)
    assert f"port {wire.port} to {wire.peer}" in daemon.checks("link_down")[wire.gpu]["message"]
    mi300x.down_links = set()
    mi300x.write()
    mi300x.set_bad_pages(fourth, "RRR")
    until(daemon, lasting)


def test_a_hung_gpu_is_unknown_at_first_and_then_drained_until_it_answers(make_node):
    node = make_node(NvidiaNode, count=2)
    daemon = node.serve(
        health={"thresholds": {"gpu_unresponsive": 0, "gpu_slow": 1}}, sampling={"deadline": HANG_SECONDS}
    )
    gpu = node.addresses[0]
    node.fault("hang", gpu)
    page = daemon.scrape()
    assert page.find("gpu_action", gpu=gpu) == page.find("node_action") == []
    until(daemon, {("gpu_unresponsive", gpu): "drain", ("gpu_slow", gpu): "watch"})
    assert daemon.get("/-/healthy").status == 200
    node.heal()
    until(daemon, {("gpu_slow", gpu): "watch"})


def test_an_exporter_that_goes_blind_drains_nothing(make_node):
    node = make_node(NvidiaNode, count=2)
    daemon = node.serve(health=AT_ONCE)
    for fault in ("error 999", "error 4"):
        node.system["generation"] += 1
        node.fault(fault, "init")
        pages = [daemon.scrape() for _ in range(4)]
        assert [(page.value("gpus_usable"), page.findings()) for page in pages] == [(0, {})] * 4
        node.heal()
        daemon.scrape_until(lambda page: page.value("gpus_usable") == 2)


def test_a_lost_gpu_stays_missing_through_a_reboot_until_it_is_written_off(make_node):
    node = make_node(NvidiaNode, count=2)
    gone, serial = node.addresses[1], node.gpus[node.addresses[1]]["Serial"]
    health = {"state_dir": str(node.folder / "state")}
    daemon = node.serve(health=health)
    node.fault("error 15", gone)
    until(daemon, {("gpu_missing", gone): "reboot"})
    daemon.stop()

    node.heal()
    node.unplug(gone)
    node.reboot()
    daemon = node.serve(health=health)
    page = until(daemon, {("gpu_missing", gone): "reboot"})
    assert (page.value("gpus_expected"), page.value("gpus_usable")) == (2, 1)
    assert serial in daemon.checks("gpu_missing")[gone]["message"]
    assert node.call("ack", "--removed", node.addresses[0], node.configure()).returncode == 1
    assert node.call("ack", "--removed", gone, node.configure()).returncode == 0
    assert until(daemon, {}).value("gpus_expected") == 1
    node.configure(health=health | {"expected_gpus": 2})
    daemon.reload()
    assert until(daemon, {("gpus_too_few", ""): "drain"}).value("gpus_expected") == 2


@pytest.mark.parametrize("model", PROFILES)
def test_real_cards_give_no_finding(make_node, model):
    node = make_node(NvidiaNode, model, count=2)
    page = node.read(health=AT_ONCE)
    assert page.by("gpu", "gpu_action", action="none") == dict.fromkeys(node.addresses, 1)


@pytest.mark.parametrize("version", ["1.3", "1.5", "1.9"])
def test_the_unused_port_and_a_virtual_functions_links_are_healthy(make_node, version):
    node = make_node(AmdNode, version)
    put(node.device(node.addresses[0]) / "device", "0x74b5")
    node.set(node.addresses[0], status=[0] * 8)
    page = node.read()
    assert page.by("gpu", "gpu_action", action="none") == dict.fromkeys(node.addresses, 1)


def test_a_mistyped_finding_in_the_config_gets_the_nearest_name(bare):
    done = bare.call("metrics", bare.configure(health={"actions": {"link_dwn": "none"}}))
    assert "the nearest is link_down" in done.stderr


def test_nothing_under_health_reads_a_clock_or_a_file_but_its_source_and_what_it_saves():
    impure = {"time", "os", "pathlib", "asyncio", "random", "open", "now", "current_moment", "exporter.base.sysfs"}
    found = set()
    for path in (ROOT / "exporter/health").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case (
                    ast.alias(name=name)
                    | ast.ImportFrom(module=name)
                    | ast.Call(ast.Name(name) | ast.Attribute(attr=name))
                ):
                    found |= {path.name} if name in impure else set()
    assert found == {"service.py", "kernel_log.py", "state_file.py", "evidence_files.py"}
