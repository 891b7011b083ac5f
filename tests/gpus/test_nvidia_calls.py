"""A reading makes few calls, and what it batches or keeps is as true as what it asks for each time."""

from collections import Counter

import pynvml
import pytest

from exporter.config.schema import Nvidia
from tests.rigs.nvidia.profiles import MIB, PROFILES, ecc, field
from tests.rigs.nvidia.source_process import cards

FLAGS = {
    "SramEccErrorStatus": (1, lambda reading: reading.sram_threshold_exceeded),
    "UnrepairableMemoryFlag": (1, lambda reading: reading.memory_unrepairable),
    "RepairStatus": ((1, 0), lambda reading: reading.repair_pending.get("channel")),
}
# Each is a key of the rig with its new answer, and what the reading says once that has been seen.
KEPT = [
    *(({key: value}, read, True) for key, (value, read) in FLAGS.items()),
    ({"PersistenceMode": 0}, lambda reading: reading.persistence_mode, False),
    ({"FanSpeed": 40}, lambda reading: reading.fan_speed_ratio, 0.4),
    ({"TemperatureThreshold/1": 89}, lambda reading: reading.temperature_limit_celsius.get(("core", "slowdown")), 89),
    ({"GraphicsRunningProcesses": (7, MIB)}, lambda reading: [process.pid for process in reading.processes], [7]),
    ({"MPSComputeRunningProcesses": (8, MIB)}, lambda reading: [process.pid for process in reading.processes], [8]),
]
CHANGES = {
    "a minute": lambda card: card.source.advance(60),
    "a reset": lambda card: card.node.reset(card.address),
    "an Xid": lambda card: card.node.xid_event(card.address, 64),
    "MIG": lambda card: card.node.slice(card.address, {}),
    "a reload or a kernel line": lambda card: card.source.forget_answers(),
}


@pytest.fixture(scope="module")
def make_card(tmp_path_factory):
    with cards(tmp_path_factory.mktemp("source")) as make:
        yield lambda model="H100": make(tmp_path_factory.mktemp("node"), model, nvidia=Nvidia(gpm=False))


def settled(card):
    """Returns the second reading, from which on every kind of answer is kept."""
    card.read()
    return card.read()


def test_a_steady_h100_takes_18_calls_beside_gpms_and_15_more_in_a_minute(make_card):
    card = make_card()
    card.set({"ComputeRunningProcesses": (7, MIB)})
    settled(card)
    readings = []
    for _ in range(4):
        card.source.advance(15)
        readings.append(Counter(card.calls_of_a_reading()))
    assert [calls.total() for calls in readings] == [18, 18, 18, 33]
    assert {name: count for name, count in readings[0].items() if count > 1} == {"nvmlDeviceGetClockInfo": 4}


@pytest.mark.parametrize("has_fields", [True, False])
@pytest.mark.parametrize("model", PROFILES)
def test_a_batched_value_is_the_getters_with_or_without_its_field(make_card, model, has_fields):
    card = make_card(model)
    card.node.has_fields_like_getters = has_fields
    card.node.write()
    settled(card)
    gpu = card.node.gpus[card.address]
    moved = {
        "PowerUsage": 41_500,
        "EnforcedPowerLimit": 65_000,
        "TotalEnergyConsumption": 123_457_250,
        "EccMode": (1, 0),
        "RemappedRows": (3, 2, 1, 0),
        "TotalEccErrors/0/0": 4,
        **ecc("corrected", "sram", 4),
        **ecc("uncorrected", "dram", 5, lifetime=True),
    }
    card.set({key: value for key, value in moved.items() if key in gpu})
    reading = card.read()
    assert (reading.power_watts, reading.energy_joules_total) == (41.5, 123_457.25)
    assert reading.power_limit_watts == (65 if "EnforcedPowerLimit" in gpu else None)
    assert reading.ecc_enabled == ({"current": True, "pending": False} if "EccMode" in gpu else {})
    if "RemappedRows" in gpu:
        assert reading.remapped_rows == {"corrected": 3, "uncorrected": 2}
        assert (reading.repair_pending["row_remap"], reading.row_remap_failed) == (True, False)
    if "EccMode" in gpu:
        assert reading.ecc_errors_total["all" if model == "V100" else "sram", "corrected"] == 4
        assert reading.ecc_lifetime_errors_total.get(("dram", "uncorrected")) == (None if model == "V100" else 5)
    assert ("nvmlDeviceGetPowerUsage" in card.calls_of_a_reading()) is not has_fields


def test_a_field_that_fails_gives_way_to_its_getter(make_card):
    card = make_card()
    card.set(field("POWER_AVERAGE", "!999") | field("REMAPPED_PENDING", "!4") | field("ECC_DBE_VOL_TOTAL", "!2"))
    card.read()
    card.set({"RemappedRows": (0, 1, 1, 0)} | ecc("uncorrected", "sram", 1))
    reading = card.read()
    assert (reading.power_watts, reading.repair_pending["row_remap"]) == (631.95, True)
    assert reading.ecc_errors_total["sram", "uncorrected"] == 1


