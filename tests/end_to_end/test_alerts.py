"""The rules, under promtool and from end to end."""

import re
import shutil
from typing import NamedTuple

import pytest

from exporter.app.rendering import Renderer
from exporter.base.actions import ACTIONS
from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.report import Report
from exporter.core.snapshot import Snapshot
from exporter.health.causes import SAME_MOMENT_SECONDS, with_first_faults
from exporter.health.collector import HealthCollector
from exporter.health.rules import RULES as FINDINGS
from exporter.health.state import Finding, Health, State, Tracking
from tests.end_to_end.rules import (
    ALERTS,
    GROUPS,
    RULES,
    alerting,
    alerts_in,
    busy_gpus,
    minutes,
    promtool_test,
    series_of,
    waiting_gpus,
)
from tests.rigs.amd.apus import GIB, Mi300aNode, StrixHaloNode
from tests.rigs.exporter import Page, eventually
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import MIB, field
from tests.rigs.prometheus import prometheus, prometheus_3
from tests.rigs.tools import ROOT, prometheus_program, run


def finding(name, action="drain"):
    return {f'gpunode_finding_start_timestamp_seconds{{gpu="G", finding="{name}", action="{action}"}}': 1}


def on_three_nodes(series):
    return {name.replace("{", f'{{instance="{node}", '): value for name, value in series.items() for node in "abc"}


IN_A_RACK = {'gpunode_gpu_info{gpu="G", nvlink_domain="rack.1"}': 1}
OF_THE_RACK = {'gpunode_finding_may_be_of_nvlink_domain{gpu="G", finding="link_recovering"}': 1}
FLEET_ALERTS = (
    "GpuExporterAbsent",
    "RdmaFabricOutage",
    "RdmaFabricNeedsWatching",
    "GpuJobStalled",
    "NvlinkDomainOutage",
    "NvlinkDomainNeedsWatching",
)
FAULTS = {
    "GpuMissing": finding("gpu_missing", "reboot"),
    "GpuUnresponsive": finding("gpu_unresponsive"),
    "GpuSeriousXid": finding("xid_serious", "reset"),
    "XgmiUncorrectableErrors": finding("xgmi_uncorrectable"),
    "GpuEccUncorrectable": finding("ecc_uncorrectable", "reset"),
    "GpuLinkDown": finding("link_down"),
    "GpuThermalSlowdown": finding("thermal_slowdown"),
    "NvswitchFault": finding("sxid_serious", "reboot"),
    "PcieFault": finding("pcie_path_narrow"),
    "RdmaCardFault": finding("rdma_card_missing", "reboot"),
    "RdmaFabricOutage": on_three_nodes(finding("rdma_port_down")),
    "RdmaFabricNeedsWatching": on_three_nodes(finding("rdma_other_port_down", "watch")),
    "NvlinkDomainOutage": on_three_nodes(IN_A_RACK | finding("link_down")),
    "NvlinkDomainNeedsWatching": on_three_nodes(IN_A_RACK | OF_THE_RACK | finding("link_recovering", "watch")),
    "RdmaPortFault": finding("rdma_port_flapping"),
    "DataPathNeedsWatching": finding("pcie_errors_rising", "watch"),
    "GpuStraggler": busy_gpus("A", megahertz=1200) | busy_gpus("BCD"),
    "GpuJobStalled": waiting_gpus("AB"),
    "GpuNeedsAction": finding("pcie_narrow"),
    "GpuFaultWatched": finding("xgmi_uncorrectable", "watch"),
    "GpuNeedsWatching": finding("inforom_corrupt", "watch"),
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
    "GpuVerdictUnknown": {"up{}": 1, "gpunode_exporter_paused{}": 0},
    "GpuHealthRuleFailing": {'gpunode_check_status{check="health_rule", target="link_down"}': 1},
    "GpuExporterBlind": {"gpunode_gpus_usable{}": 0, "gpunode_gpus_expected{}": 8},
    "GpuExporterDown": {"up{}": 0},
    "GpuExporterAbsent": {},
}


