"""A switch tray's fault is one notification for its rack, and hides no node's own fault."""

import pytest

from tests.end_to_end.rules import alerting, minutes, promtool_annotation_test, promtool_test, series_of
from tests.end_to_end.test_data_path_alerts import EPOCH_SECONDS, notified, shown
from tests.rigs.exporter import eventually
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import UINT, field
from tests.rigs.prometheus import prometheus, prometheus_3

RACK = ["a", "b", "c", "d"]
OUTAGE = ("NvlinkDomainOutage", "")


def in_domain(nodes, domain="rack.1", values=1, labels=""):
    return {
        f'gpunode_gpu_info{{instance="{node}", gpu="G", nvlink_domain="{domain}"{labels}}}': values for node in nodes
    }


def fault(nodes, start, end=61, name="link_down", action="drain", *, spread=0, first_until=None):
    """Returns the series of a finding of each node, which with `first_until` is the first fault until that minute."""
    series = shown(nodes, start, end, name, action, spread=spread)
    if first_until:
        for labels, values in shown(nodes, start, first_until, name, action).items():
            series[labels.replace("gpunode_finding", "gpunode_first_fault")] = values
    return {labels.replace("{", '{gpu="G", '): values for labels, values in series.items()}


def explained(nodes, name):
    return {
        f'gpunode_finding_may_be_of_nvlink_domain{{instance="{node}", gpu="G", finding="{name}"}}': 1 for node in nodes
    }


FLEETS = {
    "the nodes see it begin and end at different times": (
        in_domain("abc") | fault("abc", 10, 30, spread=2) | fault("abc", 11, 30, "fabric_unhealthy"),
        notified(OUTAGE),
    ),
    "two racks": (
        in_domain("abc") | in_domain("xyz", "rack.2") | fault("abcxyz", 10),
        {'count(ALERTS{alertname="NvlinkDomainOutage"})': 2, 'count(ALERTS{instance!=""}) or vector(0)': 0},
    ),
    "two nodes of a rack, one of another and three with no domain": (
        in_domain("ab") | in_domain("x", "rack.2") | fault("abxpqr", 10),
        notified(*(("GpuLinkDown", node) for node in "abxpqr")),
    ),
    "a node's own fault joins the incident that the tray began, and outlasts it": (
        in_domain(RACK)
        | fault(RACK, 10, 30)
        | fault("a", 10, 30, first_until=61)
        | fault("a", 20, 61, "ecc_uncorrectable"),
        notified(OUTAGE, ("GpuEccUncorrectable", "a")),
    ),
    "a domain of one node pages as soon as no domain does": (
        in_domain("a") | fault("ab", 10, first_until=61),
        {f'sum(count_over_time(ALERTS{{instance="{node}"}}[2h]))': 51 for node in "ab"},
    ),
    "a node's own link failed earlier": (
        in_domain(RACK) | fault("a", 2, first_until=61) | fault("bcd", 20, 40, first_until=40),
        notified(OUTAGE, ("GpuLinkDown", "a")),
    ),
    "one node does not come back": (
        in_domain(RACK) | fault(RACK, 10, 30) | fault("d", 10),
        notified(OUTAGE, ("GpuLinkDown", "d")),
    ),
    "the links recover as they go down": (
        in_domain(RACK)
        | fault(RACK, 10, 30)
        | fault(RACK, 10, 40, "link_recovering", "watch")
        | explained(RACK, "link_recovering"),
        notified(OUTAGE),
    ),
    "the labels of gpu_info change, and both series are in view": (
        in_domain(RACK, "rack.0", "1x9")
        | in_domain(RACK, values="_x10 1x10", labels=', vbios_version="1"')
        | in_domain(RACK, values="_x20 1x41", labels=', vbios_version="2"')
        | fault(RACK, 10),
        notified(OUTAGE),
    ),
    "the nodes cannot be scraped for a while": (
        in_domain(RACK, values=minutes((1, 0, 20), (1, 40, 61)))
        | dict.fromkeys(fault(RACK, 10), minutes((EPOCH_SECONDS, 10, 20), (EPOCH_SECONDS, 40, 50)))
        | {f'up{{instance="{node}"}}': minutes((0, 20, 40), (1, 50, 61)) for node in RACK},
        {'sum(count_over_time(ALERTS{severity="critical"}[2h]))': 45},
    ),
}


