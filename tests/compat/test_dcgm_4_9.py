"""dcgm-exporter 4.9's names. Expected values are the rig's inputs, in the units that 4.9 documents."""

import re
import subprocess
import sys

import pynvml
import pytest
from msgspec.structs import replace

from exporter.app.rendering import Renderer
from exporter.app.settings import load_config
from exporter.compat import dcgm
from exporter.compat.feature import DcgmCollector
from exporter.config import ConfigError
from exporter.config.schema import Compat
from exporter.health.state import EventCount, Health
from exporter.health.state_file import EMPTY
from tests.compat.test_dcgm_fields import SM, among, later_report, samples, second_report, slice_with_activity, values
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import BLACKWELL_ERRORS, MIB, UINT, ecc, field

NEW = Compat(dcgm_4_9=True)
BOTH = Compat(dcgm=True, dcgm_4_9=True)


def page_under(report, renderer=None, **sections):
    report.config = replace(report.config, **sections)
    return (renderer or Renderer([DcgmCollector])).render(report).decode()


def test_an_h100_gives_every_default_but_the_vgpu_licence(make_card):
    card = make_card(compat=NEW)
    card.set({"RemappedRows": (3, 2, 0, 1), "EncoderUtilization": (7, 167000), "DecoderUtilization": (57, 167000)})
    card.read()
    card.set(
        field("NVLINK_THROUGHPUT_DATA_RX", 1000 + 30_000) | field("NVLINK_THROUGHPUT_DATA_TX", 2017 + 500, scope=17)
    )
    expected = {
        "SM_CLOCK_HERTZ": 1980e6, "MEMORY_CLOCK_HERTZ": 2619e6, "GPU_TEMP_CELSIUS": 59, "MEMORY_TEMP_CELSIUS": 54,
        "BOARD_POWER_WATTS": 631.95, "GPU_ENERGY_JOULES_TOTAL": 123_456.789, "PCIE_REPLAY_TOTAL": 9,
        "GPU_UTIL_RATIO": 1, "MEMORY_UTIL_RATIO": 0.45, "ENC_UTIL_RATIO": 0.07, "DEC_UTIL_RATIO": 0.57, "XID_ERROR": 0,
        "FB_CAPACITY_BYTES": 81559 * MIB, "FB_USED_BYTES": 19818 * MIB, "FB_RESERVED_BYTES": 479 * MIB,
        "FB_FREE_BYTES": (81559 - 19818 - 479) * MIB, "NVLINK_THROUGHPUT_BYTES_PER_SECOND": 3050 * 1024,
        "ROW_REMAP_CORRECTABLE_TOTAL": 3, "ROW_REMAP_UNCORRECTABLE_TOTAL": 2, "ROW_REMAP_FAILED": 1,
        "PROF_GR_ENGINE_UTIL_RATIO": 0.99, "PROF_TENSOR_UTIL_RATIO": 0.625, "PROF_DRAM_UTIL_RATIO": 0.375,
        "PROF_PCIE_TX_BYTES": 100 * MIB, "PROF_PCIE_RX_BYTES": 3000 * MIB,
    }  # fmt: skip
    found = values(later_report(card))
    assert among(found, expected) == expected
    ports = [found[f"NVLINK_THROUGHPUT_L{port}_BYTES_PER_SECOND"] for port in range(18)]
    assert ports == [3000 * 1024, *[0] * 16, 50 * 1024]


