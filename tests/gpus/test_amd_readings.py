"""AMD values against the rig's inputs, through the real libamd_smi and through sysfs."""

import os
import shutil
import time

import pytest

from tests.rigs.amd.node import GTT_BYTES, VRAM_BYTES, AmdNode
from tests.rigs.amd.tables import VERSIONS
from tests.rigs.files import put, put_all

BACKENDS = ["amdsmi", "sysfs"]
LINK = ("gpu", "port")


def hardware_series(page):
    own = ("gpunode_source", "gpunode_gpu_source", "gpunode_process", "gpunode_exporter", "gpunode_check")
    return [sample for sample in page.samples if not sample.name.startswith(own)]


def assert_links_match(page, node):
    wires = {(wire.gpu, str(wire.port)): wire for wire in node.wires()}
    assert len(wires) == 56
    assert set(page.by((*LINK, "peer"), "link_info", protocol="xgmi")) == {(*key, w.peer) for key, w in wires.items()}
    assert page.by(LINK, "link_receive_bytes_total") == {key: w.received_kib * 1024 for key, w in wires.items()}
    assert page.by(LINK, "link_transmit_bytes_total") == {key: w.sent_kib * 1024 for key, w in wires.items()}
    assert page.by(LINK, "link_capacity_bytes_per_second") == dict.fromkeys(wires, 64e9)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_value_of_an_mi300x_node(mi300x, backend):
    gpu = mi300x.addresses[3]
    mi300x.set_ecc(gpu, "umc", corrected=17, uncorrected=1, deferred=2)
    mi300x.set_ecc(gpu, "xgmi_wafl", corrected=5, uncorrected=3)
    mi300x.set_bad_pages(gpu, "RRRPPF")
    mi300x.set(gpu, prochot=1, socket_thm=2, vr_thm=3, hbm_thm=4)
    page = mi300x.read(amd={"backend": backend})

    assert page.by("gpu", "gpu_source_info", source=backend) == dict.fromkeys(mi300x.addresses, 1)
    assert_links_match(page, mi300x)
    assert set(page.by(LINK, "link_up").values()) == {1}
    assert page.labels("gpu_info", gpu=gpu) == {
        "gpu": "0000:65:00.0",
        "vendor": "amd",
        "index": "3",
        "slot": "2",
        "vbios_version": "113-M3000100-102",
        "part_number": "102-G30211-0C",
        "nvlink_domain": "",
        "model": "AMD Instinct MI300X OAM",
        "uuid": f"GPU-{mi300x.unique_id(3):016x}",
        "serial": "FAKE00000003",
        "architecture": "gfx942",
        "driver_version": "6.12.12",
    }
    singles = {
        "gpu_memory_total_bytes": VRAM_BYTES,
        "gpu_memory_used_bytes": 4 << 30,
        "gpu_memory_free_bytes": VRAM_BYTES - (4 << 30),
        "gpu_host_memory_total_bytes": GTT_BYTES,
        "gpu_host_memory_used_bytes": 24 << 20,
        "gpu_power_watts": 503,
        "gpu_power_limit_watts": 750,
        "gpu_energy_joules_total": 500,
        "gpu_firmware_ticks_total": 1000,
        "gpu_pcie_generation": 5,
        "gpu_pcie_max_generation": 5,
        "gpu_pcie_width_lanes": 16,
        "gpu_pcie_max_width_lanes": 16,
    }
    assert {name: page.value(name, gpu=gpu) for name in singles} == singles
    assert page.by("engine", "gpu_utilization_ratio", gpu=gpu) == {"compute": 0.83, "memory": 0.3}
    assert page.by("sensor", "gpu_temperature_celsius", gpu=gpu) == {"hotspot": 53, "memory": 45}
    assert page.by(("sensor", "limit"), "gpu_temperature_limit_celsius", gpu=gpu) == {
        ("hotspot", "slowdown"): 100,
        ("hotspot", "shutdown"): 110,
        ("memory", "slowdown"): 105,
        ("memory", "shutdown"): 115,
    }
    assert page.by("clock", "gpu_clock_hertz", gpu=gpu) == {"graphics": 2.1e9, "memory": 1.3e9}
    ticks = {"power_cap": 250, "prochot": 1, "socket_thermal": 2, "regulator_thermal": 3, "memory_thermal": 4}
    assert page.by("reason", "gpu_throttle_ticks_total", gpu=gpu) == ticks
    pcie = {"replay": 3, "replay_rollover": 11, "recovery": 12, "nak_sent": 13, "nak_received": 14}
    assert page.by("error", "gpu_pcie_errors_total", gpu=gpu) == pcie
    umc = {"corrected": 17, "uncorrected": 1, "deferred": 2}
    assert page.by("severity", "ecc_errors_total", gpu=gpu, block="umc") == umc
    assert page.by("severity", "ecc_errors_total", gpu=gpu, block="xgmi_wafl") == {"corrected": 5, "uncorrected": 3}
    assert page.by("state", "gpu_bad_pages", gpu=gpu) == {"retired": 3, "pending": 2, "failed": 1}


