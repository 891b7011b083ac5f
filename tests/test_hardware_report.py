"""The hardware report: against the real amd-smi on the AMD rig, and a stand-in nvidia-smi."""

import json
import os
import sys
from collections import Counter

from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import MIB

NVIDIA_SMI = """<nvidia_smi_log><gpu id="00000000:18:00.0"><serial>SECRET</serial>
<fb_memory_usage><total>81559 MiB</total><used>N/A</used></fb_memory_usage>
<temperature><gpu_temp>60 C</gpu_temp><memory_temp>90 C</memory_temp>
<gpu_temp_slow_threshold>89 C</gpu_temp_slow_threshold></temperature>
<gpu_power_readings><average_power_draw>N/A</average_power_draw><power_draw>630.00 W</power_draw></gpu_power_readings>
</gpu></nvidia_smi_log>"""


def report(node, tool, script):
    put(node.folder / "bin" / tool, f"#!/bin/sh\n{script}")
    (node.folder / "bin" / tool).chmod(0o755)
    node.environment["PATH"] = f"{node.folder}/bin:{node.environment['PATH']}"
    done = node.run("hardware-report", node.configure(), "--output", node.folder / "report.json")
    text = (node.folder / "report.json").read_text()
    assert not any(
        private in text
        for private in ("FAKE0", "GPU-", "SECRET", "16509240", str(node.folder), f'"{os.uname().nodename}"')
    )
    return done, json.loads(text)


def test_the_page_agrees_with_the_real_amd_smi(mi300x):
    mi300x.set_ecc(mi300x.addresses[3], "xgmi_wafl", corrected=5, uncorrected=2)
    script = mi300x.prefix / "libexec/amdsmi_cli/amdsmi_cli.py"
    cli = f"PYTHONPATH={mi300x.prefix}/share/amd_smi exec {sys.executable} {script}"
    done, document = report(mi300x, "amd-smi", f'{cli} "$@"')
    assert done.returncode == 0, done.stdout
    assert Counter(row["outcome"] for gpu in document["gpus"] for row in gpu["comparison"]) == {
        "agrees": 8 * 25,
        "neither": 8,
    }
    assert {
        "series": "ecc_errors_total xgmi_wafl uncorrected",
        "outcome": "agrees",
        "ours": [2, 2],
        "theirs": 2,
    } in document["gpus"][3]["comparison"]
    assert document["calls"]["amdsmi"]["amdsmi_get_gpu_metrics_info"]["calls"] == 5


def test_differences_are_named_and_cufft_is_timed_in_caches_of_its_own(make_node):
    node = make_node(NvidiaNode, count=1, cuda=True)
    node.system |= {"plan/miss": 60}
    node.set(node.addresses[0], {"UtilizationRates": (0, 0), "MemoryInfo": (81559 * MIB, 479 * MIB, 0)})
    done, document = report(node, "nvidia-smi", f"echo '{NVIDIA_SMI}'")
    assert done.returncode == 1
    assert done.stdout.splitlines()[:2] == [
        "GPU 0: gpu_temperature_celsius memory: ours [54.0, 54.0], theirs 90.0",
        "GPU 0: gpu_temperature_limit_celsius core slowdown: ours is missing, theirs 89.0",
    ]
    assert "3 values agree, 1 differ and 1 are missing" in done.stdout
    plans = {case: run["plan_seconds"] for case, run in document["cufft"]["96x96x96"].items()}
    assert plans["warm"] < 0.06 <= min(plans["cold"], plans["cache_off"])
    assert document["cufft"]["no_home"][1]["plan_seconds"] >= 0.06
    assert document["calls"]["nvml"]["nvmlDeviceGetPowerUsage"]["calls"] == 5
    assert list((node.folder / "home").iterdir()) == list(node.folder.glob("gpunode-*")) == []


def test_a_busy_gpu_is_not_touched_and_a_failing_tool_is_reported(make_node):
    node = make_node(NvidiaNode, count=1, cuda=True)
    node.record_calls()
    done, document = report(node, "nvidia-smi", "exit 9")
    assert (done.returncode, document["cufft"], node.calls("cu")) == (3, {"stopped": "busy"}, [])
