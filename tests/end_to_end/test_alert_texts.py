"""An alert is enough to act on, and says what it can when the series that it looks up are missing or doubled."""

import json
import re

from exporter.gpus.nvidia.xids import XIDS
from exporter.health.rules import RULES as FINDINGS
from exporter.health.rules.logged import RECOVERY_XID
from exporter.health.rules.shared import STEP_OF_ACTION
from tests.end_to_end.rules import ALERTS, GROUPS, RULES, minutes, promtool_annotation_test
from tests.rigs.exporter import DIRECT, eventually
from tests.rigs.prometheus import prometheus, prometheus_3

BEGAN_MINUTE = 8
MOST_DESCRIBED = 500
LAST_LINE = "For the evidence and the exact step, run on the node: gpunode-exporter doctor --url localhost:19835"
FROM_THEN = minutes((1, BEGAN_MINUTE, 61))


def info(serial, values=1, labels='gpu="A"'):
    return {f'gpunode_gpu_info{{{labels}, serial="{serial}"}}': values}


def xid(code, minute=BEGAN_MINUTE, labels='gpu="A"', until=61):
    return {
        f'gpunode_xid_last_timestamp_seconds{{{labels}, xid="{code}"}}': minutes((60 * minute, minute, until)),
        f'gpunode_xid_errors_total{{{labels}, xid="{code}"}}': minutes((1, minute, until)),
    }


def job(number, values=1, labels='gpu="A", source="process", user="ann"'):
    return {f'gpunode_gpu_owner_info{{job="gpunode", {labels}, slurm_job="{number}"}}': values}


def case(series, lines, *, alert="GpuSeriousXid", finding="xid_serious", action="reset", gpu="A", step="", until=61):
    """A finding among other GPUs' and nodes' series, and the lines of its description before the next step."""
    labels = {"instance": "n1", "finding": finding, "action": action} | ({"gpu": gpu} if gpu else {})
    selector = ", ".join(f'{key}="{value}"' for key, value in labels.items())
    began = minutes((60 * BEGAN_MINUTE, BEGAN_MINUTE, until))
    series = series | {f"gpunode_finding_start_timestamp_seconds{{{selector}}}": began}
    for other in ('gpu="B"', 'instance="n2", gpu="A"'):
        series |= info("other", labels=other) | xid(48, labels=other) | job(9, labels=other)
    place = ["Node: n1", f"GPU: {gpu}"] if gpu else ["Node: n1"]
    step = (step or FINDINGS[finding].next_step).replace("ADDRESS", gpu or "ADDRESS")
    text = [*place, *lines, f"Next step: {step}", LAST_LINE]
    return series, alert, labels, "\n".join(text)


def check(folder, *cases):
    assert "SUCCESS" in promtool_annotation_test(folder, "description", cases, eval_time="16m")


def test_a_page_gives_what_is_known_once_whatever_is_missing_or_doubled(tmp_path):
    known = info("0123") | xid(119) | job(4711)
    cause = ["Cause: xid_serious, Xid 119", "Calls for: reset"]
    whole = ["Serial: 0123", *cause, "Owner: job 4711 of ann"]
    again = 'gpu="A", replica="2"'
    doubled = info("0123", labels=again) | xid(119, labels=again) | job(4711, labels='gpu="A", source="prolog"')
    before = minutes((1, 0, 10))
    unreachable = info("0123", before) | xid(119, until=10) | {"up{}": minutes((1, 0, 10), (0, 10, 61))}
    check(
        tmp_path,
        case(known, whole),
        case(known | doubled, whole),
        case(known | info("card before", minutes((1, 0, 3))), whole),
        case(known | job(4712), [*whole, "Owner: job 4712 of ann"]),
        case(xid(119), cause),
        case({}, ["Cause: xid_serious", "Calls for: reset"]),
        case(unreachable, ["Serial: 0123", *cause], until=10),
    )


