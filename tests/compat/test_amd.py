"""The names of AMD's device-metrics-exporter, from the rig's files, in the units of AMD's metricslist.md."""

import json

import pytest
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, generate_latest

from exporter import GpuNodeCollector
from exporter.app.rendering import Renderer, families_under
from exporter.app.settings import load_config
from exporter.base.clock import Moment
from exporter.base.records import Failure
from exporter.compat import amd
from exporter.compat.feature import AmdCollector
from exporter.config import Config, ConfigError
from exporter.config.schema import Compat
from exporter.core.gpu import Gpu, Identity
from exporter.core.report import Report
from exporter.core.snapshot import BusDevice, GpuStatus, Snapshot
from exporter.gpus.amd.source import SysfsSource
from exporter.gpus.inventory import KnownGpu
from exporter.health.state import Finding, Health
from exporter.health.state_file import EMPTY
from exporter.owners.readings import Allocation, Allocations, AllocationsBySource, Owner, ProcessOwners
from exporter.owners.source.prolog import PrologSource
from tests.rigs.amd.node import GTT_BYTES, VRAM_BYTES, AmdNode
from tests.rigs.exporter import Page
from tests.rigs.files import put

MIB = 1 << 20
ON = {"amd": True}
OWNER_LABELS = ("job_id", "job_user", "job_partition", "namespace", "pod", "container")
BLOCKS = "sdma gfx mmhub athub bif hdp xgmi_wafl df smn sem mp0 mp1 fuse umc mca vcn jpeg ih mpio".split()  # noqa: SIM905


class Reader:
    """Reads a node in this process, through the sysfs source and the counter filter, and renders AMD's names."""

    def __init__(self, node, **config):
        node.configure(compat=ON, **config)
        self.config = load_config(node.config_file)
        self._renderer = Renderer([AmdCollector])
        self._source = SysfsSource(self.config)
        self._known = {address: KnownGpu("amd") for address in node.addresses}

    def page(self, *records, unreadable=(), ignored=(), off_the_bus=(), paused_until_seconds=None):
        gpus, now = [], Moment(0, 0)
        for address, known in self._known.items():
            if address in unreadable:
                gpus.append(known.record_failure(address, Failure("timeout")))
            elif address not in ignored:
                gpus.append(known.record(address, "sysfs", self._source.read(address), 0))
        bus = {address: BusDevice("amd", "amdgpu") for address in self._known if address not in off_the_bus}
        snapshot = Snapshot(now, tuple(gpus), bus, records=records, hostname="node1")
        snapshot = replace(snapshot, paused_until_seconds=paused_until_seconds)
        return Page(self._renderer.render(Report(snapshot, self.config, (), now)).decode())


def series(page, name, *by, **labels):
    """Returns a metric's values by `gpu_id`, or by the labels in `by`."""
    found = {}
    for sample in page.find(**labels):
        if sample.name == name:
            key = tuple(sample.labels[label] for label in by or ("gpu_id",))
            assert key not in found
            found[key if len(key) > 1 else key[0]] = sample.value
    return found


def plain_values(page, gpu_id):
    """Returns the metrics that have one series for a device."""
    lists = {"xcc_index", "clock_index", "link_index"}
    return {sample.name: sample.value for sample in page.find(gpu_id=gpu_id) if lists.isdisjoint(sample.labels)}


def labels_of(page, gpu_id):
    return next(sample.labels for sample in page.find(gpu_id=gpu_id) if sample.name == "gpu_total_vram")


