"""GB200 and GB300: the NVLink domain, the worst link's bit error rate, and C2C errors."""

import pytest

from exporter.base.records import Failure
from exporter.gpus.inventory import KnownGpu
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import C2C_ERRORS, PROFILES, RACK_UUID, field, nvlink_domain
from tests.rigs.nvidia.source_process import cards

DOMAIN = f"{RACK_UUID}.32766"
NO_DOMAIN = nvlink_domain("0" * 32, 7)


@pytest.fixture(scope="module")
def make_card(tmp_path_factory):
    with cards(tmp_path_factory.mktemp("source")) as make:
        yield lambda model="GB200": make(tmp_path_factory.mktemp("node"), model)


def rate(value, port):
    return field("NVLINK_COUNT_EFFECTIVE_BER", value, scope=port)


def batches_of_a_reading(card):
    return card.calls_of_a_reading().count("nvmlDeviceGetFieldValues")


def test_a_healthy_tray_serves_its_identity_and_zero_errors(make_node):
    node = make_node(NvidiaNode, model="GB300", count=4)
    page = node.read()
    labels = page.labels("gpu_info", gpu=node.addresses[0])
    assert labels["nvlink_domain"] == DOMAIN
    assert labels["vbios_version"] == PROFILES["GB300"].keys["VbiosVersion"]
    assert labels["part_number"] == PROFILES["GB300"].keys["BoardPartNumber"]
    assert page.by("gpu", "gpu_worst_link_bit_error_ratio") == dict.fromkeys(node.addresses, 0)
    assert page.by("error", "gpu_c2c_errors_total", gpu=node.addresses[0]) == dict.fromkeys(C2C_ERRORS, 0)
    assert page.findings() == {}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, DOMAIN),
        ({"GpuFabricInfo": (3, 0, 0, 2, 0xAA)}, DOMAIN),
        (nvlink_domain("00000000-0000-0000-0000-000000000001", 0), "00000000-0000-0000-0000-000000000001.0"),
        (NO_DOMAIN, ""),
        ({"GpuFabricInfo": (2, 0, 0, 3)}, ""),
    ],
)
def test_the_domain_is_the_uuid_and_clique_of_a_gpu_that_has_joined(make_card, keys, expected):
    card = make_card()
    card.set(keys)
    assert card.read().identity.nvlink_domain == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"GpuFabricInfo": (3, 0, 2, 3)}, DOMAIN),
        ({"GpuFabricInfo": (3, 999, 0, 3)}, DOMAIN),
        ({"GpuFabricInfo": (2, 0, 0, 3)}, DOMAIN),
        ({"GpuFabricInfo": "!999"}, DOMAIN),
        ({}, ""),
        (nvlink_domain(RACK_UUID, 2), f"{RACK_UUID}.2"),
    ],
)
def test_the_domain_is_kept_until_a_working_fabric_names_another(make_card, keys, expected):
    card, known = make_card(), KnownGpu("nvidia")
    known.record(card.address, "nvml", card.read(), 0)
    assert known.record_failure(card.address, Failure("lost")).identity.nvlink_domain == DOMAIN
    card.set(NO_DOMAIN | keys)
    status = known.record(card.address, "nvml", card.read(), 15)
    assert status.identity.nvlink_domain == expected
    assert status.reading.identity.nvlink_domain == expected


@pytest.mark.parametrize(
    ("keys", "expected", "gap"),
    [
        (rate(3 << 8 | 9, 17) | rate(15 << 8 | 12, 2), 3e-9, None),
        (rate(15 << 8 | 12, 2), 15e-12, None),
        (rate(1 << 8 | 3, 4) | field("NVLINK_GET_STATE", 0, scope=4), 0, None),
        (rate("!999", 5), None, "error"),
        (rate(2**64 - 1, 5), None, "garbage"),
        (rate(9 << 8, 5), None, "garbage"),
    ],
)
def test_the_bit_error_rate_is_that_of_the_worst_link_that_is_up(make_card, keys, expected, gap):
    card = make_card()
    card.set(keys)
    reading = card.read()
    assert reading.worst_link_bit_error_ratio == expected
    assert getattr(reading.gaps.get("link_bit_errors"), "reason", None) == gap


def test_c2c_errors_are_summed_over_the_links_and_read_again_after_a_failure(make_card):
    card = make_card()
    card.set(field("C2C_LINK_ERROR_REPLAY", "!999"))
    assert card.read().c2c_errors_total == {}
    card.set(field("C2C_LINK_ERROR_REPLAY", 3) | field("C2C_LINK_ERROR_REPLAY", 4, scope=4))
    card.set(field("C2C_LINK_ERROR_INTR", 1, scope=2))
    assert card.read().c2c_errors_total == {"crc": 1, "replay": 7, "back_to_back_replay": 0}


def test_a_failure_of_their_batch_costs_nothing_else(make_card):
    card = make_card()
    healthy = card.read()
    card.set({"field_that_fails_its_batch": 220})
    reading = card.read()
    assert reading.links == healthy.links
    assert reading.gaps.keys() - healthy.gaps.keys() == {"link_bit_errors", "c2c_errors"}


def test_they_take_one_batch_and_none_once_the_driver_has_said_that_it_lacks_them(make_card):
    card = make_card()
    card.read()
    with_both = batches_of_a_reading(card)
    card.set(field("C2C_LINK_ERROR_INTR", "!3"))
    for port in range(18):
        card.set(rate("!3", port))
    card.read()
    assert batches_of_a_reading(card) == with_both - 1
    reading = card.read()
    assert reading.worst_link_bit_error_ratio is None
    assert reading.gaps["link_bit_errors"].reason == "unsupported"
    assert reading.c2c_errors_total == {}
