"""Makes a rig look busy. A page whose values stand still would flatter the exporter's caches."""

import random

from tests.rigs.amd.node import AmdNode
from tests.rigs.nvidia.profiles import GPM, MIB, UINT, ULL, field

CHANCE = random.Random(1)


def work(node):
    """Moves what a training job moves: load, heat, power, clocks, memory in use, energy and every link's traffic."""
    between = CHANCE.randint
    if isinstance(node, AmdNode):
        for values in node.overrides.values():
            values |= {"hotspot": between(50, 80), "mem_temp": between(40, 70), "power": between(400, 700)}
            values |= {"gfx": between(70, 100), "umc": between(20, 60), "gfxclk": between(1700, 2100)}
        node.advance()
        return
    for gpu in node.gpus.values():
        gpu["TotalEnergyConsumption"] += between(1, 10**7)
        gpu |= {"Temperature/0": between(50, 70), "MarginTemperature": between(15, 35)}
        gpu |= {"PowerUsage": between(400_000, 690_000), "UtilizationRates": (between(70, 100), between(20, 60))}
        gpu |= {"MemoryInfo": (81559 * MIB, 479 * MIB, between(20_000, 70_000) * MIB)}
        gpu |= {f"ClockInfo/{clock}": between(1700, 1980) for clock in (0, 1)}
        gpu |= {key: CHANCE.uniform(10, 90) for key in GPM if key.startswith("gpm/")}
        gpu |= field("MEMORY_TEMP", between(50, 70), UINT)
        for link in range(18):
            for direction in ("RX", "TX"):
                (key,) = field(f"NVLINK_THROUGHPUT_DATA_{direction}", 0, ULL, link)
                gpu[key] = gpu[key][0] + between(1, 10**8), ULL
    node.write()
