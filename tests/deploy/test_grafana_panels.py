"""The text and the colours of every panel, for a fleet of one sick NVIDIA node, one sick AMD node and one healthy."""

import re
import time
from types import SimpleNamespace

import pynvml
import pytest

from exporter.health.rules import RULES
from tests.end_to_end.rules import minutes, promtool_test
from tests.rigs.amd.node import AmdNode
from tests.rigs.data_path import DataPathRig
from tests.rigs.exporter import eventually
from tests.rigs.files import put
from tests.rigs.grafana import panels_of, show
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import ecc
from tests.rigs.prometheus import prometheus
from tests.rigs.tools import ROOT

DRIVER, SERIAL = "595.80", "0324218045721"
LOST, XID, NO_SERIAL, WATCHED, SPLIT, MEASURED, MIG = range(7)


def start_job(node, pid, job):
    put(node.procfs / f"{pid}/cgroup", f"0::/system.slice/slurmstepd.scope/job_{job}/step_0")
    put(node.procfs / f"{pid}/status", "Uid:\t0\t0\t0\t0")


def serve_nvidia(node):
    gpus = node.addresses
    node.system |= {"driver": DRIVER, "library": f"13.{DRIVER}"}
    for pid, job in enumerate(range(4711, 4718), 1):
        start_job(node, pid, job)
    for gpu in gpus:
        node.set(gpu, {"UtilizationRates": (100, 50)})
    node.set(gpus[LOST], {"ComputeRunningProcesses": (1, 1, 2, 1), "Serial": SERIAL})
    node.set(gpus[XID], {"ComputeRunningProcesses": (3, 1), "UtilizationRates": (0, 0)})
    node.set(gpus[NO_SERIAL], {"Serial": "!3"} | ecc("uncorrected", "dram", 1))
    node.set(gpus[SPLIT], {"ComputeRunningProcesses": (4, 1, 5, 1), "ProcessUtilization": "!3"})
    node.set(gpus[MEASURED], {"ComputeRunningProcesses": (6, 1, 7, 1), "ProcessUtilization": (6, 98, 0)})
    node.slice(gpus[MIG], {0: (1, "3g.40gb", 40192, 100), 1: (2, "3g.40gb", 40192, 100)})
    node.slices[gpus[MIG]][0][f"gpm/{pynvml.NVML_GPM_METRIC_SM_UTIL}"] = 80
    node.write()
    put(node.folder / f"prolog/{node.gpus[gpus[MIG]]['MinorNumber']}.1", 4718)
    put(node.folder / f"prolog/{node.gpus[gpus[XID]]['MinorNumber']}", 4713)
    (node.folder / "home/.triton/cache").mkdir(parents=True)
    path = DataPathRig(node, nvswitches=4)
    path.set_errors(path.switches[gpus[7]], fatal=1)
    owners = {"prolog_dir": str(node.folder / "prolog"), "user_names": True}
    daemon = node.serve(jit_cache={"enabled": True}, owners=owners)
    for gpu, code in ((XID, 119), (XID, 43), (WATCHED, 94)):
        node.log(f"NVRM: Xid (PCI:{gpus[gpu][:-2]}): {code}, pid=3, name=python, Ch 00000008")
    return daemon


