"""AMD's compute dies, partitions' utilisation and the XGMI total, against the rig's inputs."""

import struct

import pytest

from exporter.config import Config
from exporter.core.gpu import Gpu, Identity, Partition
from exporter.gpus.amd.dies import partition_utilization, read_dies
from exporter.gpus.amd.table import parse_table
from exporter.gpus.counter_filter import CounterFilter
from exporter.gpus.demo import AMD, DemoSource
from exporter.gpus.source import Parts
from tests.rigs.amd.node import AmdNode
from tests.rigs.amd.tables import table

BUSY = [10, 20, 30, 40, 50, 60, 0, 0]
MEGAHERTZ = [2100, 2101, 2102, 500, 2104, 2105, 130, 131]
MODES = [
    *((8, "SPX", 1), (8, "DPX", 2), (8, "QPX", 4), (8, "CPX", 8)),
    *((6, "SPX", 1), (6, "TPX", 3), (6, "CPX", 6)),
    *((4, "SPX", 1), (4, "DPX", 2), (4, "CPX", 4)),
]


def partitions_of(mode, count):
    return () if mode == "SPX" else tuple(Partition(number, f"{mode}/NPS1") for number in range(count))


def dies_of(version, visible=(), parts=None, **values):
    values = {"partitions": 1, "gfxclk": 2100} | values
    return read_dies(parts or Parts(), parse_table(table(version, values)), visible)


@pytest.mark.parametrize("unused", [None, 0])
@pytest.mark.parametrize("version", ["1.6", "1.7", "1.8", "1.9"])
def test_each_die_and_partition_in_every_mode(version, unused):
    for count, mode, partitions in MODES:
        values = {"dies": count, "partitions": partitions, "die_busy": BUSY[:count], "gfxclk": MEGAHERTZ[:count]}
        dies = dies_of(version, partitions_of(mode, partitions), unused=unused, **values)
        assert [die.utilization_ratio for die in dies] == [percent / 100 for percent in BUSY[:count]]
        assert [die.clock_hertz for die in dies] == [megahertz * 1e6 for megahertz in MEGAHERTZ[:count]]
        share = count // partitions
        means = {number: sum(BUSY[number * share :][:share]) / share / 100 for number in range(partitions)}
        assert partition_utilization(dies) == pytest.approx({} if mode == "SPX" else means)


@pytest.mark.parametrize(("version", "start", "size"), [("1.6", 312, 168), ("1.7", 344, 232), ("1.8", 344, 440)])
def test_the_rig_puts_the_records_where_the_kernel_does(version, start, size):
    data = table(version, {"partitions": 8, "die_busy": BUSY})
    assert [struct.unpack_from("<I", data, start + number * size)[0] for number in range(8)] == BUSY


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("1.5", {}),
        ("1.6", {}),
        ("1.7", {"any": 47}),
        ("1.8", {"power_cap": 17, "thermal": 27, "low_utilization": 37, "any": 47}),
        ("1.9", {"power_cap": 17, "thermal": 27, "low_utilization": 37, "any": 47}),
    ],
)
def test_each_table_gives_the_reasons_that_it_has(version, expected):
    firsts = {"die_ppt": 10, "die_thm": 20, "die_low_use": 30, "die_total": 40}
    ticks = {name: list(range(first, first + 8)) for name, first in firsts.items()}
    assert dies_of(version, partitions=4, **ticks)[7].throttle_ticks_total == expected


def test_a_table_1_6_that_ends_before_the_records_gives_the_clocks():
    early = struct.pack("<H", 312) + table("1.6", {"gfxclk": 2100})[2:312]
    assert [die.clock_hertz for die in read_dies(Parts(), parse_table(early), ())] == [2.1e9] * 8


def test_a_utilisation_out_of_range_costs_only_its_die_and_its_partition():
    parts = Parts()
    dies = dies_of("1.9", partitions_of("DPX", 2), parts, die_busy=[900] + [50] * 7)
    assert [die.utilization_ratio for die in dies] == [None] + [0.5] * 7
    assert partition_utilization(dies) == {1: 0.5}
    assert parts.gaps["dies"].reason == "garbage"


@pytest.mark.parametrize(("mode", "visible"), [("CPX", 4), ("QPX", 2)])
def test_no_partition_gets_a_utilisation_while_some_are_hidden(mode, visible):
    assert partition_utilization(dies_of("1.9", partitions_of(mode, visible), die_busy=BUSY)) == {}


def test_the_demo_has_dies():
    assert [die.index for die in DemoSource(Config()).read(AMD[0]).dies] == list(range(8))


def test_a_dies_ticks_become_seconds_and_a_false_zero_adds_none():
    counters, seconds = CounterFilter(), []
    for now, hot_ticks in ((0, 5000), (10, 7500), (20, 0), (30, 7500), (40, 8500)):
        dies = dies_of("1.9", die_thm=[9] * 7 + [hot_ticks])
        gpu = counters.apply(Gpu(Identity(), dies=dies, firmware_ticks_total=9000 + 1000 * now), now)
        seconds.append(gpu.dies[7].throttle_seconds_total.get("thermal"))
    assert seconds == [None, 2.5, 2.5, 2.5, 3.5]
    assert gpu.dies[0].throttle_seconds_total == {"thermal": 0}


@pytest.mark.parametrize("backend", ["amdsmi", "sysfs"])
def test_the_page_has_the_later_partitions_of_table_1_8_and_the_xgmi_total(make_node, backend):
    node = make_node(AmdNode, "1.8", library=True, partitions=2)
    gpu, next_chip = node.addresses[:2]
    node.set(gpu, die_busy=BUSY, gfxclk=MEGAHERTZ)
    totals = {"smu_15": True, "read": 5, "write": 7, "status": None}
    (node.device(next_chip) / "gpu_metrics").write_bytes(table("1.9", node.table_values(next_chip) | totals))
    page = node.read(amd={"backend": backend})
    assert page.by("die", "gpu_die_utilization_ratio", gpu=gpu) == {str(n): BUSY[n] / 100 for n in range(8)}
    assert page.by("die", "gpu_die_clock_hertz", gpu=gpu) == {str(n): MEGAHERTZ[n] * 1e6 for n in range(8)}
    assert page.by("partition", "gpu_partition_utilization_ratio", gpu=gpu) == {"0": 0.25, "1": 0.275}
    assert page.by("port", "link_receive_bytes_total", gpu=next_chip) == {"all": 5 * 1024}
    assert page.by("port", "link_transmit_bytes_total", gpu=next_chip) == {"all": 7 * 1024}
    assert page.find("link_up", gpu=next_chip) == []


@pytest.mark.parametrize("port_map", [True, False])
def test_a_node_with_only_xgmi_totals_has_no_link_to_judge(make_node, port_map):
    node = make_node(AmdNode, port_map=port_map)
    for gpu in node.addresses:
        node.set(gpu, smu_15=True, read=5, write=7, status=None)
    page = node.read()
    assert page.by("gpu", "link_transmit_bytes_total", port="all") == dict.fromkeys(node.addresses, 7 * 1024)
    assert page.find("link_up") == []
    assert page.find("link_capacity_bytes_per_second") == []
    assert page.value("node_action", action="none") == 1
