import json
from argparse import Namespace

import msgspec
import pytest
from msgspec.structs import replace

from exporter.app.control_messages import Reply
from exporter.app.documents import jobs_document
from exporter.cli import jobs
from exporter.cli.columns import width_of
from exporter.jobs.readings import JobFinding, JobRecord

GPU = "0000:18:00.0"
STARTED = 1_767_304_800  # 2026-01-01 22:00 UTC
KILLED = JobRecord(
    slurm_job="4711",
    user="ann",
    account="physics",
    gpus=(GPU,),
    started_seconds=STARTED,
    ended_seconds=STARTED + 4 * 3600,
    gpu_seconds=4 * 3600,
    busy_seconds=3 * 3600,
    energy_joules=2.17 * 3.6e6,
    throttled_seconds=0,
    findings=(JobFinding("fell_off_bus", GPU, "reboot"),),
)
POD = JobRecord(namespace="team", pod="trainer", gpus=(GPU,), started_seconds=STARTED, gpu_seconds=1800)


@pytest.fixture
def show(monkeypatch, capsys):
    """Runs the command against these records, on a terminal of 80 columns."""
    monkeypatch.setenv("COLUMNS", "80")

    def run(records, job_id=None, *, as_json=False):
        def answer(_, request):
            reply = Reply(True, "", jobs_document(records, request.job_id))
            return msgspec.json.decode(msgspec.json.encode(reply), type=Reply)

        monkeypatch.setattr(jobs, "ask", answer)
        assert jobs.run(Namespace(job_id=job_id, json=as_json)) == 0
        return capsys.readouterr().out

    return run


def test_the_list_has_a_line_for_each_job_and_no_number_for_what_was_not_measured(show):
    assert show([KILLED, POD]).splitlines() == [
        "Job          User Account GPUs Start (UTC)   End (UTC) GPU-h Busy  kWh  Seen",
        "4711         ann  physics    1 01-01 22:00 01-02 02:00  4.00  75% 2.17 fault",
        "team/trainer -    -          1 01-01 22:00     running  0.50    ?    ?     -",
    ]


@pytest.mark.parametrize("account", ["", "a" * 32])
def test_a_thousand_jobs_with_long_and_wide_names_fit_the_terminal(show, account):
    record = replace(POD, user="u" * 32, account=account, gpu_seconds=9e6)
    records = [replace(record, pod=f"{'訓練' * 40}-{number}") for number in range(1000)]
    lines = show(records).splitlines()
    assert len(lines) == 1001
    assert {width_of(line) for line in lines} == {80}
    assert "-999 " in lines[-1]


@pytest.mark.parametrize("job_id", [None, "4711"])
def test_outside_text_cannot_act_on_the_terminal(show, job_id, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    text = "\x1b[2J\n\x9b"
    shown = show([replace(KILLED, user=text, account=text, pod=text), replace(POD, pod=text)], job_id)
    assert r"\x1b[2J" in shown
    assert shown.replace("\n", "").isprintable()


def test_one_job_begins_with_the_answer(show):
    assert show([KILLED, POD], "4711").splitlines() == [
        "FAULT    The hardware failed during job 4711: GPU 0000:18:00.0 fell off the bus.",
        "  User:      ann",
        "  Account:   physics",
        "  When:      2026-01-01 22:00:00 UTC to 2026-01-02 02:00:00 UTC",
        "  GPUs:      0000:18:00.0",
        "  GPU time:  4.0 h",
        "  Busy:      75%",
        "  Energy:    2.17 kWh",
        "  Throttled: 0 s",
        "  Findings:  fell_off_bus (reboot): 0000:18:00.0",
        "  Details:   gpunode-exporter history",
    ]


def test_each_run_of_a_requeued_job_is_shown(show):
    shown = show([KILLED, replace(KILLED, ended_seconds=None, findings=())], "4711")
    assert [line.split()[0] for line in shown.splitlines() if line[:1].isalpha()] == ["FAULT", "NONE"]


def test_json_has_every_field_with_null_for_what_is_not_known(show):
    assert json.loads(show([KILLED, POD], "team/trainer", as_json=True)) == {
        "jobs": [
            {"slurm_job": "", "namespace": "team", "pod": "trainer", "user": "", "account": "", "gpus": [GPU]}
            | {"started_seconds": STARTED, "ended_seconds": None, "gpu_seconds": 1800, "busy_seconds": None}
            | {"energy_joules": None, "throttled_seconds": None, "findings": []}
        ]
    }


def test_it_exits_with_1_for_no_daemon_and_for_no_such_job(bare, without_nvml):
    socket = f"--socket={bare.control_socket}"
    unanswered = bare.call("jobs", socket)
    assert (unanswered.returncode, unanswered.stdout) == (1, "")
    assert "Is the daemon running?" in unanswered.stderr
    bare.serve()
    listed = bare.call("jobs", socket)
    assert (listed.returncode, listed.stdout) == (0, "No job is on record.\n")
    unknown = bare.call("jobs", "4711", "--json", socket)
    assert (unknown.returncode, unknown.stdout) == (1, "")
    assert "this node has no record of 4711" in unknown.stderr