def test_every_fault_fires_its_own_alert_and_no_other(tmp_path):
    assert set(FAULTS) == set(ALERTS)
    any_alert = 'count(ALERTS{alertname!="GpuExporterAbsent"}) or vector(0)'
    cases = [
        (series, {f'count(ALERTS{{alertname="{name}", alertstate="firing"}})': 1, any_alert: 1 if series else 0})
        for name, series in FAULTS.items()
    ]
    assert "SUCCESS" in promtool_test(tmp_path, cases, eval_time="31m")


def test_nodes_that_notice_a_hung_file_server_at_different_times_fire_together(tmp_path):
    # Each job is a fleet: for how many minutes each node's cache has hung, and on how many nodes the alert fires.
    fleets = {"early": ((4, 3, 2), 0), "due": ((5, 4, 3), 3), "alone": ((5,), 1), "blip": ((30, 2), 1)}
    series, wanted = {}, {}
    for job, (hung_minutes, firing) in fleets.items():
        for node, hung in enumerate(hung_minutes):
            labels = f'job="{job}", instance="n{node}", cache="c", problem="unresponsive"'
            series[f"gpunode_jit_cache_problem{{{labels}}}"] = f"0x{59 - hung} 1x{hung}"
        wanted[f'count(ALERTS{{job="{job}", alertname="JitCacheHung", alertstate="firing"}}) or vector(0)'] = firing
    assert "SUCCESS" in promtool_test(tmp_path, [(series, wanted)])


def test_every_finding_has_one_alert_in_time_at_every_action_and_is_in_its_runbook_entry(tmp_path):
    """`health.actions` can give any finding any action. One that is watched is a warning."""
    entries = dict(re.findall(r"(?ms)^## (\w+)$(.*?)(?=^## |\Z)", (ROOT / "docs/runbook.md").read_text()))
    cases = []
    for action in (action for action in ACTIONS if action != "none"):
        series, wanted = {}, {}
        for name, rule in FINDINGS.items():
            series |= finding(name, action)
            alerts = [alert for alert, entry in entries.items() if f"`{name}`" in entry or action != rule.action]
            own = f'finding="{name}", gpu="G", alertstate="firing"'
            severity = "warning" if action == "watch" else ".*"
            wanted[f"count(ALERTS{{{own}}})"] = 1
            wanted[f'count(ALERTS{{{own}, severity=~"{severity}", alertname=~"{"|".join(alerts)}"}})'] = 1
        cases.append((series, wanted))
    assert "SUCCESS" in promtool_test(tmp_path, cases, eval_time="29m")


class Shown(NamedTuple):
    """A finding that the exporter shows from one minute of the hour until another."""

    name: str
    gpu: str
    action: str
    start: int
    end: int = 61
    pages_from: int | None = None  # None if it goes to tickets
    pages_until: int = 61
    is_effect: bool = False
    since: int | None = None  # if it began before it was shown
    xid: str = ""


def on_peers(name, action, start, gpus="BCD", **options):
    return [Shown(name, gpu, action, start, is_effect=True, **options) for gpu in gpus]


