"""`reset` against a running daemon: with a stand-in nvidia-smi, and with the real amd-smi on the AMD rig."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from exporter.cli import reset as reset_command
from tests.hardware_report.test_hardware_report import install, real_amd_smi
from tests.rigs.data_path import DataPathRig
from tests.rigs.exporter import COMMAND, PATIENCE_SECONDS, eventually
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.smi import NO_PERMISSION, OTHER_ERROR, NvidiaSmi

GPU_IS_LOST = 15


@pytest.fixture
def node(make_node):
    """Two H100s in persistence mode, each of which has logged an Xid that a reset repairs."""
    node = make_node(NvidiaNode, count=2)
    node.settings["health"] = {"state_dir": str(node.folder / "state")}
    node.set_persistence_mode(True)
    node.smi = NvidiaSmi(node)
    for address in node.addresses:
        # No energy counter can show the reset.
        node.set(address, {"TotalEnergyConsumption": "!3"})
        log_xid(node, address)
    return node


def log_xid(node, address):
    node.log(f"NVRM: Xid (PCI:{address[:-2]}): 62, text")


def command(node, *arguments):
    return node.call(*arguments, "--socket", node.control_socket)


def gpus_with_findings(daemon):
    """A paused daemon shows no finding, so a test that expects one also shows that it has resumed."""
    return sorted({gpu for _, gpu in daemon.scrape().findings()})


def is_paused(daemon):
    return daemon.scrape().value("exporter_paused") == 1


def recorded_resets(node):
    history = json.loads(command(node, "history", "--json").stdout)
    return sorted(entry["gpu"] for entry in history["entries"] if entry["kind"] == "reset")


@contextmanager
def reset_in_progress(node):
    """Yields the process of a `reset` of the first GPU, once it is waiting for nvidia-smi to reset it."""
    node.smi.behave(holds=["reset"])
    arguments = [COMMAND, "reset", node.addresses[0], "--socket", node.control_socket]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, env=node.environment, text=True, **pipes) as process:
        try:
            eventually(lambda: ("reset", node.addresses[0]) in node.smi.calls() or process.poll() is not None)
            yield process
        finally:
            node.smi.behave()
            process.wait(PATIENCE_SECONDS)


def test_a_reset_clears_only_its_own_gpu_and_puts_persistence_mode_back(node):
    first, second = node.addresses
    daemon = node.serve()
    done = command(node, "reset", first)
    assert done.returncode == 0, done.stderr
    assert node.smi.calls() == [("off", first), ("reset", first), ("on", first)]
    assert node.smi.persistence_modes() == [True, True]
    assert f"Reset GPU {first}." in done.stdout
    (still_open,) = (line for line in done.stdout.splitlines() if line.startswith("Still open"))
    assert second in still_open
    assert gpus_with_findings(daemon) == [second]
    daemon.kill()
    assert gpus_with_findings(node.serve()) == [second]
    assert recorded_resets(node) == [first]


def test_all_gpus_are_reset_and_a_mode_that_was_just_turned_off_stays_off(node):
    first, second = node.addresses
    daemon = node.serve()
    # The daemon now keeps its answer for a minute.
    for _ in range(3):
        daemon.scrape()
    node.set(first, {"PersistenceMode": 0})
    done = command(node, "reset", "--all")
    assert done.returncode == 0, done.stderr
    assert node.smi.calls() == [("off", second), ("reset", first, second), ("on", second)]
    assert "No finding is open." in done.stdout


def test_a_reset_that_the_tool_refuses_clears_nothing(node):
    daemon = node.serve()
    node.smi.behave(failures={"reset": OTHER_ERROR})
    done = command(node, "reset", node.addresses[0])
    assert done.returncode == 1
    assert "In use by another client" in done.stderr
    assert "try again, or reboot the node" in done.stderr
    assert node.smi.persistence_modes() == [True, True]
    assert gpus_with_findings(daemon) == node.addresses
    assert recorded_resets(node) == []


def test_a_caller_without_rights_is_told_so(node):
    daemon = node.serve()
    node.smi.behave(failures=dict.fromkeys(("off", "reset", "on"), NO_PERMISSION))
    done = command(node, "reset", "--all")
    assert done.returncode == 1
    assert "needs root" in done.stderr
    assert node.smi.calls() == [("off", node.addresses[0])]
    assert gpus_with_findings(daemon) == node.addresses


def test_a_mode_that_cannot_be_put_back_fails_a_reset_that_still_counts(node):
    first, second = node.addresses
    daemon = node.serve()
    node.smi.behave(failures={"on": OTHER_ERROR})
    done = command(node, "reset", first)
    assert done.returncode == 1
    assert f"persistence mode may still be off on GPU {first}" in done.stderr
    assert gpus_with_findings(daemon) == [second]


def test_refusals_name_their_cause_and_change_nothing(node):
    first, second = node.addresses

    def refusal(*arguments):
        done = command(node, "reset", *arguments)
        assert done.returncode == 1
        return done.stderr

    assert "Is the daemon running?" in refusal(first)
    # Only a reading that the reset itself asks for can show the process.
    daemon = node.serve(sampling={"share_window": "5m"})
    workers = daemon.workers_of("nvml")
    assert "no GPU at 0000:99:00.0" in refusal(first, "99:00.0")
    node.set(second, {"ComputeRunningProcesses": (4321, 1024)})
    assert f"GPU {second} is in use by process 4321" in refusal("--all")
    node.smi.path.unlink()
    assert "nvidia-smi is not on PATH" in refusal(first)
    assert node.smi.calls() == []
    assert daemon.workers_of("nvml") == workers
    assert gpus_with_findings(daemon) == node.addresses


@pytest.mark.parametrize("arguments", [[], ["--all", "0000:18:00.0"], ["0"]])
def test_the_gpus_must_be_named_in_one_way(bare, arguments):
    assert command(bare, "reset", *arguments).returncode == 2


@pytest.mark.parametrize("fault", [f"error {GPU_IS_LOST}", "wedge"])
def test_a_gpu_that_gives_no_reading_is_reset_by_what_is_remembered(node, fault):
    first = node.addresses[0]
    daemon = node.serve(sampling={"deadline": 4, "kill_after": 0.2})
    daemon.scrape_until(lambda page: not page.down())
    node.fault(fault, first)
    daemon.scrape_until(lambda page: first in page.down())
    done = command(node, "reset", first)
    assert node.smi.calls() == [("off", first), ("reset", first), ("on", first)]
    assert done.returncode == 0, done.stderr
    assert recorded_resets(node) == [first]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_tool_and_puts_everything_back(node, number):
    daemon = node.serve()
    with reset_in_progress(node) as process:
        process.send_signal(number)
        _, errors = process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == 1
    assert "interrupted" in errors
    assert node.smi.persistence_modes() == [True, True]
    assert gpus_with_findings(daemon) == node.addresses


def test_a_tool_that_hangs_is_stopped_and_the_daemon_resumes(node, monkeypatch):
    node.set_persistence_mode(False)
    daemon = node.serve()
    node.smi.behave(holds=["reset"])
    monkeypatch.setattr(reset_command, "TOOL_SECONDS", 0.5)
    done = command(node, "reset", node.addresses[0])
    assert done.returncode == 1
    assert "time limit" in done.stderr
    assert gpus_with_findings(daemon) == node.addresses


def test_the_daemon_resumes_and_records_nothing_if_the_command_is_killed(node):
    daemon = node.serve()
    with reset_in_progress(node) as process:
        assert is_paused(daemon)
        process.kill()
    eventually(lambda: daemon.logs("the reset command did not report back, so no reset is recorded"))
    eventually(lambda: not is_paused(daemon))
    assert gpus_with_findings(daemon) == node.addresses


def test_nothing_interferes_with_a_reset_and_a_fault_during_it_stays(node):
    first, second = node.addresses
    daemon = node.serve()
    with reset_in_progress(node) as process:
        for arguments in (["reset", second], ["resume"], ["pause"]):
            assert "a reset is in progress" in command(node, *arguments).stderr
        assert daemon.workers_of("nvml") == []
        log_xid(node, first)
        daemon.scrape_until(lambda page: page.value("xid_errors_total", gpu=first, xid=62) == 2)
    assert process.returncode == 0
    assert recorded_resets(node) == [first]
    assert gpus_with_findings(daemon) == [first, second]


def test_what_a_sick_gpu_logs_as_persistence_mode_goes_off_is_cleared_too(node):
    first, second = node.addresses
    daemon = node.serve()
    node.smi.behave(holds=["off"])
    with ThreadPoolExecutor() as pool:
        reset = pool.submit(node.run, "reset", first, "--socket", node.control_socket)
        eventually(node.smi.calls)
        log_xid(node, first)
        daemon.scrape_until(lambda page: page.value("xid_errors_total", gpu=first, xid=62) == 2)
        node.smi.behave()
    assert reset.result().returncode == 0
    assert gpus_with_findings(daemon) == [second]


def test_a_daemon_that_restarts_during_the_reset_records_it_and_resumes(node):
    daemon = node.serve()
    with reset_in_progress(node) as process:
        assert daemon.stop() == 0
        daemon = node.serve()
        assert is_paused(daemon)
    assert process.returncode == 0
    assert gpus_with_findings(daemon) == [node.addresses[1]]


def test_an_earlier_pause_outlasts_a_refusal_and_a_reset(node):
    first, second = node.addresses
    daemon = node.serve()
    command(node, "pause", "--for", "3h")
    node.set(second, {"ComputeRunningProcesses": (4321, 1024)})
    assert "in use" in command(node, "reset", second).stderr
    assert is_paused(daemon)
    assert "pause from before the reset continues" in command(node, "reset", first).stdout
    assert is_paused(daemon)
    command(node, "resume")
    assert gpus_with_findings(daemon) == [second]


def test_v100s_that_nvlink_joins_are_checked_and_reset_together(make_node):
    node = make_node(NvidiaNode, "V100", count=4)
    first, second, third, _ = node.addresses
    node.wire({(0, 1): 2, (1, 2): 2})
    node.set_persistence_mode(False)
    smi = NvidiaSmi(node)
    node.set(third, {"ComputeRunningProcesses": (4321, 1024)})
    node.serve()
    assert f"GPU {third} is in use by process 4321. It would be reset too" in command(node, "reset", first).stderr
    node.set(third, {"ComputeRunningProcesses": ()})
    assert "because before Ampere" in command(node, "reset", first).stdout
    assert smi.calls() == [("reset", first, second, third)]
    assert recorded_resets(node) == [first, second, third]


def test_a100s_on_nvswitches_are_reset_together_only_without_the_fabric_manager(make_node):
    node = make_node(NvidiaNode, "A100", count=2)
    DataPathRig(node, cards=False, storage=False, nvswitches=6)
    node.set_persistence_mode(False)
    smi = NvidiaSmi(node)
    node.serve()
    command(node, "reset", node.addresses[0])
    put(node.procfs / "77/comm", "nv-fabricmanager"[:15])
    command(node, "reset", node.addresses[0])
    assert smi.calls() == [("reset", *node.addresses), ("reset", node.addresses[0])]


def test_the_real_amd_smi_resets_a_hive_once_and_its_errors_are_failures(mi300x):
    node, calls = mi300x, mi300x.folder / "calls"
    address = node.addresses[2]
    install(node, "amd-smi", f'echo "$*" >> {calls}\n{real_amd_smi(node)}')
    node.set_ecc(address, "umc", uncorrected=1)
    node.serve()

    def reset(*arguments):
        return node.run("reset", *arguments, "--socket", node.control_socket)

    # Without debugfs, amd-smi prints an error and exits with 0.
    done = reset(address)
    assert done.returncode == 1
    assert f"amd-smi could not reset GPU {address}" in done.stderr
    assert recorded_resets(node) == []

    (card,) = node.device(address).glob("drm/card*")
    put(node.sysfs / "kernel/debug/dri" / card.name.removeprefix("card") / "amdgpu_gpu_recover", 0)
    done = reset(address, node.addresses[5])
    assert done.returncode == 0, done.stderr
    assert "whole XGMI hive" in done.stdout
    assert "Still open: ecc_uncorrectable" in done.stdout
    assert calls.read_text().splitlines() == [f"reset --gpureset --gpu {address}"] * 2
    assert recorded_resets(node) == node.addresses


def test_an_amd_gpu_that_cannot_be_read_after_the_reset_fails_it(mi300x_sysfs):
    """amd-smi discards the driver's result, and so reports success."""
    node = mi300x_sysfs
    install(node, "amd-smi", "echo 'GPU: 2\n    GPU_RESET: Successfully reset GPU'")
    node.let_files_fail()
    node.serve()
    node.enter_state("firmware stopped", node.addresses[2])
    done = command(node, "reset", "--all")
    assert done.returncode == 1
    assert f"GPU {node.addresses[2]} cannot be read after the reset" in done.stderr


@pytest.mark.parametrize("linux", ["6.12", "7.2"])
def test_amdgpus_lines_about_the_reset_add_no_finding_and_no_second_entry(mi300x_sysfs, linux):
    node = mi300x_sysfs
    began, ended = node.folder / "began", node.folder / "ended"
    install(node, "amd-smi", f"touch {began}; until [ -e {ended} ]; do sleep 0.02; done")
    daemon = node.serve()
    arguments = [COMMAND, "reset", node.addresses[0], "--socket", node.control_socket]
    with subprocess.Popen(arguments, env=node.environment) as process:
        eventually(lambda: began.exists() or process.poll() is not None)
        node.reset_hive(node.addresses[0], "user", linux=linux)
        ended.touch()
    assert process.returncode == 0
    assert gpus_with_findings(daemon) == []
    assert recorded_resets(node) == node.addresses


def test_the_demo_resets_no_real_gpu(bare):
    install(bare, "nvidia-smi", f"touch {bare.folder}/ran")
    bare.serve("--demo")
    assert "simulated" in command(bare, "reset", "--all").stderr
    assert not (bare.folder / "ran").exists()
