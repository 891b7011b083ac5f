"""A simulated node for `--demo`: four GPUs of each vendor, with moving values and a few faults."""

import math
import time

from msgspec.structs import replace

from exporter.base.records import SourceError
from exporter.config import Config
from exporter.core.gpu import Die, Driver, Gpu, GpuProcess, Identity, Link, Memory, Vendor, XidsSeen
from exporter.gpus.source import GpuSource

AMD = [f"0000:{bus:02x}:00.0" for bus in (0x05, 0x26, 0x46, 0x65)]
NVIDIA = [f"0000:{bus:02x}:00.0" for bus in (0x9A, 0xAB, 0xBA, 0xDB)]
SLOTS = dict(zip(AMD + NVIDIA, "31026857", strict=True))
XGMI_ERRORS_ON = AMD[1]
LINK_DOWN_BETWEEN = {AMD[2], AMD[3]}
OVERHEATING = NVIDIA[1]
LOST_AT_TIMES = NVIDIA[3]
LOAD_PERIOD_SECONDS = 240
GIB = 1 << 30


class DemoSource(GpuSource):
    """Makes up the readings of eight GPUs for `--demo`."""

    def __init__(self, config: Config) -> None:
        self._started = time.monotonic()

    def open(self) -> Driver:
        return Driver(driver_version="simulated")

    def count(self) -> int:
        return len(AMD + NVIDIA)

    def identify(self, index: int) -> dict[str, Vendor]:
        address = (AMD + NVIDIA)[index]
        return {address: "amd" if address in AMD else "nvidia"}

    def read(self, address: str) -> Gpu:
        seconds = time.monotonic() - self._started
        if address == LOST_AT_TIMES and seconds % 900 > 600:
            raise SourceError("lost", "simulated: it falls off the bus for five minutes in every fifteen")
        load = Load(seconds, phase=(AMD + NVIDIA).index(address))
        return _amd(address, load) if address in AMD else _nvidia(address, load)


class Load:
    """A sine wave between 0.1 and 0.9 (`now`), and its integral (`busy_seconds`), so that counters fit the gauges."""

    def __init__(self, seconds: float, phase: float) -> None:
        speed = 2 * math.pi / LOAD_PERIOD_SECONDS
        self.seconds = seconds
        self.now = round(0.5 + 0.4 * math.sin(speed * seconds + phase), 2)
        self.busy_seconds = 0.5 * seconds + 0.4 * (math.cos(phase) - math.cos(speed * seconds + phase)) / speed


def _common_reading(identity: Identity, load: Load, memory_bytes: int, limit_watts: int) -> Gpu:
    used = int(memory_bytes * load.now)
    return Gpu(
        identity,
        memory=Memory(memory_bytes, memory_bytes - used, used),
        utilization_ratio={"compute": load.now, "memory": load.now / 2},
        power_watts=round(100 + load.now * (limit_watts - 100)),
        power_limit_watts=limit_watts,
        energy_joules_total=round(100 * load.seconds + load.busy_seconds * (limit_watts - 100)),
        clock_hertz={"graphics": 1.2e9 + load.now * 8e8, "memory": 1.3e9},
        processes=(GpuProcess(1000 + (identity.index or 0) // 2, used),),
        pcie_generation=5,
        pcie_width_lanes=16,
        pcie_max_generation=5,
        pcie_max_width_lanes=16,
        pcie_errors_total={"replay": 2},
    )


def _identity(address: str, model: str, architecture: str) -> Identity:
    index = (AMD if address in AMD else NVIDIA).index(address)
    bus = address[5:7]
    uuid, serial = f"GPU-demo-{bus}", f"DEMO{bus.upper()}"
    return Identity(index, f"{model} (simulated)", uuid, serial, architecture, "simulated", slot=SLOTS[address])


def _amd(address: str, load: Load) -> Gpu:
    links = []
    for port, peer in enumerate((other for other in AMD if other != address), 1):
        up = {address, peer} != LINK_DOWN_BETWEEN
        speed = 40e9 if up else 0
        # Each GPU sends in step with its own load, so the two ends of a link agree.
        received, sent = (Load(load.seconds, AMD.index(gpu)).busy_seconds * speed for gpu in (peer, address))
        links.append(Link("xgmi", port, peer, up, 64e9, int(received), int(sent)))
    errors = {(block, severity): 0 for block in ("umc", "xgmi_wafl") for severity in ("corrected", "uncorrected")}
    if address == XGMI_ERRORS_ON:
        errors["xgmi_wafl", "corrected"] = int(load.seconds / 5)
    common = _common_reading(_identity(address, "AMD Instinct MI300X", "gfx942"), load, 192 * GIB, 750)
    die_ticks = {"power_cap": int(load.busy_seconds * 100), "thermal": 0}
    return replace(
        common,
        dies=tuple(Die(index, None, load.now, common.clock_hertz["graphics"], die_ticks) for index in range(8)),
        temperature_celsius={"hotspot": round(45 + 40 * load.now), "memory": round(40 + 25 * load.now)},
        temperature_limit_celsius={("hotspot", "slowdown"): 100, ("hotspot", "shutdown"): 110},
        firmware_ticks_total=int(load.seconds * 1000),
        throttle_ticks_total={"power_cap": int(load.busy_seconds * 100), "socket_thermal": 0},
        ecc_errors_total=errors,
        bad_pages={"retired": 0, "pending": 0, "failed": 0},
        links=tuple(links),
    )


def _nvidia(address: str, load: Load) -> Gpu:
    hot = address == OVERHEATING
    core = 89 if hot else round(40 + 30 * load.now)
    slow_seconds = round(load.seconds, 3) if hot else 0
    traffic = int(load.busy_seconds * 15e9)
    identity = replace(_identity(address, "NVIDIA H100 80GB HBM3", "hopper"), compute_capability=(9, 0))
    errors = {(block, severity): 0 for block in ("dram", "sram") for severity in ("corrected", "uncorrected")}
    return replace(
        _common_reading(identity, load, 80 * GIB, 700),
        activity_ratio={"sm": load.now, "tensor": load.now / 2, "dram": load.now / 4},
        temperature_celsius={"core": core, "memory": core + 4},
        temperature_margin_celsius=87 - core,
        throttle_active={"power_cap": False, "hardware_thermal": hot, "power_brake": False},
        throttle_seconds_total={"power_cap": 0, "hardware_thermal": slow_seconds, "power_brake": 0},
        ecc_enabled={"current": True, "pending": True},
        ecc_errors_total=errors,
        ecc_lifetime_errors_total=errors,
        remapped_rows={"corrected": 0, "uncorrected": 0},
        row_remap_failed=False,
        repair_pending={"row_remap": False},
        recovery_action="none",
        xids_seen=XidsSeen("demo", {31: int(load.seconds / 300) + 1} if address == NVIDIA[0] else {}),
        pcie_receive_bytes_per_second=load.now * 8e9,
        pcie_transmit_bytes_per_second=load.now * 2e9,
        links=tuple(
            Link("nvlink", port, "", True, 26.562e9, traffic, traffic, {"replay": 0, "recovery": 0, "crc": 0})
            for port in range(18)
        ),
        fabric_state="completed",
        fabric_health="healthy",
    )
