"""NVIDIA values against the rig's inputs, through the real pynvml."""

import shutil

import pytest

from tests.rigs.exporter import doctor
from tests.rigs.files import pci_device
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import BLACKWELL_ERRORS, MIB, PROFILES, UINT, ecc, field


def ones(values):
    return {key for key, value in values.items() if value}


def test_every_value_of_an_h100_node(h100):
    gpu = h100.addresses[2]
    h100.set(
        gpu,
        {"EncoderUtilization": (7, 1), "DecoderUtilization": (9, 1), "CurrentClocksEventReasons": 0x44}
        | {"EccMode": (1, 0), "RemappedRows": (2, 3, 1, 0), "RepairStatus": (0, 1)}
        | {"SramEccErrorStatus": 1, "ValidateInforom": "!14"}
        | ecc("corrected", "dram", 11)
        | ecc("uncorrected", "sram", 12)
        | ecc("corrected", "dram", 13, lifetime=True)
        | field("PERF_POLICY_POWER", 1_500_000_000)
        | field("GET_GPU_RECOVERY_ACTION", 4, UINT)
        | field("PCIE_REPLAY_ROLLOVER_COUNTER", 1, UINT)
        | field("PCIE_L0_TO_RECOVERY_COUNTER", 6, UINT),
    )
    page = h100.read()

    assert page.labels("gpu_info", gpu=gpu) == {
        "gpu": "0000:3a:00.0",
        "vendor": "nvidia",
        "index": str(h100.gpus[gpu]["Index"]),
        "model": "NVIDIA H100 80GB HBM3",
        "uuid": h100.gpus[gpu]["UUID"],
        "serial": h100.gpus[gpu]["Serial"],
        "architecture": "hopper",
        "driver_version": "590.48.01",
        "slot": str(h100.gpus[gpu]["ModuleId"]),
        "vbios_version": h100.gpus[gpu]["VbiosVersion"],
        "part_number": h100.gpus[gpu]["BoardPartNumber"],
        "nvlink_domain": "",
    }
    assert set(page.by(("gpu", "uuid"), "gpu_info")) == {(address, it["UUID"]) for address, it in h100.gpus.items()}
    assert page.value("source_info", source="nvml", driver_version="590.48.01", cuda_version="13.1") == 1
    singles = {
        "gpu_compute_capability": 9.0,
        "gpu_memory_total_bytes": 81559 * MIB,
        "gpu_memory_reserved_bytes": 479 * MIB,
        "gpu_memory_used_bytes": 19818 * MIB,
        "gpu_memory_free_bytes": (81559 - 479 - 19818) * MIB,
        "gpu_temperature_margin_celsius": 26,
        "gpu_power_watts": 631.95,
        "gpu_power_limit_watts": 700,
        "gpu_energy_joules_total": 123456.789,
        "gpu_row_remap_failed": 0,
        "gpu_sram_threshold_exceeded": 1,
        "gpu_memory_unrepairable": 0,
        "gpu_inforom_corrupt": 1,
        "gpu_persistence_mode_enabled": 1,
        "gpu_pcie_generation": 5,
        "gpu_pcie_width_lanes": 16,
    }
    assert {name: page.value(name, gpu=gpu) for name in singles} == singles

    def by(label, name, **labels):
        return page.by(label, name, gpu=gpu, **labels)

    assert by("engine", "gpu_utilization_ratio") == {"compute": 1, "memory": 0.45, "encoder": 0.07, "decoder": 0.09}
    assert by("sensor", "gpu_temperature_celsius") == {"core": 59, "memory": 54}
    assert by("limit", "gpu_temperature_margin_limit_celsius") == {"shutdown": -8, "slowdown": -2, "max_operating": 0}
    assert by("clock", "gpu_clock_hertz") == {"graphics": 1.98e9, "sm": 1.98e9, "memory": 2.619e9, "video": 1.755e9}
    assert by("clock", "gpu_clock_max_hertz")["video"] == 1.545e9
    assert ones(by("reason", "gpu_throttle_active")) == {"power_cap", "hardware_thermal"}
    assert by("reason", "gpu_throttle_seconds_total")["power_cap"] == 1.5
    assert by("mode", "ecc_enabled") == {"current": 1, "pending": 0}
    assert by("block", "ecc_errors_total", severity="corrected") == {"dram": 11, "sram": 0}
    assert by("block", "ecc_errors_total", severity="uncorrected") == {"dram": 0, "sram": 12}
    assert by("block", "ecc_lifetime_errors_total", severity="corrected") == {"dram": 13, "sram": 0}
    assert by("severity", "gpu_remapped_rows") == {"corrected": 2, "uncorrected": 3}
    assert by("repair", "gpu_repair_pending") == {"row_remap": 1, "channel": 0, "tpc": 1}
    assert ones(by("action", "gpu_recovery_action")) == {"drain_and_reset"}
    assert by("error", "gpu_pcie_errors_total") == {"replay": 9, "replay_rollover": 1, "recovery": 6}
    assert ones(by("state", "gpu_fabric_state")) == {"completed"}
    assert ones(by("state", "gpu_fabric_health")) == {"healthy"}


