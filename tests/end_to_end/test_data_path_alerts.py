"""A switch outage is one notification, and an alert of the data path names its port or device."""

import pytest

from tests.end_to_end.rules import alerting, minutes, promtool_annotation_test, promtool_test, series_of
from tests.rigs.data_path import DataPathRig
from tests.rigs.exporter import eventually
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.prometheus import prometheus, prometheus_3

# Half a minute before the rules' periods of 300 s change, so that an outage at minute 10 lies across two.
EPOCH_SECONDS = 1_800_000_000 - 30
NODES = [f"n{number}" for number in range(12)]


def shown(nodes, start, end=61, name="rdma_port_down", action="drain", *, since=None, spread=0):
    """A finding of each node. With `spread`, each sees it begin and end up to that many minutes after the first."""
    series = {}
    for number, node in enumerate(nodes):
        lag = number * (spread + 1) // len(nodes)
        began_seconds = EPOCH_SECONDS + 60 * ((start if since is None else since) + lag)
        labels = f'instance="{node}", finding="{name}", action="{action}"'
        series[f"gpunode_finding_start_timestamp_seconds{{{labels}}}"] = minutes(
            (began_seconds, start + lag, end + lag)
        )
    return series


def notified(*alerts):
    """These alerts, each a name and a node, fire in one stretch each, and no other does."""
    firing = 'ALERTS{{alertstate="firing", alertname!="GpuExporterAbsent"{}}}'
    wanted = {f"count(count_over_time({firing.format('')}[2h])) or vector(0)": len(alerts)}
    for name, node in alerts:
        own = firing.format(f', alertname="{name}", instance="{node}"')
        wanted[f"sum(count_over_time(({own} unless {own} offset 1m)[2h:1m]))"] = 1
    return wanted


OUTAGE = ("RdmaFabricOutage", "")
WATCHED = ("RdmaFabricNeedsWatching", "")
FLEETS = {
    "the nodes see it begin and end at different times": (shown(NODES, 10, 30, spread=4), notified(OUTAGE)),
    "three nodes": (shown(NODES[:3], 10, 30, spread=2), notified(OUTAGE)),
    "it fires until five minutes after it ends": (
        shown(NODES, 10, 30),
        {'sum(count_over_time(ALERTS{alertname="RdmaFabricOutage", severity="critical", follows=""}[2h]))': 25},
    ),
    "storage ports go too, and the links count errors as they come back": (
        shown(NODES, 10, 30)
        | shown(NODES, 10, 30, "rdma_other_port_down", "watch")
        | shown(NODES, 29, 40, "rdma_errors_rising", "watch"),
        notified(OUTAGE),
    ),
    "the switch comes back slow, and then flaps": (
        shown(NODES, 10, 20) | shown(NODES, 22, 30, "rdma_port_slow") | shown(NODES, 33, 45, "rdma_port_flapping"),
        notified(OUTAGE),
    ),
    "an outage is older than Prometheus": (shown(NODES, 0, since=-600), notified(OUTAGE)),
    "one node does not come back": (
        shown(NODES, 10, 30) | shown(["n3"], 10),
        notified(OUTAGE, ("RdmaPortFault", "n3")),
    ),
    "cables die before and during an outage": (
        shown(NODES, 15, 50) | shown(["early"], 2) | shown(["late"], 30, 45),
        notified(OUTAGE, ("RdmaPortFault", "early"), ("RdmaPortFault", "late")),
    ),
    "dead cables add up over time": (
        shown(["a"], 1) | shown(["b"], 15) | shown(["c"], 30) | shown(["d"], 31),
        notified(*(("RdmaPortFault", node) for node in "abcd")),
    ),
    "one node has three findings": (
        shown(["a"], 10) | shown(["a"], 10, name="rdma_port_slow") | shown(["a"], 10, name="rdma_port_flapping"),
        {'count(ALERTS{alertname="RdmaPortFault"})': 3, 'count(ALERTS{severity="critical"}) or vector(0)': 0},
    ),
    "a storage switch fails, and so does one rail": (
        shown(NODES, 10, 40, "rdma_other_port_down", "watch", spread=3) | shown(["n3"], 10),
        notified(WATCHED, ("RdmaPortFault", "n3")),
    ),
    "the nodes cannot be scraped for a while": (
        {name: minutes((EPOCH_SECONDS, 10, 20), (EPOCH_SECONDS, 40, 50)) for name in shown(NODES, 10)}
        | {f'up{{instance="{node}"}}': minutes((0, 20, 40)) for node in NODES},
        {'sum(count_over_time(ALERTS{severity="critical"}[2h]))': 45},
    ),
}