INCIDENTS = {
    "the action rises and the GPU falls off the bus": [
        Shown("xid_serious", "A", "reset", 1, 20, pages_from=1),
        Shown("xid_serious", "A", "reboot", 20, since=1),
        Shown("gpu_missing", "A", "reboot", 21),
        Shown("gpu_unresponsive", "B", "drain", 22),
        *on_peers("link_down", "drain", 21),
    ],
    "a lesser finding follows a worse": [
        Shown("gpu_missing", "A", "reboot", 1, pages_from=1),
        Shown("xid_serious", "A", "reset", 30),
    ],
    "a finding that began sooner is confirmed later": [
        Shown("gpu_unresponsive", "A", "drain", 3, since=1),
        Shown("pcie_narrow", "A", "drain", 2, pages_from=2),
    ],
    "all comes at once": [
        Shown("xid_serious", "B", "reboot", 2, pages_from=2),
        Shown("gpu_unresponsive", "A", "drain", 2, since=1),
    ],
    "the peers' links go first": [
        Shown("gpu_unresponsive", "A", "drain", 2, pages_from=2),
        *on_peers("link_down", "drain", 1),
    ],
    "effects come much later": [
        Shown("ecc_uncorrectable", "A", "reset", 1, pages_from=1),
        *on_peers("recovery_action", "reboot", 10),
        *on_peers("xid_serious", "reboot", 20),
        Shown("cuda_unusable", "", "reset", 30, is_effect=True),
    ],
    "effects have no cause in sight": [
        *on_peers("recovery_action", "reboot", 1, "A", pages_from=3),
        *on_peers("recovery_action", "reboot", 1),
    ],
    "the culprit shows in time": [
        Shown("ecc_uncorrectable", "A", "reboot", 2, pages_from=2),
        Shown("fatal_error_on_node", "", "drain", 1, is_effect=True),
    ],
    "the culprit shows after the node has paged": [
        Shown("ecc_uncorrectable", "A", "reboot", 5),
        Shown("fatal_error_on_node", "", "drain", 1, pages_from=3, is_effect=True),
    ],
    "a hive stops one GPU at a time": [
        Shown("gpu_unresponsive", "D", "drain", 1, pages_from=1),
        *(Shown("gpu_unresponsive", gpu, "drain", start) for gpu, start in zip("CBA", (2, 6, 10), strict=True)),
    ],
    "the findings end one by one": [
        Shown("gpu_unresponsive", "A", "drain", 1, 10, pages_from=1, pages_until=40),
        Shown("repair_pending", "A", "reset", 2, 20),
        *on_peers("link_down", "drain", 2, "B", end=30),
        *on_peers("link_down", "drain", 2, "C", end=40),
    ],
    "another GPU fails later, and is cured apart": [
        Shown("xid_serious", "A", "reset", 1, 30, pages_from=1, pages_until=30),
        Shown("ecc_uncorrectable", "B", "reset", 10, pages_from=10),
        Shown("repair_pending", "B", "reset", 10),
    ],
    "another GPU fails a minute later": [
        Shown("xid_serious", "A", "reset", 1, pages_from=1),
        Shown("ecc_uncorrectable", "B", "reset", 2, pages_from=2),
    ],
    "the GPUs log one Xid, one after another": [
        Shown("xid_serious", "C", "reset", 1, pages_from=1, xid="119"),
        Shown("xid_serious", "A", "reset", 2, xid="119"),
        Shown("xid_serious", "B", "reset", 6, xid="119"),
    ],
    "another GPU logs another Xid, and a third logs the first one much later": [
        Shown("xid_serious", "A", "reset", 1, pages_from=1, xid="119"),
        Shown("xid_serious", "B", "reset", 2, pages_from=2, xid="48"),
        Shown("xid_serious", "C", "reset", 20, pages_from=20, xid="119"),
    ],
    "two causes come in one moment": [
        Shown("xid_serious", "A", "reset", 1, xid="119"),
        Shown("xid_serious", "B", "reboot", 1, pages_from=1, xid="79"),
    ],
    "a second GPU shows an effect just before its own cause": [
        Shown("xid_serious", "A", "reset", 1, pages_from=1),
        *on_peers("recovery_action", "reset", 20, "B"),
        Shown("ecc_uncorrectable", "B", "reset", 21, pages_from=21),
    ],
    "one fault gives way to another": [
        Shown("gpu_unresponsive", "A", "drain", 1, 10, pages_from=1),
        Shown("gpu_missing", "A", "reboot", 10),
    ],
    "a cured GPU fails again": [
        Shown("xid_serious", "A", "reset", 1, 10, pages_from=1, pages_until=10),
        Shown("gpu_missing", "A", "reboot", 12, pages_from=12),
    ],
    "a fatal SXid takes the GPUs' links": [
        Shown("sxid_serious", "", "reboot", 2, pages_from=2),
        Shown("nvswitch_missing", "", "reboot", 20),
        *on_peers("xid_serious", "reset", 1),
        *on_peers("link_down", "drain", 10),
    ],
    "a bridge fails, and takes a GPU and a card": [
        Shown("gpu_missing", "A", "reboot", 2),
        Shown("pcie_fatal_error", "", "reboot", 1, pages_from=1),
        Shown("rdma_card_missing", "", "reboot", 2),
    ],
    "a card's firmware stops, and its port goes down": [
        Shown("rdma_firmware_stopped", "", "reboot", 2, pages_from=2),
        Shown("rdma_port_down", "", "drain", 1),
    ],
    "a GPU fails on a node with a narrow link above another": [
        Shown("ecc_uncorrectable", "A", "reset", 20, pages_from=20),
        Shown("pcie_path_narrow", "", "drain", 1, pages_from=1),
    ],
    "a dead rail neither holds back a GPU's page nor keeps it open": [
        Shown("gpu_unresponsive", "A", "drain", 2, 30, pages_from=2, pages_until=30),
        Shown("rdma_port_down", "", "drain", 1),
    ],
    "a rail dies on a node that has paged": [
        Shown("xid_serious", "A", "reset", 1, pages_from=1),
        Shown("rdma_port_down", "", "drain", 20),
    ],
    "warnings hold back no page": [
        Shown("thermal_slowdown", "A", "drain", 1),
        Shown("xid_notable", "A", "watch", 1),
        Shown("gpu_missing", "A", "reboot", 2, pages_from=2),
    ],
}