def test_hopper_links(h100):
    gpu = h100.addresses[0]
    h100.set(
        gpu,
        field("NVLINK_GET_STATE", 0, UINT, scope=4)
        | field("NVLINK_GET_STATE", 2, UINT, scope=5)
        | field("NVLINK_GET_STATE", 3, UINT, scope=6)
        | field("NVLINK_ERROR_DL_REPLAY", 1, scope=17)
        | field("NVLINK_ERROR_DL_RECOVERY", 2, scope=17)
        | field("NVLINK_ERROR_DL_CRC", 3, scope=17)
        | {"NvLinkRemoteDeviceType/9": 0, "NvLinkRemotePciInfo/9": (0, 0xAB, 0), "NvLinkRemotePciInfo/8": (0, 6, 0)},
    )
    page = h100.read()
    assert page.by("port", "link_up", gpu=gpu, protocol="nvlink") == {str(n): n not in (4, 6) for n in range(18)}
    assert page.by("port", "link_receive_bytes_total", gpu=gpu) == {str(n): (1000 + n) * 1024 for n in range(18)}
    assert page.by("port", "link_transmit_bytes_total", gpu=gpu) == {str(n): (2000 + n) * 1024 for n in range(18)}
    assert page.value("link_capacity_bytes_per_second", gpu=gpu, port=0) == 26.562e9
    assert page.by("error", "link_errors_total", gpu=gpu, port=17) == {"replay": 1, "recovery": 2, "crc": 3}
    assert [key for key in page.by(("port", "peer"), "link_info", gpu=gpu) if key[1]] == [("9", "0000:ab:00.0")]


def test_blackwell_links_count_bytes_and_other_errors(make_node):
    node = make_node(NvidiaNode, "B200", count=1)
    (gpu,) = node.addresses
    expected = {error: number for number, error in enumerate(BLACKWELL_ERRORS, 1)}
    for error, name in BLACKWELL_ERRORS.items():
        node.set(gpu, field(f"NVLINK_{name}", expected[error], scope=3))
    page = node.read()
    assert page.value("link_receive_bytes_total", port=3) == 5003
    assert page.value("link_transmit_bytes_total", port=3) == 6003
    assert page.by("error", "link_errors_total", port=3) == expected


