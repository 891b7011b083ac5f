"""Dashboards and rules against the declarations, and every panel against a real Prometheus."""

import json
import re
import sys

import pytest
import yaml

from exporter.checks.report import ALL_CHECKS
from exporter.collectors.page import ALL_FAMILIES
from exporter.findings.catalogue import RULES
from tests.rigs.exporter import eventually
from tests.rigs.files import put
from tests.rigs.nvidia.profiles import ecc
from tests.rigs.prometheus import prometheus
from tests.rigs.tools import ROOT, run

PANELS = [
    panel for path in sorted(ROOT.glob("grafana/dashboards/*.json")) for panel in json.loads(path.read_text())["panels"]
]
RULE_FILES = [ROOT / "deploy/prometheus" / name for name in ("alerts.yml", "recording.yml")]
PROMETHEUS_RULES = [
    rule for path in RULE_FILES for group in yaml.safe_load(path.read_text())["groups"] for rule in group["rules"]
]


def test_the_committed_json_is_current():
    pytest.importorskip("grafana_foundation_sdk", reason="Grafana's SDK needs Python 3.11")
    assert run(sys.executable, ROOT / "grafana/generate.py", "--check") == ""


def test_every_metric_label_finding_and_check_that_is_used_is_declared():
    families = {family.name: set(family.labels) for family in ALL_FAMILIES}
    recorded = {}
    for rule in (rule for rule in PROMETHEUS_RULES if "record" in rule):
        words = set(re.findall(r"[\w:]+", rule["expr"]))
        recorded[rule["record"]] = words.union(*(recorded[word] for word in words & recorded.keys()))
    uses = [(target["expr"], target.get("legendFormat", "")) for panel in PANELS for target in panel["targets"]]
    uses += [(rule["expr"], str(rule.get("annotations"))) for rule in PROMETHEUS_RULES]
    assert all(panel["description"] for panel in PANELS)
    for expression, template in uses:
        names = re.findall(r"[\w:]*gpunode_[\w:]+", expression)
        known = {"job", "instance"}.union(*((families | recorded)[name] for name in names))
        groups = re.findall(r"(?:by|on|ignoring|group_left) \(([^)]*)\)", expression)
        used = {*re.findall(r"(\w+)[=!]~?=?\"", expression), *re.findall(r"\w+", " ".join(groups))}
        assert {*used, *re.findall(r"(?:\{\{|\$labels\.)(\w+)", template)} <= known, expression
        for label, declared in (("finding", set(RULES)), ("check", {check.name for check in ALL_CHECKS})):
            for values in re.findall(rf'{label}[=!]~?"([^"]+)"', expression):
                assert set(values.split("|")) <= declared


@pytest.mark.parametrize("vendor", ["h100", "mi300x_sysfs"])
def test_every_panel_has_data_on_a_node_of_one_vendor(request, vendor, tmp_path):
    node = request.getfixturevalue(vendor)
    (node.folder / "home/.triton/cache").mkdir(parents=True)
    if vendor == "h100":
        idle_job = {"ComputeRunningProcesses": (7, 1), "UtilizationRates": (0, 0)}
        node.set(node.addresses[0], ecc("uncorrected", "dram", 1) | idle_job)
    else:
        node.set_ecc(node.addresses[0], "umc", uncorrected=1)
        node.set(node.addresses[0], gfx=0)
        put(node.sysfs / "class/kfd/kfd/proc/7/vram_10001", 1)
    put(node.procfs / "7/status", "Uid: 0")
    daemon = node.serve(jit_cache={"enabled": True})
    if vendor != "h100":
        node.advance()
    variables = {"$instance": daemon.url.removeprefix("http://"), "$__rate_interval": "1m"}

    def answers(target):
        return server.query(re.sub(r"\$(instance|__rate_interval)", lambda it: variables[it[0]], target["expr"]))

    def dead_panels():
        return [panel["title"] for panel in PANELS if not any(list(map(answers, panel["targets"])))]

    put(tmp_path / "recording.yml", RULE_FILES[1].read_text().replace("offset 30m", "offset 2s"))
    with prometheus(tmp_path / "prometheus", [daemon], rule_files=[str(tmp_path / "recording.yml")]) as server:
        eventually(
            lambda: server.query(
                "instance:gpunode_link_transmit_bytes:rate5m and on () owner_gpu:gpunode_gpu_idle:ratio"
            ),
            60,
        )
        assert dead_panels() == []
