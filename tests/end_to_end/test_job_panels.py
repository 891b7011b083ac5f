"""The Job dashboard and the Owners dashboard's totals, over two recorded hours in Prometheus 2 and 3.

Times are seconds from the start of the recording. The dashboards' range is its second hour.
"""

import json
import time
from collections import defaultdict

import pytest

from tests.end_to_end.rules import minutes, promtool_test
from tests.rigs.exporter import eventually
from tests.rigs.grafana import expression_of, panels_of
from tests.rigs.prometheus import prometheus, prometheus_3
from tests.rigs.tools import ROOT, prometheus_program, run

HOUR, INTERVAL = 3600, 15
END = 2 * HOUR
SCRAPES = range(7, END, INTERVAL)
ORIGIN = int(time.time()) // END * END - 2 * END
WATTS, LOAD = 500, 0.75
PANELS = {panel["title"]: panel for panel in panels_of("owners") + panels_of("job")}
# Each user's job, as its start, its end, and its seconds of GPU time in the range.
USERS = {
    "early": (600, END, HOUR),
    "ended": (600, HOUR + 900, 900),
    "short": (HOUR + 100, HOUR + 105, 5),
    "wide": (HOUR + 600, HOUR + 1200, 3 * 600),
    "restart": (HOUR + 600, HOUR + 1800, 1200),
    "crash": (600, HOUR + 1800, 1800),
    "missed": (600, END, HOUR),
    "late": (HOUR + 600, HOUR + 1200, 600),
    "unmeasured": (HOUR + 600, HOUR + 1200, 600),
}


class Recording:
    """Collects the samples that a Prometheus would have scraped."""

    def __init__(self):
        self.samples = defaultdict(dict)

    def add(self, name, labels, second, value):
        selector = ",".join(f'{label}="{text}"' for label, text in labels.items())
        self.samples[f"gpunode_{name}{{{selector}}}"][second] = value

    def job(self, node, job, start, end, *, user="", named_from=0, missed=(), lost_from=END, load=LOAD, faults=0):
        """Adds a job on GPU A. At `lost_from` its totals fall a minute behind for two scrapes, as after a crash."""
        labels = {"instance": node} | job
        for second in SCRAPES:
            if not start <= second < end + 300 or second in missed:
                continue
            held = min(second, end) - start
            if lost_from <= second < lost_from + 2 * INTERVAL:
                held -= 60
            owner = {"user": user, "account": f"{user}-lab"} if user and second >= named_from else {}
            self.add("job_info", labels | owner, second, 1)
            self.add("job_gpu_seconds_total", labels, second, held)
            self.add("job_gpu_energy_joules_total", labels, second, held * WATTS)
            self.add("job_gpu_throttled_seconds_total", labels, second, held / 10)
            self.add("job_hardware_faults_total", labels, second, faults if second >= end else 0)
            if load is not None:
                self.add("job_gpu_busy_seconds_total", labels, second, held * load)
            if second < end:
                self.add("job_gpu_share_ratio", labels | {"gpu": "A"}, second, 1)

    def finding(self, node, gpu, name, start, end, first_scraped=0):
        labels = {"instance": node, "gpu": gpu, "finding": name, "action": "reset"}
        for second in SCRAPES:
            if max(start, first_scraped) <= second < end:
                self.add("finding_start_timestamp_seconds", labels, second, ORIGIN + start)

    def write(self, path):
        lines = []
        for series, values in sorted(self.samples.items()):
            lines += [f"{series} {value} {ORIGIN + second}" for second, value in sorted(values.items())]
        path.write_text("\n".join([*lines, "# EOF\n"]))


def record_use(recording):
    mishaps = {
        "restart": {"missed": range(HOUR + 900, HOUR + 1300)},
        "crash": {"lost_from": HOUR + 900},
        "missed": {"missed": range(HOUR - INTERVAL, HOUR + INTERVAL)},
        "late": {"named_from": HOUR + 900, "missed": range(HOUR + 800)},
        "unmeasured": {"load": None},
    }
    for user, (start, end, _) in USERS.items():
        for node in range(3 if user == "wide" else 1):
            recording.job(f"{user}{node}", {"slurm_job": user}, start, end, user=user, **mishaps.get(user, {}))
    recording.job("past", {"slurm_job": "past"}, 600, HOUR - 60, user="past")
    recording.job("k1", {"namespace": "x", "pod": "p"}, HOUR + 600, HOUR + 1500)
    recording.job("k2", {"namespace": "y", "pod": "p"}, HOUR + 600, HOUR + 2400)