@pytest.mark.parametrize(
    ("model", "has", "lacks"),
    [
        ("GB10", {"gpu_power_watts"}, {"gpu_memory_total_bytes", "gpu_power_limit_watts", "ecc_errors_total"}),
        ("RTX4080", {"gpu_fan_speed_ratio", "gpu_temperature_limit_celsius"}, {"ecc_enabled", "link_up"}),
        ("T4", {"gpu_bad_pages", "gpu_repair_pending"}, {"gpu_remapped_rows", "link_up", "gpu_recovery_action"}),
        ("A10G", {"gpu_remapped_rows"}, {"gpu_bad_pages", "link_info"}),
        ("L40S", {"gpu_temperature_margin_celsius"}, {"gpu_fabric_state", "link_info"}),
        ("A100", {"link_up", "gpu_temperature_limit_celsius"}, {"gpu_temperature_margin_celsius"}),
        ("H200", {"link_errors_total"}, {"gpu_fan_speed_ratio"}),
    ],
)
def test_each_card_gives_what_it_has(make_node, model, has, lacks):
    node = make_node(NvidiaNode, model, count=1)
    (gpu,) = node.addresses
    page = node.read()
    assert has <= page.families_of(gpu)
    assert not lacks & page.families_of(gpu)
    assert page.value("gpu_compute_capability") == float("{}.{}".format(*PROFILES[model].keys["CudaComputeCapability"]))
    assert {sample.labels["reason"] for sample in page.find("gpu_missing_info")} == {"unsupported"}
    assert page.value("check_status", check="gpu_readable") == 0


def test_an_old_driver_is_read_through_the_older_calls(make_node):
    node = make_node(NvidiaNode, "A100", count=1, old_driver=True)
    (gpu,) = node.addresses
    node.set(gpu, {"PcieReplayCounter": 4, "NvLinkState/1": 0} | field("NVLINK_GET_STATE", "!2", scope=1))
    node.set(gpu, ecc("corrected", "sram", "!3") | {"TotalEccErrors/0/0": 8, "TotalEccErrors/1/0": 1})
    node.set(gpu, {"GpuFabricInfo": (2, 0)})
    page = node.read()
    assert ones(page.by("state", "gpu_fabric_state")) == {"in_progress"}
    assert {sample.labels["reason"] for sample in page.find("gpu_missing_info")} == {"unsupported"}
    assert page.value("gpu_temperature_celsius", sensor="core") == 27
    assert page.value("gpu_throttle_active", reason="idle") == 1
    assert page.value("gpu_memory_total_bytes") == 81920 * MIB
    assert page.value("gpu_memory_reserved_bytes") is None
    assert page.value("gpu_pcie_errors_total") == 4
    assert page.value("link_up", port=1) == 0
    assert page.by(("block", "severity"), "ecc_errors_total") == {("all", "corrected"): 8, ("all", "uncorrected"): 1}


@pytest.mark.parametrize(
    ("driver", "expected"),
    [
        ("570.172.08", {"thermal": 75}),
        ("575.57.08", {"software_thermal": 251, "hardware_thermal": 252, "power_brake": 253}),
        ("580.65.06", {"software_thermal": 251, "hardware_thermal": 252, "power_brake": 253}),
        ("580.76.05", {"thermal": 75}),
        ("580.82.07", {"software_thermal": 269, "hardware_thermal": 270, "power_brake": 271}),
    ],
)
def test_the_driver_version_picks_the_renumbered_throttle_fields(make_node, driver, expected):
    node = make_node(NvidiaNode, count=1)
    node.system["driver"] = driver
    for number in (75, 251, 252, 253, 269, 270, 271):
        node.set(node.addresses[0], field(number, number * 10**9))
    unmoved = dict.fromkeys(("power_cap", "sync_boost", "board_limit", "reliability"), 0)
    assert node.read().by("reason", "gpu_throttle_seconds_total") == unmoved | expected