def published(shown):
    """Returns the series of findings that the exporter publishes in each minute, with its own choice of pages."""
    values, findings = {}, []
    for minute in range(61):
        now, current = Moment(60 * minute, 60 * minute), []
        for row in (row for row in shown if row.start <= minute < row.end):
            since = 60 * (row.since or row.start)
            tracking = Tracking(events=(row.xid,), is_effect=row.is_effect, since_boot_seconds=since)
            current.append(Finding(row.name, row.gpu, "", row.action, "", since, since, tracking=tracking))
        findings = with_first_faults(current, findings, now)
        snapshot = Snapshot(now, records=(Health(State(1, findings=tuple(findings))),))
        page = Page(Renderer([HealthCollector]).render(Report(snapshot, Config(), (), now)).decode())
        for name, value in series_of(page).items():
            if name.startswith(("gpunode_finding_", "gpunode_first_fault_")):
                values.setdefault(name, {})[minute] = value
    return values


def scraped(values, failed_scrapes=(), first_minute=0):
    """Returns those series as a Prometheus has them that starts in that minute."""
    series = {"up{}": ["_"] * first_minute + [int(minute not in failed_scrapes) for minute in range(first_minute, 61)]}
    for name, by_minute in values.items():
        series[name] = ["_"] * first_minute
        for minute in range(first_minute, 61):
            series[name].append("stale" if minute in failed_scrapes else by_minute.get(minute, "stale"))
    return {name: " ".join(map(str, samples)) for name, samples in series.items()}


def expected_alerts(shown, first_minute=0):
    """Each page fires for just its minutes, there is no other, and every other finding has an alert too."""
    wanted, pages = {}, 0
    for row in shown:
        firing = f'gpu="{row.gpu}", finding="{row.name}", action="{row.action}", alertstate="firing"'
        if row.pages_from is not None and row.pages_until > first_minute:
            length = row.pages_until - max(row.pages_from, first_minute)
            wanted[f'sum(count_over_time(ALERTS{{{firing}, follows=""}}[2h]))'] = length
            pages += 1
        elif row.end > first_minute:
            wanted[f"count(count_over_time(ALERTS{{{firing}}}[2h]))"] = 1
    all_pages = 'ALERTS{severity="critical", follows="", alertstate="firing"}'
    return wanted | {f"count(count_over_time({all_pages}[2h])) or vector(0)": pages}


@pytest.mark.parametrize("incident", INCIDENTS)
def test_an_incident_pages_once_and_alike_on_a_server_that_starts_later(tmp_path, incident):
    shown = INCIDENTS[incident]
    values = published(shown)
    cases = [(scraped(values, first_minute=minute), expected_alerts(shown, minute)) for minute in (0, 25)]
    assert "SUCCESS" in promtool_test(tmp_path, cases)


def test_a_page_outlasts_failed_scrapes_and_one_that_has_ended_does_not_come_back(tmp_path):
    incidents = ("the action rises and the GPU falls off the bus", "a hive stops one GPU at a time")
    cases = []
    for name in (*incidents, "a cured GPU fails again"):
        series = scraped(published(INCIDENTS[name]), failed_scrapes=(25, *range(30, 50)))
        cases.append((series, expected_alerts(INCIDENTS[name])))
    assert "SUCCESS" in promtool_test(tmp_path, cases)


