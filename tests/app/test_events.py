"""A fault event brings the verdict with no scraper and no reading."""

import asyncio
import os
import select

import pytest

from exporter.config import Config
from exporter.core.gpu import XidsSeen
from exporter.health.kernel_log import KernelLog
from exporter.health.service import HealthService
from tests.rigs.exporter import PATIENCE_SECONDS, eventually
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode


@pytest.fixture
def node(make_node):
    return make_node(NvidiaNode, count=2)


def drained(daemon):
    return eventually(lambda: [entry for entry in daemon.logs() if "xid_serious" in str(entry.values())])


def test_a_kernel_line_is_judged_with_no_reading_and_the_next_one_asks_for_the_kept_flags(node):
    daemon, gpu = node.serve(), node.addresses[0]
    daemon.scrape()
    node.set(gpu, {"UnrepairableMemoryFlag": 1})
    node.record_calls()
    node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 64, text")
    drained(daemon)
    assert daemon.scrape().value("gpu_memory_unrepairable", gpu=gpu) == 1
    assert len(node.calls("nvmlDeviceGetCurrPcieLinkWidth")) == len(node.addresses)


def test_the_daemon_confirms_a_fault_by_itself_long_before_its_idle_interval(node):
    gpu = node.addresses[0]
    node.set(gpu, {"RemappedRows": (0, 1, 1, 0)})
    daemon = node.serve(sampling={"share_window": 1, "idle_interval": "1h"})
    assert eventually(lambda: [entry for entry in daemon.logs() if "repair_pending" in str(entry.values())])


def test_without_a_kernel_log_nvmls_xid_brings_the_verdict_and_is_counted_once(node):
    daemon, gpu = node.serve(health={"read_kernel_log": False}), node.addresses[1]
    node.xid_event(gpu, 79)
    drained(daemon)
    assert daemon.scrape().value("xid_errors_total", gpu=gpu, xid=79) == 1


def test_an_xid_that_is_collected_apart_from_the_watch_is_an_event_too():
    events = []
    service = HealthService(Config(), "command", lambda: events.append("Xid"), simulated=True)
    for _ in range(2):
        service.add_xids("0000:10:00.0", XidsSeen("worker", {79: 1}))
    assert events == ["Xid"]


def test_the_verdict_does_not_wait_for_a_gpu_that_hangs(node):
    daemon, gpu = node.serve(sampling={"deadline": "10m"}), node.addresses[0]
    node.fault("hang", gpu)
    node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 119, text")
    assert drained(daemon)


def test_a_page_that_is_shared_gets_the_new_verdict(node):
    daemon, gpu = node.serve(sampling={"share_window": "10m"}), node.addresses[0]
    node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 79, text")
    drained(daemon)
    assert daemon.health()["verdict"]["action"] == "reboot"


def test_a_reload_asks_for_what_is_kept(node):
    daemon, gpu = node.serve(), node.addresses[0]
    node.set(gpu, {"PersistenceMode": 0})
    daemon.reload()
    assert daemon.scrape().value("gpu_persistence_mode_enabled", gpu=gpu) == 0


def test_the_kernel_log_has_news_once_a_file_appears_grows_or_is_replaced(tmp_path):
    path, log = tmp_path / "log", KernelLog(str(tmp_path / "log"))
    for change in (path.touch, lambda: path.write_text("one\n"), lambda: put(path, "two"), path.unlink):
        log.read_batch()
        if log.is_behind:  # the rest of a replaced file is read first
            log.read_batch()
        assert not log.may_have_news()
        change()
        assert log.may_have_news()


def test_a_device_wakes_its_reader_for_each_line_and_not_because_its_writer_has_left(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "log")
    monkeypatch.setattr("exporter.health.kernel_log.poll_in_thread", None)

    async def follow():
        log = KernelLog(str(tmp_path / "log"))
        log.read_batch()
        with select.epoll() as watcher:
            for line in (b"one", b"two"):
                waiting = asyncio.create_task(log.wait_for_news(watcher))
                await asyncio.wait([waiting], timeout=0.05)
                assert not waiting.done()
                (tmp_path / "log").write_bytes(line + b"\n")
                await asyncio.wait_for(waiting, PATIENCE_SECONDS)
                assert log.read_batch().lines == (line,)
        log.close()

    asyncio.run(follow())


def test_a_device_has_news_while_it_has_something_to_read(tmp_path):
    os.mkfifo(tmp_path / "log")
    log = KernelLog(str(tmp_path / "log"))
    log.read_batch()
    with (tmp_path / "log").open("wb", buffering=0) as kernel:
        assert not log.may_have_news()
        kernel.write(b"one\n")
        assert log.may_have_news()
        assert (log.read_batch().lines, log.may_have_news()) == ((b"one",), False)
    log.close()
