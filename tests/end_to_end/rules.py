"""The shipped rules, under promtool or in a real Prometheus."""

import json
import re

import yaml

from tests.rigs.tools import ROOT, prometheus_program, run

RULES = ROOT / "deploy/prometheus"
GROUPS = [
    group
    for name in ("alerts.yml", "recording.yml")
    for group in yaml.load((RULES / name).read_text(), yaml.CSafeLoader)["groups"]
]
ALERTS = {rule["alert"]: rule for group in GROUPS for rule in group["rules"] if "alert" in rule}


def _input_series(series):
    """A series is node n1's unless it names an instance, and constant unless its minutes are spelt out."""
    for name, value in series.items():
        defaults = "".join(
            f'{label}="{default}", '
            for label, default in (("job", "gpunode"), ("instance", "n1"))
            if not re.search(rf"\b{label}=", name)
        )
        yield {
            "series": name.replace("{", "{" + defaults, 1),
            "values": value if isinstance(value, str) else f"{value:f}+0x60",
        }


def _with_only(annotation, rule):
    return rule | {"annotations": {key: it for key, it in rule.get("annotations", {}).items() if key == annotation}}


def _promtool(folder, tests, annotation=None):
    """Only the annotation under test is kept, since promtool would expand every one in every minute."""
    groups = [
        group | {"rules": [_with_only(annotation, rule) for rule in group["rules"]]}
        for group in GROUPS
        if group["name"] != "gpunode-next-steps" or annotation == "description"
    ]
    order = sorted((group["name"] for group in groups), key=lambda name: name in ("gpunode-alerts", "gpunode-warnings"))
    document = {"rule_files": ["rules.yml"], "group_eval_order": order, "tests": tests}
    (folder / "rules.yml").write_text(json.dumps({"groups": groups}))
    (folder / "test.yml").write_text(json.dumps(document))
    return run(prometheus_program("promtool"), "test", "rules", folder / "test.yml")


def promtool_test(folder, cases, eval_time="1h"):
    """Each case is series, and expressions with their values at that time."""
    tests = [
        {
            "interval": "1m",
            "input_series": list(_input_series(series)),
            "promql_expr_test": [
                {"expr": expression, "eval_time": eval_time, "exp_samples": [{"labels": "{}", "value": value}]}
                for expression, value in wanted.items()
            ],
        }
        for series, wanted in cases
    ]
    return _promtool(folder, tests)


def promtool_annotation_test(folder, annotation, cases, eval_time="1h"):
    """Each case is series, an alert's name, and the labels and annotation of the one such alert that fires then.

    Where several fire, the labels and the annotation are lists.
    """
    tests = []
    for series, name, labels, text in cases:
        alerts = [
            {"exp_labels": {"job": "gpunode", **ALERTS[name]["labels"], **own}, "exp_annotations": {annotation: it}}
            for own, it in (zip(labels, text, strict=True) if isinstance(text, list) else [(labels, text)])
        ]
        wanted = {"alertname": name, "eval_time": eval_time, "exp_alerts": alerts}
        tests.append({"interval": "1m", "input_series": list(_input_series(series)), "alert_rule_test": [wanted]})
    return _promtool(folder, tests, annotation)


def minutes(*spans):
    """An hour's values from triples of a value, its first minute and the minute after its last. Later ones win."""
    values = {minute: value for value, start, end in spans for minute in range(start, end)}
    return " ".join(str(values.get(minute, "stale")) for minute in range(61))


def busy_gpus(gpus, *, megahertz=1900, watts=690, busy=1, model="H100", labels=""):
    """The series of GPUs that are alike. A value of None leaves its series out."""
    series = {}
    for gpu in gpus:
        own = f'{labels}gpu="{gpu}"'
        hertz = (
            re.sub(r"\d+", r"\g<0>000000", megahertz) if isinstance(megahertz, str) else megahertz and megahertz * 1e6
        )
        series |= {
            f'gpunode_gpu_info{{{own}, model="{model}"}}': 1,
            f'gpunode_gpu_clock_hertz{{{own}, clock="graphics"}}': hertz,
            f"gpunode_gpu_power_watts{{{own}}}": watts,
            f'gpunode_gpu_utilization_ratio{{{own}, engine="compute"}}': busy,
        }
    return {name: value for name, value in series.items() if value is not None}


def waiting_gpus(
    gpus, *, node="n1", job='slurm_job="7"', share=1, busy=1, memory=0, watts=130, limit=700, links="5+0x60"
):
    """Returns the series of a job's GPUs, by default as in a hung collective. A value of None leaves its series out."""
    series = {}
    for gpu in gpus:
        own = f'instance="{node}", gpu="{gpu}"'
        series |= {
            f"gpunode_job_gpu_share_ratio{{{own}, {job}}}": share,
            f'gpunode_gpu_utilization_ratio{{{own}, engine="compute"}}': busy,
            f'gpunode_gpu_utilization_ratio{{{own}, engine="memory"}}': memory,
            f"gpunode_gpu_power_watts{{{own}}}": watts,
            f"gpunode_gpu_power_limit_watts{{{own}}}": limit,
            f'gpunode_link_transmit_bytes_total{{{own}, port="0"}}': links,
            f'gpunode_link_receive_bytes_total{{{own}, port="0"}}': links,
        }
    return {name: value for name, value in series.items() if value is not None}


def series_of(page):
    """Prometheus stores no empty label."""
    spelt = {
        it.name + "{" + ", ".join(f'{k}="{v}"' for k, v in it.labels.items() if v) + "}": it.value
        for it in page.samples
    }
    return spelt | {"up{}": 1}


def alerting(folder, address):
    """Prometheus's config for the shipped alerts, with their waits cut short."""
    rules = re.sub(r"(for:|offset) \d+m", r"\1 1s", (RULES / "alerts.yml").read_text())
    (folder / "alerts.yml").write_text(rules.replace(":count[5m]", ":count[2s]"))
    return {
        "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
        "rule_files": [str(folder / "alerts.yml")],
        "alerting": {"alertmanagers": [{"static_configs": [{"targets": [address]}]}]},
    }


def alerts_in(messages, status="firing"):
    labels = (alert["labels"] for message in messages for alert in message["alerts"] if alert["status"] == status)
    return {(it["alertname"], it.get("gpu"), it.get("action")) for it in labels}