@pytest.mark.parametrize("fleet", FLEETS)
def test_a_switch_outage_is_one_alert_and_a_cable_is_its_nodes(tmp_path, fleet):
    assert "SUCCESS" in promtool_test(tmp_path, [FLEETS[fleet]])


def test_a_rail_that_is_not_yet_confirmed_down_hides_no_other_unknown_verdict(tmp_path):
    node = {"up{}": 1, "gpunode_gpus_expected{}": 1}
    gpu_is_judged = {'gpunode_gpu_action{gpu="A", action="none"}': 1}
    port = 'gpunode_rdma_port_up{device="mlx5_0", port="1"}'
    went_down = {port: minutes((1, 0, 45), (0, 45, 61))}
    unknown = 'count(ALERTS{alertname="GpuVerdictUnknown", alertstate="firing"}) or vector(0)'
    cases = [
        (node | gpu_is_judged | went_down, {unknown: 0}),
        (node | went_down, {unknown: 1}),
        (node | gpu_is_judged | {port: 0}, {unknown: 1}),
    ]
    assert "SUCCESS" in promtool_test(tmp_path, cases)


def test_summaries_name_the_port_or_the_device(tmp_path):
    def port(metric, device, values, labels=""):
        return {f'gpunode_rdma_port_{metric}{{device="{device}", port="1"{labels}}}': values}

    def about(finding, device="0000:83:00.0"):
        return {f'gpunode_finding_device_info{{finding="{finding}", device="{device}"}}': 1}

    uncabled = port("up", "mlx5_9", 0)
    bystanders = port("up", "mlx5_0", 1) | port("capacity_bytes_per_second", "mlx5_0", 10)
    bystanders |= port("errors_total", "mlx5_0", 7, ', error="symbol"') | about("rdma_other_port_down", "0000:01:00.0")
    bystanders |= port("errors_total", "mlx5_0", "0+900x60", ', error="timeout"')
    bystanders |= port("up", "mlx5_5", minutes((1, 0, 9), (0, 9, 61)), ', instance="n2"')
    sxid = {'gpunode_sxid_errors_total{device="0000:83:00.0", sxid="20034"}': 1}
    calls = {
        "RdmaPortFault": "An RDMA port of n1 calls for {action}: {finding}; ",
        "RdmaCardFault": "An RDMA card of n1 calls for {action}: {finding}; ",
        "NvswitchFault": "An NVSwitch of n1 calls for {action}: {finding}; ",
        "PcieFault": "PCIe on n1 calls for {action}: {finding}; ",
        "DataPathNeedsWatching": "n1 has {finding}, and can still run jobs; ",
    }
    ports = [
        ("rdma_port_down", uncabled | port("up", "mlx5_3", minutes((1, 0, 9), (0, 9, 61)))),
        ("rdma_port_down", port("up", "mlx5_3", 0)),
        ("rdma_port_slow", port("capacity_bytes_per_second", "mlx5_3", minutes((50, 0, 9), (25, 9, 61)))),
        ("rdma_port_flapping", port("errors_total", "mlx5_3", "0+1x60", ', error="link_downed"')),
        ("rdma_port_flapping", port("up", "mlx5_3", "1 0 " * 30 + "1")),
        ("rdma_errors_rising", port("errors_total", "mlx5_3", "0+50x60", ', error="symbol"')),
    ]
    rows = [("RdmaPortFault", finding, "drain", series, "mlx5_3 port 1") for finding, series in ports]
    rows += [
        ("NvswitchFault", "sxid_serious", "reboot", sxid, "SXid 20034 on 0000:83:00.0"),
        ("DataPathNeedsWatching", "sxid_notable", "watch", sxid, "SXid 20034 on 0000:83:00.0"),
    ]
    rows += [
        (alert, finding, action, about(finding), "0000:83:00.0")
        for alert, finding, action in (
            ("RdmaCardFault", "rdma_firmware_stopped", "reboot"),
            ("NvswitchFault", "nvswitch_missing", "reboot"),
            ("PcieFault", "pcie_path_narrow", "drain"),
            ("DataPathNeedsWatching", "pcie_path_slow", "watch"),
        )
    ]
    cases = []
    for alert, finding, action, series, named in rows:
        labels = {"instance": "n1", "finding": finding, "action": action}
        series = bystanders | series | shown(["n1"], 10, name=finding, action=action)
        cases.append((series, alert, labels, calls[alert].format(**labels) + named))
    outage = "RDMA ports failed together on 3 nodes, which suggests a switch or the subnet manager; a; b; c"
    watched = "RDMA ports degraded together on 3 nodes, which can still run jobs"
    watched += "".join(f"; rdma_port_slow on {node}" for node in "abc")
    cases.append((shown("abc", 10), "RdmaFabricOutage", {}, outage))
    cases.append((shown("abc", 10, name="rdma_port_slow", action="watch"), "RdmaFabricNeedsWatching", {}, watched))
    assert "SUCCESS" in promtool_annotation_test(tmp_path, "summary", cases)