def test_a_fault_that_ends_during_failed_scrapes_resolves_with_the_next_good_one_and_for_good(tmp_path):
    shown = [Shown("xid_serious", "A", "reset", 1, 15, pages_from=1, pages_until=30)]
    series = scraped(published(shown), failed_scrapes=(*range(10, 30), *range(40, 61)))
    assert "SUCCESS" in promtool_test(tmp_path, [(series, expected_alerts(shown))])


def test_one_failed_scrape_does_not_end_an_effects_wait(tmp_path):
    shown = [*on_peers("link_down", "drain", 1), Shown("gpu_unresponsive", "A", "drain", 3, pages_from=3, since=2)]
    series = scraped(published(shown), failed_scrapes=(2,))
    assert "SUCCESS" in promtool_test(tmp_path, [(series, expected_alerts(shown))])


def test_a_node_that_names_no_first_fault_pages_for_its_likeliest_cause_or_else_its_oldest_fault(tmp_path):
    def case(shown, *left_out):
        values = {name: value for name, value in published(shown).items() if not name.startswith(left_out)}
        return scraped(values), expected_alerts(shown)

    cause = Shown("xid_serious", "B", "reset", 3)
    oldest = Shown("gpu_unresponsive", "A", "drain", 3, since=2)
    cases = [
        case([cause._replace(pages_from=3), oldest], "gpunode_first_fault"),
        case([cause, oldest._replace(pages_from=3)], "gpunode_first_fault", "gpunode_finding_rank"),
        case(on_peers("link_down", "drain", 1, "A", pages_from=4), "gpunode_first_fault"),
    ]
    assert "SUCCESS" in promtool_test(tmp_path, cases)


def test_the_exporter_and_the_rules_agree_on_which_findings_page(tmp_path):
    cases = []
    for name in FINDINGS:
        values = published([Shown(name, "A", "drain", 0)])
        has_first_fault = any(series.startswith("gpunode_first_fault") for series in values)
        cases.append(
            (scraped(values), {"count(finding:gpunode_fault_start_seconds:open) or vector(0)": +has_first_fault})
        )
    assert "SUCCESS" in promtool_test(tmp_path, cases, eval_time="4m")


def test_no_rule_reads_itself_or_a_later_rule_of_its_group():
    """Such a rule gets the result of the evaluation before, which another server may not have."""
    for group in GROUPS:
        records = [rule for rule in group["rules"] if "record" in rule]
        for place, rule in enumerate(records):
            read = set(re.findall(r"\w+:\w+:\w+", rule["expr"]))
            assert read.isdisjoint(later["record"] for later in records[place:]), rule["record"]