def test_each_value_of_an_mi300x_is_in_amds_unit(mi300x_sysfs):
    node, gpu = mi300x_sysfs, mi300x_sysfs.addresses[2]
    expected = {}
    for number, block in enumerate(BLOCKS, 1):
        file = f"ras/{'pcie_bif' if block == 'bif' else block}_err_count"
        put(node.device(gpu) / file, f"ue: {number}\nce: {100 * number}\nde: {7 * number}")
        for severity, factor in (("uncorrect", 1), ("correct", 100), ("deferred", 7)):
            expected[f"gpu_ecc_{severity}_{block}"] = factor * number
            expected[f"gpu_ecc_{severity}_total"] = factor * sum(range(20))
    node.set(gpu, pcie_speed=160)
    reader = Reader(node)
    assert "_percentage" not in reader.page().text
    node.set(gpu, ticks=3000, ppt=750, prochot=20, socket_thm=40, vr_thm=60, hbm_thm=80)
    for name, ticks, percent in (
        ("ppt", 750, 25), ("processor_hot", 20, 1), ("socket_thermal", 40, 2), ("vr_thermal", 60, 3),
        ("hbm_thermal", 80, 4),
    ):  # fmt: skip
        expected[f"gpu_violation_{name}_residency_accumulated"] = ticks
        expected[f"gpu_violation_{name}_residency_percentage"] = percent
    expected |= {"gpu_violation_current_accumulated_counter": 3000, "gpu_health": 1}
    expected |= {"gpu_package_power": 502, "gpu_power_usage": 502, "gpu_energy_consumed": 500_000_000}
    expected |= {"gpu_junction_temperature": 52, "gpu_memory_temperature": 44}
    expected |= {"gpu_gfx_activity": 82, "gpu_umc_activity": 30, "pcie_speed": 16, "pcie_max_speed": 32}
    expected |= {"gpu_total_vram": VRAM_BYTES / MIB, "gpu_used_vram": 3072, "gpu_free_vram": VRAM_BYTES / MIB - 3072}
    expected |= {"gpu_total_gtt": GTT_BYTES / MIB, "gpu_used_gtt": 23, "gpu_free_gtt": GTT_BYTES / MIB - 23}
    expected |= {"pcie_replay_count": 2, "pcie_replay_rollover_count": 11, "pcie_recovery_count": 12}
    expected |= {"pcie_nack_sent_count": 13, "pcie_nack_received_count": 14}
    page = reader.page()
    assert plain_values(page, 2) == expected
    wires = [wire for wire in node.wires() if wire.gpu == gpu]
    assert series(page, "gpu_xgmi_link_rx", "link_index", gpu_id=2) == {str(w.port): w.received_kib for w in wires}
    assert series(page, "gpu_xgmi_link_tx", "link_index", gpu_id=2) == {str(w.port): w.sent_kib for w in wires}
    assert series(page, "gpu_nodes_total", "hostname") == {"node1": 8}


