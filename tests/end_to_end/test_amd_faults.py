"""AMD faults, with sysfs standing in for the library, and the pairing of library and binding."""

import ast
import re
import shutil
import threading
import time
from contextlib import suppress

import pytest

from tests.gpus.test_amd_readings import assert_links_match, hardware_series
from tests.rigs.amd.node import AmdNode
from tests.rigs.amd.tables import table
from tests.rigs.exporter import DOWN_GPU_FAMILIES, HANG_SECONDS, PATIENCE_SECONDS
from tests.rigs.files import put
from tests.rigs.tools import ROOT, pypi_package


def sources(page):
    return {source for _, source in page.by(("gpu", "source"), "gpu_source_info")}


def assert_only_down(daemon, node, bad):
    node.advance()
    page = daemon.scrape()
    assert page.by("gpu", "gpu_energy_joules_total") == {gpu: 500 * node.tick for gpu in node.addresses if gpu != bad}
    assert page.down() == {bad}
    assert page.families_of(bad) == DOWN_GPU_FAMILIES
    return page


def assert_library_serves_all(daemon):
    daemon.scrape_until(lambda page: len(page.find("gpu_source_info", source="amdsmi")) == 8)


def prefix_with_binding(node, edit):
    """A ROCm folder with the real library, and a copy of its binding that `edit` changes."""
    prefix = node.folder / "rocm"
    shutil.copytree(node.prefix / "share/amd_smi", prefix / "share/amd_smi")
    (prefix / "lib").mkdir()
    (prefix / "lib/libamd_smi.so").symlink_to(next(node.prefix.glob("lib/*/libamd_smi.so.*")))
    edit(prefix / "share/amd_smi/amdsmi")
    return str(prefix)


def appending(code):
    def edit(package):
        with (package / "__init__.py").open("a") as file:
            file.write(f"\n{code}\n")

    return edit


def test_one_hung_gpu_stops_the_library_and_sysfs_serves_the_others(mi300x):
    # The library gets 30% of the deadline, and sysfs the rest.
    daemon, bad = mi300x.serve(sampling={"deadline": 2 * HANG_SECONDS}), mi300x.addresses[3]
    mi300x.hang(bad)
    for _ in range(2):
        page = assert_only_down(daemon, mi300x, bad)
    assert sources(page) == {"sysfs"}
    stuck = set(page.by(("source", "call"), "source_stuck_seconds", target=bad))
    assert stuck == {("amdsmi", "gpu_metrics"), ("sysfs", "gpu_metrics")}
    mi300x.unhang(bad)
    assert_library_serves_all(daemon)


def test_a_hung_gpus_own_sysfs_worker_ends_once_the_library_reads_it_again(mi300x):
    daemon = mi300x.serve(sampling={"deadline": HANG_SECONDS, "terminate_after": 1, "kill_after": 0.5})
    bad = mi300x.addresses[3]
    mi300x.hang(bad)
    daemon.scrape_until(lambda page: page.down() == {bad} and len(daemon.workers_of("sysfs")) > 1)
    daemon.scrape_until(lambda _: not daemon.workers_of("amdsmi"))
    mi300x.unhang(bad)
    # A new setting ends the library's back-off, so sysfs is never asked for this GPU again.
    mi300x.configure(sampling={"deadline": 2 * HANG_SECONDS}, log={"level": "debug"})
    daemon.reload()
    assert_library_serves_all(daemon)
    daemon.scrape_until(lambda page: len(daemon.workers_of("sysfs")) == 1)


def test_one_lost_gpu_leaves_the_others_fresh_and_comes_back(mi300x):
    daemon, bad = mi300x.serve(), mi300x.addresses[6]
    mi300x.remove(bad)
    assert assert_only_down(daemon, mi300x, bad).value("gpu_failure_info", gpu=bad, reason="lost") == 1
    mi300x.restore(bad)
    assert_library_serves_all(daemon)


@pytest.mark.parametrize(("fault", "reason"), [("crash", "crashed"), ("hang", "timeout")])
def test_sysfs_serves_while_the_library_cannot_start(mi300x, fault, reason):
    mi300x.library_fault.write_text(fault)
    impatient = {
        "deadline": 2 * HANG_SECONDS,
        "startup_deadline": 1,
        "terminate_after": HANG_SECONDS,
        "kill_after": 0.5,
    }
    daemon = mi300x.serve(sampling=impatient if fault == "hang" else {})
    page = daemon.scrape_until(lambda page: page.value("source_errors_total", source="amdsmi", reason=reason))
    assert sources(page) == {"sysfs"}
    assert_links_match(page, mi300x)
    assert page.value("check_status", check="amd_library") == 1
    mi300x.library_fault.unlink()
    assert_library_serves_all(daemon)


