"""The state file, and the maintenance commands."""

import json
import os
import random
import signal
import socket
import stat
import subprocess
import sys
import time

import pytest

from exporter.health.state_file import StateFile
from tests.rigs.exporter import HANG_SECONDS, eventually
from tests.rigs.files import put
from tests.rigs.namespace import Namespace, require_root
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import ecc

# The daemon's own path from an event to a report, without its start, which would take most of a second each time.
REPORTER = """
import asyncio, os, sys
from exporter.config.schema import Config, HealthSettings
from exporter.core.gpu import Identity
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.health.service import HealthService
from exporter.base.clock import current_moment

async def report_for_ever(config):
    watcher = HealthService(config, "daemon", lambda: None, simulated=False)
    while True:
        with open(config.health.kernel_log, "a") as log:
            log.write("NVRM: Xid (PCI:0000:18:00): 79, gone\\n")
        await watcher.apply_reading(Snapshot(current_moment(), (GpuStatus("0000:18:00.0", "nvidia", Identity()),)))
        health = watcher.reported
        if not health.state_problem:
            os.write(1, b"%d %d\\n" % (os.getpid(), health.state.event_counts[0].count))

for _ in sys.stdin:
    if not os.fork():
        asyncio.run(report_for_ever(Config(health=HealthSettings(state_dir=sys.argv[1], kernel_log=sys.argv[2]))))
    os.wait()
    os.write(1, b"dead\\n")
"""


@pytest.fixture
def node(make_node):
    return make_node(NvidiaNode, count=2)


def command(node, *arguments):
    return node.call(*arguments, "--socket", node.control_socket)


