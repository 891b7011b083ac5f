"""How long a fatal event takes to reach the verdict with no scraper. The verdict is taken from the state file."""

import random
import statistics
import time
from contextlib import ExitStack

from benchmarks.servers import make_kernel_log_a_pipe, ours
from benchmarks.table import Row
from tests.rigs.nvidia.node import NvidiaNode

TRIALS = 10
CHANCE = random.Random(1)
EVENTS = {
    "a kernel line": lambda node, gpu: node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 79, GPU has fallen off the bus."),
    "an Xid from NVML": lambda node, gpu: node.xid_event(gpu, 79),
}


def latencies(folder, versions):
    for number, (name, happen) in enumerate(EVENTS.items()):
        seconds = [
            _latency(NvidiaNode(folder / f"{number}-{trial}"), versions.current, happen) for trial in range(TRIALS)
        ]
        yield Row(f"From {name} to the saved verdict, p50 s", statistics.median(seconds))
        yield Row(f"From {name} to the saved verdict, at most s", max(seconds))


def _latency(node, version, happen):
    state = node.folder / "state/state.json"
    with ExitStack() as stack:
        make_kernel_log_a_pipe(stack, node)
        ours(stack, node, version, health={"state_dir": str(state.parent)})
        time.sleep(2 + CHANCE.random())
        happen(node, node.addresses[3])
        started = time.monotonic()
        while not (state.exists() and "xid_serious" in state.read_text()):
            assert time.monotonic() - started < 60, "there was no verdict"
            time.sleep(0.005)
        return time.monotonic() - started