def test_an_h100_gives_the_optional_names(make_card):
    card = make_card(compat=NEW)
    policies = {"POWER": "POWER", "THERMAL": "THERMAL", "SYNC_BOOST": "SYNC_BOOST", "LIMIT": "BOARD_LIMIT"}
    policies |= {"LOW_UTIL": "LOW_UTILIZATION", "RELIABILITY": "RELIABILITY"}
    expected = {}
    for seconds, (name, policy) in enumerate(policies.items(), 1):
        card.set(field(f"PERF_POLICY_{policy}", seconds * 10**9 + 500_000_000))
        expected[f"GPU_{name}_THROTTLE_SECONDS_TOTAL"] = seconds + 0.5
    card.set(ecc("corrected", "dram", 1) | ecc("uncorrected", "dram", 20, lifetime=True))
    card.set(field("POWER_REQUESTED_LIMIT", 650_000, UINT) | {"EnforcedPowerLimit": 600_000, "PerformanceState": 2})
    card.set({f"gpm/{getattr(pynvml, f'NVML_GPM_METRIC_FP{bits}_UTIL')}": bits for bits in (16, 32, 64)})
    expected |= {
        "VIDEO_CLOCK_HERTZ": 1755e6, "SM_MAX_CLOCK_HERTZ": 1980e6, "MEMORY_MAX_CLOCK_HERTZ": 2619e6,
        "VIDEO_MAX_CLOCK_HERTZ": 1545e6, "GPU_TEMP_MARGIN_CELSIUS": 26, "GPU_PSTATE": 2,
        "BOARD_POWER_LIMIT_REQUESTED_WATTS": 650, "BOARD_POWER_LIMIT_ENFORCED_WATTS": 600,
        "ECC_SBE_VOL_TOTAL": 1, "ECC_DBE_AGG_TOTAL": 20, "PCIE_LINK_GEN": 5, "PCIE_LINK_WIDTH": 16,
        "PROF_SM_UTIL_RATIO": 0.915, "PROF_SM_OCCUPANCY_RATIO": 0.25, "PROF_FP16_UTIL_RATIO": 0.16,
        "PROF_FP32_UTIL_RATIO": 0.32, "PROF_FP64_UTIL_RATIO": 0.64, "PROF_NVLINK_TX_BYTES": 200 * MIB,
        "FAN_SPEED_RATIO": None, "PAGE_RETIRED_PENDING": None, "GPU_UTIL": None,
    }  # fmt: skip
    assert among(values(second_report(card)), expected) == expected


def test_an_older_card_gives_its_own_values_and_no_zeros_for_the_rest(make_card):
    card = make_card("T4", compat=NEW)
    card.set(field("RETIRED_SBE", 3, UINT) | field("RETIRED_DBE", 2, UINT) | field("RETIRED_PENDING", 1, UINT))
    card.set({"FanSpeed": 37, "TemperatureThreshold/0": 96, "TemperatureThreshold/2": 95, "TemperatureThreshold/3": 85})
    expected = {
        "PAGE_RETIRED_SBE_TOTAL": 3, "PAGE_RETIRED_DBE_TOTAL": 2, "PAGE_RETIRED_PENDING": 1, "FAN_SPEED_RATIO": 0.37,
        "GPU_TEMP_SHUTDOWN_CELSIUS": 96, "GPU_TEMP_SLOWDOWN_CELSIUS": 93, "MEMORY_MAX_OP_TEMP_CELSIUS": 95,
        "GPU_MAX_OP_TEMP_CELSIUS": 85,
    }  # fmt: skip
    found = values(second_report(card))
    assert among(found, expected) == expected
    assert not re.search("PROF|NVLINK|FABRIC|REMAP", " ".join(found))


def link_errors(card):
    found = values(card.report())
    names = ("CRC_ERROR", "RECOVERY", "REPLAY", "RECOVERY_SUCCESSFUL", "RECOVERY_FAILED", "RECOVERY_EVENT")
    return [found.get(f"NVLINK_{name}_TOTAL") for name in names]


def test_hoppers_link_errors_are_the_sum_of_every_link_or_are_left_out(make_card):
    card = make_card(compat=NEW)
    for link, count in ((0, 1), (17, 2)):
        for error, scale in (("CRC", 1), ("RECOVERY", 10), ("REPLAY", 100)):
            card.set(field(f"NVLINK_ERROR_DL_{error}", count * scale, scope=link))
    assert link_errors(card) == [3, 30, 300, None, None, None]
    card.set(field("NVLINK_ERROR_DL_REPLAY", "!999", scope=17))
    assert link_errors(card) == [3, 30, None, None, None, None]


def test_blackwells_recoveries_have_names_of_their_own(make_card):
    card = make_card("B200", compat=NEW)
    for error, count, link in (("recovery", 4, 0), ("recovery", 1, 9), ("failed_recovery", 2, 17)):
        card.set(field(f"NVLINK_{BLACKWELL_ERRORS[error]}", count, scope=link))
    assert link_errors(card) == [None, None, None, 5, 2, 7]


def test_the_fabric_has_dcgms_numbers(make_card):
    card = make_card(compat=NEW)
    reading = card.read()
    states = ("not_started", "in_progress", "completed", "failed", None)
    found = [values(card.report(reading=replace(reading, fabric_state=state))) for state in states]
    assert [row.get("FABRIC_MANAGER_STATUS") for row in found] == [1, 2, 3, 4, None]
    healths = ("healthy", "unhealthy", "limited", None)
    found = [values(card.report(reading=replace(reading, fabric_health=health))) for health in healths]
    assert [row.get("FABRIC_HEALTH_SUMMARY") for row in found] == [1, 2, 3, None]


