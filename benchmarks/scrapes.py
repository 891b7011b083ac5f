"""The CPU time of a scrape that reads the GPUs, on nodes whose values move before every reading."""

import statistics
import subprocess
import time
from contextlib import ExitStack
from functools import partial

from benchmarks.cpu import medians_in_turns
from benchmarks.servers import SECONDS_BETWEEN_READINGS, give_each_gpu_a_job, ours
from benchmarks.table import Row
from benchmarks.work import work
from tests.rigs.amd.node import AmdNode
from tests.rigs.data_path import DataPathRig
from tests.rigs.exporter import eventually
from tests.rigs.nvidia.node import NvidiaNode

SCRAPES = 12
SHORT_JOBS = 8
# Long enough for a daemon that looks for new processes on a timer to find each one.
SHORT_JOB_SECONDS = 2.5
FINDINGS_OF_A_GPU = 4


class BusyNode:
    """A daemon on a simulated node that runs a training job."""

    def __init__(self, stack, node, version, data_path=None, **config):
        self.node = node
        self.data_path = data_path
        self.server = ours(stack, node, version, **config)

    def scrape_cpu_ms(self):
        work(self.node)
        if self.data_path:
            words = time.monotonic_ns()
            for name in self.data_path.rails + self.data_path.storage:
                self.data_path.set_counters(name, port_rcv_data=words, port_xmit_data=words)
        return self.server.scrape_cpu_ms()


def h100s(stack, folder, version, count=8, **config):
    node = NvidiaNode(folder, count=count)
    give_each_gpu_a_job(stack, node)
    return BusyNode(stack, node, version, **config)


def h100s_with_rdma(stack, folder, version):
    node = NvidiaNode(folder)
    # The rig's procfs says that it is no virtual machine, so the PCIe links are read.
    return BusyNode(stack, node, version, DataPathRig(node, nvswitches=4), sampling={"procfs": str(node.procfs)})


def h100s_with_findings(stack, folder, version, count):
    busy = h100s(stack, folder, version, count)
    open_findings(busy.node, busy.server)
    return busy


def mi300xs(stack, folder, version, partitions=1, **config):
    return BusyNode(stack, AmdNode(folder, library=True, partitions=partitions), version, **config)


def open_findings(node, server):
    """Gives every GPU a serious Xid, a notable Xid, a pending repair and a failed repair."""
    for gpu in node.addresses:
        node.log(*(f"NVRM: Xid (PCI:{gpu[:-2]}): {xid}, pid=1, name=python, text" for xid in (119, 63)))
        node.gpus[gpu]["RemappedRows"] = (0, 1, 1, 1)
    node.write()
    expected = FINDINGS_OF_A_GPU * len(node.addresses)
    eventually(lambda: server.fetch().count(b"\ngpunode_finding_start_timestamp_seconds{") == expected, 30)


def scrape_medians(busy_nodes):
    return medians_in_turns([busy.scrape_cpu_ms for busy in busy_nodes], SCRAPES, SECONDS_BETWEEN_READINGS)


def against_baseline(title, start, folder, versions):
    with ExitStack() as stack:
        pair = [start(stack, folder / name, version) for name, version in versions._asdict().items()]
        yield Row(f"A scrape of {title}, CPU ms", *scrape_medians(pair))
        yield Row("    series", *(busy.server.series() for busy in pair))
        yield Row("    private memory, MiB", *(busy.server.memory_mib("uss") for busy in pair))


amd = partial(against_baseline, "8 MI300X with AMD SMI installed", mi300xs)
nvidia = partial(against_baseline, "8 H100s", h100s)
rdma = partial(against_baseline, "8 H100s with ten RDMA ports", h100s_with_rdma)
dcgm = partial(against_baseline, "8 H100s with DCGM's names", partial(h100s, compat={"dcgm": True}))


def many_findings(folder, versions):
    with ExitStack() as stack:
        busy_nodes = []
        for count in (8, 80):
            for name, version in versions._asdict().items():
                busy_nodes.append(h100s_with_findings(stack, folder / f"{name}{count}", version, count))
        few, baseline_few, many, baseline_many = scrape_medians(busy_nodes)
    yield Row("A scrape with 32 findings on 8 GPUs, CPU ms", few, baseline_few)
    yield Row("A scrape with 320 findings on 80 GPUs, CPU ms", many, baseline_many)
    yield Row("    as a multiple of the smaller one", many / few, baseline_many / baseline_few)


def short_jobs(folder, versions):
    """Each job is a new process on one GPU, and is seen by one scrape."""
    with ExitStack() as stack:
        pair = [h100s(stack, folder / name, version) for name, version in versions._asdict().items()]
        totals = []
        for _ in range(1 + SHORT_JOBS):
            with subprocess.Popen(["sleep", str(SHORT_JOB_SECONDS)]) as job:
                for busy in pair:
                    busy.node.set(busy.node.addresses[0], {"ComputeRunningProcesses": (job.pid, 1 << 30)})
                    busy.scrape_cpu_ms()
            totals.append([busy.server.cpu_ms() for busy in pair])
    means = [(last - first) / SHORT_JOBS for first, last in zip(totals[0], totals[-1], strict=True)]
    yield Row("Each short job on a GPU, with the scrape that sees it, CPU ms", *means)


def amd_variants(folder, versions):
    variants = {
        "amd.backend: amdsmi": {"amd": {"backend": "amdsmi"}},
        "amd.backend: sysfs": {"amd": {"backend": "sysfs"}},
        "64 partitions": {"partitions": 8},
        "compat.amd": {"compat": {"amd": True}},
    }
    with ExitStack() as stack:
        busy_nodes = [mi300xs(stack, folder / "default", versions.current)]
        for number, settings in enumerate(variants.values()):
            busy_nodes.append(mi300xs(stack, folder / str(number), versions.current, **settings))
        default, *others = scrape_medians(busy_nodes)
    for name, milliseconds in zip(variants, others, strict=True):
        yield Row(f"A scrape of 8 MI300X with {name}, CPU ms", milliseconds, default, "the default")


def scaling(folder, versions):
    with ExitStack() as stack:
        many, few = scrape_medians([h100s(stack, folder / str(count), versions.current, count) for count in (80, 8)])
    yield Row("A scrape of 80 H100s, CPU ms", many, few, "8 H100s")


def slow_driver(folder, versions):
    """Wall time shows whether the GPUs are read side by side."""
    wall_ms = []
    for count in (8, 1):
        node = NvidiaNode(folder / str(count), count=count)
        node.fault("delay 2", *node.addresses)
        with ExitStack() as stack:
            server = ours(stack, node, versions.current, sampling={"share_window": 0})
            wall_ms.append(statistics.median(server.scrape_ms() for _ in range(SCRAPES)))
    yield Row("A scrape of 8 H100s with 2 ms added to every driver call, wall ms", *wall_ms, "1 H100")
