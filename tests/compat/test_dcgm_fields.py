"""dcgm-exporter's names, from the rig's library through the NVIDIA source and the collector."""

import re
import time
from collections import Counter

import pynvml
import pytest
from msgspec.structs import replace

from exporter.compat import dcgm
from exporter.compat.feature import DcgmCollector
from exporter.config.schema import Compat, Nvidia
from exporter.gpus.collector import LoadCollector, ThermalCollector
from exporter.gpus.counter_filter import CounterFilter
from exporter.gpus.nvidia.gpm import SHORTEST_INTERVAL_SECONDS
from exporter.health.state import EventCount, Health
from exporter.health.state_file import EMPTY
from tests.rigs.nvidia.profiles import MIB, PROFILES, UINT, ecc, field

DCGM = Compat(dcgm=True)
SM = f"gpm/{pynvml.NVML_GPM_METRIC_SM_UTIL}"


def samples(collector, report):
    return [sample for metric in collector(report).collect() for sample in metric.samples]


def values(report, instance=""):
    """By name, without `DCGM_FI_` and `DEV_`."""
    return {
        it.name.removeprefix("DCGM_FI_").removeprefix("DEV_"): it.value
        for it in samples(DcgmCollector, report)
        if it.labels["GPU_I_ID"] == instance
    }


def second_report(card):
    """The first that has GPM's figures, and rates over ten seconds."""
    card.read()
    return later_report(card)


def later_report(card):
    time.sleep(SHORTEST_INTERVAL_SECONDS)
    card.source.advance(10)
    return card.report()


def among(found, expected):
    return {name: found.get(name) for name in expected}


def test_an_h100_gives_each_value_in_dcgms_unit(make_card):
    card = make_card(compat=DCGM)
    policies = {"POWER": "POWER", "THERMAL": "THERMAL", "SYNC_BOOST": "SYNC_BOOST", "BOARD_LIMIT": "BOARD_LIMIT"}
    policies |= {"LOW_UTIL": "LOW_UTILIZATION", "RELIABILITY": "RELIABILITY"}
    expected = {}
    for nanoseconds, (name, policy) in enumerate(policies.items(), 123_456_789_012):
        card.set(field(f"PERF_POLICY_{policy}", nanoseconds))
        expected[f"{name}_VIOLATION"] = nanoseconds
    card.set(
        ecc("corrected", "dram", 1)
        | ecc("corrected", "sram", 2)
        | ecc("uncorrected", "sram", 4)
        | ecc("corrected", "dram", 10, lifetime=True)
        | ecc("uncorrected", "dram", 20, lifetime=True)
        | ecc("uncorrected", "sram", 30, lifetime=True)
        | field("POWER_REQUESTED_LIMIT", 650_000, UINT)
        | field("POWER_DEFAULT_LIMIT", 690_000, UINT)
        | {"EnforcedPowerLimit": 600_000, "CurrentClocksEventReasons": 0x644, "PerformanceState": 2}
        | {"RemappedRows": (0, 0, 1, 0), "CurrPcieLinkGeneration": 3, "CurrPcieLinkWidth": 8}
        | {f"gpm/{getattr(pynvml, f'NVML_GPM_METRIC_FP{bits}_UTIL')}": bits for bits in (16, 32, 64)}
    )
    expected |= {
        "ECC_SBE_VOL_TOTAL": 3, "ECC_DBE_VOL_TOTAL": 4, "ECC_SBE_AGG_TOTAL": 10, "ECC_DBE_AGG_TOTAL": 50,
        "POWER_MGMT_LIMIT": 650, "ENFORCED_POWER_LIMIT": 600, "POWER_MGMT_LIMIT_MIN": 200,
        "POWER_MGMT_LIMIT_MAX": 700, "POWER_MGMT_LIMIT_DEF": 690,
        "CLOCKS_EVENT_REASONS": 0x644, "CLOCK_THROTTLE_REASONS": 0x644, "PSTATE": 2,
        "VIDEO_CLOCK": 1755, "MAX_SM_CLOCK": 1980, "MAX_MEM_CLOCK": 2619, "GPU_TEMP_LIMIT": 26,
        "ROW_REMAP_PENDING": 1, "ECC_CURRENT": 1, "MIG_MODE": 0, "PERSISTENCE_MODE": 1,
        "PCIE_LINK_GEN": 3, "PCIE_LINK_WIDTH": 8, "PCIE_MAX_LINK_GEN": 5, "PCIE_MAX_LINK_WIDTH": 16,
        "PROF_PIPE_FP16_ACTIVE": 0.16, "PROF_PIPE_FP32_ACTIVE": 0.32, "PROF_PIPE_FP64_ACTIVE": 0.64,
        "PROF_GR_ENGINE_ACTIVE": 0.99, "PROF_SM_OCCUPANCY": 0.25,
        "PROF_NVLINK_TX_BYTES": 200 * MIB, "PROF_NVLINK_RX_BYTES": 5000 * MIB,
    }  # fmt: skip
    report = second_report(card)
    assert among(values(report), expected) == expected
    # Thermal time as a whole would overlap its software and hardware parts.
    reasons = {it.labels.get("reason") for it in samples(ThermalCollector, report)}
    assert reasons & {"software_thermal", "thermal", "low_utilization"} == {"software_thermal"}