def test_fabric_state(make_node):
    cases = [
        ((2, 999, 0, 3), {"in_progress"}, set()),
        ((3, 999, 2, 3), {"failed"}, {"unhealthy"}),
        ((3, 0, 3, 2), {"completed"}, set()),
        ((0, 0, 0, 3), set(), set()),
        # Struct v2 has only the mask.
        *(((3, 0, 0, 2, mask), {"completed"}, {"unhealthy"}) for mask in (0xA9, 0xA6, 0x9A, 0x6A, 0x2AA, 0x9AA)),
        *(((3, 0, 0, 2, mask), {"completed"}, {"healthy"}) for mask in (0xAA, 0x1AA, 0x2)),
        ((2, 0, 0, 2, 0x9A), {"in_progress"}, set()),
        # With v3 the driver's own summary comes first.
        ((3, 0, 3, 3, 0x1A9), {"completed"}, {"limited"}),
        ((3, 0, 0, 3, 0x19A), {"completed"}, {"unhealthy"}),
    ]
    node = make_node(NvidiaNode, count=len(cases))
    for gpu, (info, _, _) in zip(node.addresses, cases, strict=True):
        node.set(gpu, {"GpuFabricInfo": info})
    page = node.read()
    for gpu, (info, state, health) in zip(node.addresses, cases, strict=True):
        assert ones(page.by("state", "gpu_fabric_state", gpu=gpu)) == state, info
        assert ones(page.by("state", "gpu_fabric_health", gpu=gpu)) == health, info


def test_mig_instances_follow_a_new_slicing_and_the_parent_gives_no_false_zero(h100):
    gpu = h100.addresses[1]
    h100.slice(gpu, {0: (2, "1c.3g.40gb", 40448, 100), 1: (2, "2c.3g.40gb", 40448, 100), 4: (9, "1g.10gb", 9984, 15)})
    daemon = h100.serve()
    page = daemon.scrape()
    assert set(page.by(("partition", "profile"), "gpu_partition_info", gpu=gpu)) == {("2", "3g.40gb"), ("9", "1g.10gb")}
    assert page.by("partition", "gpu_partition_memory_total_bytes") == {"2": 40448 * MIB, "9": 9984 * MIB}
    assert page.by("partition", "gpu_partition_memory_used_bytes") == {"2": 100 * MIB, "9": 15 * MIB}
    assert page.value("gpu_utilization_ratio", gpu=gpu, engine="compute") is None
    h100.slice(gpu, {0: (3, "2g.20gb", 20096, 0)})
    assert daemon.scrape().by("partition", "gpu_partition_memory_total_bytes") == {"3": 20096 * MIB}


def test_gpm_activity_needs_two_readings_and_is_rebuilt_after_a_failure(make_node):
    node = make_node(NvidiaNode, count=1)
    (gpu,) = node.addresses
    assert node.read().find("gpu_activity_ratio") == []
    daemon = node.serve()
    page = daemon.scrape_until(lambda page: page.find("gpu_activity_ratio"))
    expected = {"graphics": 0.99, "sm": 0.915, "sm_occupancy": 0.25, "tensor": 0.625, "dram": 0.375}
    assert page.by("unit", "gpu_activity_ratio") == expected
    assert page.value("gpu_pcie_transmit_bytes_per_second") == 100 * MIB
    assert page.value("gpu_pcie_receive_bytes_per_second") == 3000 * MIB

    node.set(gpu, {"GpmSupport": "!999"})
    page = daemon.scrape_until(lambda page: page.value("gpu_missing_info", part="activity", reason="error"))
    assert page.find("gpu_activity_ratio") == []
    assert page.value("gpu_utilization_ratio", engine="compute") == 1
    node.set(gpu, {"GpmSupport": 1})
    daemon.scrape_until(lambda page: page.value("gpu_activity_ratio", unit="sm") == 0.915)


def test_junk_and_denied_values_are_left_out_with_the_reason_and_asked_for_again(make_node):
    node = make_node(NvidiaNode, count=1)
    (gpu,) = node.addresses
    healthy = dict(node.gpus[gpu])
    node.set(
        gpu,
        {"PowerUsage": 2**32 - 1, "UtilizationRates": (65535, 45), "MemoryInfo": "!4", "MaxClockInfo/1": "!999"}
        | {"TotalEnergyConsumption": 2**64 - 1, "UUID": b"GPU-\xff\xfe", "Serial": 'a"b\\c\x1b[31m'}
        | ecc("corrected", "dram", "!999"),
    )
    daemon = node.serve()
    page = daemon.scrape()
    missing = {key for key in page.by(("part", "reason"), "gpu_missing_info") if key[1] != "unsupported"}
    assert missing == {
        *((part, "garbage") for part in ("power", "utilization", "energy", "identity")),
        ("memory", "no_permission"),
        ("clock_max", "error"),
        ("ecc", "error"),
    }
    assert not {"gpu_power_watts", "gpu_memory_used_bytes", "ecc_errors_total"} & page.families_of(gpu)
    assert page.value("gpu_info", uuid="", serial='a"b\\c[31m') == 1
    assert page.value("check_status", check="gpu_readable") == 1
    node.set(gpu, healthy)
    page = daemon.scrape()
    assert page.value("gpu_clock_max_hertz", clock="sm") == 1.98e9
    assert page.value("gpu_info", uuid=healthy["UUID"]) == 1


