"""For each vendor's rig: the faults that the soak can cause, and the truth that it holds a page against.

The values move at every tick, and `truth` gives them as the page should spell them.
"""

from contextlib import contextmanager

from tests.rigs.amd.node import AmdNode
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import MIB, ULL, field


def series(family, **labels):
    return f"gpunode_{family}{{" + ",".join(f'{name}="{value}"' for name, value in sorted(labels.items())) + "}"


class Nvidia:
    """Three H100s."""

    source = "nvml"

    def __init__(self, folder):
        self.node = NvidiaNode(folder, count=3, cuda=True)

    def move_to(self, tick):
        for number, gpu in enumerate(self.node.gpus.values()):
            gpu |= {"TotalEnergyConsumption": tick * 500_000, "PowerUsage": (100 * number + 100 + tick % 97) * 1000}
            gpu |= {"Temperature/0": 40 + tick % 23, "MemoryInfo": (81559 * MIB, 479 * MIB, (tick % 89 + 1) * MIB)}
            gpu |= field("NVLINK_THROUGHPUT_DATA_TX", tick * (number + 1), ULL, 17)
        self.node.write()

    def truth(self, gpu, tick):
        number = self.node.addresses.index(gpu)
        return {
            series("gpu_energy_joules_total", gpu=gpu): tick * 500,
            series("gpu_power_watts", gpu=gpu): 100 * number + 100 + tick % 97,
            series("gpu_temperature_celsius", gpu=gpu, sensor="core"): 40 + tick % 23,
            series("gpu_memory_used_bytes", gpu=gpu): (tick % 89 + 1) * MIB,
            series("link_transmit_bytes_total", gpu=gpu, port=17, protocol="nvlink"): tick * (number + 1) * 1024,
        }

    @contextmanager
    def fault(self, what, gpu):
        """Gives the GPUs that are broken while it lasts, and those that may be down for a moment."""
        self.node.fault({"lost": "error 15"}.get(what, what), gpu)
        # A crash takes the others' worker with it, and their new ones may not start within the soak's short deadline.
        yield {gpu}, set(self.node.addresses) if what == "crash" else set()
        self.node.heal()


class Amd:
    """Eight MI300Xs, through the real AMD SMI with sysfs behind it."""

    source = "amdsmi"

    def __init__(self, folder):
        self.node = AmdNode(folder, library=True)
        self._wires_at_first_tick = self.node.wires()

    def move_to(self, tick):
        self.node.tick = tick
        for number, values in enumerate(self.node.overrides.values()):
            values |= {"power": 400 + number + tick % 97, "hotspot": 40 + tick % 23}
        self.node.write()

    def truth(self, gpu, tick):
        return {
            series("gpu_energy_joules_total", gpu=gpu): tick * 500,
            series("gpu_power_watts", gpu=gpu): 400 + self.node.addresses.index(gpu) + tick % 97,
            series("gpu_temperature_celsius", gpu=gpu, sensor="hotspot"): 40 + tick % 23,
        } | {
            series("link_transmit_bytes_total", gpu=gpu, port=wire.port, protocol="xgmi"): tick * wire.sent_kib * 1024
            for wire in self._wires_at_first_tick
            if wire.gpu == gpu
        }

    @contextmanager
    def fault(self, what, gpu):
        if what == "crash":
            self.node.library_fault.write_text("crash")
            for worker in self.node.daemons[0].workers_of(self.source):
                worker.kill()
            yield set(), set()
            self.node.library_fault.unlink()
        else:
            begin, end = (self.node.hang, self.node.unhang) if what == "hang" else (self.node.remove, self.node.restore)
            begin(gpu)
            yield {gpu}, set()
            end(gpu)


RIGS = {"nvidia": Nvidia, "amd": Amd}