def record_faults(recording):
    start, end = HOUR + 600, HOUR + 1200
    recording.job("n1", {"slurm_job": "killed"}, start, end, faults=1)
    recording.job("n2", {"slurm_job": "killed"}, start, end)
    recording.finding("n1", "A", "ecc_uncorrectable", HOUR, start - 30)
    recording.finding("n1", "B", "link_down", start + 60, end)
    recording.finding("n1", "A", "xid_serious", end, end + 600, first_scraped=end + 240)
    recording.finding("n1", "A", "xid_serious", end + 1200, END)
    recording.finding("n2", "A", "inforom_corrupt", 0, END)
    recording.finding("n2", "", "pcie_errors_rising", start + 130, start + 160)
    recording.finding("n2", "A", "fell_off_bus", end + 30, END)
    recording.job("n3", {"slurm_job": "brief"}, start + 8, start + 12, faults=1)
    recording.finding("n3", "A", "xid_serious", start + 12, END)
    recording.finding("n3", "B", "fell_off_bus", start + 300, END)
    recording.job("n4", {"slurm_job": "just-killed"}, start, END - 10, faults=1)
    recording.finding("n4", "A", "xid_serious", END - 10, END)
    # Each GPU sends 1,000 bytes a second before the job, and 10 during it.
    for second in SCRAPES:
        sent = 1000 * min(second, start) + 10 * max(second - start, 0)
        for node in ("n1", "n2", "n3"):
            for gpu in "AB":
                labels = {"instance": node, "gpu": gpu}
                recording.add("gpu_utilization_ratio", labels | {"engine": "compute"}, second, LOAD)
                recording.add("gpu_memory_used_bytes", labels, second, 2**30)
                recording.add("gpu_power_watts", labels, second, WATTS)
                recording.add("gpu_clock_hertz", labels | {"clock": "graphics"}, second, 2e9)
                recording.add("link_transmit_bytes_total", labels | {"port": "0"}, second, sent)
            recording.add("rdma_port_transmit_bytes_total", {"instance": node, "device": "mlx5_0"}, second, sent)


@pytest.fixture(scope="module", params=["2", "3"])
def server(request, tmp_path_factory):
    folder, recording = tmp_path_factory.mktemp("jobs"), Recording()
    record_use(recording)
    record_faults(recording)
    recording.write(folder / "samples")
    run(prometheus_program("promtool"), "tsdb", "create-blocks-from", "openmetrics", folder / "samples", folder / "db")
    with prometheus(folder / "db", [], prometheus_3() if request.param == "3" else None) as server:
        eventually(lambda: server.query("vector(1)"))
        yield server


def ask(server, title, at=END, **variables):
    server.time = ORIGIN + at
    return server.query(expression_of(PANELS[title]["targets"][0], **variables))


@pytest.mark.parametrize("label", ["user", "account"])
@pytest.mark.parametrize(
    ("measure", "per_second"), [("GPU-hours", 1 / HOUR), ("Idle GPU-hours", (1 - LOAD) / HOUR), ("kWh", WATTS / 3.6e6)]
)
def test_use_in_the_range_is_what_each_job_was_given(server, label, measure, per_second):
    shown = {labels.get(label): value / per_second for labels, value in ask(server, f"{measure} by {label}")}
    del shown[None]
    for user, (start, _, seconds) in USERS.items():
        if (user, measure) == ("unmeasured", "Idle GPU-hours"):
            continue
        # Only a job that began before the range can be off, by what it used since the last scrape before the range.
        tolerance = INTERVAL + 0.001 if start < HOUR else 0.001
        assert shown.pop(user if label == "user" else f"{user}-lab") == pytest.approx(seconds, abs=tolerance), user
    assert shown == {}


def test_pods_count_under_their_namespaces(server):
    shown = {labels.get("namespace"): value for labels, value in ask(server, "GPU-hours by namespace")}
    del shown[None]
    assert shown == {"x": 0.25, "y": 0.5}