def test_the_names_that_end_in_total_are_counters_and_keep_their_names(make_card):
    for family in dcgm.FAMILIES_4_9:
        assert family.type == ("counter" if family.name.endswith("_TOTAL") else "gauge"), family.name
    page = page_under(make_card(compat=NEW).report())
    assert "# TYPE DCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL counter\nDCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL{" in page


@pytest.mark.parametrize(("code", "message"), [(0, "No Error"), (79, "fallen off the bus"), (999, "Xid 999")])
def test_the_last_xid_has_its_code_and_a_message(make_card, code, message):
    card = make_card(compat=NEW)
    counts = (EventCount(card.address, "13", 5, 10), EventCount(card.address, str(code), 1, 20)) if code else ()
    report = card.report(Health(replace(EMPTY, event_counts=counts)))
    (xid,) = (sample for sample in samples(DcgmCollector, report) if sample.name == "DCGM_FI_DEV_XID_ERROR")
    assert (xid.value, xid.labels["err_code"], xid.labels["err_msg"]) == (code, str(code), message)


def test_a_mig_instance_has_its_own_memory_and_activity(make_card):
    card = make_card(compat=NEW)
    slice_with_activity(card, (9, "1g.10gb", {SM: 5}))
    report = second_report(card)
    expected = {"FB_CAPACITY_BYTES": 9984 * MIB, "FB_USED_BYTES": 0, "PROF_SM_UTIL_RATIO": 0.05}
    assert among(values(report, "9"), expected) == expected
    assert "FB_USED_BYTES" not in values(report)


def test_with_both_keys_a_shared_name_has_one_series_with_the_older_labels(make_card):
    report = make_card(compat=BOTH).report()
    # One renderer, as in a daemon whose config is reloaded.
    renderer = Renderer([DcgmCollector])
    new, both, old = (page_under(report, renderer, compat=keys) for keys in (NEW, BOTH, Compat(dcgm=True)))

    def series(page, name):
        return re.findall(rf"^DCGM_FI_DEV_{name}{{.*", page, re.MULTILINE)

    assert set(old.splitlines()) < set(both.splitlines())
    assert series(both, "PCIE_LINK_GEN") == series(old, "PCIE_LINK_GEN")
    assert series(both, "GPU_UTIL_RATIO") == series(new, "GPU_UTIL_RATIO")
    (alone,) = series(new, "PCIE_LINK_GEN")
    assert 'DCGM_FI_SYSTEM_DRIVER_VERSION="590.48.01"' in alone
    assert set(re.findall(r'(\w+)="', alone)) == {
        "gpu", "UUID", "pci_bus_id", "device", "modelName", "hostname", "DCGM_FI_SYSTEM_DRIVER_VERSION",
        "GPU_I_ID", "GPU_I_PROFILE", "namespace", "pod", "container", "hpc_job",
    }  # fmt: skip


def test_the_new_names_can_be_disabled(make_card, tmp_path):
    put(tmp_path / "config.yaml", "web: {disabled_families: [DCGM_FI_DEV_FB_*_BYTES, DCGM_FI_DEV_GPU_UTIL_RATIO]}")
    page = page_under(make_card(compat=NEW).report(), web=load_config(tmp_path / "config.yaml").web)
    assert "DCGM_FI_DEV_MEMORY_UTIL_RATIO" in page
    assert not re.search("_FB_|GPU_UTIL_RATIO", page)


@pytest.mark.parametrize("prefix", ["9amd_", "amd-", "amd gpu"])
def test_a_prefix_that_cannot_begin_a_metric_name_is_refused(tmp_path, prefix):
    put(tmp_path / "config.yaml", f"compat: {{amd_prefix: {prefix}}}")
    with pytest.raises(ConfigError, match="the start of a metric name"):
        load_config(tmp_path / "config.yaml")


def test_a_reload_starts_the_readings_that_only_these_names_need(make_node):
    node = make_node(NvidiaNode, count=1)
    daemon = node.serve()
    assert "DCGM" not in daemon.scrape().text
    node.configure(compat={"dcgm_4_9": True})
    daemon.reload()
    page = daemon.scrape_until(lambda page: "DCGM_FI_DEV_GPU_PSTATE{" in page.text)
    assert "DCGM_FI_DEV_PSTATE{" not in page.text


def test_no_table_is_imported_while_the_keys_are_off():
    program = (
        "import sys; from exporter.app.rendering import families_under; from exporter.config.schema import Compat;"
        "families_under(Compat()); print(*(name for name in sys.modules if name.startswith('exporter.compat.')))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["exporter.compat.feature"]
