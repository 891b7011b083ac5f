"""For each vendor's rig: the faults that the soak can cause, and the truth that it holds a page against."""

import re
import time
from contextlib import contextmanager, suppress

import psutil

from tests.rigs.amd.node import AmdNode
from tests.rigs.nvidia.node import NvidiaNode

SENT = re.compile(
    r'(?m)^gpunode_link_transmit_bytes_total\{gpu="([^"]+)",port="(\d+)",protocol="xgmi"\} (\S+)',
)
BY_LIBRARY = re.compile(r'(?m)^gpunode_gpu_source_info.*source="amdsmi"')


class Nvidia:
    """Three H100s. Energy grows by a joule each millisecond, so its value says when it was read."""

    def __init__(self, folder):
        self.node = NvidiaNode(folder, count=3)
        self.watts = {gpu: number * 100 for number, gpu in enumerate(self.node.addresses, 1)}
        for gpu, values in self.node.gpus.items():
            values |= {"TotalEnergyConsumption": "1000+1000000", "PowerUsage": self.watts[gpu] * 1000}
        self.node.write()

    def advance(self):
        """The stand-in keeps time by itself."""

    def when_true(self, joules):
        moment = self.node.system["epoch"] + (joules - 1) / 1000
        return moment - 0.001, moment + 0.001

    def check_more(self, text, joules):
        """Nothing else here moves."""

    def is_at_rest(self, text):
        return "gpunode_gpus_usable 3" in text and "gpunode_processes 2" in text

    @contextmanager
    def fault(self, what, gpu):
        """Gives the GPUs that must be down while it lasts, and those that may be."""
        self.node.fault({"lost": "error 15"}.get(what, what), gpu)
        # A crash takes the others' worker with it, and their new ones may not start within the soak's short deadline.
        yield [gpu], self.node.addresses if what == "crash" else [gpu]
        self.node.heal()


class Amd:
    """Eight MI300Xs, through the real AMD SMI with sysfs behind it. The counters move before each scrape."""

    def __init__(self, folder):
        self.node = AmdNode(folder, library=True)
        self.watts = {gpu: 500 + number for number, gpu in enumerate(self.node.addresses)}
        self._sent_each_tick = {(wire.gpu, wire.port): wire.sent_kib * 1024 for wire in self.node.wires()}
        self._began = {self.node.tick: 0}

    def advance(self):
        self._began[self.node.tick + 1] = time.time()
        self.node.advance()

    def when_true(self, joules):
        return self._began[joules / 500], self._began.get(joules / 500 + 1, float("inf"))

    def check_more(self, text, joules):
        sent = {(gpu, int(port)): float(value) for gpu, port, value in SENT.findall(text)}
        truth = self._sent_each_tick.items()
        assert sent == {link: step * joules[link[0]] / 500 for link, step in truth if link[0] in joules}

    def is_at_rest(self, text):
        return len(BY_LIBRARY.findall(text)) == 8

    @contextmanager
    def fault(self, what, gpu):
        if what == "crash":
            self.node.library_fault.write_text("crash")
            for worker in self.node.daemons[0].workers():
                with suppress(psutil.NoSuchProcess):
                    if worker.cmdline()[-1:] == ["amdsmi"]:
                        worker.kill()
            yield [], []
            self.node.library_fault.unlink()
        else:
            begin, end = (self.node.hang, self.node.unhang) if what == "hang" else (self.node.remove, self.node.restore)
            begin(gpu)
            yield [gpu], [gpu]
            end(gpu)


RIGS = {"nvidia": Nvidia, "amd": Amd}
