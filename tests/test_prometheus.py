"""The pages, as a real Prometheus and promtool see them."""

import re
import threading

import pytest

from tests.rigs.amd.node import AmdNode
from tests.rigs.exporter import eventually
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import field
from tests.rigs.prometheus import prometheus
from tests.rigs.tools import ROOT, prometheus_program, run

VARYING = re.compile(r"(?m)^(gpunode_(?:process|\w+_duration_seconds|\w+_timestamp_seconds)\S*) \S+$")


def test_rate_of_a_link_is_the_known_value_on_both_vendors(h100, mi300x, tmp_path):
    nvidia_gpu, wire = h100.addresses[0], mi300x.wires()[0]
    h100.set(nvidia_gpu, field("NVLINK_THROUGHPUT_DATA_TX", f"1000+{2**20}", scope=7))
    daemons, stop = [node.serve(sampling={"share_window": 1}) for node in (h100, mi300x)], threading.Event()
    threading.Thread(target=mi300x.keep_time, args=[wire.gpu, stop], daemon=True).start()
    try:
        with prometheus(tmp_path / "prometheus", daemons) as server:
            eventually(lambda: server.value("sum(count_over_time(gpunode_gpus_usable[1m]) >= bool 8)") == 2, 60)

            def rate(gpu, port):
                return server.value(f'rate(gpunode_link_transmit_bytes_total{{gpu="{gpu}", port="{port}"}}[12s])')

            assert rate(nvidia_gpu, 7) == pytest.approx(2**30, rel=0.05)
            assert rate(wire.gpu, wire.port) == pytest.approx(2**30, rel=0.05)
            assert server.value("sum(gpunode_gpu_up)") == 16
            assert server.value("min(min_over_time(up[1m]))") == 1
    finally:
        stop.set()


@pytest.mark.parametrize("name", ["h100", "mi300x"])
def test_golden_pages(make_node, request, name):
    node = make_node(NvidiaNode, count=2) if name == "h100" else make_node(AmdNode)
    # Two GPUs show every kind of series, and keep the page short enough to review.
    text = node.read(sampling={"ignore_gpus": node.addresses[2:]}).text
    run(prometheus_program("promtool"), "check", "metrics", input=text)
    # Facts of the test machine have no place in the page that is kept.
    text = re.sub(r"(?m)^.*gpunode_node_(info|cpu_cores|cpu_threads|memory).*\n", "", text)
    golden = ROOT / f"tests/golden/{name}.prom"
    if request.config.getoption("--update"):
        golden.write_text(VARYING.sub(r"\1 0", text))
    assert VARYING.sub(r"\1 0", text) == golden.read_text(), "if the change is meant, run scripts/test --update"


def test_the_demo_page_passes_promtool(bare):
    daemon = bare.serve("--demo")
    assert run(prometheus_program("promtool"), "check", "metrics", input=daemon.scrape().text) == ""