def test_gpus_are_found_through_the_library_where_there_is_no_bus(h100):
    shutil.rmtree(h100.sysfs)
    page = h100.read()
    assert page.by("gpu", "gpu_up") == dict.fromkeys(h100.addresses, 1)
    assert set(page.by(("source", "target"), "source_up").values()) == {1}


def test_only_gpus_that_are_this_hosts_to_read_are_expected(h100):
    others = {
        "0000:01:00.0": ("0x10de", "0x030200", "vfio-pci"),
        "0000:02:00.0": ("0x10de", "0x068000", "nvidia-nvswitch"),
        "0000:18:00.1": ("0x10de", "0x040300", "snd_hda_intel"),
        "0000:03:00.0": ("0x1a03", "0x030000", "ast"),
        "0000:04:00.0": ("0x1002", "0x060400", "pcieport"),
        "0000:06:00.0": ("0x1002", "0x030000", "radeon", "0x515e"),
        "0000:07:00.0": ("0x10de", "0x030000", "nouveau"),
    }
    for address, device in others.items():
        pci_device(h100.sysfs, address, *device)
    page = h100.read()
    assert (page.value("gpus_expected"), page.value("gpus_usable")) == (9, 8)
    assert page.value("gpu_failure_info", gpu="0000:07:00.0", reason="not_found") == 1
    assert h100.read(sampling={"ignore_gpus": ["07:00.0"]}).value("gpus_expected") == 8
    assert h100.read(nvidia={"enabled": False}).value("gpus_expected") == 0


def test_text_that_is_not_utf8_is_cleaned_and_is_no_warning(make_node):
    node = make_node(NvidiaNode, count=1)
    node.system["driver"] = b"590.48.01\xff"
    node.set(node.addresses[0], {"Name": b"NVIDIA H100\xf8", "Serial": b"\xfe1650"})
    page = node.read()
    assert page.value("gpu_info", model="NVIDIA H100", serial="1650", driver_version="590.48.01") == 1
    assert page.value("check_status", check="gpu_readable") == 0


def test_a_call_that_needs_root_is_a_stated_blind_spot_and_no_warning(make_node):
    node = make_node(NvidiaNode, count=1)
    node.set(node.addresses[0], {"SramEccErrorStatus": "!4", "ValidateInforom": "!4"})
    verdict = doctor(node)
    assert verdict.check("gpu_readable")["status"] == "ok"
    assert "SRAM" in verdict.check("blind_spot", "sram_threshold")["message"]


def test_memory_that_is_denied_is_a_blind_spot_under_mig_and_a_warning_without_it(make_node):
    node = make_node(NvidiaNode, count=2)
    sliced, whole = node.addresses
    node.slice(sliced, {0: (1, "3g.40gb", 40192, 100)})
    for address in node.addresses:
        node.set(address, {"MemoryInfo": "!4"})
    verdict = doctor(node)
    assert verdict.check("gpu_readable", sliced)["status"] == "ok"
    assert verdict.check("gpu_readable", whole)["status"] == "warn"
    spot = verdict.check("blind_spot", "mig_memory")
    assert spot["message"].endswith(f"under MIG cannot be seen on {sliced}")
    assert "NVIDIA_MIG_MONITOR_DEVICES=all" in spot["suggestion"]
