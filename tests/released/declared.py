"""The facts that are read from deploy/ and from the reference docs, which a test holds equal to the code."""

import re
from pathlib import Path

import yaml

from exporter.slurm.settings import DEFAULTS

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/gpunode-exporter"


def declared_facts():
    yield from documented_names()
    yield from rules()
    yield from chart_values(yaml.safe_load((CHART / "values.yaml").read_text()))
    yield from hook_variables()
    yield from node_conditions()


def table_rows(page, first_column):
    """The rows of each table of a page that has this first column, as dicts by column and without backticks."""
    for table in re.findall(r"(?:^\|.*\n)+", (ROOT / "docs" / page).read_text(), re.MULTILINE):
        columns, _, *rows = (
            [cell.strip(" `") for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.splitlines()
        )
        if columns[0] == first_column:
            yield from (dict(zip(columns, row, strict=True)) for row in rows)


def metric_fact(name, kind, labels):
    return f"metric {name} {kind} {','.join(sorted(labels))}".rstrip()


def documented_names():
    for row in table_rows("reference/metrics.md", "Name"):
        yield metric_fact(row["Name"], row["Type"], re.findall(r"\w+", row["Labels"]))
    for row in table_rows("reference/checks.md", "Check"):
        yield f"check {row['Check']}"
    for row in table_rows("reference/findings.md", "Finding"):
        yield f"finding {row['Finding']}"
        if row["Threshold"]:
            yield f"config health.thresholds.{row['Finding']}"


def node_conditions():
    source = (ROOT / "exporter/kubernetes/conditions.py").read_text()
    for name in re.findall(r'^\w+ = "(GPU\w+)"', source, re.MULTILINE):
        yield f"node-condition {name}"


def rules():
    for name in ("alerts.yml", "recording.yml"):
        for group in yaml.safe_load((ROOT / "deploy/prometheus" / name).read_text())["groups"]:
            for rule in group["rules"]:
                if "record" in rule:
                    yield f"recording-rule {rule['record']}"
                    continue
                yield f"alert {rule['alert']}"
                for label in rule.get("labels", {}):
                    yield f"alert {rule['alert']} label {label}"


def chart_values(values, prefix=""):
    for key, value in values.items():
        yield f"chart-value {prefix}{key}"
        if isinstance(value, dict):
            yield from chart_values(value, f"{prefix}{key}.")


def hook_variables():
    """The settings, and the variables of Slurm's and of ours that the hook reads from its environment."""
    source = "".join((ROOT / "exporter" / path).read_text() for path in ("slurm/settings.py", "cli/slurm_check.py"))
    for name in (*DEFAULTS, *re.findall(r'\.get\("([A-Z_]+)"', source)):
        yield f"slurm-hook {name}"