@pytest.mark.parametrize(("version", "partitions"), [("1.9", 1), ("1.8", 2), ("1.9", 8)])
def test_each_die_belongs_to_its_partition_and_every_clock_to_the_first(make_node, version, partitions):
    node = make_node(AmdNode, version, partitions=partitions)
    gpu, percents, megahertz = node.addresses[0], [57, 1, 2, 3, 4, 5, 6, 100], [*[2100] * 6, 500, 2000]
    names = {
        "die_ppt": "gfx_clock_below_host_limit_power",
        "die_thm": "gfx_clock_below_host_limit_thermal",
        "die_low_use": "low_utilization",
        "die_total": "gfx_clock_below_host_limit_total",
    }
    node.set(gpu, die_busy=percents, gfxclk=megahertz, **dict.fromkeys(names, 5))
    reader = Reader(node)
    reader.page()
    growth = {field: [100 * number + 10 * die for die in range(8)] for number, field in enumerate(names)}
    node.set(gpu, ticks=2000, **{field: [5 + ticks for ticks in growth[field]] for field in names})
    page = reader.page()
    places = [tuple(map(str, divmod(die, 8 // partitions))) for die in range(8)]

    def by_die(name):
        found = series(page, name, "gpu_id", "xcc_index", serial_number="FAKE00000000")
        assert len(found) == 8
        return [found[place] for place in places]

    assert by_die("gpu_gfx_busy_instantaneous") == percents
    for field, name in names.items():
        assert by_die(f"gpu_violation_{name}_accumulated") == [5 + ticks for ticks in growth[field]]
        assert by_die(f"gpu_violation_{name}_percentage") == [ticks / 10 for ticks in growth[field]]
    clocks = {("system", str(die)): megahertz[die] for die in range(8)} | {("memory", "8"): 1300}
    assert series(page, "gpu_clock", "clock_type", "clock_index", gpu_id=0) == clocks


def test_a_chip_with_one_xgmi_total_has_it_as_link_0(mi300x_sysfs):
    mi300x_sysfs.set(mi300x_sysfs.addresses[0], smu_15=True, read=5, write=7, status=None)
    page = Reader(mi300x_sysfs).page()
    assert series(page, "gpu_xgmi_link_rx", "link_index", gpu_id=0) == {"0": 5}
    assert series(page, "gpu_xgmi_link_tx", "link_index", gpu_id=0) == {"0": 7}


def test_an_mi250_has_the_average_power_and_an_edge_sensor_and_no_zero_for_what_it_lacks(make_node):
    node = make_node(AmdNode, "1.3")
    gpu = node.addresses[0]
    node.set_chip(gpu, "0x740c", 90010)
    for name in ("current_compute_partition", "current_memory_partition", "product_number", "unique_id"):
        (node.device(gpu) / name).unlink()
    put(node.device(gpu) / "product_name", "AMD Instinct MI250X")
    page = Reader(node).page()
    values = plain_values(page, 0)
    assert {name: value for name, value in values.items() if "power" in name or "temperature" in name} == {
        "gpu_average_package_power": 500,
        "gpu_power_usage": 500,
        "gpu_edge_temperature": 40,
        "gpu_junction_temperature": 50,
        "gpu_memory_temperature": 42,
    }
    assert series(page, "gpu_clock", "clock_type", gpu_id=0) == {"system": 2100, "memory": 1300}
    for absent in ("gpu_violation", "gpu_gfx_busy", "gpu_xgmi", "pcie_recovery", "gpu_ecc_correct_mca"):
        assert absent not in page.text
    expected = {"card_model": "AMD Instinct MI250X", "gpu_uuid": f"node1/{gpu}", "gpu_compute_partition_type": "none"}
    assert expected.items() <= labels_of(page, 0).items()


def test_the_command_gives_amds_labels_and_health_with_either_backend(mi300x):
    node = mi300x
    node.environment["NODE_NAME"] = "node1"
    node.set_ecc(node.addresses[5], "umc", uncorrected=1)
    page = node.read(compat=ON | {"amd_prefix": "amd_"}, web={"disabled_families": ["amd_gpu_ecc_*"]})
    (power,) = (sample for sample in page.find(gpu_id=1) if sample.name == "amd_gpu_package_power")
    assert power.labels == dict.fromkeys(OWNER_LABELS, "") | {
        "gpu_id": "1",
        "gpu_uuid": f"GPU-{node.unique_id(1):016x}",
        "hostname": "node1",
        "serial_number": "FAKE00000001",
        "card_model": "102-G30211-0C",
        "card_series": "AMD Instinct MI300X OAM",
        "card_vendor": "AMD",
        "driver_version": "6.12.12",
        "vbios_version": "113-M3000100-102",
        "deployment_mode": "baremetal",
        "gpu_partition_id": "0",
        "gpu_compute_partition_type": "spx",
        "gpu_memory_partition_type": "nps1",
    }
    from_sysfs = Reader(node, sampling={"sysfs": str(node.sysfs)}).page()
    assert labels_of(from_sysfs, 1) == power.labels
    assert series(page, "amd_gpu_health") == {str(number): number != 5 for number in range(8)}
    assert "amd_gpu_ecc" not in page.text
    assert "# TYPE amd_gpu_nodes_total gauge" in page.text


def test_a_fault_of_the_whole_node_makes_every_gpu_unhealthy_while_it_drains_the_node(make_node):
    node = make_node(AmdNode, partitions=2)
    reader = Reader(node)
    reader.page()

    def health(finding, **state):
        page = reader.page(Health(replace(EMPTY, findings=(finding,))), unreadable=node.addresses[:1], **state)
        return list(series(page, "gpu_health").values())

    fault = Finding("fatal_error_on_node", "", "", "reboot", "", 0, 0)
    assert health(fault) == [0] * 16
    assert health(replace(fault, action="watch")) == [1] * 14
    assert health(replace(fault, acknowledged=True)) == [1] * 14
    assert 0 not in health(fault, paused_until_seconds=60)


def test_a_guest_is_told_from_bare_metal(mi300x_sysfs):
    node = mi300x_sysfs
    put(node.sysfs / "devices/system/cpu/modalias", "cpu:type:x86,ven0002fam0019mod0011:feature:,0000,009F,00C0")
    put(node.device(node.addresses[1]) / "device", "0x74b5")
    page = Reader(node).page()
    assert [labels_of(page, gpu_id)["deployment_mode"] for gpu_id in (0, 1)] == ["vm_pf", "vm_vf"]


def test_each_partition_is_a_gpu_and_only_the_first_has_the_cards_values(make_node):
    node = make_node(AmdNode, partitions=2)
    for pid, mebibytes in ((50, 100), (51, 28)):
        put(node.sysfs / f"class/kfd/kfd/proc/{pid}/vram_10004", mebibytes * MIB)
    page, half = Reader(node).page(), VRAM_BYTES / 2 / MIB
    assert series(page, "gpu_nodes_total", "hostname") == {"node1": 16}
    assert series(page, "gpu_package_power") == {str(2 * card): 500 + card for card in range(8)}
    assert len(series(page, "gpu_health", "gpu_uuid")) == 16
    expected = {"gpu_health": 1, "gpu_total_vram": half, "gpu_used_vram": 128, "gpu_free_vram": half - 128}
    assert plain_values(page, 3) == expected
    expected = {"gpu_partition_id": "1", "gpu_compute_partition_type": "dpx", "serial_number": "FAKE00000001"}
    assert expected.items() <= labels_of(page, 3).items()
    without_processes = Reader(node, owners={"processes": False}).page()
    assert plain_values(without_processes, 3) == plain_values(page, 3)


def test_a_card_that_is_unreadable_ignored_or_lost_has_no_series_and_the_others_keep_their_numbers(make_node):
    node = make_node(AmdNode, partitions=2)
    reader, (never_read, ignored, lost) = Reader(node), node.addresses[:3]
    reader.page(unreadable=[never_read], ignored=[ignored])
    page = reader.page(unreadable=[never_read, lost], ignored=[ignored], off_the_bus=[lost])
    assert {sample.labels.get("gpu_id") for sample in page.samples} == {None, *map(str, range(6, 16))}
    assert labels_of(page, 6)["serial_number"] == "FAKE00000003"
    assert series(reader.page(unreadable=[lost], off_the_bus=[lost]), "gpu_nodes_total", "hostname") == {"node1": 14}


def test_an_ecc_total_is_left_out_while_one_block_cannot_be_read(mi300x_sysfs):
    put(mi300x_sysfs.device(mi300x_sysfs.addresses[0]) / "ras/gfx_err_count", "Query currently inaccessible")
    values = plain_values(Reader(mi300x_sysfs).page(), 0)
    assert "gpu_ecc_correct_umc" in values
    assert "gpu_ecc_correct_total" not in values


@pytest.mark.parametrize(("user_names", "user"), [(False, ""), (True, "ann")])
def test_a_gpu_has_the_labels_of_its_only_job_or_pod(mi300x_sysfs, user_names, user):
    node = mi300x_sysfs
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_USER": "ann", "SLURM_JOB_PARTITION": "batch"}
    put(node.folder / "jobs/0", json.dumps(job))
    for pid, card in ((50, 0), (51, 2), (52, 2)):
        put(node.sysfs / f"class/kfd/kfd/proc/{pid}/vram_{10001 + card}", MIB)
    reader = Reader(node, owners={"user_names": user_names, "prolog_dir": str(node.folder / "jobs")})
    pod = Allocation(node.addresses[1], Owner("kubelet", namespace="team", pod="train", container="main"))
    page = reader.page(
        AllocationsBySource(prolog=PrologSource(reader.config).allocations(), kubelet=Allocations((pod,))),
        ProcessOwners(
            {50: Owner("process", "4242", "7"), 51: Owner("process", "bob", "8"), 52: Owner("process", "", "9")}
        ),
    )
    assert [tuple(map(labels_of(page, gpu_id).get, OWNER_LABELS)) for gpu_id in range(3)] == [
        ("7", user, "batch", "", "", ""),
        ("", "", "", "team", "train", "main"),
        ("", "", "", "", "", ""),
    ]


def test_an_nvidia_gpu_has_none_of_these_names():
    reading, now = Gpu(Identity(model="NVIDIA H100"), temperature_celsius={"core": 40}, power_watts=70), Moment(0, 0)
    snapshot = Snapshot(now, (GpuStatus("0000:18:00.0", "nvidia", reading.identity, "nvml", reading),))
    assert list(AmdCollector(Report(snapshot, Config(compat=Compat(amd=True)), (), now)).collect()) == []


@pytest.mark.parametrize("prefix", ["", "gpunode_", "DCGM_FI_"])
def test_no_prefix_makes_a_name_that_is_taken(prefix):
    names = [family.name for family in families_under(Compat(dcgm=True, dcgm_4_9=True, amd=True, amd_prefix=prefix))]
    for family in amd.families(prefix):
        assert names.count(family.name) == 1


def test_a_disabled_family_must_have_the_configured_prefix(bare):
    bare.configure(compat=ON | {"amd_prefix": "amd_"}, web={"disabled_families": ["gpu_clock"]})
    with pytest.raises(ConfigError, match="the nearest is amd_gpu_clock"):
        load_config(bare.config_file)


def test_a_reload_starts_the_reading_that_only_these_names_need(make_node):
    node = make_node(AmdNode, partitions=2)
    put(node.sysfs / "class/kfd/kfd/proc/50/vram_10004", 100 * MIB)
    node.settings = {"nvidia": {"enabled": False}, "owners": {"processes": False}}
    daemon = node.serve()
    node.configure(compat=ON)
    daemon.reload()
    assert series(daemon.scrape(), "gpu_used_vram")["3"] == 100


def test_one_renderer_follows_a_change_of_prefix(mi300x_sysfs):
    reader = Reader(mi300x_sysfs)
    assert "\ngpu_used_vram{" in reader.page().text
    reader.config = replace(reader.config, compat=Compat(amd=True, amd_prefix="amd_"))
    names = {sample.name for sample in reader.page().samples if sample.name.endswith("gpu_used_vram")}
    assert names == {"amd_gpu_used_vram"}


def test_the_public_collector_keeps_a_gauge_whose_name_ends_in_total(mi300x_sysfs):
    mi300x_sysfs.configure(compat=ON, nvidia={"enabled": False})
    registry = CollectorRegistry()
    with GpuNodeCollector(mi300x_sysfs.config_file) as collector:
        registry.register(collector)
        text = generate_latest(registry.restricted_registry(["gpu_nodes_total"])).decode()
    assert "# TYPE gpu_nodes_total gauge" in text
    assert list(series(Page(text), "gpu_nodes_total", "hostname").values()) == [8]
