"""`status`: its rows from readings, in process, and the whole command against a daemon."""

import json
import os
import pty
import pwd
import socket
import subprocess
from contextlib import suppress

import pytest
from msgspec import to_builtins
from msgspec.structs import replace

from exporter.app.summary import summarize
from exporter.base.clock import current_moment
from exporter.base.records import Failure
from exporter.cli import status
from exporter.cli.asking import NoAnswer
from exporter.cli.columns import width_of
from exporter.config import Config
from exporter.core.gpu import Gpu, GpuProcess, Identity, Link, Memory, Partition
from exporter.core.report import Report
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.health.incident_records import Incident
from exporter.owners.readings import Owner, ProcessOwners
from tests.rigs.amd.node import port_between
from tests.rigs.exporter import COMMAND, eventually
from tests.rigs.files import put

GIB = 1 << 30
CARD = Identity(3, "NVIDIA B300", slot="5")
BUSY = Gpu(
    CARD,
    memory=Memory(288 * GIB, 8 * GIB, 280 * GIB),
    utilization_ratio={"compute": 1},
    temperature_celsius={"core": 90, "memory": 101},
    power_watts=1100.4,
    clock_hertz={"graphics": 2.032e9, "memory": 4e9},
    links=tuple(Link("nvlink", port, up=True) for port in range(18)),
    lists_every_process=True,
)


def gpu_with(reading, vendor="nvidia", **fields):
    processes = reading.processes if reading else ()
    return GpuStatus("0000:3a:00.0", vendor, CARD, reading=reading, processes=processes, **fields)


def document_of(*gpus, **fields):
    now = current_moment()
    return to_builtins(summarize(Report(Snapshot(now, gpus, **fields), Config(), (), now)))


@pytest.fixture
def show(capsys):
    def lines_of(*gpus, **fields):
        status.print_screen(status.screen_of(document_of(*gpus, **fields)), 80)
        lines = capsys.readouterr().out.splitlines()
        assert max(map(width_of, lines)) <= 80
        return lines

    return lines_of


def row_of(lines, address="0000:3a:00.0"):
    """Returns a GPU's row, with one space between its cells."""
    (row,) = (line.split() for line in lines if line.split()[1:2] == [address])
    return " ".join(row)


def with_owners(*owners):
    """Returns a GPU that has one process for each owner, and the records that say so."""
    reading = replace(BUSY, processes=tuple(GpuProcess(pid, GIB) for pid in range(len(owners))))
    return gpu_with(reading), (ProcessOwners(enumerate(owners)),)


@pytest.mark.parametrize(
    ("changes", "cells"),
    [
        ({}, "100% 280/288G 101C 1100W 2032MHz 18/18 -"),
        (
            {"utilization_ratio": {}, "temperature_celsius": {}, "power_watts": None, "clock_hertz": {}},
            "? 280/288G ? ? ? 18/18 -",
        ),
        (
            {"utilization_ratio": {"compute": 0}, "memory": Memory(GIB, GIB, 0), "lists_every_process": False},
            "0% 0/1G 101C 1100W 2032MHz 18/18 -",
        ),
        ({"memory": None, "links": ()}, "100% ? 101C 1100W 2032MHz - -"),
        ({"memory": Memory(8 * GIB, GIB), "links": (Link("nvlink", 0),)}, "100% ?/8G 101C 1100W 2032MHz ?/1 -"),
        (
            {"memory": Memory(8 * GIB, GIB, 1), "links": (), "gaps": {"links": Failure("error")}},
            "100% <1/8G 101C 1100W 2032MHz ? -",
        ),
        (
            {"mig_enabled": True, "utilization_ratio": {}, "lists_every_process": False},
            "? 280/288G 101C 1100W 2032MHz MIG ?",
        ),
        ({"suspended": True}, "asleep ?"),
    ],
)
def test_a_row_tells_zero_from_unknown_and_from_none(show, changes, cells):
    assert row_of(show(gpu_with(replace(BUSY, **changes)))) == f"3 0000:3a:00.0 5 {cells}"


def test_a_hung_gpu_says_so_and_shows_no_late_value(show):
    lines = show(gpu_with(None, failure=Failure("timeout"), late_reading=BUSY))
    assert row_of(lines) == "3 0000:3a:00.0 5 cannot be read: timeout ?"


def test_a_gpu_that_was_never_read_has_no_index(show):
    lines = show(GpuStatus("0000:3a:00.0", "nvidia", Identity(), failure=Failure("no_driver")))
    assert lines[1].startswith("UNKNOWN: 1 of 1 GPUs cannot be read")
    assert row_of(lines) == "? 0000:3a:00.0 - cannot be read: no driver ?"


def test_a_pause(show):
    lines = show(gpu_with(None), paused_until_seconds=86400)
    assert lines[1] == "UNKNOWN: paused until 1970-01-02 00:00:00 UTC"
    assert row_of(lines) == "3 0000:3a:00.0 5 paused ?"


def test_amd_partitions_share_a_row_and_get_a_note(show):
    lines = show(gpu_with(BUSY, "amd", partitions=(Partition(0), Partition(1))))
    assert "amd-smi numbers each partition" in lines[-1]


@pytest.mark.parametrize(
    ("jobs", "cell"),
    [(["1", "1"], "job 1"), (["1", "2"], "job 1, job 2"), (["1", None], "job 1 +?"), ([None], "?")],
)
def test_several_owners(show, jobs, cell):
    gpu, records = with_owners(*(job and Owner("process", "ann", job) for job in jobs))
    assert row_of(show(gpu, records=records)).endswith(f"18/18 {cell}")