def test_a_hundred_kills_during_writes_lose_nothing_that_was_reported(tmp_path):
    chance = random.Random(5)
    arguments = [sys.executable, "-c", REPORTER, tmp_path / "state", tmp_path / "log"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as parent:
        for _ in range(100):
            parent.stdin.write(b"\n")
            pid, reported = parent.stdout.readline().split()
            time.sleep(chance.uniform(0, 0.004))
            os.kill(int(pid), signal.SIGKILL)
            for line in iter(parent.stdout.readline, b"dead\n"):
                reported = line.split()[1]
            saved = StateFile(tmp_path / "state").load(read_only=True)
            assert int(reported) <= saved.event_counts[0].count <= len((tmp_path / "log").read_text().splitlines())
            assert [finding.name for finding in saved.findings] == ["xid_serious"]
    assert len(list((tmp_path / "state").glob(".state.json.*"))) <= 1


@pytest.mark.parametrize(
    "content", [b"", b'{"version": 1, "findings": [{}]}', b"\xff" * 9, b'{"version": 2, "new": 1}']
)
def test_a_damaged_file_is_set_aside_and_a_newer_one_left_untouched(node, content):
    file = node.folder / "state/state.json"
    put(file, content)
    daemon = node.serve(health={"state_dir": str(file.parent)})
    check = daemon.checks("state_file")[""]
    assert daemon.health()["verdict"]["state"] == ("blind" if b"new" in content else "current")
    daemon.stop()
    kept = file if b"new" in content else next(file.parent.glob("state.json.damaged-*"))
    assert (check["status"], kept.name in check["message"], kept.read_bytes()) == ("warn", True, content)
    assert json.loads(file.read_bytes())["version"] == (2 if kept == file else 1)


@pytest.mark.parametrize("fault", ["mount -o remount,ro /var/tmp/s", "fallocate -l 60k /var/tmp/s/fill", "hang"])
def test_a_full_read_only_or_hung_disk_stops_nothing(node, fault):
    space = Namespace(node)
    try:
        space.shell("mkdir /var/tmp/s; mount -t tmpfs -o size=64k none /var/tmp/s")
        daemon = node.serve(health={"state_dir": "/var/tmp/s"})
        behave = space.fuse("/var/tmp/s", "hang") if fault == "hang" else space.shell(fault)
        node.log(f"NVRM: Xid (PCI:{node.addresses[0][:-2]}): 79, gone")
        page = daemon.scrape()
        assert (len(page.findings()), page.value("check_status", check="state_file")) == (1, 1)
        if fault == "hang":
            space.shell("umount -l /var/tmp/s")
            behave("")
        space.shell("mount -o remount,rw /var/tmp/s; rm -f /var/tmp/s/fill")
        daemon.scrape_until(lambda page: not page.find("check_status", check="state_file"))
        assert "xid_serious" in space.path("/var/tmp/s/state.json").read_text()
    finally:
        space.close()


def test_ack_ends_the_findings_that_it_names(node):
    gpu = node.addresses[0]
    node.set(gpu, ecc("uncorrected", "dram", 1))
    daemon = node.serve()
    node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 119, timeout")
    daemon.scrape_until(lambda page: len(page.findings()) == 2)
    assert command(node, "ack", gpu, "--finding", "xid_serious").stdout.startswith("Acknowledged xid_serious")
    assert command(node, "ack", "--all").returncode == 0
    assert daemon.scrape().findings() == {}
    assert [command(node, "ack", *arguments).returncode for arguments in ([node.addresses[1]], [], ["gpu0"])] == [
        1,
        2,
        2,
    ]


def test_a_false_alarm_is_counted_and_is_no_incident_after_a_restart(node):
    gpu, health = node.addresses[0], {"state_dir": str(node.folder / "state")}
    daemon = node.serve(health=health)
    node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 119, timeout")
    daemon.scrape_until(lambda page: page.value("gpu_incidents", gpu=gpu) == 1)
    assert command(node, "ack", gpu, "--false-alarm", "--removed").returncode == 2
    assert command(node, "ack", gpu, "--false-alarm").stdout.startswith("Acknowledged xid_serious as a false alarm")
    daemon.stop()
    page = node.serve(health=health).scrape()
    assert page.value("gpu_incidents", gpu=gpu) == 0
    assert page.value("findings_ended_total", finding="xid_serious", ended_by="false_alarm") == 1
    assert page.value("drains_ended_total", finding="xid_serious", ended_by="false_alarm") == 1
    finding, _ = json.loads(command(node, "history", "--json").stdout)["entries"]
    assert finding["ended_by"] == "false_alarm"


def test_a_pause_releases_every_gpu_keeps_alerts_quiet_and_resume_finds_what_has_changed(make_node):
    node = make_node(NvidiaNode, count=2, cuda=True)
    gpu, health = node.addresses[0], {"state_dir": str(node.folder / "state")}
    node.fault("hang", "cuda/cuInit")
    node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 119, timeout")
    node.record_calls()
    daemon = node.serve(health=health, doctor={"cuda_init": True})
    eventually(lambda: node.calls("cuInit"))
    assert command(node, "pause", "--for", "10m").returncode == 0
    assert (daemon.workers(), len(node.calls("nvmlShutdown"))) == ([], 1)

    node.record_calls()
    daemon.stop()
    daemon = node.serve(health=health)
    page = daemon.scrape()
    assert page.value("exporter_paused") == 1
    assert page.find("gpu_up") == page.find("gpu_action") == page.find("gpus_usable") == node.calls() == []
    assert page.findings() == {}
    assert node.call("health", "--url", daemon.url).stdout.startswith("UNKNOWN: paused until")

    node.system["driver"] = "595.80"
    node.reset(gpu)
    assert command(node, "resume").stdout == "Resumed: 2 of 2 GPUs read.\n"
    page = daemon.scrape()
    assert page.findings() == {("xid_serious", gpu): "reset"}, "a reset by hand needs an ack"
    assert len(page.find("gpu_info", driver_version="595.80")) == 2


def test_a_forgotten_pause_runs_out(node):
    daemon = node.serve()
    command(node, "pause", "--for", "1s")
    daemon.scrape_until(lambda page: page.value("gpus_usable") == 2)


def test_a_stuck_worker_is_asked_gently_first_and_the_pause_waits_for_it(node):
    daemon = node.serve(sampling={"deadline": HANG_SECONDS, "kill_after": 2})
    node.fault("wedge", node.addresses[0])
    daemon.scrape()
    started = time.monotonic()
    assert command(node, "pause").returncode == 0
    assert (time.monotonic() - started >= 2, daemon.workers()) == (True, [])


def test_only_root_and_the_daemons_user_are_obeyed_and_only_on_the_socket(node):
    require_root()
    daemon = node.serve()
    assert stat.S_IMODE(node.control_socket.stat().st_mode) == 0o600
    node.control_socket.chmod(0o666)
    code = f"""if True:
        import os, socket
        os.chdir({str(node.folder)!r}); os.setuid(4242)
        daemon = socket.socket(socket.AF_UNIX); daemon.connect({node.control_socket.name!r})
        daemon.send(b'{{"type": "Pause", "seconds": 60}}\\n'); print(daemon.recv(999))"""
    assert b"only root" in subprocess.check_output([sys.executable, "-c", code])
    with socket.socket(socket.AF_UNIX) as junk:
        junk.connect(str(node.control_socket))
        junk.send(b"\xff junk\n")
        assert junk.recv(99) == b""
    assert daemon.scrape().value("exporter_paused") == 0
    second = node.serve()
    assert "another daemon" in second.logs(level="warning")[0]["error"]


@pytest.mark.parametrize("variable", ["XDG_STATE_HOME", "HOME"])
def test_with_no_folder_named_a_finding_outlasts_a_restart_in_the_users_own(node, variable):
    gpu, folder = node.addresses[0], node.folder / "elsewhere"
    node.environment[variable] = str(folder)
    daemon = node.serve()
    node.xid_event(gpu, 48)
    daemon.stop()
    assert node.serve().scrape().findings() == {("xid_serious", gpu): "reset"}
    assert (folder / (".local/state" if variable == "HOME" else "") / "gpunode-exporter/state.json").exists()


def test_only_the_daemons_user_can_read_the_state_and_what_an_earlier_release_left(tmp_path):
    for name in ("state.json", "state.json.damaged-1"):
        put(tmp_path / name, '{"version": 1}')
        (tmp_path / name).chmod(0o644)
    file = StateFile(tmp_path)
    state = file.load(read_only=False)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    file.save(state)
    assert stat.S_IMODE(file.path.stat().st_mode) == 0o600


def test_a_kernel_log_that_cannot_be_read_leaves_the_verdict_unknown_until_it_can(node):
    node.kernel_log.unlink()
    daemon = node.serve()
    done = node.call("health", "--url", daemon.url)
    assert done.returncode == 3
    assert "the kernel log cannot be read" in done.stdout
    node.kernel_log.touch()
    assert node.call("health", "--url", daemon.url, "--wait", "1m").returncode == 0


def test_after_a_damaged_file_an_old_fault_is_not_taken_for_one_from_before_the_install(tmp_path):
    put(tmp_path / "state.json", "{")
    assert StateFile(tmp_path).load(read_only=False).has_read_log
