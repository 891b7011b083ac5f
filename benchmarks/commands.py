"""The CPU time of commands. It includes their workers, and what the daemon does to answer them."""

from contextlib import ExitStack
from functools import partial
from itertools import count

from benchmarks.cpu import command_cpu_ms, medians_in_turns
from benchmarks.servers import SECONDS_BETWEEN_READINGS, ours, write_config
from benchmarks.table import Row
from benchmarks.work import work
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.slurm_hook import Hook

RUNS = 9
CACHE_ENTRIES, FILES_IN_AN_ENTRY = 12_500, 8


class ServedNode:
    """A daemon on a simulated node, and the commands of the same version that ask it."""

    def __init__(self, stack, folder, version, count=8, **config):
        self.version = version
        self.node = NvidiaNode(folder, count=count)
        self.server = ours(stack, self.node, version, **config)
        self.url_flag = f"--url=http://127.0.0.1:{self.server.port}"
        self.socket_flag = f"--socket={self.node.control_socket}"
        self._hook = Hook(folder / "slurm", f"http://127.0.0.1:{self.server.port}")
        self._hook.settings |= {"WAIT": 45, "ON_UNKNOWN": "drain"}
        self._hook.settings |= {"SOCKET": self.node.control_socket, "EXPORTER": version.command}
        (self._hook.folder / "gres.conf").write_text("AutoDetect=nvml")

    def run(self, *arguments, exit_code=0):
        return self._cpu_ms([self.version.command, *arguments], self.node.environment, exit_code)

    def run_hook(self, context, job_id):
        work(self.node)
        self._hook.write_settings()
        job = {"SLURM_SCRIPT_CONTEXT": f"{context}_slurmd", "SLURM_JOB_ID": str(job_id), "SLURM_JOB_GPUS": "0,1"}
        milliseconds = self._cpu_ms([self.version.slurm_hook], self._hook.environment | job)
        assert "update" not in self._hook.calls, self._hook.reason
        return milliseconds

    def _cpu_ms(self, command, environment, exit_code=0):
        before = self.server.cpu_ms()
        return command_cpu_ms(command, environment, exit_code) + self.server.cpu_ms() - before


def against_baseline(title, run, folder, versions, seconds_apart=0):
    with ExitStack() as stack:
        pair = [ServedNode(stack, folder / name, version) for name, version in versions._asdict().items()]
        yield Row(f"{title}, CPU ms", *medians_in_turns([partial(run, served) for served in pair], RUNS, seconds_apart))


health = partial(against_baseline, "health", lambda served: served.run("health", served.url_flag))
history = partial(against_baseline, "history", lambda served: served.run("history", served.socket_flag))


def prolog(folder, versions):
    job_ids = count(1)

    def run(served):
        return served.run_hook("prolog", next(job_ids))

    return against_baseline("A Prolog, with its reading", run, folder, versions, SECONDS_BETWEEN_READINGS)


def without_daemon(name, folder, versions, exit_code=0):
    node = NvidiaNode(folder, cuda=True)
    flag = write_config(node, sampling={"procfs": str(node.procfs)})
    runs = [partial(command_cpu_ms, [version.command, name, flag], node.environment, exit_code) for version in versions]
    yield Row(f"{name}, CPU ms", *medians_in_turns(runs, RUNS))


metrics = partial(without_daemon, "metrics")
doctor = partial(without_daemon, "doctor")


def fill_triton_cache(cache):
    for entry in range(CACHE_ENTRIES):
        key = cache / f"{entry:064x}"
        key.mkdir(parents=True)
        for number in range(FILES_IN_AN_ENTRY):
            (key / f"kernel{number}.cubin").write_text("x")


def job_start(folder, versions):
    """Runs the two commands that start a job, with an empty home and with a large Triton cache."""
    nodes = NvidiaNode(folder / "empty"), NvidiaNode(folder / "large")
    fill_triton_cache(folder / "large/home/.triton/cache")
    for arguments in (("exec", "--", "true"), ("jit-cache", "--env")):
        runs = []
        for node in nodes:
            runs += [partial(command_cpu_ms, [version.command, *arguments], node.environment) for version in versions]
        empty, baseline_empty, large, baseline_large = medians_in_turns(runs, RUNS)
        yield Row(f"{' '.join(arguments)}, CPU ms", empty, baseline_empty)
        yield Row(f"    with a cache of {CACHE_ENTRIES * FILES_IN_AN_ENTRY:,} files", large, baseline_large)
        yield Row("    as a multiple of the cost with an empty cache", large / empty, baseline_large / baseline_empty)
