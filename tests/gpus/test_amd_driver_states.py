"""What each state of amdgpu gives as a reading: a GPU that has failed, one that cannot be judged, or one that works."""

import errno
import shutil
import time

import pytest

from exporter.base.records import SourceError
from exporter.config import Config
from exporter.core.gpu import Gpu, Identity
from exporter.gpus.amd.files import CardFiles
from exporter.gpus.amd.source import SysfsSource
from exporter.gpus.inventory import KnownGpu
from exporter.gpus.stale_table import STALE_AFTER_SECONDS
from tests.rigs.amd.node import DRIVER_STATES, SENSOR_FILES, AmdNode
from tests.rigs.amd.tables import table
from tests.rigs.exporter import DOWN_GPU_FAMILIES, doctor
from tests.rigs.files import put

BACKENDS = ["amdsmi", "sysfs"]


def failures(page):
    return dict(page.by(("gpu", "reason"), "gpu_failure_info").keys())


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
def test_a_table_that_fails_to_read_is_no_reading_even_for_a_new_daemon(mi300x, backend):
    mi300x.let_files_fail()
    states = dict(zip(mi300x.addresses, DRIVER_STATES, strict=False))
    for gpu, state in states.items():
        mi300x.enter_state(state, gpu)
    page = mi300x.read(amd={"backend": backend})
    assert failures(page) == dict.fromkeys(states, "error")
    for gpu in states:
        assert page.families_of(gpu) == DOWN_GPU_FAMILIES
    assert page.by("gpu", "gpu_power_watts") == {mi300x.addresses[6]: 506, mi300x.addresses[7]: 507}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_whole_hive_fails_as_one_and_comes_back(mi300x, backend):
    mi300x.let_files_fail()
    daemon = mi300x.serve(amd={"backend": backend})
    assert daemon.scrape().down() == set()
    for state in DRIVER_STATES:
        mi300x.enter_state(state)
        assert failures(daemon.scrape()) == dict.fromkeys(mi300x.addresses, "error"), state
    mi300x.mend_files()
    assert daemon.scrape().down() == set()


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_refused_open_and_a_chip_without_a_table_are_no_failure_of_the_gpu(mi300x, backend):
    mi300x.let_files_fail()
    table_refused, all_refused, filtered, no_table, no_file = mi300x.addresses[:5]
    mi300x.fail_files(table_refused, ["gpu_metrics"], errno.EACCES, "open")
    mi300x.fail_files(all_refused, ["gpu_metrics", *SENSOR_FILES], errno.EACCES, "open")
    mi300x.fail_files(filtered, ["gpu_metrics", *SENSOR_FILES], errno.EPERM, "open")
    mi300x.set_chip(no_table, "0x15dd", 90002)
    mi300x.fail_files(no_table, ["gpu_metrics"], errno.EOPNOTSUPP)
    (mi300x.device(no_file) / "gpu_metrics").unlink()
    page = mi300x.read(amd={"backend": backend})
    assert failures(page) == dict.fromkeys((all_refused, filtered), "no_permission")
    assert set(page.by(("gpu", "reason"), "gpu_missing_info", part="table")) == {
        (table_refused, "no_permission"),
        (no_table, "unsupported"),
        (no_file, "unsupported"),
    }
    assert page.value("gpu_power_watts", gpu=no_table) == 503


def read_in_process(node, address):
    return SysfsSource(Config(sampling=type(Config().sampling)(sysfs=str(node.sysfs)))).read(address)


