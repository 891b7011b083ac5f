"""Run as a module at a release, it keeps the files that the daemon and the Slurm hook save on the NVIDIA rig.

They go in a folder named after the version, with the kernel log and with what the daemon then told its users.
"""

import json
import shutil
import tempfile
import time
from contextlib import closing
from pathlib import Path

from exporter import __version__
from tests.rigs.data_path import DataPathRig
from tests.rigs.exporter import eventually
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.smi import NvidiaSmi
from tests.rigs.slurm_hook import Hook

GPUS = 3
SETTINGS = {"owners": {"user_names": True}}
SAVED_COUNTERS = ("xid_errors_total", "gpu_incidents", "findings_ended_total", "drains_total", "drains_ended_total")
RUNNING_JOB = "8"
GROWING_TOTALS = ("gpu_seconds", "busy_seconds", "energy_joules")


def hook_of(node):
    hook = Hook(node.folder / "slurm", url="")
    hook.settings |= {"SOCKET": node.control_socket, "WAIT": 50}
    return hook


def command(node, *arguments):
    done = node.call(*arguments, "--socket", node.control_socket)
    assert done.returncode == 0, done.stderr
    return done.stdout


def without(documents, *keys):
    """Returns the documents without these keys."""
    kept = []
    for document in documents:
        kept.append({key: value for key, value in document.items() if key not in keys})
    return kept


def captures_of(node, gpu):
    output = node.folder / "evidence.json"
    command(node, "evidence", gpu, "--output", output)
    return json.loads(output.read_text())["captures"]


def answers_of(node, daemon):
    """Returns what the daemon says from its saved files, without wording that it adds or totals that still grow."""
    page, health = daemon.scrape(), daemon.health()
    jobs = []
    for job in json.loads(command(node, "jobs", "--json"))["jobs"]:
        jobs += without([job], *GROWING_TOTALS, "throttled_seconds") if job["slurm_job"] == RUNNING_JOB else [job]
    counters = {}
    for name in SAVED_COUNTERS:
        for sample in page.find(name):
            if sample.value:
                counters[f"{name} {sorted(sample.labels.items())}"] = sample.value
    return {
        "findings": without(health["findings"], "suggestion", "tracking"),
        "drains": without(health["drains"], "may_have_been_reset"),  # The final pause sets that.
        "history": json.loads(command(node, "history", "--json"))["entries"],
        "captures": {gpu: captures_of(node, gpu) for gpu in node.addresses},
        "counters": counters,
        "jobs": sorted(jobs, key=lambda job: job["slurm_job"]),
        "allocations": [sample.labels for sample in page.find("gpu_owner_info", source="prolog")],
    }


def running_totals(daemon):
    page = daemon.scrape()
    names = {sample.name for sample in page.find(slurm_job=RUNNING_JOB) if sample.name.endswith("_total")}
    return {name: page.value(name.removeprefix("gpunode_"), slurm_job=RUNNING_JOB) for name in sorted(names)}


def log_xid(node, daemon, gpu, code):
    """Logs an Xid, and waits until its finding is open and its evidence has been captured."""
    node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): {code}, pid=1, name=python, text")
    daemon.scrape_until(lambda page: ("xid_serious", gpu) in page.findings())
    eventually(lambda: captures_of(node, gpu))


def start_job(node, daemon, hook, job_id, gpu):
    """Runs a job's Prolog, and has its GPU use 500 J."""
    hook.environment |= {"SLURM_JOB_ID": job_id, "SLURM_JOB_GPUS": str(node.gpus[gpu]["MinorNumber"])}
    hook.environment |= {"SLURM_JOB_USER": "ann", "SLURM_JOB_ACCOUNT": "physics", "SLURM_JOB_PARTITION": "batch"}
    assert hook.call("prolog") == 0, hook.said
    daemon.scrape_until(lambda page: page.find("gpu_owner_info", slurm_job=job_id, gpu=gpu))
    time.sleep(1)
    millijoules = node.gpus[gpu]["TotalEnergyConsumption"] + 500_000
    node.set(gpu, {"UtilizationRates": (80, 0), "TotalEnergyConsumption": millijoules})
    daemon.scrape()


def live_through_faults_and_jobs(node, daemon, hook):
    """One GPU is reset and one acknowledged. One job finishes, and another still runs on a GPU that fails."""
    first, second, third = node.addresses
    log_xid(node, daemon, first, 62)
    command(node, "reset", first)
    log_xid(node, daemon, second, 119)
    command(node, "ack", second, "--note", "reseated the card")
    start_job(node, daemon, hook, "7", first)
    assert hook.call("epilog") == 0, hook.said
    start_job(node, daemon, hook, RUNNING_JOB, third)
    log_xid(node, daemon, third, 95)
    hook.call()
    assert "DRAIN" in hook.state, hook.said


def write(node, release):
    DataPathRig(node, storage=False)
    NvidiaSmi(node)
    node.set_persistence_mode(True)
    node.settings |= SETTINGS | {"health": {"state_dir": str(node.folder / "state")}}
    daemon, hook = node.serve(), hook_of(node)
    live_through_faults_and_jobs(node, daemon, hook)
    saved = {"answers": answers_of(node, daemon), "running_totals": running_totals(daemon)}
    command(node, "pause", "--for", "1h")
    daemon.stop()
    saved |= {"stopped_seconds": time.time(), "stopped_boot_seconds": time.clock_gettime(time.CLOCK_BOOTTIME)}

    shutil.rmtree(release, ignore_errors=True)
    shutil.copytree(node.folder / "state", release / "state")
    shutil.copytree(hook.state_dir, release / "hook", ignore=shutil.ignore_patterns("*.lock"))
    shutil.copy(node.kernel_log, release / "kmsg")
    put(release / "answers.json", json.dumps(saved, indent=1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, closing(NvidiaNode(Path(folder), count=GPUS)) as node:
        write(node, Path(__file__).with_name(__version__))
