"""Whole pages pass promtool, and equal the reviewed copies in tests/golden."""

import re

import pytest

from exporter import __version__
from tests.rigs.amd.node import AmdNode
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.tools import ROOT, prometheus_program, run

VARYING = re.compile(r"(?m)^(gpunode_(?:process|\w+_duration_seconds|\w+_timestamp_seconds)\S*) \S+$")


@pytest.mark.parametrize("name", ["h100", "mi300x"])
def test_golden_pages(make_node, request, name):
    node = make_node(NvidiaNode, count=2) if name == "h100" else make_node(AmdNode)
    # Two GPUs show every kind of series, and keep the page short enough to review.
    text = node.read(sampling={"ignore_gpus": node.addresses[2:]}).text
    run(prometheus_program("promtool"), "check", "metrics", input=text)
    # Facts of the test machine have no place in the page that is kept.
    text = re.sub(r"(?m)^.*gpunode_node_(info|cpu_cores|cpu_threads|memory).*\n", "", text)
    text = text.replace(f'build_info{{version="{__version__}"}}', 'build_info{version="VERSION"}')
    golden = ROOT / f"tests/golden/{name}.prom"
    if request.config.getoption("--update"):
        golden.write_text(VARYING.sub(r"\1 0", text))
    assert VARYING.sub(r"\1 0", text) == golden.read_text(), "if the change is meant, run scripts/test --update"


def test_the_demo_page_passes_promtool(bare):
    daemon = bare.serve("--demo")
    assert run(prometheus_program("promtool"), "check", "metrics", input=daemon.scrape().text) == ""
