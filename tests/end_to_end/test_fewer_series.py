"""The manual's example of `web.disabled_families`, on an 8 x H100 node and under promtool."""

import re

import yaml

from exporter.app.rendering import families_matching
from exporter.config.schema import Compat
from tests.end_to_end.rules import ALERTS, promtool_test, series_of
from tests.end_to_end.test_alerts import FAULTS
from tests.rigs.data_path import DataPathRig
from tests.rigs.nvidia.profiles import ecc
from tests.rigs.tools import ROOT

SECTION = (ROOT / "docs/guides/monitoring.md").read_text().partition("### Fewer series")[2]
EXAMPLE = yaml.safe_load(re.search(r"(?s)```yaml\n(.*?)```", SECTION)[1])


def is_firing(alert):
    return f'count(count by (alertname) (ALERTS{{alertname="{alert}", alertstate="firing"}}))'


def test_it_halves_the_series_with_and_without_rdma_cards(h100):
    assert len(h100.read(**EXAMPLE).samples) <= len(h100.read().samples) / 2
    DataPathRig(h100, nvswitches=4)
    assert len(h100.read(**EXAMPLE).samples) <= len(h100.read().samples) / 2


def test_check_config_has_no_warning_for_it(bare):
    bare.configure(**EXAMPLE)
    done = bare.call("check-config", bare.config_file)
    assert (done.returncode, done.stderr) == (0, "")


def test_every_critical_alert_fires_without_the_disabled_families(tmp_path):
    disabled = families_matching(tuple(EXAMPLE["web"]["disabled_families"]), Compat())
    cases = []
    for alert, series in FAULTS.items():
        if ALERTS[alert]["labels"]["severity"] != "critical":
            continue
        served = {name: value for name, value in series.items() if name.partition("{")[0] not in disabled}
        cases.append((served, {is_firing(alert): 1}))
    assert "SUCCESS" in promtool_test(tmp_path, cases, eval_time="31m")


def test_faults_fire_critical_alerts_although_the_families_that_show_them_are_disabled(h100, tmp_path):
    path = DataPathRig(h100, nvswitches=4)
    h100.set(h100.addresses[0], ecc("uncorrected", "dram", 1))
    path.set_errors(path.switches[h100.addresses[1]], fatal=1)
    daemon = h100.serve(**EXAMPLE)
    h100.log(f"NVRM: Xid (PCI:{h100.addresses[2][:-2]}): 119, Timeout waiting for RPC from GSP")
    h100.log(f"nvidia-nvswitch0: SXid (PCI:{path.nvswitches[0]}): 20034, Fatal, Link 30 LTSSM Fault Up")
    findings = {"ecc_uncorrectable", "pcie_fatal_error", "xid_serious", "sxid_serious"}
    page = daemon.scrape_until(lambda page: findings <= {name for name, _ in page.findings()})
    assert page.find("pcie_errors_total") == []
    alerts = ("GpuEccUncorrectable", "PcieFault", "GpuSeriousXid", "NvswitchFault")
    case = series_of(page), dict.fromkeys(map(is_firing, alerts), 1)
    assert "SUCCESS" in promtool_test(tmp_path, [case], eval_time="10m")