def test_a_gpu_that_cannot_be_read_keeps_the_processes_of_its_last_reading_only(tmp_path):
    def job(number, start, end):
        return {
            f'gpunode_gpu_owner_info{{job="gpunode", gpu="A", source="process", slurm_job="{number}"}}': minutes(
                (1, start, end)
            )
        }

    def lost_in(*spans):
        return {'gpunode_gpu_up{gpu="A"}': minutes((1, 0, 61), *((0, start, end) for start, end in spans))}

    owners = 'count(owner_gpu:gpunode_owner:group{{gpu="A", owner=~"{}"}}) or vector(0)'.format
    cases = [
        (job(1, 0, 19) | job(2, 19, 20) | lost_in((20, 61)), {owners(".*"): 1, owners("job 2"): 1}),
        (job(1, 0, 10) | job(2, 20, 30) | lost_in((10, 20), (30, 61)), {owners(".*"): 1, owners("job 2"): 1}),
        (job(1, 0, 10) | lost_in((10, 20), (30, 61)), {owners(".*"): 0}),
        (job(1, 0, 10) | lost_in((10, 20)), {owners(".*"): 0}),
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
    assert "SUCCESS" in promtool_test(tmp_path, [(series, wanted)])


def test_busy_gpus_are_charged_as_measured_and_an_even_split_is_named(tmp_path):
    series = {f'gpunode_gpu_utilization_ratio{{gpu="{gpu}", engine="compute"}}': 0.75 for gpu in "ABCD"}
    held = {"ann": "A", "bob": "A", "cy": "B", "di": "B", "ed": "C"}
    series |= {f'gpunode_gpu_owner_info{{source="process", user="{it}", gpu="{gpu}"}}': 1 for it, gpu in held.items()}
    series |= {f'gpunode_gpu_owner_info{{source="kubelet", namespace="{it}", gpu="D"}}': 1 for it in "xy"}
    for user, ratio in {"ann": 0.75, "bob": 0}.items():
        series[f'gpunode_gpu_owner_utilization_ratio{{source="process", user="{user}", gpu="A"}}'] = ratio
    # Each owner's busy GPUs, and the part of them that is an even split.
    charges = {'user="ann"': (0.75, 0), 'user="bob"': (0, 0), 'user="cy"': (0.375, 0.375), 'user="ed"': (0.75, 0)}
    wanted = {}
    for owner, (busy, split) in (charges | {'namespace="x"': (0.375, 0.375)}).items():
        wanted[f"sum(owner:gpunode_busy_gpus:sum{{{owner}}})"] = busy
        wanted[f"sum(owner:gpunode_evenly_split_busy_gpus:sum{{{owner}}}) or vector(0)"] = split
    assert "SUCCESS" in promtool_test(tmp_path, [(series, wanted)])


def test_the_owner_of_an_amd_partition_is_charged_for_its_utilisation(tmp_path):
    series = {
        'gpunode_gpu_memory_total_bytes{gpu="A"}': 80,
        'gpunode_gpu_utilization_ratio{gpu="A", engine="compute"}': 0.375,
    }
    for partition, ratio in enumerate((1, 0, 0.5, 0)):
        series[f'gpunode_gpu_partition_memory_total_bytes{{gpu="A", partition="{partition}"}}'] = 20
        series[f'gpunode_gpu_partition_utilization_ratio{{gpu="A", partition="{partition}"}}'] = ratio
    for user, partition in (("ann", 0), ("bob", 1), ("cy", 2), ("di", 2), ("ann", 3)):
        series[f'gpunode_gpu_owner_info{{source="process", user="{user}", gpu="A", partition="{partition}"}}'] = 1
    wanted = {"count(owner_gpu:gpunode_gpu_idle:ratio)": 1, 'sum(owner_gpu:gpunode_gpu_idle:ratio{user="bob"})': 0.25}
    for user, (busy, split) in {"ann": (0.25, 0), "bob": (0, 0), "cy": (0.0625, 0.0625)}.items():
        wanted[f'sum(owner:gpunode_busy_gpus:sum{{user="{user}"}})'] = busy
        wanted[f'sum(owner:gpunode_evenly_split_busy_gpus:sum{{user="{user}"}}) or vector(0)'] = split
    with_unknown_partition = series | {'gpunode_gpu_owner_info{source="prolog", slurm_job="7", gpu="A"}': 1}
    all_split = {"sum(owner:gpunode_busy_gpus:sum)": 0.375, "sum(owner:gpunode_evenly_split_busy_gpus:sum)": 0.375}
    assert "SUCCESS" in promtool_test(tmp_path, [(series, wanted), (with_unknown_partition, all_split)], "35m")


@pytest.mark.parametrize(("rig", "used_gib", "total_gib"), [(StrixHaloNode, 63, 124), (Mi300aNode, 40, 480)])
def test_a_node_of_apus_counts_the_hosts_memory(make_node, tmp_path, rig, used_gib, total_gib):
    series = {name: value for name, value in series_of(make_node(rig).read()).items() if "_memory_" in name}
    wanted = {
        "sum(instance:gpunode_gpu_memory_used_bytes:sum)": used_gib * GIB,
        "sum(instance:gpunode_gpu_memory_total_bytes:sum)": total_gib * GIB,
    }
    assert "SUCCESS" in promtool_test(tmp_path, [(series, wanted)], "1m")


def test_an_alert_says_that_the_verdict_is_unknown_when_no_gpu_can_be_found(make_node, tmp_path):
    node = make_node(NvidiaNode, count=1)
    shutil.rmtree(node.sysfs / "bus/pci")
    node.fault("hang", "init")
    page = node.serve(sampling={"deadline": 0.5, "startup_deadline": 0.5}).scrape()
    firing = 'count(ALERTS{alertname="GpuVerdictUnknown", alertstate="firing"})'
    assert "SUCCESS" in promtool_test(tmp_path, [(series_of(page), {firing: 1})])


def test_no_alert_fires_on_healthy_paused_or_empty_nodes_or_for_an_applications_xid(tmp_path, h100, mi300x_sysfs, bare):
    pages = [node.read(jit_cache={"enabled": True}) for node in (h100, mi300x_sysfs, bare)]
    daemon = h100.serve()
    h100.log(*(f"NVRM: Xid (PCI:{h100.addresses[1][:-2]}): {code}, pid=7, name=python" for code in (13, 31, 43)))
    pages.append(daemon.scrape_until(lambda page: len(page.find("xid_last_timestamp_seconds")) == 3))
    h100.fault("error 15", h100.addresses[0])
    daemon.scrape_until(lambda page: page.findings())
    h100.run("pause", h100.configure())

    cases = [(series_of(page), {"count(ALERTS) or vector(0)": 0}) for page in (*pages, daemon.scrape())]
    assert "SUCCESS" in promtool_test(tmp_path, cases, eval_time="31m")


def test_every_alert_has_a_severity_a_summary_and_a_runbook_entry():
    headings = re.findall(r"(?m)^## (\w+)", (ROOT / "docs/runbook.md").read_text())
    assert sorted(headings) == sorted(ALERTS)
    severities = [{rule["labels"]["severity"] for rule in group["rules"] if "alert" in rule} for group in GROUPS]
    assert [it for it in severities if it] == [{"critical"}, {"warning"}]
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook"].endswith(f"#{name.lower()}")
        assert "$labels.instance" in rule["annotations"]["summary"] or name in FLEET_ALERTS
    assert set(re.findall(r"\b[A-Z][a-z]+[A-Z]\w+", (RULES / "alertmanager.yml").read_text())) <= {*ALERTS, "Xid"}
    assert "SUCCESS" in run(prometheus_program("promtool"), "check", "config", RULES / "prometheus.yml")


def test_an_xgmi_error_and_a_slow_plan_reach_a_webhook_once_and_resolve(make_node, mi300x, alertmanager, tmp_path):
    nvidia = make_node(NvidiaNode, count=1, cuda=True)
    nvidia.system |= {"plan/hit": 300, "plan/miss": 300}
    nvidia.set(nvidia.addresses[0], {"UtilizationRates": (0, 0), "MemoryInfo": (81559 * MIB, 479 * MIB, 0)})
    daemons = [mi300x.serve(), nvidia.serve(cufft={"enabled": True, "interval": 3, "slow_above": "200ms"})]
    gpu = mi300x.addresses[2]
    mi300x.set_ecc(gpu, "xgmi_wafl", uncorrected=1)
    address, delivered = alertmanager
    slow_plan = ("CufftPlansSlow", nvidia.addresses[0], None)
    with prometheus(tmp_path / "prometheus", daemons, prometheus_3(), **alerting(tmp_path, address)):
        eventually(lambda: delivered["pager"] and slow_plan in alerts_in(delivered["tickets"]))
        mi300x.run("ack", gpu, mi300x.configure())
        nvidia.system["plan/hit"] = 1
        nvidia.write()
        eventually(lambda: len(delivered["pager"]) > 1 and slow_plan in alerts_in(delivered["tickets"], "resolved"))
    summary = f"GPU {gpu} on {daemons[0].url.removeprefix('http://')} has uncorrectable XGMI errors"
    pages = [(it["status"], it["commonAnnotations"]["summary"]) for it in delivered["pager"]]
    assert pages == [("firing", summary), ("resolved", summary)]


def test_a_gpu_that_gets_worse_pages_once_across_a_restart_and_another_gpu_pages_too(make_node, alertmanager, tmp_path):
    node = make_node(NvidiaNode, count=3)
    first, second, peer = node.addresses
    index, slot = node.gpus[first]["Index"], node.gpus[first]["ModuleId"]
    node.set(first, {"ComputeRunningProcesses": (7, 1), "Serial": "0324218045721"})
    put(node.procfs / "7/cgroup", "0::/system.slice/slurmstepd.scope/job_4711/step_0")
    put(node.procfs / "7/status", "Uid:\t0\t0\t0\t0")
    daemon = node.serve()
    address, delivered = alertmanager
    config = alerting(tmp_path, address)

    def log_xid(gpu, text):
        node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): {text}")

    with prometheus(tmp_path / "prometheus", [daemon], **config) as server:
        eventually(lambda: server.query("owner_gpu:gpunode_owner:group"))
        node.set(second, field("NVLINK_ERROR_DL_CRC", 500, scope=3))
        log_xid(first, "13, Graphics SM Warp Exception")
        log_xid(first, "119, Timeout waiting for RPC from GSP")
        eventually(lambda: delivered["pager"])
        log_xid(first, "79, GPU has fallen off the bus.")
        log_xid(peer, "154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)")
        node.unplug(first)
        rest = {("GpuSeriousXid", first, "reboot"), ("GpuMissing", first, "reboot"), ("GpuSeriousXid", peer, "reboot")}
        rest.add(("GpuNeedsWatching", second, "watch"))
        eventually(lambda: rest <= alerts_in(delivered["tickets"]))
    with prometheus(tmp_path / "prometheus", [daemon], **config) as server:
        eventually(
            lambda: server.query(f"time() - max(gpunode_finding_start_timestamp_seconds) > {SAME_MOMENT_SECONDS}")
        )
        log_xid(second, "48, An uncorrectable double bit error")
        eventually(lambda: ("GpuSeriousXid", second, "reset") in alerts_in(delivered["pager"]))
    assert [alerts_in([message]) for message in delivered["pager"]] == [
        {("GpuSeriousXid", first, "reset")},
        {("GpuSeriousXid", second, "reset")},
    ]
    page = delivered["pager"][0]["commonAnnotations"]
    assert page["runbook_url"] == page["runbook"] == "docs/runbook.md#gpuseriousxid"
    name = f"GPU {index} ({first}, slot {slot})"
    assert page["summary"].endswith(f": {name} logged Xid 119 (GSP timeout), which calls for reset")
    assert page["description"].splitlines()[:-1] == [
        f"Node: {daemon.url.removeprefix('http://')}",
        f"GPU: {first}",
        "Serial: 0324218045721",
        f"Incident: {name} logged Xid 119 (GSP timeout)",
        f"Affects: {name}",
        "Cause: xid_serious, Xid 119",
        "Calls for: reset",
        "Owner: job 4711",
        f"Next step: {FINDINGS['xid_serious'].next_step.replace('ADDRESS', first)}",
    ]