@pytest.mark.parametrize("version", VERSIONS)
def test_both_back_ends_give_the_same_page_for_every_table(make_node, version):
    node = make_node(AmdNode, version, library=True)
    library, sysfs = (node.read(amd={"backend": backend, "slot_order": "port"}) for backend in BACKENDS)
    assert hardware_series(library) == hardware_series(sysfs)
    assert sysfs.by("clock", "gpu_clock_hertz", gpu=node.addresses[0]) == {"graphics": 2.1e9, "memory": 1.3e9}
    if version != "1.3":
        assert_links_match(sysfs, node)


@pytest.mark.parametrize(
    ("version", "driver", "firmware_order", "setting"),
    [("1.8", "6.16.6", False, "auto"), ("1.8", "6.19.14.31400000", False, "auto"), ("1.7", "6.12", True, "firmware")],
)
def test_peers_are_named_where_the_slot_order_is_certain(make_node, version, driver, firmware_order, setting):
    node = make_node(AmdNode, version, firmware_order=firmware_order)
    put(node.sysfs / "module/amdgpu/version", driver)
    node.down_links = {(node.addresses[2], 7)}
    node.write()
    page = node.read(amd={"slot_order": setting})
    assert_links_match(page, node)
    assert [key for key, up in page.by(LINK, "link_up").items() if not up] == [(node.addresses[2], "7")]


@pytest.mark.parametrize(
    ("version", "driver", "port_map"),
    [("1.5", "6.16.6", True), ("1.7", "6.16.6", True), ("1.8", "6.16.5", True), ("1.8", "", True), ("1.9", "", False)],
)
def test_no_peer_is_named_where_it_is_in_doubt(make_node, version, driver, port_map):
    node = make_node(AmdNode, version, firmware_order=version != "1.9", port_map=port_map)
    put(node.sysfs / "module/amdgpu/version", driver)
    page = node.read()
    assert [sample.labels["peer"] for sample in page.find("link_info")] == [""] * 56
    for gpu in node.addresses:
        received = sorted(page.by("port", "link_receive_bytes_total", gpu=gpu).values())
        assert received == sorted(wire.received_kib * 1024 for wire in node.wires() if wire.gpu == gpu)


@pytest.mark.parametrize("port_map", [True, False])
def test_the_unused_port_is_no_link_even_when_reported_down(make_node, port_map):
    node = make_node(AmdNode, port_map=port_map)
    node.set(node.addresses[0], status=[0, 1, 1, 1, 1, 1, 1, 1])
    assert node.read().by("port", "link_up", gpu=node.addresses[0]) == dict.fromkeys("1234567", 1)


def test_all_links_down_is_believed_on_bare_metal_and_not_on_a_virtual_function(mi300x):
    bare_metal, virtual = mi300x.addresses[:2]
    put(mi300x.device(virtual) / "device", "0x74b5")
    for gpu in (bare_metal, virtual):
        mi300x.set(gpu, status=[None, 0, 0, 0, 0, 0, 0, 0])
    page = mi300x.read(amd={"backend": "amdsmi"})
    assert page.by("port", "link_up", gpu=bare_metal) == dict.fromkeys("1234567", 0)
    assert page.find("link_up", gpu=virtual) == []
    assert page.value("gpu_missing_info", gpu=virtual, part="link_state", reason="unsupported") == 1
    assert len(page.find("link_receive_bytes_total", gpu=virtual)) == 7