def test_the_types_are_those_of_dcgm_exporters_own_list():
    counters = "ENERGY|REPLAY_COUNTER|VIOLATION|ECC_.BE|RETIRED|REMAPPED_ROWS|ERROR_COUNT|ERRORS_TOTAL"
    for family in dcgm.FAMILIES:
        assert family.type == ("counter" if re.search(counters, family.name) else "gauge"), family.name


def test_cards_that_have_a_fan_retire_pages_or_have_absolute_limits(make_card):
    card = make_card("T4", compat=DCGM)
    card.set(field("RETIRED_SBE", 3, UINT) | field("RETIRED_DBE", 2, UINT) | field("RETIRED_PENDING", 1, UINT))
    card.set({"FanSpeed": 37, "TemperatureThreshold/0": 96, "TemperatureThreshold/3": 85, "PerformanceState": 32})
    card.set({"PowerManagementLimit": 60_000})
    expected = {"RETIRED_SBE": 3, "RETIRED_DBE": 2, "RETIRED_PENDING": 1, "FAN_SPEED": 37, "POWER_MGMT_LIMIT": 60}
    expected |= {"SHUTDOWN_TEMP": 96, "SLOWDOWN_TEMP": 93, "GPU_MAX_OP_TEMP": 85, "PSTATE": None}
    assert among(values(card.report()), expected) == expected


# Which of the rig's cards have the fields whose names hold these words.
HAVE = {
    "NVLINK_BANDWIDTH": "H100 H200 B200 GB200 GB300 A100 V100",
    "NVLINK_RECOVERY": "H100 H200 A100 V100",
    "NVLINK_CRC_DATA": "H100 H200 A100",
    "PROF_": "H100 H200 B200 GB200 GB300",
    "ECC_": "H100 H200 B200 GB200 GB300 A100 V100 L40S T4 A10G",
    "RETIRED": "T4",
    "REMAP": "H100 H200 B200 GB200 GB300 A100 L40S A10G",
    "FAN": "RTX4080",
    "LOW_UTIL": "H100 H200",
    "POWER_MGMT_LIMIT": "H100 H200 B200 GB200 GB300 A100 V100 L40S T4 A10G RTX4080",
    "FB_": "H100 H200 B200 GB200 GB300 A100 V100 L40S T4 A10G RTX4080",
}


@pytest.mark.parametrize("model", PROFILES)
def test_nothing_is_invented_for_a_card_that_lacks_it(make_card, model):
    report = second_report(make_card(model, compat=DCGM))
    names = " ".join(values(report))
    assert {word for word in HAVE if word in names} == {word for word, have in HAVE.items() if model in have.split()}
    assert {gap.reason for gap in report.snapshot.gpus[0].reading.gaps.values()} <= {"unsupported"}


def test_the_names_cost_one_call_and_only_when_they_are_on(make_card):
    calls = {}
    for is_on in (False, True):
        card = make_card(compat=Compat(dcgm=is_on), nvidia=Nvidia(gpm=False))
        assert bool(values(card.report())) == is_on
        calls[is_on] = Counter(card.calls_of_a_reading())
    assert calls[True] - calls[False] == {"nvmlDeviceGetPerformanceState": 1}


def link_errors(card):
    found = values(card.report())
    return [found.get(f"NVLINK_{it}_ERROR_COUNT_TOTAL") for it in ("REPLAY", "RECOVERY", "CRC_FLIT", "CRC_DATA")]


def test_nvlink_errors_are_summed_where_the_drivers_totals_stay_zero(make_card):
    card = make_card(compat=DCGM)
    for link, count in ((0, 1), (17, 2)):
        for error, scale in (("REPLAY", 1), ("RECOVERY", 10), ("CRC", 100)):
            card.set(field(f"NVLINK_ERROR_DL_{error}", count * scale, scope=link))
    assert link_errors(card) == [3, 30, 300, 0]
    card.set(field("NVLINK_ERROR_DL_REPLAY", "!999", scope=17))
    assert link_errors(card) == [None] * 4


def test_nvlink_errors_are_the_drivers_totals_where_those_count(make_card):
    card = make_card("A100", compat=DCGM)
    card.set(field("NVLINK_ERROR_DL_CRC", 7) | field("NVLINK_CRC_DATA_ERROR_COUNT_TOTAL", 7))
    card.set(field("NVLINK_REPLAY_ERROR_COUNT_TOTAL", 5) | field("NVLINK_RECOVERY_ERROR_COUNT_TOTAL", 6))
    assert link_errors(card) == [5, 6, 0, 7]