def test_a_real_page_with_a_dead_rail_and_a_fatal_sxid_gives_a_ticket_and_one_page(make_node, tmp_path):
    node = make_node(NvidiaNode, count=2)
    path = DataPathRig(node, nvswitches=1)
    daemon = node.serve(health={"thresholds": {"rdma_port_down": 0.1}})
    (switch,) = path.nvswitches
    daemon.scrape_until(lambda page: page.find("rdma_port_up"))
    path.set_state("mlx5_1", "polling")
    node.log(f"nvidia-nvswitch0: SXid (PCI:{switch}): 20034, Fatal, Link 30 LTSSM Fault Up")
    node.log(*(f"NVRM: Xid (PCI:{gpu[:-2]}): 74, NVLink: fatal error detected on link 3" for gpu in node.addresses))
    series = series_of(daemon.scrape_until(lambda page: len(page.find("finding_rank")) == 4))

    wanted = {
        'count(ALERTS{severity="critical", follows=""})': 1,
        'count(ALERTS{alertname="GpuSeriousXid", follows="true"})': 2,
    }
    assert "SUCCESS" in promtool_test(tmp_path, [(series, wanted)])
    rail = {"instance": "n1", "finding": "rdma_port_down", "action": "drain"}
    sxid = {"instance": "n1", "finding": "sxid_serious", "action": "reboot"}
    cases = [
        (series, "RdmaPortFault", rail, "An RDMA port of n1 calls for drain: rdma_port_down; mlx5_1 port 1"),
        (series, "NvswitchFault", sxid, f"An NVSwitch of n1 calls for reboot: sxid_serious; SXid 20034 on {switch}"),
    ]
    assert "SUCCESS" in promtool_annotation_test(tmp_path, "summary", cases)


def test_an_outage_on_a_thousand_nodes_pages_once_and_hides_neither_a_gpu_nor_a_cable(fleet, alertmanager, tmp_path):
    (scrape_configs, findings, lines), (address, delivered) = fleet, alertmanager

    def sent(receiver):
        return [
            (message["status"], alert["labels"]["alertname"], alert["labels"].get("instance"))
            for message in delivered[receiver]
            for alert in message["alerts"]
            if not alert["labels"]["alertname"].startswith(("JitCache", "GpuNodeDoctorError"))
        ]

    def nodes_by_group(receiver, name):
        messages = (it for it in delivered[receiver] if it["commonLabels"].get("alertname") == name)
        groups = {it["groupKey"]: {alert["labels"]["instance"] for alert in it["alerts"]} for it in messages}
        return list(map(len, groups.values()))

    outage = {(f"n{it}", "", "rdma_port_down", "drain"): EPOCH_SECONDS + it % 60 for it in range(1000)}
    findings |= outage | {("cable", "", "rdma_port_down", "drain"): EPOCH_SECONDS - 3600}
    # A file server hangs at the same time, and another is full. And a new image has broken CUDA.
    lines += [f'gpunode_check_status{{instance="n{node}",check="cuda_driver"}} 2\n' for node in range(20)]
    lines += [
        f'gpunode_jit_cache_problem{{instance="n{node}",cache="user:ann:{kind}",problem="{problem}"}} 1\n'
        for node in range(20)
        for kind, problem in (("cuda", "unresponsive"), ("triton", "unresponsive"), ("vllm", "no_space"))
    ]
    config = alerting(tmp_path, address) | {"scrape_configs": scrape_configs}
    with prometheus(tmp_path / "prometheus", [], prometheus_3(), **config):
        eventually(lambda: sent("pager") and sent("tickets"))
        for pages, node in enumerate(("n7", "n8"), 2):
            findings[node, "A", "xid_serious", "reset"] = EPOCH_SECONDS + 70
            eventually(lambda pages=pages: len(sent("pager")) >= pages)
        for key in outage:
            del findings[key]
        eventually(lambda: len(sent("pager")) > 3)
        eventually(
            lambda: nodes_by_group("pager", "JitCacheHung") == nodes_by_group("tickets", "JitCacheBroken") == [20]
        )
        eventually(lambda: nodes_by_group("tickets", "GpuNodeDoctorError") == [20])
    assert sent("pager") == [
        ("firing", "RdmaFabricOutage", None),
        ("firing", "GpuSeriousXid", "n7"),
        ("firing", "GpuSeriousXid", "n8"),
        ("resolved", "RdmaFabricOutage", None),
    ]
    assert any("on 1000 nodes" in it["commonAnnotations"].get("summary", "") for it in delivered["pager"])
    assert sent("tickets") == [("firing", "RdmaPortFault", "cable")]
