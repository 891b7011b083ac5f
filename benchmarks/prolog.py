"""Times the Slurm hook as the Prolog of a job on a healthy 8 x H100 node, with a fresh reading each time."""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.servers import ours
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.slurm_hook import Hook

# Longer than `sampling.share_window`, so that no run is given the reading of the one before.
PAUSE_SECONDS = 1.1


def prolog_milliseconds(folder, runs):
    with ExitStack() as stack:
        node = NvidiaNode(folder / "node")
        server = ours(stack, node)
        hook = Hook(folder / "slurm", f"127.0.0.1:{server.port}")
        hook.settings |= {"WAIT": 45, "ON_UNKNOWN": "drain", "SOCKET": node.control_socket}
        hook.environment |= {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0,1"}
        (hook.folder / "gres.conf").write_text("AutoDetect=nvml")
        for _ in range(runs):
            time.sleep(PAUSE_SECONDS)
            started = time.perf_counter()
            code = hook.run("prolog")
            yield (time.perf_counter() - started) * 1000
            assert (code, hook.calls) == (0, []), hook.said


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="benchmarks/run prolog", description=__doc__)
    parser.add_argument("--runs", type=int, default=30, help="(default %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        times = list(prolog_milliseconds(Path(scratch), options.runs))
    print(f"A healthy Prolog, ms: median {statistics.median(times):.0f}, slowest {max(times):.0f}")