def test_pods_that_had_the_same_name_all_count(tmp_path):
    def pods(*runs):
        """Returns the series of one pod name. Each run is its first minute and the minute in which it ended."""
        held = []
        for start, end in runs:
            held += [(60 * (min(minute, end) - start), minute, minute + 1) for minute in range(start, end + 5)]
        return {
            'gpunode_job_gpu_seconds_total{namespace="x", pod="p"}': minutes(*held),
            'gpunode_job_gpu_share_ratio{namespace="x", pod="p", gpu="A"}': minutes(*((1, *run) for run in runs)),
        }

    # The range is from minute 20 to minute 60.
    query = expression_of(PANELS["GPU-hours by namespace"]["targets"][0], time_range="40m")
    minutes_by_runs = {
        ((22, 30), (40, 55)): 23,
        ((22, 40), (50, 55)): 23,
        ((0, 30), (40, 55)): 25,
        ((0, 10), (30, 55)): 25,
        ((0, 10), (17, 50)): 30,
    }
    cases = []
    for runs, wanted in minutes_by_runs.items():
        cases.append((pods(*runs), {f"abs(60 * sum({query}) - {wanted}) <= bool 1 # {runs}": 1}))
    assert "SUCCESS" in promtool_test(tmp_path, cases)


def test_the_largest_jobs_add_up_their_nodes(server):
    shown = {labels.get("slurm_job"): value for labels, value in ask(server, "Largest jobs")}
    assert shown["wide"] == 0.5
    assert "past" not in shown


def test_a_job_is_chosen_by_its_id_or_its_pod(server):
    variables = json.loads((ROOT / "grafana/dashboards/job.json").read_text())["templating"]["list"]
    query = variables[-1]["query"].removeprefix("query_result")
    server.time = ORIGIN + END
    assert {"wide", "short", "p"} <= {labels["name"] for labels, _ in server.query(expression_of({"expr": query}))}
    assert ask(server, "GPU-hours", job="p", namespace="x") == [({}, 0.25)]


def test_an_ended_job_has_its_totals_across_nodes(server):
    held = 2 * 600
    totals = {
        "GPU-hours": held / HOUR,
        "Busy GPU-hours": held * LOAD / HOUR,
        "Idle GPU-hours": held * (1 - LOAD) / HOUR,
        "kWh": held * WATTS / 3.6e6,
        "Throttled GPU time": held / 10,
        "Hardware faults": 1,
    }
    assert {title: ask(server, title, job="killed")[0][1] for title in totals} == pytest.approx(totals)


@pytest.mark.parametrize("title", ["Load", "Memory", "Power", "Clock", "Link traffic", "RDMA traffic"])
def test_a_graph_shows_only_the_jobs_gpus_and_time(server, title):
    def places(at):
        return [(labels["instance"], labels.get("gpu", "A")) for labels, _ in ask(server, title, at, job="killed")]

    assert places(HOUR + 599) == []
    assert sorted(places(HOUR + 900)) == [("n1", "A"), ("n2", "A")]
    # A recording has no staleness markers, so its series last 5 minutes longer than scraped ones.
    assert places(HOUR + 1200 + 300) == []


def test_traffic_leaves_out_the_job_before(server):
    assert [value for _, value in ask(server, "Link traffic", HOUR + 625, job="killed")] == [10, 10]


def findings(server, job, at=END):
    rows = ask(server, "Findings during the job", at, job=job)
    return {(labels["instance"], labels["gpu"], labels["finding"]): value / 1000 - ORIGIN for labels, value in rows}


def test_the_findings_are_those_during_the_job_and_the_one_that_killed_it(server):
    shown = findings(server, "killed")
    assert shown == {
        ("n1", "A", "xid_serious"): HOUR + 1200,
        ("n2", "A", "inforom_corrupt"): 0,
        ("n2", "whole node", "pcie_errors_rising"): HOUR + 730,
    }


def test_a_job_that_no_scrape_saw_running_has_the_finding_that_killed_it(server):
    assert findings(server, "brief") == {("n3", "A", "xid_serious"): HOUR + 612}


def test_a_finding_shows_from_its_first_scrape(server):
    assert findings(server, "just-killed", at=END - 5) == {("n4", "A", "xid_serious"): END - 10}


def test_the_zoom_covers_the_jobs_time(server):
    ((labels, last_seen),) = ask(server, "When it ran", job="killed")
    assert int(labels["from"]) / 1000 - ORIGIN == pytest.approx(HOUR + 600 - INTERVAL, abs=INTERVAL)
    assert last_seen / 1000 - ORIGIN == pytest.approx(HOUR + 1200, abs=INTERVAL)