def test_running_out_of_file_descriptors_is_the_exporters_own_failure(mi300x_sysfs, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("os.open", refuse)
    with pytest.raises(SourceError) as raised:
        read_in_process(mi300x_sysfs, mi300x_sysfs.addresses[0])
    assert raised.value.failure.origin == "exporter"


def test_a_card_that_is_waking_refuses_its_reads_and_has_not_failed(mi300x_sysfs):
    node, gpu = mi300x_sysfs, mi300x_sysfs.addresses[0]
    node.let_files_fail()
    node.fail_files(gpu, ["gpu_metrics", *SENSOR_FILES], errno.EPERM)
    put(node.device(gpu) / "power/runtime_status", "resuming")
    page = node.read()
    assert (page.down(), page.value("gpu_suspended", gpu=gpu)) == (set(), 1)


@pytest.mark.parametrize(
    ("readings", "origins"),
    [
        ([(0, 5, 1), (15, 6, 2), (15.5, 6, 2), (16, 6, 2), (30, 7, 3)], [None, None, None, "target", None]),
        ([(0, 5, None), (15, 6, None), (30, 6, None)], [None, None, "target"]),
        ([(0, 5, 1), (0.1, 5, 1), (15, 5, 1)], [None, "slowness", "target"]),
        ([(0, 5, 1), (15, 5, 2), (30, 5, 3)], [None, None, None]),
        ([(0, 5, None), (15, 5, None)], [None, None]),
        ([(0, None, 1), (15, None, 1)], [None, None]),
    ],
    ids=["freezes", "no energy", "frozen before the start", "a constant", "never seen to move", "no timestamp"],
)
def test_a_timestamp_that_stands_still(readings, origins):
    """Each reading is its time, its timestamp and its energy."""
    known, seen = KnownGpu("amd"), []
    for seconds, timestamp, energy in readings:
        gpu = Gpu(Identity(), firmware_timestamp=timestamp, energy_joules_total=energy)
        status = known.record("0000:05:00.0", "sysfs", gpu, seconds)
        assert bool(status.reading) != bool(status.failure)
        seen.append(status.failure and status.failure.origin)
    assert seen == origins


def test_a_frozen_table_stays_a_failure_when_sysfs_takes_over_from_the_library(mi300x):
    gpu = mi300x.addresses[2]
    mi300x.set(gpu, firmware_time=1000, energy=0)
    daemon = mi300x.serve()
    mi300x.set(gpu, firmware_time=2000)
    daemon.scrape()
    time.sleep(STALE_AFTER_SECONDS)
    assert failures(daemon.scrape()) == {gpu: "error"}
    mi300x.library_fault.write_text("crash")
    daemon.workers_of("amdsmi")[0].kill()
    page = daemon.scrape()
    assert (len(page.find("gpu_source_info", source="sysfs")), failures(page)) == (7, {gpu: "error"})
    mi300x.set(gpu, firmware_time=3000)
    assert daemon.scrape().down() == set()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("version", ["1.7", "1.9"])
def test_the_four_link_states(make_node, version, backend):
    node = make_node(AmdNode, version, library=True)
    disabled, mi308x_guest, mi350_guest, unlisted_guest, no_states = node.addresses[:5]
    node.set(disabled, status=[None, 1, 1, None, 1, 1, 1, 1])
    for gpu, device_id in ((mi308x_guest, "0x74bc"), (mi350_guest, "0x75b8")):
        put(node.device(gpu) / "device", device_id)
        node.set(gpu, status=[0] * 8)
    node.set(unlisted_guest, status=[2] * 8)
    node.set(no_states, status=[None] * 8)
    page = node.read(amd={"backend": backend})
    assert page.by("port", "link_up", gpu=disabled) == dict.fromkeys("124567", 1) | {"3": 0}
    for gpu in (mi308x_guest, mi350_guest, unlisted_guest, no_states):
        assert page.find("link_up", gpu=gpu) == []
        assert page.value("check_status", check="gpu_readable", target=gpu) == 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failed_page_is_believed_only_from_a_fixed_driver(mi300x, backend):
    linux_6_1, mixed, with_deferred, none_bad = mi300x.addresses[:4]
    for gpu, states in ((linux_6_1, "FFF"), (mixed, "RF"), (with_deferred, "FF"), (none_bad, "")):
        mi300x.set_bad_pages(gpu, states)
        mi300x.set_ecc(gpu, "umc", deferred=0 if gpu == with_deferred else None)
    page = mi300x.read(amd={"backend": backend})
    assert page.by("state", "gpu_bad_pages", gpu=linux_6_1) == {"unknown": 3}
    assert page.by("state", "gpu_bad_pages", gpu=mixed) == {"retired": 1, "pending": 0, "failed": 1}
    assert page.by("state", "gpu_bad_pages", gpu=with_deferred) == {"retired": 0, "pending": 0, "failed": 2}
    assert page.by("state", "gpu_bad_pages", gpu=none_bad) == {"retired": 0, "pending": 0, "failed": 0}
    assert page.find("ecc_errors_total", gpu=linux_6_1, severity="deferred") == []


def test_the_hives_count_of_fatal_errors(mi300x_sysfs):
    node, gpu = mi300x_sysfs, mi300x_sysfs.addresses[0]
    node.set_fatal_errors(2)
    assert read_in_process(node, gpu).fatal_errors == 2
    (node.device(gpu) / "ras/event_state").unlink()
    assert CardFiles(str(node.device(gpu))).fatal_errors() is None


@pytest.mark.parametrize("backend", BACKENDS)
def test_throttling_and_energy_in_table_1_3(make_node, backend):
    node = make_node(AmdNode, "1.3", library=True)
    mi250, mi100, radeon, unreported = node.addresses[:4]
    node.set_chip(mi250, "0x740c", 90010)
    node.set(mi250, throttle_bits=1 << 34 | 1 << 16)
    node.set_chip(mi100, "0x738c", 90008)
    node.set(mi100, throttle_bits=1 << 36 | 1 << 44)
    node.set_chip(radeon, "0x744c", 110000)
    node.set(radeon, throttle_bits=1 << 36)
    node.set(unreported, throttle_bits=None)
    page = node.read(amd={"backend": backend})
    calm = dict.fromkeys(("power_cap", "socket_thermal", "regulator_thermal", "memory_thermal"), 0)
    assert page.by("reason", "gpu_throttle_active", gpu=mi250) == calm | {"memory_thermal": 1, "power_cap": 1}
    assert page.by("reason", "gpu_throttle_active", gpu=mi100) == calm | {"socket_thermal": 1, "regulator_thermal": 1}
    assert set(page.by("gpu", "gpu_missing_info", part="throttle")) == {radeon, unreported}
    assert page.find("gpu_throttle_active", gpu=radeon) == page.find("gpu_throttle_active", gpu=unreported) == []
    assert [page.value("gpu_energy_joules_total", gpu=gpu) for gpu in (mi250, mi100)] == [500, None]


def test_a_table_without_residencies_is_a_blind_spot(mi300x_sysfs):
    node, gpu = mi300x_sysfs, mi300x_sysfs.addresses[0]
    put(node.device(gpu) / "gpu_metrics", table("1.5", node.table_values(gpu)))
    assert doctor(node).check("blind_spot", "throttling")["message"].endswith(f"cannot be seen on {gpu}")


@pytest.mark.parametrize("backend", ["auto", *BACKENDS])
def test_integrated_graphics_and_an_mi50_are_no_fault(mi300x, backend):
    for gpu, version in zip(mi300x.addresses, ("2.1", "3.0", "1.0"), strict=False):
        put(mi300x.device(gpu) / "gpu_metrics", table(version, {}))
        put(mi300x.device(gpu) / "product_name", f"A chip with table {version}")
        shutil.rmtree(mi300x.device(gpu) / "ras")
    assert doctor(mi300x, amd={"backend": backend}).problems() == {}
    integrated = [read_in_process(mi300x, gpu).identity.is_integrated for gpu in mi300x.addresses[:4]]
    assert integrated == [True, True, False, False]
