"""The rules, under promtool and from end to end."""

import json
import re
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import Request

import pytest
import yaml

from tests.rigs.exporter import DIRECT, eventually
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import MIB
from tests.rigs.prometheus import free_address, prometheus, prometheus_3
from tests.rigs.tools import ROOT, debian_programs, prometheus_program, run

RULES = ROOT / "deploy/prometheus"
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load((RULES / "alerts.yml").read_text())["groups"][0]["rules"]}


def finding(name, action="drain"):
    return {f'gpunode_finding_start_timestamp_seconds{{gpu="G", finding="{name}", action="{action}"}}': 1}


FAULTS = {
    "GpuMissing": finding("gpu_missing", "reboot"),
    "GpuUnresponsive": finding("gpu_unresponsive"),
    "GpuSeriousXid": finding("xid_serious", "reset"),
    "XgmiUncorrectableErrors": finding("xgmi_uncorrectable"),
    "GpuEccUncorrectable": finding("ecc_uncorrectable", "reset"),
    "GpuLinkDown": finding("link_down"),
    "GpuThermalSlowdown": finding("thermal_slowdown"),
    "GpuNeedsAction": finding("pcie_narrow"),
    "GpuFaultWatched": finding("xgmi_uncorrectable", "watch"),
    "XgmiCorrectedErrorsRising": finding("xgmi_corrected_rising", "watch"),
    "GpuEccCorrectedRising": finding("ecc_corrected_rising", "watch"),
    "JitCacheHung": {'gpunode_jit_cache_problem{cache="c", problem="lock_stuck"}': 1},
    "JitCacheBroken": {'gpunode_jit_cache_problem{cache="c", problem="no_space"}': 1},
    "CufftPlansSlow": {
        'gpunode_cufft_plan_duration_seconds{gpu="G", cache="warm"}': 0.06,
        'gpunode_cufft_plan_slow_threshold_seconds{gpu="G"}': 0.01,
    },
    "CufftProbeFailing": {
        'gpunode_cufft_probe_outcome_info{gpu="G", outcome="failed"}': 1,
        'gpunode_cufft_probe_failures_total{gpu="G"}': 3,
    },
    "GpuNodeDoctorError": {'gpunode_check_status{check="cuda_driver"}': 2},
    "GpuExporterBlind": {"gpunode_gpus_usable{}": 0, "gpunode_gpus_expected{}": 8},
    "GpuExporterDown": {"up{}": 0},
    "GpuExporterAbsent": {},
}


def promtool_test(folder, cases):
    """Each case is series, constant unless spelt out, and an expression with its value after an hour."""
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {
                    "series": name.replace("{", '{job="gpunode", instance="n1", ', 1),
                    "values": value if isinstance(value, str) else f"{value:f}+0x60",
                }
                for name, value in series.items()
            ],
            "promql_expr_test": [
                {"expr": expression, "eval_time": "1h", "exp_samples": [{"labels": "{}", "value": wanted}]}
            ],
        }
        for series, expression, wanted in cases
    ]
    files = [str(RULES / "alerts.yml"), str(RULES / "recording.yml")]
    (folder / "test.yml").write_text(yaml.safe_dump({"rule_files": files, "tests": tests}))
    return run(prometheus_program("promtool"), "test", "rules", folder / "test.yml")


def test_every_fault_fires_its_own_alert_and_no_other(tmp_path):
    assert set(FAULTS) == set(ALERTS)
    cases = [
        (series, f'count(ALERTS{{alertname="{name}", alertstate="firing"}})', 1) for name, series in FAULTS.items()
    ]
    cases += [
        (series, 'count(ALERTS{alertname!="GpuExporterAbsent"}) or vector(0)', bool(series) + 0)
        for series in FAULTS.values()
    ]
    assert "SUCCESS" in promtool_test(tmp_path, cases)


def test_owners_count_by_their_part_of_a_gpu_and_a_newcomer_is_not_idle(tmp_path):
    series = {f'gpunode_gpu_memory_total_bytes{{gpu="{gpu}"}}': 80 for gpu in ("mig", "amd", "whole")}
    series |= {f'gpunode_gpu_partition_memory_total_bytes{{gpu="amd", partition="{it}"}}': 80 for it in range(8)}
    series['gpunode_gpu_partition_memory_total_bytes{gpu="mig", partition="0"}'] = 10
    series['gpunode_gpu_utilization_ratio{gpu="whole", engine="compute"}'] = 0
    held = [("ann", "mig", 0), ("bob", "amd", 1), ("bob", "amd", 2), ("cy", "whole", "")]
    series |= {f'gpunode_gpu_owner_info{{user="{user}", gpu="{gpu}", partition="{it}"}}': 1 for user, gpu, it in held}
    series['gpunode_gpu_owner_info{user="new", gpu="whole"}'] = "_x55 1+0x5"
    wanted = {
        f'sum(owner:gpunode_gpus:sum{{user="{user}"}})': it
        for user, it in {"ann": 1 / 8, "bob": 2 / 8, "cy": 0.5}.items()
    }
    wanted |= {"count(owner_gpu:gpunode_gpu_idle:ratio)": 1, 'count(owner_gpu:gpunode_gpu_idle:ratio{user="cy"})': 1}
    assert "SUCCESS" in promtool_test(tmp_path, [(series, *case) for case in wanted.items()])


