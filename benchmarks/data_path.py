"""Times a reading of eight GPUs without the data path, with ten RDMA ports, and with 256 virtual functions too."""

import argparse
import random
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from benchmarks.servers import ours
from benchmarks.work import work
from tests.rigs.data_path import DataPathRig
from tests.rigs.nvidia.node import NvidiaNode

# GPM gives figures only if some time has passed since the last reading.
GPM_SECONDS = 0.11
OFF = {"rdma": False, "pcie": False, "nvswitch": False}
MOST_FOR_THE_DATA_PATH = 1.2
# Each virtual function is still a name in two folders that are listed.
MOST_FOR_VIRTUAL_FUNCTIONS = 1.05


class Case:
    """One simulated node, with a daemon that reads it at every scrape."""

    def __init__(self, stack, folder, parts, *, has_tree=True, virtual_functions=0):
        self.node = NvidiaNode(folder)
        self.rig = DataPathRig(self.node, nvswitches=4) if has_tree else None
        if virtual_functions:
            self.rig.add_virtual_functions(self.rig.rails[0], virtual_functions)
        # The rig's procfs says that it is no virtual machine, so the links are read.
        sampling = {"share_window": 0, "procfs": str(self.node.procfs)}
        self.server = ours(stack, self.node, sampling=sampling, data_path=parts)
        self.milliseconds = []

    def scrape(self):
        work(self.node)
        words = time.monotonic_ns()
        for name in self.rig.rails + self.rig.storage if self.rig else ():
            self.rig.set_counters(name, port_rcv_data=words, port_xmit_data=words)
        time.sleep(GPM_SECONDS)
        self.milliseconds.append(self.server.scrape_ms())

    @cached_property
    def series(self):
        time.sleep(GPM_SECONDS)
        return self.server.series()

    @property
    def p50(self):
        return statistics.median(self.milliseconds)


def main(scrapes):
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        cases = {
            "Switched off": Case(stack, Path(scratch, "off"), OFF),
            "Nothing to read": Case(stack, Path(scratch, "none"), {}, has_tree=False),
            "10 ports and the PCIe tree": Case(stack, Path(scratch, "on"), {}),
            "And 256 virtual functions": Case(stack, Path(scratch, "many"), {}, virtual_functions=256),
        }
        time.sleep(2)
        # In turns, so that other work on the machine slows them alike, and in no fixed order.
        chance = random.Random(1)
        for _ in range(scrapes):
            for case in chance.sample(list(cases.values()), len(cases)):
                case.scrape()
        off, _, on, many = cases.values()
        print(f"{'':30}{'p50 ms':>9}{'ratio':>9}{'series':>9}{'PSS MiB':>9}")
        for name, case in cases.items():
            figures = f"{case.p50:9.1f}{case.p50 / off.p50:9.2f}{case.series:9}{case.server.memory_mib('pss'):9.1f}"
            print(f"{name:30}{figures}")
        limits = {
            "the data path adds at most 20% to a reading": on.p50 <= off.p50 * MOST_FOR_THE_DATA_PATH,
            "virtual functions add no series": many.series == on.series,
            "virtual functions add at most 5% to a reading": many.p50 <= on.p50 * MOST_FOR_VIRTUAL_FUNCTIONS,
        }
    for limit, is_met in limits.items():
        print(f"{'met' if is_met else 'MISSED'}: {limit}")
    return 0 if all(limits.values()) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="benchmarks/run data-path", description=__doc__)
    parser.add_argument("--scrapes", type=int, default=100, help="of each node (default %(default)s)")
    sys.exit(main(parser.parse_args().scrapes))