def test_a_library_that_dies_later_changes_no_series(mi300x):
    daemon = mi300x.serve()
    before = daemon.scrape()
    assert sources(before) == {"amdsmi"}
    mi300x.library_fault.write_text("crash")
    daemon.workers_of("amdsmi")[0].kill()
    after = daemon.scrape_until(lambda page: sources(page) == {"sysfs"})
    assert hardware_series(after) == hardware_series(before)


def test_the_driver_absent_and_then_present(mi300x):
    mi300x.unload_driver()
    daemon = mi300x.serve()
    assert daemon.scrape().by("gpu", "gpu_failure_info", reason="no_driver") == dict.fromkeys(mi300x.addresses, 1)
    assert "modprobe amdgpu" in daemon.checks("gpu_readable")[mi300x.addresses[0]]["suggestion"]
    mi300x.load_driver()
    assert daemon.scrape().value("gpus_usable") == 8
    assert_library_serves_all(daemon)


def test_a_resetting_gpu_whose_sensors_all_fail_is_down(mi300x_sysfs):
    node, bad = mi300x_sysfs, mi300x_sysfs.addresses[0]
    for pattern in ("gpu_metrics", "*_busy_percent", "hwmon/*/*_input"):
        for path in node.device(bad).glob(pattern):
            path.unlink()
            path.mkdir()
    assert node.read().down() == {bad}


def test_slow_gpus_are_read_side_by_side_so_all_are_published(make_node):
    node = make_node(AmdNode, partitions=8)
    all_are_asked = threading.Barrier(len(node.addresses), timeout=PATIENCE_SECONDS)

    def answer_slowly(address):
        with suppress(OSError), (node.device(address) / "gpu_metrics").open("wb") as pipe:
            all_are_asked.wait()
            time.sleep(0.3)
            pipe.write(table(node.version, node.table_values(address)))

    for address in node.addresses:
        node.hang(address)
        threading.Thread(target=answer_slowly, args=[address], daemon=True).start()
    page = node.read()
    assert min(page.value("source_duration_seconds", target=gpu) for gpu in node.addresses) >= 0.3
    assert_links_match(page, node)


def test_no_rocm_is_no_fault(mi300x_sysfs):
    mi300x_sysfs.environment["ROCM_PATH"] = str(mi300x_sysfs.folder)
    page = mi300x_sysfs.read(amd={"backend": "auto"})
    assert sources(page) == {"sysfs"}
    assert page.value("source_unused_info", source="amdsmi", reason="no_library") == 1
    assert set(page.by(("source", "target"), "source_up").values()) == {1}
    assert page.value("check_status", check="amd_library") == 0


def test_the_library_is_found_through_rocm_path(mi300x):
    mi300x.environment["ROCM_PATH"] = str(mi300x.prefix)
    assert sources(mi300x.read(amd={"rocm_path": None})) == {"amdsmi"}


@pytest.mark.parametrize("shipped", [True, False])
def test_a_binding_of_another_version_is_never_imported(mi300x, shipped):
    old = mi300x.folder / "site/amdsmi"
    shutil.copytree(pypi_package("amdsmi==7.0.2") / "amdsmi", old)
    imported = mi300x.folder / "imported"
    put(old / "__init__.py", f"open({str(imported)!r}, 'w')\n" + (old / "__init__.py").read_text())
    mi300x.environment["PYTHONPATH"] = str(old.parent)

    def edit(package):
        shutil.rmtree(package)
        if shipped:
            shutil.copytree(old, package)

    daemon = mi300x.serve(amd={"rocm_path": prefix_with_binding(mi300x, edit)})
    assert sources(daemon.scrape()) == {"sysfs"}
    assert not imported.exists()
    assert re.search(r"no binding matches .*libamd_smi.* found 7\.0\.2", daemon.checks("amd_library")[""]["message"])


def test_a_binding_that_dies_on_import_for_a_missing_symbol_falls_back(mi300x):
    def edit(package):
        version = (package / "_version.py").read_text()
        shutil.copytree(pypi_package("amdsmi==7.0.2") / "amdsmi", package, dirs_exist_ok=True)
        (package / "_version.py").write_text(version)

    daemon = mi300x.serve(amd={"rocm_path": prefix_with_binding(mi300x, edit)})
    assert_links_match(daemon.scrape(), mi300x)
    assert "undefined symbol" in daemon.checks("amd_library")[""]["message"]


# The keys that ROCm 6.2's binding lacks, taken from the answers of the real one.
AS_IN_6_2 = """
_newer = amdsmi_get_gpu_metrics_info
def amdsmi_get_gpu_metrics_info(handle):
    later = ("common_header", "xgmi_link_status", "accumulation_counter", "residency_acc", "xcp_stats")
    return {key: value for key, value in _newer(handle).items() if not any(word in key for word in later)}
"""


