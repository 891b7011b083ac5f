"""Real Slurm jobs on GPUs whose energy counters follow the jobs' load, with an account of what each job was given.

The jobs' scripts only wait. Their GPU processes are simulated, in the rig's driver and its /proc.
"""

import shutil
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.rigs.exporter import eventually
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.slurm_cluster import Cluster
from tests.rigs.slurm_hook import HOOK

IDLE_WATTS, FULL_WATTS = 100, 700
TICK_SECONDS = 0.05
FIRST_PID = 70_000
# Notes when Slurm runs the Prolog and the Epilog of each job, and then is the real hook.
TIMED_HOOK = """#!/bin/sh
[ -z "$SLURM_JOB_ID" ] || date +%s.%N >{folder}/$SLURM_SCRIPT_CONTEXT-$SLURM_JOB_ID
exec {hook}
"""


@dataclass
class Job:
    """A Slurm job, and the load that it puts on each of its GPUs. With None, it has not opened them."""

    id: str
    marker: Path  # the job ends when this is removed
    gpus: list[str]
    percent: int | None = None

    @property
    def pid(self):
        return FIRST_PID + int(self.id)


class Tick(NamedTuple):
    """A short stretch of time, and each job's load in it."""

    at: float
    seconds: float
    percents: dict[str, int]


class Totals(NamedTuple):
    gpu_seconds: float
    busy_seconds: float
    energy_joules: float


def watts_at(percent):
    return IDLE_WATTS + (FULL_WATTS - IDLE_WATTS) * percent / 100