def test_nvlink_bandwidth_is_a_rate_of_every_link_or_is_left_out(make_card):
    card = make_card("A100", compat=DCGM)

    def bandwidth(keys):
        card.set(keys)
        card.source.advance(10)
        found = values(card.report())
        return found.get("NVLINK_BANDWIDTH_TOTAL"), found.get("NVLINK_BANDWIDTH_L0")

    assert bandwidth({}) == (None, None)
    kibibytes = field("NVLINK_THROUGHPUT_DATA_RX", 1000 + 30_000) | field("NVLINK_THROUGHPUT_DATA_TX", 2000 + 20_000)
    assert bandwidth(kibibytes | field("NVLINK_THROUGHPUT_DATA_TX", 2005 + 70_000, scope=5)) == (12, 5)
    assert bandwidth({}) == (0, 0)
    # A reset, junk, and a link that does not answer in this reading or in the one before.
    for value in (1, 1 << 60, "!999", "!999", 1):
        assert bandwidth(field("NVLINK_THROUGHPUT_DATA_TX", value, scope=5)) == (None, None)
    assert bandwidth({}) == (0, 0)


def test_an_ecc_total_does_not_fall_while_one_block_is_in_doubt(make_card):
    card, counters = make_card(compat=DCGM), CounterFilter()
    totals = []
    for in_dram in (9, 0, 9):
        card.set(ecc("corrected", "dram", in_dram) | ecc("corrected", "sram", 1))
        totals.append(values(card.report(reading=counters.apply(card.read(), 0))).get("ECC_SBE_VOL_TOTAL"))
    assert totals == [10, None, 10]


def test_xids_are_counted_by_code(make_card):
    card = make_card(compat=DCGM)
    tallies = (
        EventCount(card.address, "48", 2, 20),
        EventCount(card.address, "13", 5, 10),
        EventCount(card.address, "reset", 1, 30),
    )
    report = card.report(Health(replace(EMPTY, event_counts=tallies)))
    counts = {it.labels["xid"]: it.value for it in samples(DcgmCollector, report) if it.name.startswith("DCGM_EXP")}
    assert (counts, values(report)["XID_ERRORS"]) == ({"48": 2, "13": 5}, 48)


def slice_with_activity(card, *instances):
    """Each is a GPU instance's id, its profile and its keys."""
    card.node.slice(card.address, {slot: (id_, profile, 9984, 0) for slot, (id_, profile, _) in enumerate(instances)})
    for slot, (*_, keys) in enumerate(instances):
        card.node.slices[card.address][slot] |= keys
    card.node.write()


def instance_activity(report):
    found = (it for it in samples(LoadCollector, report) if it.name == "gpunode_gpu_partition_activity_ratio")
    return {(it.labels["partition"], it.labels["unit"]): it.value for it in found}


def test_each_mig_instance_has_its_own_activity(make_card):
    card = make_card(compat=DCGM)
    slice_with_activity(card, (2, "1c.3g.40gb", {SM: 80}), (2, "2c.3g.40gb", {}), (9, "1g.10gb", {SM: 5}))
    assert instance_activity(card.report()) == {}
    report = later_report(card)
    assert instance_activity(report) == {("2", "sm"): 0.8, ("9", "sm"): 0.05}
    assert [values(report, instance)["PROF_SM_ACTIVE"] for instance in ("2", "9", "")] == [0.8, 0.05, 0.915]
    assert "FB_USED" not in values(report)
    time.sleep(SHORTEST_INTERVAL_SECONDS)
    assert card.calls_of_a_reading().count("nvmlGpmMigSampleGet") == 2


def test_a_mig_instance_that_is_new_or_fails_costs_only_its_own_activity(make_card):
    card = make_card()
    kept = (2, "3g.40gb", {SM: 80})
    slice_with_activity(card, kept, (9, "1g.10gb", {SM: 5}))
    card.read()
    slice_with_activity(card, kept, (9, "1g.20gb", {SM: 50}))
    assert instance_activity(later_report(card)) == {("2", "sm"): 0.8}
    slice_with_activity(card, kept, (9, "1g.20gb", {SM: 50, "GpmSample": "!4"}))
    report = later_report(card)
    assert instance_activity(report) == {("2", "sm"): 0.8}
    assert report.snapshot.gpus[0].reading.gaps["partition_activity"].reason == "no_permission"
    slice_with_activity(card, kept, (9, "1g.20gb", {SM: 50}))
    assert instance_activity(second_report(card)) == {("2", "sm"): 0.8, ("9", "sm"): 0.5}


def test_the_instances_of_a_card_with_no_gpm_are_not_sampled(make_card):
    card = make_card("A100")
    slice_with_activity(card, (3, "2g.20gb", {}))
    assert [name for name in card.calls_of_a_reading() if "Gpm" in name] == ["nvmlGpmQueryDeviceSupport"]