def serve_amd(node):
    start_job(node, 7, 815)
    put(node.sysfs / "class/kfd/kfd/proc/7/vram_10001", 1)
    node.set_ecc(node.addresses[0], "umc", uncorrected=1)
    for gpu in node.addresses[1:]:
        node.set(gpu, gfx=100)
    (node.folder / "home/.triton/cache").mkdir(parents=True)
    DataPathRig(node, nvswitches=0)
    daemon = node.serve(jit_cache={"enabled": True})
    node.advance()
    return daemon


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    nvidia, amd, healthy = NvidiaNode(folder / "n"), AmdNode(folder / "a"), NvidiaNode(folder / "h", count=2)
    recording = (ROOT / "deploy/prometheus/recording.yml").read_text()
    put(folder / "recording.yml", recording.replace("offset 30m", "offset 2s"))
    rule_files = [str(ROOT / "deploy/prometheus/alerts.yml"), str(folder / "recording.yml")]
    try:
        daemons = [serve_nvidia(nvidia), serve_amd(amd), healthy.serve()]
        for node, daemon in zip((nvidia, amd, healthy), daemons, strict=True):
            node.instance = daemon.url.removeprefix("http://")
        with prometheus(folder / "prometheus", daemons, rule_files=rule_files) as server:
            lost = nvidia.addresses[LOST]
            eventually(lambda: len(server.query(f'owner_gpu:gpunode_last_owner:group{{gpu="{lost}"}}')) == 2)
            eventually(lambda: server.query(f'gpunode_drain_open{{instance="{healthy.instance}"}}'))
            healthy.log(f"NVRM: Xid (PCI:{healthy.addresses[0][:-2]}): 119, pid=3, name=python, Ch 00000008")
            assert healthy.call("ack", "--all", "--false-alarm", healthy.configure()).returncode == 0
            nvidia.fault("error 15", lost)
            nvidia.set(nvidia.addresses[XID], {"TotalEnergyConsumption": 123_556_789})
            for expression in (
                "gpunode_job_gpu_energy_joules_total > 0",
                f'gpu:gpunode_finding_owners:group{{gpu="{lost}"}}',
                "count(gpu:gpunode_finding_owners:group) == 4",
                "count(instance:gpunode_rdma_port_transmit_bytes:rate5m) == 2",
                "count(count by (instance) (gpu:gpunode_busy_clock_to_median:ratio)) == 2",
                "owner_gpu:gpunode_gpu_idle:ratio",
                "gpunode_drains_ended_total > 0",
            ):
                eventually(lambda expression=expression: server.query(expression))
            # The lost GPU has its worker replaced now and then, and a new worker's first reading has no activity.
            scrape_with_activity = f"timestamp(gpunode_gpu_partition_activity_ratio) > {time.time()}"
            server.time = eventually(lambda: server.value(scrape_with_activity))
            shown = {name: show(server, name) for name in ("fleet", "owners")}
            job = show(server, "job", job="4713")
            for node in (nvidia, amd):
                node.shown = {name: show(server, name, node.instance) for name in ("node", "interconnect", "caches")}
            healthy.shown = {"node": show(server, "node", healthy.instance)}
    finally:
        for node in (nvidia, amd, healthy):
            node.close()
    return SimpleNamespace(shown=shown, job=job, nvidia=nvidia, amd=amd, healthy=healthy)


def finding_row(fleet, node, gpu):
    (row,) = (
        it for it in fleet.shown["fleet"]["Needs attention"] if (it["instance"], it["gpu"]) == (node.instance, gpu)
    )
    return row


def test_every_panel_shows_something_and_no_text_is_garbled(fleet):
    for dashboards in (fleet.shown, fleet.nvidia.shown, fleet.amd.shown):
        for title, rows in (panel for panels in dashboards.values() for panel in panels.items()):
            assert rows, title
            for name, cell in (item for row in rows for item in row.items()):
                assert not re.search(r"NaN|undefined|Invalid|No finding|^None$|\{\{", f"{name}\n{cell}", re.M), title
                assert name not in ("Time", "Value", "__name__", "job"), title


def test_the_first_screen_counts_the_gpus_that_cannot_work_and_lists_them(fleet):
    first_screen = [it["title"] for it in panels_of("fleet") if it["gridPos"]["y"] + it["gridPos"]["h"] <= 18]
    numbers = {title: fleet.shown["fleet"][title][0].get(title) for title in first_screen}
    assert numbers == {
        "GPUs that cannot work": "9",  # the NVIDIA node's eight, for its own finding, and one of AMD's
        "Faulty GPUs": "4",
        "Nodes to drain": "2",
        "GPUs to watch": "1",
        "GPUs not read": "1",
        "Exporters down": "0",
        "Needs attention": None,
    }
    assert (numbers["Faulty GPUs"].colour, numbers["Exporters down"].colour) == ("red", "grey")