class JobCluster(Cluster):
    """A cluster of either vendor that runs several jobs at once. Each GPU can be shared, as two shards.

    The daemon stays on the machine's loopback, where Prometheus can reach it, and the hook asks its control socket.
    """

    def __init__(self, node, suite):
        wrapper = node.wrapper
        super().__init__(node, suite)
        node.wrapper = wrapper
        self.is_nvidia = isinstance(node, NvidiaNode)
        if self.is_nvidia:
            self._gpus = sorted(node.addresses, key=lambda gpu: node.gpus[gpu]["MinorNumber"])
            self._devices = [self.folder / f"nvidia{number}" for number in range(len(self._gpus))]
        else:
            self._gpus = node.addresses
            self._devices = [self.folder / f"renderD{128 + 8 * number}" for number in range(len(self._gpus))]
        self._jobs, self._ticks = [], []
        self._joules = dict.fromkeys(self._gpus, 1e6)
        self.install_program("timed-hook", TIMED_HOOK.format(folder=self.folder, hook=HOOK))
        self.install_hook(self.folder / "bin/timed-hook")

    def node_settings(self):
        count = len(self._gpus)
        return {"gres_types": "gpu,shard", "resources": f"CPUs=8 Gres=gpu:{count},shard:{2 * count}"}

    def gres_lines(self):
        for device in self._devices:
            device.symlink_to("/dev/null")
        return [*(f"Name=gpu File={device}" for device in self._devices), f"Name=shard Count={2 * len(self._gpus)}"]

    def start_daemon(self):
        self.daemon = self.node.serve()

    @contextmanager
    def running(self):
        """Starts the GPUs' counters, Slurm and the daemon."""
        stop = threading.Event()
        self._write_gpus({}, 0)
        thread = threading.Thread(target=self._count_until, args=[stop])
        thread.start()
        try:
            self.start(
                around_jobs=True,
                interval=0,
                slurm="SlurmdParameters=config_overrides\nSelectTypeParameters=CR_Core",
                LOGGER="echo",
            )
            yield
        finally:
            stop.set()
            thread.join()

    def start_job(self, gres, account, percent=None):
        """Submits a job, waits until it runs, and gives it this load."""
        marker = self.folder / f"job-{len(self._jobs)}"
        script = f"echo ${{SLURM_JOB_GPUS:-$CUDA_VISIBLE_DEVICES}} >{marker}; while [ -e {marker} ]; do sleep 0.2; done"
        options = [f"--gres={gres}", f"--account={account}", f"--chdir={self.folder}", "--output=/dev/null"]
        job_id = self.run("sbatch", "--parsable", *options, f"--wrap={script}").strip()
        numbers = eventually(lambda: marker.exists() and marker.read_text().strip())
        job = Job(job_id, marker, [self._gpus[int(number)] for number in numbers.split(",")])
        if percent is not None:
            put(self.node.procfs / f"{job.pid}/cgroup", f"0::/system.slice/slurmstepd.scope/job_{job.id}/step_0")
            put(self.node.procfs / f"{job.pid}/status", "Uid:\t0\t0\t0\t0")
        job.percent = percent
        self._jobs.append(job)
        return job

    def end_job(self, job):
        """Ends a job's processes and its script, and waits until its Epilog has finished."""
        epilogs = len(self.runs("epilog"))
        job.percent = None
        time.sleep(2 * TICK_SECONDS)
        shutil.rmtree(self.node.procfs / str(job.pid), ignore_errors=True)
        job.marker.unlink()
        eventually(lambda: len(self.runs("epilog")) > epilogs)

    def given_to(self, job, until):
        """Adds up a job's part of each tick, from its Prolog to its Epilog or to `until`.

        Two jobs on a card split it by their loads on NVIDIA, whose driver measures them, and evenly on AMD.
        """
        spans = {other.id: self._span_of(other, until) for other in self._jobs}
        held = busy = joules = 0
        for tick in list(self._ticks):
            present = [other for other in self._jobs if spans[other.id][0] <= tick.at < spans[other.id][1]]
            for gpu in job.gpus if job in present else ():
                loads = [tick.percents.get(other.id, 0) for other in present if gpu in other.gpus]
                share = 1 / len(loads)
                if self.is_nvidia and sum(loads):
                    share = tick.percents.get(job.id, 0) / sum(loads)
                held += share * tick.seconds
                busy += share * tick.seconds * sum(loads) / 100
                joules += share * tick.seconds * watts_at(sum(loads))
        return Totals(held, busy, joules)

    def _span_of(self, job, until):
        prolog, epilog = (self.folder / f"{context}_slurmd-{job.id}" for context in ("prolog", "epilog"))
        return float(prolog.read_text()), float(epilog.read_text()) if epilog.exists() else until

    def _count_until(self, stop):
        before = time.time()
        while not stop.wait(TICK_SECONDS):
            now = time.time()
            loads = {job.id: percent for job in self._jobs if (percent := job.percent) is not None}
            self._ticks.append(Tick(now, now - before, loads))
            self._write_gpus(loads, now - before)
            before = now

    def _write_gpus(self, loads, seconds):
        for gpu in self._gpus:
            percents = {job.pid: loads[job.id] for job in self._jobs if job.id in loads and gpu in job.gpus}
            self._joules[gpu] += watts_at(sum(percents.values())) * seconds
            if self.is_nvidia:
                self._set_nvidia(gpu, percents)
            else:
                self._set_amd(gpu, percents)
        if self.is_nvidia:
            self.node.write()
        else:
            self.node.advance()

    def _set_nvidia(self, gpu, percents):
        processes, samples = (), ()
        for pid, percent in percents.items():
            processes += (pid, 1 << 30)
            samples += (pid, percent, 0)
        self.node.gpus[gpu] |= {
            "ComputeRunningProcesses": processes,
            "ProcessUtilization": samples,
            "UtilizationRates": (sum(percents.values()), 0),
            "PowerUsage": round(watts_at(sum(percents.values())) * 1000),
            "TotalEnergyConsumption": round(self._joules[gpu] * 1000),
        }

    def _set_amd(self, gpu, percents):
        percent = sum(percents.values())
        values = {"gfx": percent, "power": round(watts_at(percent)), "energy": round(self._joules[gpu] * 2**16)}
        self.node.overrides[gpu] |= values
        for job in self._jobs:
            memory = self.node.sysfs / f"class/kfd/kfd/proc/{job.pid}/vram_{10001 + self._gpus.index(gpu)}"
            if job.pid not in percents:
                memory.unlink(missing_ok=True)
            elif not memory.exists():
                put(memory, 1 << 30)