def test_owners_that_do_not_fit_are_counted(show):
    gpu, records = with_owners(*(Owner("process", slurm_job=str(job)) for job in range(100, 140)))
    assert row_of(show(gpu, records=records)).endswith("18/18 job 100 +39")


@pytest.mark.parametrize("name", ["x" * 250, "訓練" * 100, "🚀" * 9, "\x1b[2J\x9b\n\u202e" * 30])
def test_outside_text_stays_text_within_80_columns(show, name):
    gpu, records = with_owners(Owner("process", namespace="ml", pod=name), Owner("process", namespace="z", pod=name))
    failed = GpuStatus("10000:3b:00.0", "nvidia", Identity(model=name), failure=Failure("error", name))
    lines = show(gpu, failed, records=records, hostname=name)
    assert "".join(lines).isprintable()
    assert " pod " in row_of(lines)


@pytest.mark.parametrize(
    ("document", "words"),
    [
        ({"status": "fine"}, "is not gpunode-exporter"),
        ({key: value for key, value in document_of().items() if key != "gpus"}, "another release"),
    ],
)
def test_an_answer_that_cannot_be_shown_is_refused(document, words):
    with pytest.raises(NoAnswer, match=words):
        status.screen_of(document)


def test_several_incidents_keep_their_causes_and_next_steps(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    incidents = [
        Incident(f"cause {name}", "watch", 0, "details", [], "", ["details"], f"step {name} {'訓' * 50}", [])
        for name in "AB"
    ]
    status.print_screen(status.Screen("warn", "watch", "cause A", "", None, False, [], incidents), 80)
    printed = capsys.readouterr().out
    assert printed.startswith("WARN: jobs can still run; 2 incidents\n")
    assert [printed.count(words) for words in ("cause A", "cause B", "step A", "step B", "details")] == [1, 1, 1, 1, 0]
    assert max(map(width_of, printed.splitlines())) <= 80


def test_no_daemon_and_a_bad_flag_are_unknown(bare):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"--url=127.0.0.1:{closed.getsockname()[1]}"
        as_text, as_json = bare.call("status", url), bare.call("status", url, "--json")
        bad_flag = bare.call("status", url, "--wide")
    assert as_text.stdout.startswith("UNKNOWN: no answer from the daemon at 127.0.0.1:")
    assert json.loads(as_json.stdout)["status"] == "unknown"
    assert (as_text.returncode, as_json.returncode, bad_flag.returncode) == (3, 3, 3)


def test_an_h100_node_before_and_after_an_xid_79(h100):
    address, user = h100.addresses[2], pwd.getpwnam("nobody").pw_name
    index, slot = h100.gpus[address]["Index"], h100.gpus[address]["ModuleId"]
    put(h100.folder / "jobs" / address, json.dumps({"SLURM_JOB_ID": 4711, "SLURM_JOB_USER": user}))
    h100.settings["owners"] = {"prolog_dir": str(h100.folder / "jobs")}
    daemon = h100.serve()
    eventually(lambda: any(gpu["owners"] for gpu in daemon.health()["gpus"]))
    healthy = h100.call("status", "--url", daemon.url)
    lines = healthy.stdout.splitlines()
    assert healthy.returncode == 0
    assert [line.split()[0] for line in lines[3:]] == list("01234567")
    assert row_of(lines, address) == f"{index} {address} {slot} 100% 19/80G 59C 632W 1980MHz 18/18 job 4711"
    assert user not in h100.call("status", "--url", daemon.url, "--json").stdout

    h100.configure(owners={"user_names": True})
    daemon.reload()
    eventually(lambda: user in json.dumps(daemon.health()["gpus"]))
    h100.log(f"NVRM: Xid (PCI:{address[:-2]}): 79, pid=1, name=python, GPU has fallen off the bus.")
    h100.unplug(address)
    eventually(lambda: daemon.health()["incidents"])
    broken = h100.call("status", "--url", daemon.url)
    lines = broken.stdout.splitlines()
    assert broken.returncode == 2
    assert lines[1] == "REBOOT: no new job should start here; 1 incident"
    assert row_of(lines, address) == f"{index} {address} {slot} no longer on the PCI bus job 4711 of {user}"
    assert broken.stdout.count(f"GPU {index} ({address}, slot {slot}) fell off the bus") == 1
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80


def test_a_broken_xgmi_link_is_one_incident(mi300x_sysfs):
    node = mi300x_sysfs
    ends = node.addresses[2:4]
    node.down_links = {(ends[0], port_between(2, 3)), (ends[1], port_between(3, 2))}
    daemon = node.serve()
    eventually(lambda: node.advance() or daemon.health()["incidents"])
    done = node.call("status", "--url", daemon.url, "--json")
    screen = json.loads(done.stdout)
    assert done.returncode == 2
    assert [gpu["address"] for gpu in screen["gpus"] if gpu["links_up"] == 6] == ends
    assert [incident["suspect_link"] for incident in screen["incidents"]] == [ends]


def on_a_terminal(url, **environment):
    reader, writer = pty.openpty()
    with subprocess.Popen([COMMAND, "status", "--url", url], stdout=writer, env=environment):
        os.close(writer)
        output = b""
        with suppress(OSError):  # Linux ends a pseudo-terminal with EIO
            while chunk := os.read(reader, 65536):
                output += chunk
    os.close(reader)
    return output.decode()


def test_the_demo_is_in_colour_only_on_a_terminal(bare):
    url = bare.serve("--demo").url
    piped = bare.call("status", "--url", url).stdout
    assert "(simulated)" in piped
    assert " 2/3 " in row_of(piped.splitlines(), "0000:46:00.0")
    assert "\x1b" not in piped
    assert "\x1b[" in on_a_terminal(url, TERM="xterm")
    assert "\x1b" not in on_a_terminal(url, TERM="xterm", NO_COLOR="1")
