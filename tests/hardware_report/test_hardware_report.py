"""The hardware report: against the real amd-smi on the AMD rig, and a stand-in nvidia-smi."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter

import pytest

from tests.rigs.amd.node import AmdNode
from tests.rigs.exporter import COMMAND, Node, eventually
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import MIB, RACK_UUID, ecc

QUERY = """<nvidia_smi_log><gpu id="00000000:18:00.0"><serial>SECRET</serial><uuid>{uuid}</uuid>
<fb_memory_usage><total>81559 MiB</total><used>N/A</used></fb_memory_usage>
<temperature><gpu_temp>60 C</gpu_temp><memory_temp>90 C</memory_temp>
<gpu_temp_slow_threshold>89 C</gpu_temp_slow_threshold></temperature>
<ecc_errors><aggregate><sram_uncorrectable_parity>1</sram_uncorrectable_parity>
<sram_uncorrectable_secded>2</sram_uncorrectable_secded></aggregate></ecc_errors>
<gpu_power_readings><average_power_draw>N/A</average_power_draw><power_draw>630.00 W</power_draw></gpu_power_readings>
</gpu></nvidia_smi_log>"""
HEADING = "GPU 0: NVIDIA H100 80GB HBM3 (UUID: {uuid})\n"
STATUS = HEADING + "\t Link 0: 26.562 GB/s\n\t Link 1: <inactive>"
TRAFFIC = HEADING + "\t Link 0: Data Tx: 2000 KiB\n\t Link 0: Data Rx: 1000 KiB"
CONTEXT = "cuDevicePrimaryCtxRetain"


def install(node, tool, script):
    put(node.folder / "bin" / tool, f"#!/bin/sh\n{script}")
    (node.folder / "bin" / tool).chmod(0o755)
    node.environment["PATH"] = f"{node.folder}/bin:{node.environment['PATH']}"


def real_amd_smi(node):
    script = node.prefix / "libexec/amdsmi_cli/amdsmi_cli.py"
    return f'PYTHONPATH={node.prefix}/share/amd_smi exec {sys.executable} {script} "$@"'


def idle_h100(make_node, count=1):
    node = make_node(NvidiaNode, count=count, cuda=True)
    node.set(node.addresses[0], {"UtilizationRates": (0, 0), "MemoryInfo": (81559 * MIB, 479 * MIB, 0)})
    node.set(node.addresses[0], ecc("uncorrected", "sram", 3, lifetime=True))
    script = f"case $2 in --status) echo '{STATUS}';; --getthroughput) echo '{TRAFFIC}';; *) echo '{QUERY}';; esac"
    install(node, "nvidia-smi", script.format(uuid=node.gpus[node.addresses[0]]["UUID"]))
    node.record_calls()
    return node


def report(node, *flags, meanwhile=lambda _: None):
    """The exit code, the lines printed, and the file."""
    command = [*node.wrapper, COMMAND, "hardware-report", node.configure(), *flags]
    with subprocess.Popen(command, env=node.environment, cwd=node.folder, stdout=subprocess.PIPE, text=True) as process:
        meanwhile(process)
        lines = process.communicate(timeout=400)[0].splitlines()
    text = (node.folder / "gpunode-hardware.json").read_text()
    assert not re.search(rf'FAKE0|GPU-|SECRET|16509240|0000:\w\w:|{node.folder}|"{os.uname().nodename}"', text)
    assert list((node.folder / "home").iterdir()) == list(node.folder.glob("gpunode-*-*")) == []
    return process.returncode, lines, json.loads(text)


def outcomes(document):
    return Counter(row["outcome"] for gpu in document["gpus"] for row in gpu["comparison"])


def test_the_page_agrees_with_the_real_amd_smi(mi300x):
    mi300x.set_ecc(mi300x.addresses[3], "xgmi_wafl", corrected=5, uncorrected=2)
    mi300x.set_bad_pages(mi300x.addresses[3], "RRP")
    mi300x.down_links.add((mi300x.addresses[3], 2))
    mi300x.write()
    install(mi300x, "amd-smi", real_amd_smi(mi300x))
    code, lines, document = report(mi300x)
    assert code == 0, lines
    # 26 fields, 3 states of bad pages, and each link's state and traffic. MI300X has no edge sensor.
    assert outcomes(document) == {"agrees": 8 * (26 + 3 + 7 * 3), "neither": 8}
    theirs = {row["series"]: row["theirs"] for row in document["gpus"][3]["comparison"]}
    assert theirs["ecc_errors_total xgmi_wafl uncorrected"] == theirs["gpu_bad_pages retired"] == 2
    assert (theirs["link_up xgmi 2"], theirs["gpu_bad_pages pending"]) == (0, 1)
    assert "link_info xgmi 3 gpu1" in document["gpus"][0]["series"]
    assert document["calls"]["amdsmi"]["gpu_metrics"]["calls"] == 5


def test_a_racks_cluster_uuid_is_left_out(make_node):
    node = make_node(NvidiaNode, model="GB200", count=1)
    install(node, "nvidia-smi", "exit 1")
    _, lines, document = report(node)
    assert document["gpus"][0]["identity"]["model"] == "NVIDIA GB200 NVL"
    assert RACK_UUID not in json.dumps([lines, document])


def test_partitions_and_an_amd_smi_without_energy_are_compared(make_node):
    node = make_node(AmdNode, library=True, partitions=2)
    install(node, "amd-smi", f'case "$*" in *--energy*) exit 2;; esac\n{real_amd_smi(node)}')
    code, lines, document = report(node)
    assert code == 0, lines
    assert outcomes(document)["only_ours"] == 8


def test_a_suspended_card_is_not_woken(mi300x_sysfs):
    put(mi300x_sysfs.device(mi300x_sysfs.addresses[1]) / "power/runtime_status", "suspended")
    install(mi300x_sysfs, "amd-smi", "touch woken")
    code, lines, _ = report(mi300x_sysfs)
    assert (code, (mi300x_sysfs.folder / "woken").exists()) == (3, False)
    assert "suspended card" in lines[0]


def test_differences_are_named_and_cufft_is_timed_in_caches_of_its_own(make_node):
    node = idle_h100(make_node)
    node.system |= {"plan/miss": 50, "plan/locks": 1}
    node.write()
    code, lines, document = report(node)
    assert code == 1
    assert lines[:3] == [
        "GPU 0: gpu_temperature_celsius memory: ours 54.0, theirs 90.0",
        "GPU 0: gpu_temperature_limit_celsius core slowdown: ours is missing, theirs 89.0",
        "GPU 0: link_up nvlink 1: ours 1.0, theirs 0.0",
    ]
    assert lines[3].startswith("8 values agree, 2 differ and 1 are missing.")
    cufft = document["cufft"]
    plans = {case: run["plan_seconds"] for case, run in cufft["96x96x96"].items()}
    assert min(plans["cold"], plans["cache_off"], cufft["no_home"][1]["plan_seconds"]) >= 0.05
    served = [outcome for outcome, shape, _ in node.calls("plan/") if shape == "cufft/96"]
    # Each process plans twice: cold, warm, and with the cache off.
    assert served[:6] == ["plan/miss", "plan/hit", "plan/hit", "plan/hit", "plan/miss", "plan/miss"]
    assert cufft["locked_index"] == {"stopped": "timeout", "stage": "warm_up"}
    assert ("plan_seconds" in cufft["locked_index_in_home"], served[-2]) == (True, "plan/hit")
    assert document["calls"]["nvml"]["nvmlDeviceGetUtilizationRates"]["calls"] == 5


def test_a_busy_gpu_is_not_touched_and_a_failing_tool_is_reported(make_node):
    node = make_node(NvidiaNode, count=1, cuda=True)
    node.record_calls()
    install(node, "nvidia-smi", "exit 9")
    code, lines, document = report(node)
    assert (code, document["cufft"], node.calls("cu")) == (3, {}, [])
    assert lines[0].endswith("exited with status 9.")
    assert lines[1] == "cuFFT plans were not timed: busy."


def test_a_job_that_arrives_ends_the_experiments(make_node):
    node = idle_h100(make_node)
    # The second shape's first plan waits for the job.
    node.fault("hang", "cufft/64")

    def start_job(_):
        eventually(lambda: len(node.calls(CONTEXT)) > 3)
        node.set(node.addresses[0], {"UtilizationRates": (50, 0)})
        node.heal()

    _, lines, document = report(node, meanwhile=start_job)
    assert "cuFFT plans were not all timed: busy." in lines
    assert "96x96x96" in document["cufft"]
    assert "locked_index" not in document["cufft"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_what_was_found(make_node, signal_number):
    node = idle_h100(make_node)
    node.fault("hang", "cufft/96")

    def interrupt(process):
        eventually(lambda: node.calls(CONTEXT))
        process.send_signal(signal_number)

    code, _, document = report(node, meanwhile=interrupt)
    assert (code, outcomes(document)["agrees"]) == (130, 8)


def test_gpus_that_either_side_lacks_are_named(make_node):
    node = idle_h100(make_node, count=3)
    node.fault("error 15", node.addresses[1])
    install(node, "nvidia-smi", """echo '<log><gpu id="00000000:18:00.0"/><gpu id="00000000:77:00.0"/></log>'""")
    code, lines, _ = report(node, "--no-cufft")
    assert (code, node.calls("cu")) == (1, [])
    assert lines[:3] == [
        "GPU 1 could not be read: lost.",
        "GPU 2 is not listed by the vendor's tool.",
        "GPUs that only the vendor's tool lists: 1.",
    ]


def test_a_value_that_moves_while_the_tool_runs_agrees(make_node):
    node = idle_h100(make_node)
    answer = '<log><gpu id="00000000:18:00.0"><temperature><gpu_temp>75 C</gpu_temp></temperature></gpu></log>'
    install(node, "nvidia-smi", f"touch asked; until [ -e answer ]; do sleep 0.1; done; echo '{answer}'")

    def warm_and_cool(_):
        eventually((node.folder / "asked").exists)
        node.set(node.addresses[0], {"Temperature/0": 75})
        readings = len(node.calls("nvmlDeviceGetUtilizationRates"))
        eventually(lambda: len(node.calls("nvmlDeviceGetUtilizationRates")) > readings + 2)
        node.set(node.addresses[0], {"Temperature/0": 60})
        (node.folder / "answer").touch()

    assert report(node, "--no-cufft", meanwhile=warm_and_cool)[0] == 0


def test_an_unwritable_file_is_found_before_any_context(make_node):
    node = idle_h100(make_node)
    done = node.run("hardware-report", node.configure(), "--output", node.folder / "nowhere/report.json")
    assert (done.returncode, node.calls("cu")) == (2, [])
    assert "cannot write" in done.stderr


def test_a_machine_without_gpus_is_told_so(make_node):
    code, lines, _ = report(make_node(Node))
    assert (code, lines[0]) == (3, "No GPU was found.")