def test_the_false_alarm_of_the_healthy_node_is_the_one_drain_that_began_in_the_range(fleet):
    shown = fleet.shown["fleet"]
    numbers = {title: shown[title][0][title] for title in ("Drains", "False alarms", "Drains still open")}
    assert numbers == {"Drains": "1", "False alarms": "1", "Drains still open": "2"}
    assert shown["Drains by finding"] == [{"finding": "xid_serious", "drains": "1"}]
    assert shown["How drains ended"] == [{"finding": "xid_serious", "ended by": "false_alarm", "drains": "1"}]


def test_each_finding_has_one_row_and_those_that_can_wait_come_last(fleet):
    nvidia, amd, rows = fleet.nvidia, fleet.amd, fleet.shown["fleet"]["Needs attention"]
    shown = [(row["instance"], row["gpu"], row["finding"], row["action"], row["action"].colour) for row in rows]
    assert shown.pop() == (nvidia.instance, nvidia.addresses[WATCHED], "xid_notable", "watch", "amber")
    assert sorted(shown) == sorted(
        [
            (nvidia.instance, nvidia.addresses[LOST], "gpu_missing", "reboot", "red"),
            (nvidia.instance, nvidia.addresses[XID], "xid_serious", "reset", "red"),
            (nvidia.instance, nvidia.addresses[NO_SERIAL], "ecc_uncorrectable", "reset", "red"),
            (nvidia.instance, "whole node", "pcie_fatal_error", "reboot", "red"),
            (amd.instance, amd.addresses[0], "ecc_uncorrectable", "reboot", "red"),
        ]
    )
    assert list(rows[0]) == ["instance", "gpu", "action", "finding", "Xid", "owners", "next step", "serial", "since"]
    assert all(re.fullmatch(r"(a few seconds|a minute|\d minutes) ago", row["since"]) for row in rows)


def test_a_row_says_why_whose_job_and_what_to_do(fleet):
    nvidia = fleet.nvidia
    lost, xid, bare = (finding_row(fleet, nvidia, nvidia.addresses[gpu]) for gpu in (LOST, XID, NO_SERIAL))
    assert (lost["serial"], sorted(lost["owners"].split(", "))) == (SERIAL, ["job 4711 of root", "job 4712 of root"])
    assert lost["next step"] == RULES["gpu_missing"].next_step
    assert (xid["Xid"], xid["owners"]) == ("119", "job 4713 of root")
    assert (bare["serial"], bare["owners"], bare["Xid"]) == ("-", "-", "-")
    assert re.fullmatch(r"(job 471\d( of root)?, ){2}and 6 more", finding_row(fleet, nvidia, "whole node")["owners"])


def test_the_next_step_follows_an_action_that_is_not_the_findings_usual_one(fleet):
    """A reset leaves amdgpu's count of errors as it is."""
    row = finding_row(fleet, fleet.amd, fleet.amd.addresses[0])
    assert row["owners"] == "job 815"
    assert "reboot" in row["next step"]
    assert "reset" not in row["next step"]


def test_text_that_looks_like_a_number_is_shown_as_written(fleet):
    models = fleet.shown["fleet"]["Models and drivers"]
    assert [row["GPUs"] for row in models if row["driver_version"] == DRIVER] == ["8"]
    assert SERIAL in [row["serial"] for row in fleet.shown["fleet"]["Worst GPUs"]]
    (lost,) = (row for row in fleet.nvidia.shown["node"]["GPUs"] if row["gpu"] == fleet.nvidia.addresses[LOST])
    assert (lost["serial"], lost["driver_version"]) == (SERIAL, DRIVER)
    assert {row["port"] for row in fleet.amd.shown["node"]["RDMA ports"]} == {"1"}
    assert {row["gpu"] for row in fleet.shown["fleet"]["Slowest GPUs"]} <= {
        *fleet.nvidia.addresses,
        *fleet.amd.addresses,
    }
    assert "4713" in [row["slurm_job"] for row in fleet.shown["owners"]["Idle GPUs and their owners"]]
    assert [row["gpu\\peer"] for row in fleet.amd.shown["interconnect"]["Traffic between GPUs"]] == fleet.amd.addresses