def test_a_slow_plans_ticket_says_whose_cache_was_timed_and_whether_it_has_a_problem(tmp_path):
    def slow_plan(problems, state):
        series = {
            'gpunode_cufft_plan_duration_seconds{gpu="A", cache="warm"}': 0.15,
            'gpunode_cufft_plan_slow_threshold_seconds{gpu="A"}': 0.01,
            'gpunode_jit_cache_problem{cache="user:ann:cuda", problem="no_space"}': 1,
            'gpunode_jit_cache_problem{instance="n2", cache="self:cuda", problem="no_locks"}': 1,
            'gpunode_jit_cache_problem{cache="self:cuda", problem="unwritable"}': problems,
        }
        lines = [
            "Node: n1",
            "GPU: A",
            f"Cache: this timing used the exporter's own CUDA cache, not a job's. {state}",
            "Next step: You need not drain the node. Follow the steps of the check cufft_plan in "
            "gpunode-exporter doctor --url localhost:19835",
        ]
        return series, "CufftPlansSlow", {"instance": "n1", "gpu": "A"}, "\n".join(lines)

    check(tmp_path, slow_plan(0, "No problem is reported in it."), slow_plan(1, "It has the problem unwritable."))


def test_a_page_names_the_job_that_its_fault_ended_and_no_older_one(tmp_path):
    jobs = job(1, minutes((1, 0, 3))) | job(2, minutes((1, 3, BEGAN_MINUTE))) | job(3, minutes((1, 12, 61)))
    lines = ["Cause: xid_serious, Xid 119", "Calls for: reset", "Owner: job 3 of ann", "Earlier owner: job 2 of ann"]
    check(tmp_path, case(xid(119) | jobs, lines))


def test_the_cause_has_its_own_xids(tmp_path):
    lost = {"alert": "GpuMissing", "finding": "fell_off_bus", "action": "reboot"}
    check(
        tmp_path,
        case(xid(94, minute=1) | xid(13) | xid(119) | xid(45), ["Cause: xid_serious, Xid 119", "Calls for: reset"]),
        case(xid(13), ["Cause: xid_serious", "Xids since the boot: 13", "Calls for: reset"]),
        case(xid(79, minute=7), ["Cause: fell_off_bus, Xid 79", "Calls for: reboot"], **lost),
        case(xid(13), ["Cause: fell_off_bus", "Calls for: reboot"], **lost),
    )
    listed = re.search(r'xid!~"(.*)"', (RULES / "alerts.yml").read_text())[1]
    harmless = {code for code, it in XIDS.items() if it.action == "none"} - {RECOVERY_XID}
    assert set(map(int, listed.split("|"))) == harmless


def test_the_next_step_fits_the_action_and_a_nodes_finding_names_its_device_and_all_owners(tmp_path):
    worse = {'gpunode_node_action{action="reboot"}': FROM_THEN, 'gpunode_node_action{action="replace"}': 0}
    link = {'gpunode_finding_device_info{finding="pcie_path_narrow", device="0000:02:00.0"}': FROM_THEN}
    of_the_node = ["Cause: pcie_path_narrow", "Calls for: drain", "Owner: job 4711 of ann", "Owner: job 9"]
    check(
        tmp_path,
        case(xid(119) | worse, ["Cause: xid_serious, Xid 119", "Calls for: reset", "The node now calls for: reboot"]),
        case(
            worse,
            ["Cause: link_errors_rising", "Calls for: reboot"],
            alert="GpuNeedsAction",
            finding="link_errors_rising",
            action="reboot",
            step=STEP_OF_ACTION["reboot"],
        ),
        case(
            {},
            ["Cause: over_temperature", "Calls for: drain"],
            alert="GpuNeedsAction",
            finding="over_temperature",
            action="drain",
            step=FINDINGS["over_temperature"].next_step.replace("ADDRESS", "A"),
        ),
        case(
            link | job(4711),
            ["Device: 0000:02:00.0", *of_the_node],
            alert="PcieFault",
            finding="pcie_path_narrow",
            action="drain",
            gpu="",
        ),
    )


def many_alike(count, alert, finding, action, *, first_pages=False):
    """One finding on that many GPUs of a node. The first is the oldest, and alone has a serial."""
    series, all_labels, texts = info("0123", labels='gpu="0"'), [], []
    tickets = count - 1 if first_pages else count
    for gpu in range(count):
        own = f'gpu="{gpu}", finding="{finding}"'
        series[f'gpunode_finding_start_timestamp_seconds{{{own}, action="{action}"}}'] = gpu
        labels = {"instance": "n1", "gpu": str(gpu), "finding": finding, "action": action}
        is_page = first_pages and gpu == 0
        all_labels.append(labels | {"follows": "true"} if first_pages and not is_page else labels)
        lines = [f"Cause: {finding}", f"Calls for: {action}"]
        if tickets > MOST_DESCRIBED and not is_page:
            lines.append(f"Similar alerts in the fleet: {tickets}, so the serial, Xids and owners are omitted")
        elif gpu == 0:
            lines.insert(0, "Serial: 0123")
        step = FINDINGS[finding].next_step.replace("ADDRESS", str(gpu))
        texts.append("\n".join(["Node: n1", f"GPU: {gpu}", *lines, f"Next step: {step}", LAST_LINE]))
    return series, alert, all_labels, texts