@pytest.mark.parametrize(
    ("version", "code", "served_by"),
    [
        ("1.5", AS_IN_6_2, "amdsmi"),
        ("1.7", AS_IN_6_2, "amdsmi"),
        ("1.9", "del amdsmi_get_gpu_bad_page_info", "amdsmi"),
        ("1.9", "def amdsmi_get_gpu_metrics_info(handle): raise AmdSmiLibraryException(43)", "amdsmi"),
        ("1.9", "def amdsmi_get_gpu_device_bdf(handle): return '0000:00:00.0'", "sysfs"),
    ],
    ids=["old shape", "old shape and new table", "missing call", "rejected table", "no render nodes"],
)
def test_an_older_binding_loses_no_series(make_node, version, code, served_by):
    node = make_node(AmdNode, version, library=True)
    page = node.read(amd={"rocm_path": prefix_with_binding(node, appending(code))})
    assert sources(page) == {served_by}
    assert hardware_series(page) == hardware_series(node.read(amd={"backend": "sysfs"}))


# A binding whose counters differ from those in the files, which shows where each value came from.
GIVES_OTHER_COUNTERS = """
_ask = amdsmi_get_gpu_metrics_info
def amdsmi_get_gpu_metrics_info(handle):
    return _ask(handle) | {"xgmi_read_data_acc": [7] * 8}
def amdsmi_get_gpu_ecc_count(handle, block):
    return {"correctable_count": 5, "uncorrectable_count": 0}
"""


def test_xgmi_counters_and_ecc_come_from_the_library_when_it_is_the_chosen_backend(mi300x):
    rocm_path = prefix_with_binding(mi300x, appending(GIVES_OTHER_COUNTERS))
    page = mi300x.read(amd={"backend": "amdsmi", "rocm_path": rocm_path})
    assert {sample.value for sample in page.find("link_receive_bytes_total")} == {7 * 1024}
    assert {sample.value for sample in page.find("ecc_errors_total", block="xgmi_wafl", severity="corrected")} == {5}


def test_a_chosen_binding_that_predates_the_table_is_named(make_node):
    node = make_node(AmdNode, "1.7", library=True)
    page = node.read(amd={"backend": "amdsmi", "rocm_path": prefix_with_binding(node, appending(AS_IN_6_2))})
    assert len(page.find("gpu_missing_info", part="table", reason="unknown_table")) == 8


# A binding that can still read the table once its version is one that the exporter does not know.
KNOWS_A_NEWER_TABLE = """
_ask, _list, _tables = amdsmi_get_gpu_metrics_info, amdsmi_get_processor_handles, {}
def amdsmi_get_processor_handles():
    _tables.update({handle.value: _ask(handle) for handle in _list()})
    return _list()
def amdsmi_get_gpu_metrics_info(handle):
    return _tables[handle.value]
"""


def test_one_lost_gpu_does_not_cost_the_others_a_table_that_only_the_library_can_read(mi300x):
    *others, lost = mi300x.addresses
    daemon = mi300x.serve(amd={"rocm_path": prefix_with_binding(mi300x, appending(KNOWS_A_NEWER_TABLE))})
    for gpu in others:
        path = mi300x.device(gpu) / "gpu_metrics"
        content = bytearray(path.read_bytes())
        content[3] = 10  # version 1.10
        put(path, bytes(content))
    mi300x.remove(lost)
    assert daemon.scrape().by("gpu", "gpu_energy_joules_total") == dict.fromkeys(others, 500 * mi300x.tick)
    assert mi300x.read(amd={"backend": "sysfs"}).find("gpu_energy_joules_total") == []


@pytest.mark.parametrize("release", ["6.2.4", "6.3.3", "6.4.4", "7.0.2"])
def test_every_name_that_is_used_exists_in_the_older_bindings(release):
    used = set(re.findall(r"amdsmi_[a-z_]+|AmdSmi[A-Z]\w+", "".join(map(_read, ("library.py", "source.py")))))
    tree = ast.parse((pypi_package(f"amdsmi=={release}") / "amdsmi/__init__.py").read_text())
    exported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert len(used) > 12
    assert used - exported == {"AmdSmiSource"}


def _read(name):
    return (ROOT / "exporter/gpus/amd" / name).read_text()


def test_a_card_that_the_driver_is_still_setting_up_is_down_and_then_whole(mi300x_sysfs):
    node, gpu = mi300x_sysfs, mi300x_sysfs.addresses[0]
    late = [path for pattern in ("hwmon", "gpu_*", "mem_*") for path in node.device(gpu).glob(pattern)]
    for path in late:
        path.rename(node.folder / path.name)
    daemon = node.serve()
    assert daemon.scrape().down() == {gpu}
    for path in late:
        (node.folder / path.name).rename(path)
    assert daemon.scrape().value("gpu_power_limit_watts", gpu=gpu) == 750


def test_a_failed_table_read_names_no_peer_where_ports_are_slots(make_node):
    node = make_node(AmdNode, "1.7", firmware_order=True)
    put(node.device(node.addresses[0]) / "gpu_metrics", b"\1")
    assert {sample.labels["peer"] for sample in node.read().find("link_info")} == {""}
