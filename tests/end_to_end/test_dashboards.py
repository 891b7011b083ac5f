"""Dashboards and rules against the declarations, and every panel against a real Prometheus."""

import json
import re
import sys

import pytest
import yaml

from exporter.app.features import CHECKS
from exporter.app.rendering import ALL_FAMILIES
from exporter.data_path.readings import LINK_DOWNED, WIRE_ERRORS
from exporter.health.rules import RULES
from tests.rigs.data_path import DataPathRig
from tests.rigs.exporter import eventually
from tests.rigs.files import put
from tests.rigs.grafana import expression_of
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


def test_every_rdma_error_that_is_named_is_one_that_blames_the_wire():
    for path in RULE_FILES:
        for names in re.findall(r"error=~?[\"']([\w|]+)", path.read_text()):
            assert set(names.split("|")) in ({*WIRE_ERRORS}, {LINK_DOWNED})


def test_a_site_can_load_either_rule_file_alone():
    """Only the rules for the dashboards' column of owners read the other file."""
    for path in RULE_FILES:
        groups = [it for it in yaml.safe_load(path.read_text())["groups"] if it["name"] != "gpunode-finding-owners"]
        own = {rule.get("record") for group in groups for rule in group["rules"]}
        assert set(re.findall(r"\w+:gpunode_\w+:\w+", str(groups))) <= own


def test_the_committed_json_is_current():
    pytest.importorskip("grafana_foundation_sdk", reason="Grafana's SDK needs Python 3.11")
    assert run(sys.executable, ROOT / "grafana/generate.py", "--check") == ""


def test_every_metric_label_finding_and_check_that_is_used_is_declared():
    families = {family.name: set(family.labels) for family in ALL_FAMILIES}
    recorded = {}
    for rule in (rule for rule in PROMETHEUS_RULES if "record" in rule):
        words = set(re.findall(r"[\w:]+", rule["expr"]))
        recorded[rule["record"]] = words.union(*((families | recorded).get(word, ()) for word in words))
    uses = [(target["expr"], target.get("legendFormat", "")) for panel in PANELS for target in panel["targets"]]
    uses += [(rule["expr"], str(rule.get("annotations"))) for rule in PROMETHEUS_RULES]
    assert all(panel["description"] for panel in PANELS)
    for expression, template in uses:
        names = re.findall(r"[\w:]*gpunode_[\w:]+", expression)
        made = re.findall(r'"(\w+)",\s+"[^"]*",\s+"', expression)  # by label_replace and label_join
        made += re.findall(r'count_values by \([^)]*\) \("(\w+)"', expression)
        known = {"job", "instance", "follows", *made}.union(*((families | recorded)[name] for name in names))
        assert set(re.findall(r"[\w:]*gpunode_[\w:]+", template)) <= {*families, *recorded}, template
        groups = re.findall(r"(?:by|on|ignoring|group_left) \(([^)]*)\)", expression)
        used = {*re.findall(r"(\w+)[=!]~?=?\"", expression), *re.findall(r"\w+", " ".join(groups))}
        assert {*used, *re.findall(r"(?:\{\{|\$labels\.)(\w+)", template)} <= known, expression
        for label, declared in (("finding", set(RULES)), ("check", {check.name for check in CHECKS})):
            for values in re.findall(rf'{label}[=!]~?"([^"]+)"', expression):
                for pattern in values.split("|"):
                    assert any(re.fullmatch(pattern, name) for name in declared), pattern


@pytest.mark.parametrize("vendor", ["h100", "mi300x_sysfs"])
def test_every_panel_has_data_on_a_node_of_one_vendor(request, vendor, tmp_path):
    node = request.getfixturevalue(vendor)
    (node.folder / "home/.triton/cache").mkdir(parents=True)
    if vendor == "h100":
        idle_job = {"ComputeRunningProcesses": (7, 1, 8, 1), "UtilizationRates": (0, 0)}
        node.set(node.addresses[0], ecc("uncorrected", "dram", 1) | idle_job)
    else:
        node.set_ecc(node.addresses[0], "umc", uncorrected=1)
        node.set(node.addresses[0], gfx=0)
        put(node.sysfs / "class/kfd/kfd/proc/7/vram_10001", 1)
        put(node.sysfs / "class/kfd/kfd/proc/8/vram_10001", 1)
    for gpu in node.addresses[1:]:
        if vendor == "h100":
            node.set(gpu, {"UtilizationRates": (100, 50)})
        else:
            node.set(gpu, gfx=100)
    path = DataPathRig(node, nvswitches=4 if vendor == "h100" else 0)
    path.set_errors(path.switches[node.addresses[1]], fatal=1)
    put(node.procfs / "7/status", "Uid: 0")
    put(node.procfs / "8/status", "Uid: 4242")
    put(node.procfs / "8/cgroup", "0::/system.slice/vllm.service")
    put(node.procfs / "7/cgroup", "0::/system.slice/slurmstepd.scope/job_4711/step_0/user/task_0")
    daemon = node.serve(jit_cache={"enabled": True})
    if vendor != "h100":
        node.advance()

    def answers(target):
        return server.query(expression_of(target, daemon.url.removeprefix("http://"), job="4711"))

    def dead_panels():
        return [panel["title"] for panel in PANELS if not any(list(map(answers, panel["targets"])))]

    put(tmp_path / "recording.yml", RULE_FILES[1].read_text().replace("offset 30m", "offset 2s"))
    rule_files = [str(RULE_FILES[0]), str(tmp_path / "recording.yml")]
    with prometheus(tmp_path / "prometheus", [daemon], rule_files=rule_files) as server:
        slowest_rules = (
            "instance:gpunode_link_transmit_bytes:rate5m",
            "instance:gpunode_rdma_port_transmit_bytes:rate5m",
            "instance:gpunode_pcie_errors:rate5m",
            "owner_gpu:gpunode_gpu_idle:ratio",
            "gpu:gpunode_busy_power_to_median:ratio",
            'ALERTS{alertname="PcieFault"}',
        )
        eventually(lambda: all(map(server.query, slowest_rules)))
        if vendor == "h100":
            node.set(node.addresses[0], {"TotalEnergyConsumption": 123_556_789})
        eventually(lambda: server.query("gpunode_job_gpu_energy_joules_total > 0"))
        # The node's drain began before the first scrape, and has not ended. test_drain_panels.py fills these.
        assert dead_panels() == ["Drains by finding", "How drains ended", "How findings ended"]
        (by_user,) = (panel["targets"][0] for panel in PANELS if panel["title"] == "Memory by user")
        assert [labels for labels, _ in answers(by_user)] == [{"user": "no user name: see owners.user_names"}]
        for panel in (panel for panel in PANELS if panel["title"] in ("Findings", "Needs attention")):
            shown = {(labels["gpu"], labels["finding"]) for labels, _ in answers(panel["targets"][0])}
            assert {("whole node", "pcie_fatal_error"), (node.addresses[0], "ecc_uncorrectable")} <= shown