def test_tickets_for_a_fault_of_the_whole_fleet_skip_their_lookups_and_a_page_or_another_finding_does_not(tmp_path):
    hot = many_alike(MOST_DESCRIBED + 1, "GpuThermalSlowdown", "thermal_slowdown", "drain")
    rare_series, *rare = many_alike(1, "GpuEccCorrectedRising", "ecc_corrected_rising", "watch")
    cases = [
        hot,
        (hot[0] | rare_series, *rare),
        many_alike(MOST_DESCRIBED, "GpuEccCorrectedRising", "ecc_corrected_rising", "watch"),
        many_alike(MOST_DESCRIBED + 2, "GpuUnresponsive", "gpu_unresponsive", "drain", first_pages=True),
    ]
    assert "SUCCESS" in promtool_annotation_test(tmp_path, "description", cases, eval_time="0m")


def test_an_owner_is_never_the_exporters_own_pod(tmp_path):
    """A scrape that does not honour the page's labels gives the exporter's pod's, and renames those that clash."""
    target = 'gpu="A", namespace="monitoring", pod="exporter-x", container="exporter"'
    owners = {
        f'{target}, source="kubelet", exported_namespace="ml", exported_pod="p", exported_container="c"': "pod ml/p",
        'gpu="A", source="kubelet", namespace="monitoring", exported_namespace="ml", pod="p"': "pod ml/p",
        f'{target}, source="process", exported_container="0123456789ab"': "container 0123456789ab",
        f'{target}, source="process", unit="x.service"': "x.service",
    }
    cause = ["Cause: xid_serious", "Calls for: reset"]
    check(
        tmp_path,
        *(case({f"gpunode_gpu_owner_info{{{it}}}": 1}, [*cause, f"Owner: {name}"]) for it, name in owners.items()),
    )


def test_every_alert_has_a_next_step_and_links_to_the_sites_runbook(tmp_path):
    """Each alert is made to fire at once in a real Prometheus, for a GPU with a serial."""
    url, gpu = (
        "https://wiki.example/view?page=gpus&lang=en",
        {"job": "gpunode", "instance": "n1", "gpu": "0000:18:00.0"},
    )
    series = {
        "fault": gpu | {"finding": "link_errors_rising", "action": "watch"},
        "gpunode_gpu_info": gpu | {"serial": "0123"},
    }
    rules = [{"record": name, "expr": "vector(1)", "labels": labels} for name, labels in series.items()]
    rules += [rule for group in GROUPS for rule in group["rules"] if "record" in rule]
    rules += [rule | {"expr": "fault and on () gpunode:runbook:info", "for": "0s"} for rule in ALERTS.values()]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    shipped = (RULES / "runbook.yml").read_text()
    (tmp_path / "runbook.yml").write_text(shipped.replace("url: docs/runbook.md", f'url: "{url}"'))
    rule_files = [str(tmp_path / "rules.yml"), str(tmp_path / "runbook.yml")]
    with prometheus(tmp_path / "prometheus", [], prometheus_3(), rule_files=rule_files) as server:
        eventually(lambda: server.value("count(ALERTS)") == len(ALERTS))
        with DIRECT.open(f"{server.url}/api/v1/alerts") as response:
            alerts = json.load(response)["data"]["alerts"]
    texts = {alert["labels"]["alertname"]: alert["annotations"] for alert in alerts}
    for name in ALERTS:
        summary, description = texts[name]["summary"], texts[name]["description"]
        assert texts[name]["runbook_url"] == f"{url}#{name.lower()}"
        assert re.search(r"(?m)^Next step: \w", description), name
        assert "error expanding template" not in summary + description
        if gpu["gpu"] in summary:
            assert f"Node: n1\nGPU: {gpu['gpu']}\nSerial: 0123\n" in description, name