@pytest.mark.parametrize("case", FLEETS)
def test_a_trays_fault_is_one_alert_for_its_rack(tmp_path, case):
    assert "SUCCESS" in promtool_test(tmp_path, [FLEETS[case]])


def test_a_gpu_whose_labels_have_changed_is_counted_once(tmp_path):
    series = in_domain("a") | in_domain("a", "rack.2")
    assert "SUCCESS" in promtool_test(tmp_path, [(series, {"sum(instance_model:gpunode_gpu_info:count)": 1})])


def test_the_summary_names_the_domain_and_its_nodes(tmp_path):
    summary = "NVLink failed together on 3 nodes of the domain rack.1, which suggests a switch tray; a; b; c"
    case = in_domain("abc") | fault("abc", 10), "NvlinkDomainOutage", {"nvlink_domain": "rack.1"}, summary
    assert "SUCCESS" in promtool_annotation_test(tmp_path, "summary", [case])


def test_real_pages_with_all_that_a_tray_causes_give_one_alert(make_node, tmp_path):
    node = make_node(NvidiaNode, model="GB200", count=1)
    daemon, (gpu,) = node.serve(), node.addresses
    daemon.scrape_until(lambda page: page.find("link_up"))
    node.set(gpu, field("NVLINK_GET_STATE", 0, UINT, 3) | field("GET_GPU_RECOVERY_ACTION", 1, UINT))
    node.set(gpu, {"GpuFabricInfo": (3, 0, 2, 3)})
    node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 03 (0x021425c6)")
    expected = {"link_down", "fabric_unhealthy", "recovery_action", "fatal_error_logged"}
    page = daemon.scrape_until(lambda page: expected <= {name for name, _ in page.findings()})
    series = {}
    for name, value in series_of(page).items():
        if name.startswith(("gpunode_finding", "gpunode_first_fault", "gpunode_gpu_info")):
            series |= {name.replace("{", f'{{instance="{instance}", ', 1): value for instance in "abc"}
    assert "SUCCESS" in promtool_test(tmp_path, [(series, notified(OUTAGE))], eval_time="15m")


def test_two_racks_are_two_pages_and_a_nodes_own_fault_is_a_third(fleet, alertmanager, tmp_path):
    (scrape_configs, findings, lines), (address, delivered) = fleet, alertmanager
    for number in range(36):
        lines.append(f'gpunode_gpu_info{{instance="n{number}",gpu="G",nvlink_domain="rack.{number // 18}"}} 1\n')
        findings[f"n{number}", "G", "link_down", "drain"] = EPOCH_SECONDS + number
    findings["n7", "G", "ecc_uncorrectable", "reset"] = EPOCH_SECONDS + 70
    config = alerting(tmp_path, address) | {"scrape_configs": scrape_configs}
    with prometheus(tmp_path / "prometheus", [], prometheus_3(), **config):
        eventually(lambda: len(delivered["pager"]) >= 3)
    pages = []
    for message in delivered["pager"]:
        (alert,) = message["alerts"]
        pages.append(
            (alert["labels"]["alertname"], alert["labels"].get("nvlink_domain") or alert["labels"]["instance"])
        )
    assert sorted(pages) == [
        ("GpuEccUncorrectable", "n7"),
        ("NvlinkDomainOutage", "rack.0"),
        ("NvlinkDomainOutage", "rack.1"),
    ]
    assert delivered["tickets"] == []