def test_a_server_that_starts_late_has_the_same_page_as_one_that_saw_the_incident_grow(make_node, tmp_path):
    node = make_node(NvidiaNode, count=2)
    first, peer = node.addresses
    health = {"state_dir": str(node.folder / "state")}
    daemon = node.serve(health=health)
    config = {
        "rule_files": [str(RULES / "alerts.yml")],
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
    }
    page = ("GpuSeriousXid", first, "reset", None)
    grown = {page, ("GpuSeriousXid", first, "reboot", "true"), ("GpuMissing", first, "reboot", "true")}
    grown.add(("GpuSeriousXid", peer, "drain", "true"))

    def alerts(server):
        rows = server.query('ALERTS{severity="critical", alertstate="firing"}')
        return {tuple(map(labels.get, ("alertname", "gpu", "action", "follows"))) for labels, _ in rows}

    with prometheus(tmp_path / "early", [daemon], **config) as early:
        node.log(f"NVRM: Xid (PCI:{first[:-2]}): 119, Timeout waiting for RPC from GSP")
        eventually(lambda: alerts(early) == {page})
        node.log(f"NVRM: Xid (PCI:{first[:-2]}): 79, GPU has fallen off the bus.")
        node.log(f"NVRM: Xid (PCI:{peer[:-2]}): 74, NVLink: fatal error detected on link 3")
        node.unplug(first)
        eventually(lambda: alerts(early) == grown)

        daemon.stop()
        eventually(lambda: early.value("count_over_time((up == 0)[1m:1s]) >= 3"))
        assert alerts(early) == grown
        daemon = node.serve(f"--web.listen-address={daemon.url.removeprefix('http://')}", health=health)
        with prometheus(tmp_path / "late", [daemon], prometheus_3(), **config) as late:
            eventually(lambda: alerts(late) == alerts(early) == grown)
            for server in (early, late):
                assert server.value('count(count_over_time(ALERTS{severity="critical", follows=""}[1h]))') == 1