def test_ecc_totals_that_have_left_out_an_error_are_not_trusted_to_show_the_next(make_card):
    card = make_card()
    card.set(field("ECC_SBE_VOL_TOTAL", 0) | ecc("corrected", "sram", 1))
    settled(card)
    card.set(ecc("corrected", "sram", 2))
    assert card.read().ecc_errors_total["sram", "corrected"] == 2


def test_an_error_that_the_ecc_totals_leave_out_shows_within_a_minute(make_card):
    card = make_card()
    settled(card)
    totals = field("ECC_DBE_VOL_TOTAL", 0) | field("ECC_DBE_AGG_TOTAL", 0)
    card.set(ecc("uncorrected", "sram", 1) | ecc("uncorrected", "sram", 1, lifetime=True) | totals)
    card.source.advance(60)
    reading = card.read()
    assert reading.ecc_errors_total["sram", "uncorrected"] == 1
    assert reading.ecc_lifetime_errors_total["sram", "uncorrected"] == 1


@pytest.mark.parametrize("odd", [89, "!3"], ids=["a number", "unsupported"])
def test_an_odd_setting_lasts_a_minute_at_most(make_card, odd):
    card = make_card()
    card.set({"TemperatureThreshold/1": odd})
    assert card.read().temperature_limit_celsius.get(("core", "slowdown")) != 92
    card.set({"TemperatureThreshold/1": 92})
    card.source.advance(60)
    assert card.read().temperature_limit_celsius["core", "slowdown"] == 92


def test_one_odd_answer_is_not_kept_for_ever(make_card):
    card = make_card()
    # The first answer of all, and then one that follows usual ones.
    for _ in range(2):
        card.set({"MaxPcieLinkWidth": 8})
        card.source.forget_answers()
        assert card.read().pcie_max_width_lanes == 8
        card.set({"MaxPcieLinkWidth": 16})
        assert card.read().pcie_max_width_lanes == 16
        card.read()


def test_one_odd_answer_that_is_kept_neither_opens_nor_clears_a_finding(h100):
    gpu, daemon = h100.addresses[0], h100.serve()

    def findings_after_one_reading_of(odd, usual):
        h100.set(gpu, {"RepairStatus": odd})
        daemon.reload()
        assert daemon.scrape().value("gpu_repair_pending", gpu=gpu, repair="channel") == odd[0]
        h100.set(gpu, {"RepairStatus": usual})
        return [len(daemon.scrape().findings()) for _ in range(3)]

    assert findings_after_one_reading_of(odd=(1, 0), usual=(0, 0)) == [0, 0, 0]
    h100.set(gpu, {"RepairStatus": (1, 0)})
    daemon.reload()
    daemon.scrape_until(lambda page: page.findings())
    assert findings_after_one_reading_of(odd=(0, 0), usual=(1, 0)) == [1, 1, 1]


def test_link_fields_that_fail_their_batch_leave_the_gpus_own(make_card):
    card = make_card()
    card.read()
    card.set({"field_that_fails_its_batch": pynvml.NVML_FI_DEV_NVLINK_GET_STATE})
    card.read()
    assert [card.read().recovery_action for _ in range(2)] == ["none", "none"]


def test_blackwells_link_counters_have_a_batch_of_their_own(make_card):
    card = make_card("B200")
    card.read()
    # The GPU's own fields, the links' counters, and their bit error rates.
    assert card.calls_of_a_reading().count("nvmlDeviceGetFieldValues") == 3


@pytest.mark.parametrize("change", CHANGES)
def test_what_is_kept_is_asked_for_again_after(make_card, change):
    for keys, read, expected in KEPT:
        card = make_card()
        before = read(settled(card))
        card.set(keys)
        assert read(card.read()) == before != expected, keys
        CHANGES[change](card)
        assert read(card.read()) == expected, keys


@pytest.mark.parametrize("key", FLAGS)
def test_a_memory_flag_is_read_with_a_new_ecc_error_and_again_after_a_failure(make_card, key):
    card, (value, read) = make_card(), FLAGS[key]
    assert read(settled(card)) is False
    card.set({key: "!999"} | ecc("uncorrected", "sram", 1))
    assert read(card.read()) is None
    card.set({key: value})
    assert read(card.read()) is True


@pytest.mark.parametrize(
    "sign", [{"MemoryInfo": (81559 * MIB, 479 * MIB, 30_000 * MIB)}, {"ComputeRunningProcesses": (5, MIB)}]
)
def test_a_new_user_of_the_gpu_is_looked_for_in_every_list_and_then_followed(make_card, sign):
    card = make_card()
    settled(card)
    card.set(sign | {"GraphicsRunningProcesses": (7, MIB)})
    assert 7 in {process.pid for process in card.read().processes}
    card.set({"GraphicsRunningProcesses": ()})
    assert 7 not in {process.pid for process in card.read().processes}


def test_more_processes_than_usual_are_all_listed_and_unknown_memory_is_no_number(make_card):
    card = make_card()
    memory = dict.fromkeys(range(100, 115), MIB) | {115: 2**64 - 1}
    card.set({"ComputeRunningProcesses": tuple(number for pair in memory.items() for number in pair)})
    assert {process.pid: process.memory_bytes for process in card.read().processes} == memory | {115: None}
