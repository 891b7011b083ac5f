"""Runs every incident file in this folder."""

import re
from functools import cache
from pathlib import Path

import pytest

from exporter.health.rules import RULES
from tests.rigs.incidents import STEPS, IncidentError, read_incidents
from tests.rigs.tools import ROOT

FILES = sorted(Path(__file__).parent.glob("*.y*ml"))


@cache
def run_file(path):
    return [incident.run() for incident in read_incidents(path)]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_incident_file(path):
    try:
        assert run_file(path)
    except IncidentError as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None


def test_every_finding_is_raised_and_ended_in_an_incident():
    assert set(RULES) - {name for path in FILES for _, ended in run_file(path) for name in ended} == set()


def test_the_manual_names_every_step_and_its_example_runs(tmp_path):
    manual = (ROOT / "docs/development/incidents.md").read_text()
    assert [step for step in STEPS if not re.search(f"`{step}[`:]", manual)] == []
    (tmp_path / "example.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", manual)[1])
    assert run_file(tmp_path / "example.yaml") == [({"xid_serious"}, {"xid_serious"})]


@pytest.mark.parametrize(
    ("steps", "line", "words"),
    [
        ("- wiat: 5m", 4, "the nearest is 'wait'"),
        ("- wait: soon", 4, "is not a duration"),
        ("- set:\n        gpu: 0\n        row_remap_faild: true", 6, "the nearest is 'row_remap_failed'"),
        ("- set: {gpu: 0, pcie_width_lanes: wide}", 4, "cannot be 'wide'"),
        ("- set: {gpu: 0, links.18.up: false}", 4, "no link 18"),
        ("- reset: 4", 4, "from 0 to 3"),
        ("- fail:\n        gpu: 0\n        reason: broken", 6, "'broken'"),
        ("- stop\n    - read", 5, "the daemon is stopped"),
        ("- config: {health: {windw: 5m}}", 4, "'health.window'"),
        ("- expect: {verdict: healthy, findings: {link_dwn: 0}}", 4, "the nearest is 'link_down'"),
        ("- expect: drain", 4, "expected verdict 'drain', but got 'healthy'"),
        ("- expect:\n        verdict: healthy\n        findings: {link_down: 1}", 6, "expected findings"),
        ("- wait: [", 5, "invalid YAML"),
        ("- set: {gpu: 0, ecc_errors_total.dram.uncorected: 1}", 4, "the nearest is 'uncorrected'"),
        ("- rise: {gpu: 0, links.7.errors_total.crcc: 1}", 4, "the nearest is 'crc'"),
        ("- set: {gpu: 0, gaps.eec: {reason: error}}", 4, "the nearest is 'ecc'"),
        ("- set: {gpu: 0, gaps.ecc: {reason: error, detial: x}}", 4, "the nearest is 'detail'"),
        ("- set: {gpu: 0, ecc_enabled: {curent: true}}", 4, "the nearest is 'current'"),
        ("- set: {gpu: 0, fabric_state: faild}", 4, "completed, failed"),
        ("- set: {gpu: 0, recovery_action: reboot}", 4, "reboot_node"),
        ("- set: {gpu: 0, utilization_ratio.compute: 90}", 4, "from 0 to 1"),
        ("- set: {gpu: 0, identity: null}", 4, "cannot be removed"),
        ("- set: {gpu: [], row_remap_failed: true}", 4, "from 0 to 3"),
        ("- set: {gpu: 0}", 4, "NAME: VALUE"),
        ("- set:\n        gpu: 0\n        gpu: 1", 6, "'gpu' is given twice"),
        ("- rise: {gpu: 0, row_remap_failed: 1}", 4, "not a number"),
        ("- rise: {gpu: 0, power_watts: 1}", 4, "reports no power_watts"),
        ('- kernel: "Xid (PCI:<slot4>): 119"', 4, "<slot0> to <slot3>"),
        ('- kernel: "name=<unknown> <GPU1>"', 4, "<GPU1> stands for nothing"),
        ("- kernel: NVRM: Xid (PCI:<slot3>): 119", 4, "in quotes"),
        ("- kernel: {{gpu}}", 4, "in quotes"),
        ("- kernel: !tag x", 4, "tag is not allowed"),
        ("- wait: 2024-13-45", 4, "looks like a date"),
        ("- wait: -5m", 4, "above 0"),
        ("- wait", 4, "'wait: 10m'"),
        ("- pause: -1m", 4, "above 0"),
        ("- read: 0", 4, "'read: 3'"),
        ("- read: 5m", 4, "'wait' takes a duration"),
        ("- ack: 1", 4, "'ack: {gpu: 1"),
        ("- reset: 1.0", 4, "from 0 to 3"),
        ("- config", 4, "'config: {}'"),
        ("- clock_step: +1h\n    - wiat", 5, "unknown step"),
        ("- expect: Healthy", 4, "one of drain, healthy"),
        ("- expect: {verdict: healthy, finding: {}}", 4, "the nearest is 'findings'"),
        ("- expect: {verdict: healthy, events: {fell_of_bus: 0}}", 4, "the nearest is 'fell_off_bus'"),
        ("- read\n  node: {gpus: -1}\n- name: next\n  timeline:", 5, "from 1 to 15 GPUs"),
    ],
)
def test_a_mistake_in_an_incident_is_named_with_its_line(tmp_path, steps, line, words):
    path = tmp_path / "bad.yaml"
    path.write_text(f"- name: bad\n  timeline:\n    - read\n    {steps}\n    - expect: healthy\n")
    with pytest.raises(IncidentError) as caught:
        run_file(path)
    assert str(caught.value).startswith(f"{path}:{line}: ")
    assert words in str(caught.value)