def test_a_nodes_tables_colour_verdicts_and_states(fleet):
    def coloured(panel, column):
        return [(row[column], row[column].colour) for row in panel]

    node, checks = fleet.nvidia.shown["node"], fleet.nvidia.shown["caches"]["Every check"]
    sick = [("reboot", "red"), ("reset", "red"), ("reset", "red"), ("watch", "amber")]
    assert coloured(node["GPUs"], "action") == sick + [("none", "green")] * 4
    assert sorted(coloured(node["Findings"], "action")) == [("reboot", "red"), *sick]
    assert set(coloured(node["RDMA ports"], "state")) == {("up", "green")}
    assert {("ok", "green"), ("warn", "amber"), ("error", "red")} <= set(coloured(checks, "status"))
    assert checks[0]["status"] != "ok"
    assert fleet.healthy.shown["node"]["Findings"] == []


def test_the_use_of_a_shared_gpu_says_how_it_is_known(fleet):
    assert {(row["slurm_job"], row["busy"], row["basis"]) for row in fleet.shown["owners"]["Shared GPUs"]} == {
        ("4714", "50%", "even split, not measured"),
        ("4715", "50%", "even split, not measured"),
        ("4716", "100%", "measured"),
        ("4717", "0%", "measured"),
        ("4718", "80%", "SM activity of the MIG instance"),
    }
    assert fleet.shown["owners"]["Busy GPUs split evenly, not measured"] == [{"root (process)": "1", "all": "1"}]
    assert fleet.nvidia.shown["node"]["Utilisation"][0][f"{fleet.nvidia.addresses[MIG]} MIG 1 sm"] == "80%"


def test_the_owners_of_a_finding_are_one_series_that_names_each_once(tmp_path):
    def owner(labels, value=1, source="process"):
        return {f'gpunode_gpu_owner_info{{job="gpunode", gpu="a", source="{source}", {labels}}}': value}

    def named(owners, gpu="a"):
        series = "gpu:gpunode_finding_owners:group"
        return {f"count({series})": 1, f'count({series}{{gpu="{gpu}", owners="{owners}"}})': 1}

    finding = {'gpunode_finding_start_timestamp_seconds{gpu="a", finding="xid_serious"}': 1}
    of_the_node = {'gpunode_finding_start_timestamp_seconds{finding="cuda_unusable"}': 1}
    job, ended = 'slurm_job="7", user="ann"', minutes((1, 0, 20))
    pod = owner('pod_uid="u", container="ab12", user="root"') | owner('namespace="ml", pod="p"', source="kubelet")
    # When the GPU is lost, the first few scrapes fail.
    readable, lost = ({'gpunode_gpu_up{gpu="a"}': up} for up in (1, minutes((1, 0, 20), (0, 23, 61))))
    nobody = {"count(gpu:gpunode_finding_owners:group) or vector(0)": 0}
    promtool_test(
        tmp_path,
        [
            (finding | pod, named("pod ml/p")),
            (finding | owner('container="0123456789ab"'), named("container 0123456789ab")),
            (finding | owner('unit="x.service", pid="1"') | owner('unit="x.service", pid="2"'), named("x.service")),
            (finding | owner('user="ann"'), named("a process of ann")),
            (of_the_node | owner(job) | owner('slurm_job="7"', source="prolog"), named("job 7 of ann", gpu="")),
            (finding | owner(job, ended) | lost, named("job 7 of ann")),
            (finding | owner(job, ended) | readable, nobody),
            (finding | owner(job, ended, source="prolog") | lost, nobody),
        ],
    )


def test_the_job_dashboard_shows_a_jobs_gpu_and_its_finding(fleet):
    gpu = fleet.nvidia.addresses[XID]
    assert [(row["gpu"], row["share"]) for row in fleet.job["GPUs of the job"]] == [(gpu, "100%")]
    findings = {(row["gpu"], row["finding"], row["action"].colour) for row in fleet.job["Findings during the job"]}
    assert findings == {(gpu, "xid_serious", "red"), ("whole node", "pcie_fatal_error", "red")}
