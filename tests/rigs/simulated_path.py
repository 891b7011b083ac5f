"""The data path of a simulated node: its RDMA ports, PCIe switches and NVSwitches."""

from dataclasses import dataclass, field

from msgspec import ValidationError, convert

from exporter.base.records import Failure
from exporter.data_path.readings import LINK_DOWNED, WIRE_ERRORS, DataPath, PciDevice, PcieLink, RdmaPort
from tests.rigs.mistakes import Mistake, require_known

LARGEST_COUNTS = {LINK_DOWNED: 255, "link_recovery": 255, "link_integrity": 15, "symbol": 65535, "receive": 65535}
OF_ANY = {
    "on_bus": bool,
    "address": str,
    "driver": str,
    "model": str,
    "lanes": int | None,
    "gigatransfers": float,
    **{f"aer.{severity}": int for severity in ("corrected", "nonfatal", "fatal")},
}
OF_A_PORT = {
    "up": bool,
    "readable": bool,
    "has_rdma_device": bool,
    "gigabits": float,
    "state": str,
    "missing_module": str,
    "beside_gpu": bool,
    "received_bytes": int,
    "link_layer": str,
    **{f"errors.{error}": int for error in (*WIRE_ERRORS, LINK_DOWNED)},
}


@dataclass
class Part:
    """One PCI function, with the link above it and any RDMA port."""

    name: str
    kind: str
    address: str
    model: str
    driver: str
    bridges: tuple = ()  # of Parts
    has_link: bool = True
    on_bus: bool = True
    lanes: int | None = 16
    gigatransfers: float = 32
    aer: dict = field(default_factory=lambda: {"corrected": 0, "nonfatal": 0, "fatal": 0})
    rdma_device: str = ""
    has_rdma_device: bool = True
    up: bool = True
    state: str = "polling"  # while it is down
    missing_module: str = ""
    readable: bool = True
    gigabits: float = 400
    beside_gpu: bool = True
    received_bytes: int = 0
    link_layer: str = "infiniband"
    errors: dict = field(default_factory=lambda: dict.fromkeys((*WIRE_ERRORS, LINK_DOWNED), 0))

    @property
    def has_port(self):
        return bool(self.rdma_device) and self.has_rdma_device and self.driver == "mlx5_core"

    @property
    def carries_data(self):
        return self.has_port or self.kind != "rdma"

    def set(self, name, value):
        types = OF_ANY | OF_A_PORT if self.rdma_device else OF_ANY
        require_known(f"name for {self.name}", name, types)
        try:
            value = convert(value, types[name])
        except ValidationError as error:
            raise Mistake(f"{name} cannot be {value!r}: {error}", name) from None
        table, _, key = name.partition(".")
        if key:
            getattr(self, table)[key] = value
            return
        if name == "up" and self.up and not value:
            self.errors[LINK_DOWNED] += 1
        setattr(self, name, value)

    def port(self):
        if not self.readable:
            gaps = {"state": Failure("timeout")}
            return RdmaPort(self.rdma_device, 1, self.address, is_beside_gpu=self.beside_gpu, gaps=gaps)
        saturated = {name: most for name, most in LARGEST_COUNTS.items() if self.errors[name] >= most}
        return RdmaPort(
            self.rdma_device,
            1,
            self.address,
            self.link_layer,
            is_beside_gpu=self.beside_gpu,
            up=self.up,
            state="" if self.up else self.state,
            capacity_bytes_per_second=self.gigabits * 1e9 / 8 if self.up else None,
            receive_bytes_total=self.received_bytes,
            errors_total={name: count for name, count in self.errors.items() if name not in saturated},
            saturated_errors=saturated,
        )

    def link(self):
        gpu = self.address if self.kind == "gpu" else ""
        return PcieLink(self.bridges[-1].address, self.address, gpu, self.lanes, 16, self.gigatransfers * 1e9, 32e9)


class SimulatedPath:
    """Each GPU shares a PCIe switch with a rail. A two-port Ethernet card, with one cable, is for storage."""

    def __init__(self, gpus):
        self.gpus = gpus
        self.is_readable = True
        self.parts = {}
        for number, gpu in enumerate(gpus):
            bus = int(gpu.address[5:7], 16)
            root = self._add(f"root{number}", "bridge", bus - 4, "8086:352a", "pcieport", has_link=False)
            switch = self._add(f"switch{number}", "bridge", bus - 3, "1000:c030", "pcieport", bridges=(root,))
            below = {"bridges": (root, switch)}
            self._add(f"gpu{number}", "gpu", bus, "10de:2330", "nvidia", **below)
            self._add(f"rail{number}", "rdma", bus + 1, "15b3:1021", "mlx5_core", rdma_device=f"mlx5_{number}", **below)
        for number in range(2):
            card = {"gigabits": 100, "link_layer": "ethernet", "up": not number, "has_link": not number}
            card |= {
                "rdma_device": f"mlx5_{len(gpus) + number}",
                "bridges": (self.parts["root0"],),
                "beside_gpu": False,
            }
            self._add(f"storage{number}", "rdma", 2, "15b3:101d", "mlx5_core", function=number, **card)
        for number in range(4 if gpus[0].vendor == "nvidia" else 0):
            self._add(f"nvswitch{number}", "nvswitch", 3 + number, "10de:22a3", "nvidia-nvswitch", has_link=False)

    def _add(self, name, kind, bus, model, driver, function=0, **more):
        self.parts[name] = Part(name, kind, f"0000:{bus:02x}:00.{function}", model, driver, **more)
        return self.parts[name]

    def chosen(self, names):
        """`rails` and `switches` stand for all of them."""
        groups = {"rails": "rail", "switches": "switch"}
        found = []
        for name in names if isinstance(names, list) else [names]:
            require_known("part", name, (*self.parts, *groups))
            found += [
                it for it in self.parts.values() if name == it.name or groups.get(name) == it.name.rstrip("0123456789")
            ]
        return found

    def reboot(self):
        for part in self.parts.values():
            part.aer, part.errors = dict.fromkeys(part.aer, 0), dict.fromkeys(part.errors, 0)
            part.received_bytes = 0

    def reading(self, settings):
        if not self.is_readable:
            return DataPath()
        gone = {gpu.address for gpu in self.gpus if not gpu.on_bus}
        parts = [part for part in self.parts.values() if part.on_bus and part.address not in gone]
        return DataPath(
            tuple(part.port() for part in parts if part.has_port and settings.rdma),
            {
                part.address: PciDevice(
                    part.kind,
                    part.model,
                    part.driver,
                    tuple(bridge.address for bridge in part.bridges),
                    dict(part.aer) if settings.pcie else {},
                    part.carries_data,
                    part.missing_module,
                )
                for part in parts
            },
            tuple(part.link() for part in parts if part.has_link and part.carries_data and settings.pcie),
        )