def test_no_alert_fires_on_healthy_paused_or_empty_nodes(tmp_path, h100, mi300x_sysfs, bare):
    pages = [node.read(jit_cache={"enabled": True}) for node in (h100, mi300x_sysfs, bare)]
    daemon = h100.serve()
    h100.fault("error 15", h100.addresses[0])
    daemon.scrape_until(lambda page: page.findings())
    h100.run("pause", h100.configure())

    def series(page):
        spelt = {
            it.name + "{" + ", ".join(f'{k}="{v}"' for k, v in it.labels.items()) + "}": it.value for it in page.samples
        }
        return spelt | {"up{}": 1}

    cases = [(series(page), "count(ALERTS) or vector(0)", 0) for page in (*pages, daemon.scrape())]
    assert "SUCCESS" in promtool_test(tmp_path, cases)


def test_every_alert_has_a_severity_a_summary_and_a_runbook_entry():
    headings = re.findall(r"(?m)^## (\w+)", (ROOT / "docs/runbook.md").read_text())
    assert headings == list(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["labels"]["severity"] in ("critical", "warning")
        assert rule["annotations"]["runbook"].endswith(f"#{name.lower()}")
        assert "$labels.instance" in rule["annotations"]["summary"] or name == "GpuExporterAbsent"
    assert set(re.findall(r"\b[A-Z][a-z]+[A-Z]\w+", (RULES / "alertmanager.yml").read_text())) <= {*ALERTS, "Xid"}
    assert "SUCCESS" in run(prometheus_program("promtool"), "check", "config", RULES / "prometheus.yml")


@pytest.fixture
def alertmanager(tmp_path):
    """The shipped config, with a webhook for each receiver. It gives its address, and the alerts' latest states."""
    delivered = {}

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            for alert in json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"]:
                # When a group resolves, its silenced alerts are listed as resolved too.
                if alert["status"] == "firing" or alert["labels"]["alertname"] in delivered:
                    delivered[alert["labels"]["alertname"]] = (
                        self.path,
                        alert["status"],
                        alert["annotations"]["summary"],
                    )
            self.send_response_only(200)
            self.end_headers()

    webhook, address = HTTPServer(("127.0.0.1", 0), Webhook), free_address()
    threading.Thread(target=webhook.serve_forever, daemon=True).start()
    config = yaml.safe_load((RULES / "alertmanager.yml").read_text())
    config["route"] |= {"group_wait": "2s", "group_interval": "1s"}
    for receiver in config["receivers"]:
        receiver["webhook_configs"] = [{"url": f"http://127.0.0.1:{webhook.server_port}/{receiver['name']}"}]
    (tmp_path / "am.yml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={tmp_path}/am.yml", f"--storage.path={tmp_path}", f"--web.listen-address={address}"]
    program = debian_programs("prometheus-alertmanager") / "bin/prometheus-alertmanager"
    # Debian's build wants its templates at a fixed path.
    templates = f"mount -t tmpfs none /usr/share; cp -r {program.parents[1]}/share/prometheus /usr/share"
    command = [
        "unshare",
        "-Urm",
        "sh",
        "-ec",
        f'{templates}; exec "$@"',
        "sh",
        program,
        *flags,
        "--cluster.listen-address=",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        yield address, delivered
        process.kill()
    webhook.shutdown()
    webhook.server_close()


def test_an_xgmi_error_and_a_slow_plan_reach_a_webhook_once_and_resolve(make_node, mi300x, alertmanager, tmp_path):
    nvidia = make_node(NvidiaNode, count=1, cuda=True)
    nvidia.system |= {"plan/hit": 300, "plan/miss": 300}
    nvidia.set(nvidia.addresses[0], {"UtilizationRates": (0, 0), "MemoryInfo": (81559 * MIB, 479 * MIB, 0)})
    daemons = [mi300x.serve(), nvidia.serve(cufft={"enabled": True, "interval": 3, "slow_above": "200ms"})]
    gpu = mi300x.addresses[2]
    mi300x.set_ecc(gpu, "xgmi_wafl", uncorrected=1)
    (tmp_path / "alerts.yml").write_text(re.sub(r"for: \w+", "for: 1s", (RULES / "alerts.yml").read_text()))
    address, delivered = alertmanager
    config = {"rule_files": [str(tmp_path / "alerts.yml")]}
    config["alerting"] = {"alertmanagers": [{"static_configs": [{"targets": [address]}]}]}
    with prometheus(tmp_path / "prometheus", daemons, prometheus_3(), **config):
        eventually(lambda: {"XgmiUncorrectableErrors", "CufftPlansSlow"} <= delivered.keys(), 60)
        summary = f"GPU {gpu} on {daemons[0].url.removeprefix('http://')} has uncorrectable XGMI errors"
        assert delivered["XgmiUncorrectableErrors"] == ("/pager", "firing", summary)
        mi300x.run("ack", gpu, mi300x.configure())
        nvidia.system["plan/hit"] = 1
        nvidia.write()
        eventually(lambda: all(state == "resolved" for _, state, _ in delivered.values()), 60)
    assert {name for name, (receiver, *_) in delivered.items() if receiver == "/pager"} == {"XgmiUncorrectableErrors"}


def test_a_lost_gpu_silences_its_effects_and_not_another_gpus_fault(alertmanager):
    address, delivered = alertmanager
    firing = {"GpuMissing": "A", "GpuSeriousXid": "A", "GpuLinkDown": "B", "GpuEccUncorrectable": "C"}
    alerts = [
        {
            "labels": {"alertname": name, "instance": "n1", "gpu": gpu, **ALERTS[name]["labels"]},
            "annotations": {"summary": name},
        }
        for name, gpu in firing.items()
    ]

    def post():
        with suppress(OSError):
            headers = {"Content-Type": "application/json"}
            return DIRECT.open(Request(f"http://{address}/api/v2/alerts", json.dumps(alerts).encode(), headers))

    eventually(post)
    eventually(lambda: len(delivered) >= 2)
    assert set(delivered) == {"GpuMissing", "GpuEccUncorrectable"}
