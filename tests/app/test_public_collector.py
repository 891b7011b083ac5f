"""`GpuNodeCollector`, in a user's own process and registry."""

import logging
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import structlog
from prometheus_client import CollectorRegistry, generate_latest

from exporter import GpuNodeCollector
from tests.rigs.exporter import PATIENCE_SECONDS, Page, eventually
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.tools import ROOT


@pytest.fixture
def node(make_node, monkeypatch):
    node = make_node(NvidiaNode, count=2)
    for name, value in node.environment.items():
        monkeypatch.setenv(name, value)
    node.configure()
    return node


def process_state():
    handlers = [signal.getsignal(number) for number in signal.Signals]
    logs = list(logging.root.handlers), logging.root.level, dict(structlog.get_config())
    return handlers, logs, psutil.Process().children(), set(threading.enumerate()), len(os.listdir("/proc/self/fd"))  # noqa: PTH208


def series(page):
    """Without those that come and go as the surveys finish."""
    return {
        (sample.name, *sorted(sample.labels.items()))
        for sample in page.samples
        if sample.name.startswith(("gpunode_gpu", "gpunode_link", "gpunode_ecc", "gpunode_collector", "DCGM"))
        and not re.search("activity|ACTIVE|OCCUPANCY|X_BYTES|BANDWIDTH|pcie_.*_per_second|missing_info", sample.name)
    }


def test_it_gives_the_daemons_series_to_many_scrapers_and_leaves_nothing_behind(node):
    daemon = node.serve(compat={"dcgm": True}, web={"disabled_families": ["gpunode_link_errors_total"]})
    expected = series(daemon.scrape())
    daemon.stop()
    before, registry = process_state(), CollectorRegistry()
    with GpuNodeCollector(node.config_file) as collector, ThreadPoolExecutor(8) as scrapers:
        registry.register(collector)
        pages = [Page(text.decode()) for text in scrapers.map(generate_latest, [registry] * 16)]
        assert process_state()[:2] == before[:2]
    described = {metric.name for metric in collector.describe()}
    assert all(series(page) == expected for page in pages)
    assert {sample.name.removesuffix("_total") for sample in pages[0].samples} <= described
    assert "gpunode_link_errors" not in described
    assert (process_state(), generate_latest(registry)) == (before, b"")


def test_closing_it_ends_a_scrape_that_waits_on_a_hung_gpu(node):
    node.fault("hang", node.addresses[0])
    node.record_calls()
    before = psutil.Process().children()
    with ThreadPoolExecutor(1) as scraper:
        with GpuNodeCollector(str(node.config_file)) as collector:
            scrape = scraper.submit(collector.collect)
            eventually(lambda: node.calls("nvmlDeviceGetUtilizationRates"))
        assert scrape.result() == []
    collector.close()
    assert psutil.Process().children() == before


def test_a_bad_config_file_is_a_value_error_with_its_line(tmp_path):
    (tmp_path / "bad.yaml").write_text("log:\n  levle: info\n")
    with pytest.raises(ValueError, match=r"bad.yaml:2: unknown key"):
        GpuNodeCollector(tmp_path / "bad.yaml")


def test_the_example_in_the_manual(node):
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/reference/python.md").read_text())[1]
    assert len(example.splitlines()) <= 10
    command = [sys.executable, "-W", "error", "-c", example]
    done = subprocess.run(
        command, cwd=node.folder, capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=True
    )
    assert (Page(done.stdout).by("gpu", "gpu_up"), done.stderr) == (dict.fromkeys(node.addresses, 1), "")
