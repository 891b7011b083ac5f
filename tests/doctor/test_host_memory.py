"""Memory that a GPU shares with the host: its metrics, how it is shown, and whether a model fits in it."""

import json

import pytest
from msgspec import convert

from exporter.app.gpu_row_record import GpuRow
from exporter.base.meminfo import available_memory_bytes
from exporter.cli.gpu_table import table_lines, table_notes
from exporter.core.gpu import GpuProcess
from exporter.gpus.nvidia.unified_memory import read_unified_memory
from tests.doctor.model_folders import LLAMA_70B, describe
from tests.rigs.amd.apus import GIB, MIB, Mi300aNode, StrixHaloNode
from tests.rigs.amd.node import AmdNode
from tests.rigs.files import put, put_all
from tests.rigs.nvidia.node import NvidiaNode


@pytest.fixture
def gb10(make_node):
    node = make_node(NvidiaNode, model="GB10", count=1)
    node.set_memory(total=120 * GIB, available=50 * GIB)
    node.set(node.addresses[0], {"ComputeRunningProcesses": (7, 60 * GIB, 8, 3 * GIB)})
    return node


def doctor(node, gibibytes, *flags):
    """Returns what `doctor` prints for a model of this size."""
    model = node.folder / "model"
    describe(model, LLAMA_70B, {"model.safetensors": {"a": ("BF16", gibibytes * GIB)}})
    return node.call("doctor", node.configure(), f"--model={model}", *flags).stdout


def fit(node, gibibytes):
    checks = json.loads(doctor(node, gibibytes, "--json"))["checks"]
    (result,) = (check for check in checks if check["name"] == "model_fits")
    return result["status"], result["message"]


def test_a_strix_halo_serves_its_gtt_beside_its_vram(make_node):
    page = make_node(StrixHaloNode).read()
    assert page.value("gpu_host_memory_used_bytes") == 63 * GIB
    assert page.value("gpu_host_memory_total_bytes") == 124 * GIB
    assert page.value("gpu_memory_used_bytes") == 455 * MIB
    assert page.value("node_memory_available_bytes") == 55 * GIB


def test_a_gb10_serves_the_hosts_memory_and_what_its_processes_hold(gb10):
    page = gb10.read()
    assert page.value("gpu_host_memory_used_bytes") == 63 * GIB
    assert page.value("gpu_host_memory_total_bytes") == 120 * GIB
    assert page.value("gpu_memory_total_bytes") is None


def test_a_gb10_has_no_figure_for_its_use_unless_every_process_has_one(gb10):
    assert gb10.read(owners={"processes": False}).value("gpu_host_memory_used_bytes") is None
    assert read_unified_memory(str(gb10.procfs), (GpuProcess(7, GIB), GpuProcess(8, None))).used_bytes is None


@pytest.mark.parametrize("text", ["", "MemFree: 5 kB", "MemAvailable: -5 kB", "MemAvailable: 5 MB", "MemAvailable: 12"])
def test_a_meminfo_without_the_figure_gives_none(tmp_path, text):
    put(tmp_path / "meminfo", text)
    assert available_memory_bytes(str(tmp_path)) is None


def test_memory_that_cannot_be_read_has_no_series_and_a_reason(gb10):
    (gb10.procfs / "meminfo").unlink()
    page = gb10.read()
    assert page.find("gpu_host_memory_total_bytes") + page.find("node_memory_available_bytes") == []
    assert page.labels("gpu_missing_info", part="host_memory")["reason"] == "error"


def test_garbage_for_gtt_costs_only_its_own_series(make_node):
    node = make_node(StrixHaloNode)
    put(node.device(node.apu) / "mem_info_gtt_used", 2**64 - 1)
    page = node.read()
    assert page.find("gpu_host_memory_used_bytes") == []
    assert page.labels("gpu_missing_info", part="host_memory")["reason"] == "garbage"
    assert page.value("gpu_memory_used_bytes") == 455 * MIB


def test_a_model_fits_a_strix_halo_in_what_is_available_and_what_the_gpu_holds(make_node):
    node = make_node(StrixHaloNode)
    words = "The weights alone need {} x Radeon 8060S Graphics; the node has 1."
    words += " Each can use 118.0 GiB of the host's memory."
    assert fit(node, 118) == ("ok", words.format(1))
    assert fit(node, 119) == ("warn", words.format(2))


def test_an_apu_whose_vram_is_larger_than_its_gtt_runs_models_from_vram(make_node):
    node = make_node(StrixHaloNode)
    put_all(node.device(node.apu), mem_info_vram_total=96 * GIB, mem_info_gtt_total=16 * GIB, mem_info_gtt_used=0)
    assert fit(node, 97) == ("warn", "The weights alone need 2 x Radeon 8060S Graphics; the node has 1.")


@pytest.mark.parametrize(("gfx_target_version", "status"), [(110501, "ok"), (100306, "warn")])
def test_beside_a_card_a_strix_halo_counts_and_a_desktop_cpus_graphics_do_not(make_node, gfx_target_version, status):
    node = make_node(StrixHaloNode, cards=1, gfx_target_version=gfx_target_version)
    put(node.device(node.addresses[1]) / "mem_info_vram_total", 24 * GIB)
    assert fit(node, 40)[0] == status


@pytest.mark.parametrize("vram_bytes", [0, 120 * GIB])
def test_four_mi300a_count_the_hosts_memory_once(make_node, vram_bytes):
    node = make_node(Mi300aNode)
    for address in node.apus:
        put(node.device(address) / "mem_info_vram_total", vram_bytes)
    words = (
        "The weights alone need {} x AMD Instinct MI300A; the node has 4. Each can use {}.0 GiB of the host's memory."
    )
    assert fit(node, 480) == ("ok", words.format(4, 120))
    node.set_memory(total=502 * GIB, available=400 * GIB)
    assert fit(node, 480)[1].startswith(words.format(5, 110))


def test_a_model_fits_a_gb10_in_what_is_available_and_what_the_gpu_holds(gb10):
    assert fit(gb10, 113)[0] == "ok"
    assert fit(gb10, 114)[0] == "warn"


def test_a_cards_gtt_does_not_count(make_node):
    assert fit(make_node(AmdNode), 200) == ("ok", "The weights alone need 2 x AMD Instinct MI300X OAM; the node has 8.")


def test_the_host_memory_of_a_gh200_does_not_count(make_node):
    node = make_node(NvidiaNode, count=1)
    node.set(node.addresses[0], {"Name": "NVIDIA GH200 480GB", "MemoryInfo": (96 * GIB, 0, 0)})
    assert fit(node, 100) == ("warn", "The weights alone need 2 x NVIDIA GH200 480GB; the node has 1.")


def test_doctor_and_status_show_the_shared_memory(make_node):
    node = make_node(StrixHaloNode)
    report = doctor(node, 1)
    assert "124.0 GiB shared" in report
    assert "125.0 GiB, 55.0 GiB available" in report
    rows = convert(json.loads(doctor(node, 1, "--json"))["gpus"], list[GpuRow])
    assert " 63/124G " in table_lines(rows, 100)[1]
    assert table_notes(rows) == ["Memory is shared with the host, so less may be free than it seems."]