@pytest.mark.parametrize("backend", BACKENDS)
def test_partitions_sit_under_their_cards_and_board_values_appear_once(make_node, backend):
    node = make_node(AmdNode, library=True, partitions=8)
    page = node.read(amd={"backend": backend})
    assert page.by("gpu", "gpu_power_watts") == {gpu: 500 + number for number, gpu in enumerate(node.addresses)}
    assert page.by("gpu", "gpu_memory_total_bytes") == dict.fromkeys(node.addresses, VRAM_BYTES)
    assert len(page.find("ecc_errors_total", block="umc", severity="corrected")) == 8
    assert_links_match(page, node)
    expected = {(gpu, str(part)): VRAM_BYTES // 8 for gpu in node.addresses for part in range(8)}
    assert page.by(("gpu", "partition"), "gpu_partition_memory_total_bytes") == expected
    assert len(page.find("gpu_partition_info", profile="CPX/NPS1")) == 64


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
def test_an_unknown_table_loses_only_what_the_table_holds(make_node, backend):
    node = make_node(AmdNode, "1.42", library=True)
    gpu = node.addresses[1]
    page = node.read(amd={"backend": backend})
    assert page.value("gpu_missing_info", gpu=gpu, part="table", reason="unknown_table") == 1
    assert page.value("gpu_power_watts", gpu=gpu) == 501
    assert page.value("gpu_temperature_celsius", gpu=gpu, sensor="hotspot") == 51
    assert page.value("gpu_utilization_ratio", gpu=gpu, engine="compute") == 0.81
    assert {"ecc_errors_total", "gpu_memory_used_bytes", "gpu_bad_pages"} <= page.families_of(gpu)
    assert not {"link_receive_bytes_total", "link_up", "gpu_energy_joules_total"} & page.families_of(gpu)


@pytest.mark.parametrize("device_id", ["0x74a0", "0x74b4"], ids=["MI300A", "its virtual function"])
def test_auto_takes_vram_from_the_library_where_the_files_have_none(mi300x, device_id):
    gpu = mi300x.addresses[0]
    put_all(mi300x.device(gpu), device=device_id, mem_info_vram_total=0)
    assert mi300x.read().value("gpu_memory_total_bytes", gpu=gpu) == VRAM_BYTES


def test_a_sleeping_card_is_not_touched(mi300x):
    gpu = mi300x.addresses[5]
    put(mi300x.device(gpu) / "power/runtime_status", "suspended")
    # Reading its table would now hang, and starting the library, which opens every card, would crash.
    mi300x.hang(gpu)
    mi300x.library_fault.write_text("crash")
    page = mi300x.read()
    assert page.down() == set()
    assert page.value("gpu_suspended", gpu=gpu) == 1
    assert page.families_of(gpu) == {
        "gpu_info",
        "gpu_up",
        "gpu_source_info",
        "gpu_suspended",
        "gpu_feature_native",
        "gpu_processes_unmatched",
    }
    assert page.value("source_unused_info", source="amdsmi", reason="asleep") == 1


def test_an_mi250_gives_its_topology_and_the_second_die_no_false_zeros(make_node):
    node = make_node(AmdNode, "1.3")
    first, second = node.addresses[:2]
    node.set(second, power=0, energy=0)
    page = node.read()
    assert page.value("gpu_energy_joules_total", gpu=first) == 500
    assert page.value("gpu_temperature_celsius", gpu=first, sensor="core") == 40
    assert page.by("error", "gpu_pcie_errors_total", gpu=second) == {"replay": 1}
    assert not {"gpu_power_watts", "gpu_energy_joules_total"} & page.families_of(second)
    assert set(page.by(("gpu", "peer"), "link_info")) == {(wire.gpu, wire.peer) for wire in node.wires()}
    assert page.find("link_receive_bytes_total") == page.find("link_up") == []


def test_a_radeon_gives_what_it_has(make_node):
    node = make_node(AmdNode, "1.3", port_map=False)
    gpu = node.addresses[0]
    shutil.rmtree(node.device(gpu) / "ras")
    for name in ("product_name", "serial_number"):
        (node.device(gpu) / name).unlink()
    put_all(node.device(gpu), device="0xfffe")
    put(node.device(gpu) / "hwmon/hwmon0/pwm1", 51)
    topology = node.sysfs / "class/kfd/kfd/topology/nodes/1/properties"
    put(topology, topology.read_text().replace("90402", "120001"))
    page = node.read()
    assert page.value("gpu_info", gpu=gpu, architecture="gfx1201", model="AMD GPU 1002:fffe", serial="") == 1
    assert page.value("gpu_fan_speed_ratio", gpu=gpu) == 0.2
    assert not {"ecc_errors_total", "link_info", "gpu_energy_joules_total"} & page.families_of(gpu)
    assert page.value("gpu_missing_info", gpu=gpu, part="ecc", reason="unsupported") == 1
    assert page.value("check_status", check="gpu_readable", target=gpu) == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_ecc_that_is_unavailable_is_missing_and_not_zero(mi300x, backend):
    unavailable, renamed = mi300x.addresses[:2]
    put(mi300x.device(unavailable) / "ras/umc_err_count", "Query currently inaccessible")
    mi300x.set_ecc(renamed, "umc", corrected=9)
    (mi300x.device(renamed) / "ras/umc_err_count").rename(mi300x.device(renamed) / "ras/aca_umc")
    page = mi300x.read(amd={"backend": backend})
    assert page.find("ecc_errors_total", gpu=unavailable, block="umc") == []
    assert page.value("gpu_missing_info", gpu=unavailable, part="ecc", reason="error") == 1
    assert page.value("ecc_errors_total", gpu=unavailable, block="gfx", severity="corrected") == 0
    assert page.value("ecc_errors_total", gpu=renamed, block="umc", severity="corrected") == 9


@pytest.mark.parametrize("backend", BACKENDS)
def test_xgmi_errors_come_from_ras_and_files_that_clear_or_sleep_are_never_opened(mi300x, backend):
    gpu = mi300x.addresses[4]
    for name in ("xgmi_error", "pcie_bw"):
        os.mkfifo(mi300x.device(gpu) / name)
    daemon = mi300x.serve(amd={"backend": backend})
    labels = {"gpu": gpu, "block": "xgmi_wafl", "severity": "uncorrected"}
    assert daemon.scrape().value("ecc_errors_total", **labels) == 0
    mi300x.set_ecc(gpu, "xgmi_wafl", uncorrected=1)
    assert daemon.scrape().value("ecc_errors_total", **labels) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_placeholders_and_junk_give_no_series(mi300x, backend):
    gpu = mi300x.addresses[0]
    put(mi300x.device(gpu) / "gpu_busy_percent", 101)
    mi300x.set(gpu, hotspot=511, power=60000, gfx=101, energy=None, replay=0xFFFFFFFF, xgmi_speed=None, read=[None] * 8)
    page = mi300x.read(amd={"backend": backend})
    assert page.by("sensor", "gpu_temperature_celsius", gpu=gpu) == {"memory": 42}
    assert page.by("engine", "gpu_utilization_ratio", gpu=gpu) == {"memory": 0.3}
    assert page.value("gpu_pcie_errors_total", gpu=gpu, error="replay") is None
    absent = {
        "gpu_power_watts",
        "gpu_energy_joules_total",
        "link_capacity_bytes_per_second",
        "link_receive_bytes_total",
    }
    assert not absent & page.families_of(gpu)
    assert set(page.by("part", "gpu_missing_info", gpu=gpu, reason="garbage")) == {
        "temperature",
        "power",
        "utilization",
        "dies",
    }


def test_residency_becomes_throttled_time_and_survives_the_32_bit_wrap(mi300x_sysfs):
    node, gpu = mi300x_sysfs, mi300x_sysfs.addresses[0]
    node.set(gpu, ticks=2**32 - 400, ppt=2**32 - 100)
    daemon = node.serve()
    outer_start = time.monotonic()
    daemon.scrape()
    inner_start = time.monotonic()
    time.sleep(0.5)
    node.set(gpu, ticks=600, ppt=150)
    at_least = time.monotonic() - inner_start
    after = daemon.scrape()
    at_most = time.monotonic() - outer_start
    assert after.value("gpu_firmware_ticks_total", gpu=gpu) == 2**32 + 600
    assert after.value("gpu_throttle_ticks_total", gpu=gpu, reason="power_cap") == 2**32 + 150
    assert [reason for reason, on in after.by("reason", "gpu_throttle_active", gpu=gpu).items() if on] == ["power_cap"]
    throttled = after.value("gpu_throttle_seconds_total", gpu=gpu, reason="power_cap")
    # It was throttled for 250 of the 1000 ticks between the two readings.
    assert at_least / 4 <= throttled <= at_most / 4
