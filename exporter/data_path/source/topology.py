"""Finds what is on the data path, and how it is connected.

This runs in the serving process, so that a port is still listed while its card hangs. It reads only folders, links,
ids and `node_desc`, which the kernel answers from memory without touching the device.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from exporter.base.records import Failure, SourceError
from exporter.base.sysfs import link_name, names_in, optional_text, read_int
from exporter.config import Config
from exporter.core.snapshot import BusDevice
from exporter.data_path.readings import DeviceKind, PciDevice
from exporter.data_path.source.requests import ErrorsRequest, LinkEnds, LinksRequest, PeersRequest, PortRequest

KEEP_SECONDS = 60
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
NETWORK_BASE_CLASS = 0x02
ETHERNET_CLASS = 0x0200
INFINIBAND_CLASSES = (0x0207, 0x0C06)
NVSWITCH_CLASS = 0x0680
NVIDIA, AMD_VENDORS = "10de", ("1002", "1022")
CONNECTX_7 = "15b3:1021"
# The bridges of QEMU, VMware, Hyper-V, EC2 and Google Cloud, and the Intel root port and TI switch that QEMU imitates.
EMULATED_BRIDGES = ("1b36:", "15ad:", "1414:", "1d0f:", "1ae0:", "8086:3420", "104c:8232", "104c:8233")
# Older kernels put rxe and siw under the Ethernet card that they borrow.
SOFTWARE_DEVICES = ("rxe", "Software iWARP stack")
HYPER_V_BUS = re.compile("/(VMBUS|MSFT1000):")
RDMA_MODULES = {"mlx5_core": "mlx5_ib", "mlx4_core": "mlx4_ib", "bnxt_en": "bnxt_re", "ionic": "ionic_rdma"}
CPUINFO_BYTES = 8192
NO_AER = {"errors": Failure("unsupported")}


class Topology(NamedTuple):
    """The devices on the data path and the requests that read their values. A request is None if it is not needed."""

    devices: dict[str, PciDevice] | None = None
    ports: tuple[PortRequest, ...] = ()
    errors: ErrorsRequest | None = None
    links: LinksRequest | None = None
    peers: PeersRequest | None = None
    hides_links: bool = False

    @property
    def needs_worker(self) -> bool:
        return any((self.ports, self.errors, self.links, self.peers))


class TopologyCache:
    """Scans again once a minute, and whenever a device or its driver has come or gone."""

    def __init__(self) -> None:
        self._topology = Topology()
        self._inputs: object = None
        self._drivers: dict[str, str] = {}
        self._expires_at = 0.0
        self._scans = 0

    def current(
        self, config: Config, bus: Mapping[str, BusDevice], our_gpus: Collection[str], now_seconds: float
    ) -> Topology:
        """Returns the topology. `bus` has every GPU, and `our_gpus` those that are not ignored or passed through."""
        sysfs, parts = config.sampling.sysfs, config.data_path
        folder = f"{sysfs}/bus/pci/devices"
        if not (parts.rdma or parts.pcie or parts.nvswitch):
            return Topology()
        try:
            functions = os.listdir(folder)  # noqa: PTH208
        except OSError:
            return Topology()
        rdma_devices = _rdma_devices(sysfs) if parts.rdma else {}
        inputs = (sysfs, config.sampling.procfs, parts, functions, rdma_devices, dict(bus), set(our_gpus))
        has_same_drivers = all(link_name(f"{folder}/{it}/driver") == driver for it, driver in self._drivers.items())
        if inputs != self._inputs or not has_same_drivers or now_seconds >= self._expires_at:
            self._scans += 1
            scan = Scan(config, bus, our_gpus, self._scans)
            self._topology = scan.run(functions, rdma_devices)
            self._inputs = inputs
            self._expires_at = now_seconds + KEEP_SECONDS if scan.is_complete else now_seconds
            devices = (self._topology.devices or {}).items()
            self._drivers = {address: it.kernel_driver for address, it in devices if it.kind in ("rdma", "nvswitch")}
        return self._topology


class Scan:
    """One scan of the PCI bus and the RDMA devices. If it is incomplete, the next reading scans again."""

    def __init__(self, config: Config, bus: Mapping[str, BusDevice], our_gpus: Collection[str], number: int) -> None:
        self.is_complete = True
        self._config = config
        self._bus = bus
        self._gpus = sorted(address for address in our_gpus if address in bus)
        self._number = number
        self._folder = f"{config.sampling.sysfs}/bus/pci/devices"
        self._rdma_folder = f"{config.sampling.sysfs}/class/infiniband"
        self._models: dict[str, str] = {}
        self._paths: dict[str, tuple[str, ...]] = {}

    def run(self, functions: Collection[str], rdma_devices: Collection[str]) -> Topology:
        parts = self._config.data_path
        classes = self._physical_functions(functions)
        for address in (*self._switch_managers(classes), *self._azure_ethernet(classes)):
            del classes[address]
        rdma_names = self._rdma_names(rdma_devices, classes)
        kinds: dict[str, DeviceKind] = {}
        for address, pci_class in classes.items():
            is_network = pci_class >> 8 == NETWORK_BASE_CLASS or pci_class in INFINIBAND_CLASSES
            # A function whose class cannot be read may be a rail, which must not seem to have left the bus.
            if parts.rdma and (is_network or address in rdma_names or pci_class < 0):
                kinds[address] = "rdma"
            elif parts.nvswitch and pci_class == NVSWITCH_CLASS and self._model(address).startswith(NVIDIA):
                kinds[address] = "nvswitch"
        ports = tuple(port for address, name in sorted(rdma_names.items()) for port in self._ports(address, name))
        if parts.pcie:
            kinds |= dict.fromkeys(self._gpus, "gpu")
        in_use = [address for address, kind in kinds.items() if kind != "rdma" or address in rdma_names]
        if not parts.pcie:
            devices = {address: self._device(address, kinds[address], address in in_use) for address in sorted(kinds)}
            return Topology(devices, ports)
        kinds |= {bridge: "bridge" for address in kinds for bridge in self._bridges(address)}
        carriers = {step for address in in_use for step in (*self._bridges(address), address)}
        devices = {address: self._device(address, kinds[address], address in carriers) for address in sorted(kinds)}
        with_aer = tuple(address for address, device in devices.items() if not device.gaps)
        errors = ErrorsRequest(self._folder, with_aer) if carriers.intersection(with_aer) else None
        if _runs_under_hypervisor(self._config.sampling.procfs):
            return Topology(devices, ports, errors, hides_links=bool(self._gpus))
        real = [address for address in sorted(in_use) if not any(map(self._is_emulated, self._bridges(address)))]
        links = self._links(real)
        hides_links = not {link.gpu for link in (links.links if links else ())}.issuperset(self._gpus)
        return Topology(devices, ports, errors, links, self._peers(real, rdma_names), hides_links)

    def _physical_functions(self, functions: Collection[str]) -> dict[str, int]:
        """Returns the PCI class of each function but GPUs and a host's virtual functions, or -1 if it is unreadable."""
        classes = {}
        for address in functions:
            if address not in self._bus and not link_name(f"{self._folder}/{address}/physfn"):
                try:
                    classes[address] = read_int(f"{self._folder}/{address}/class") >> 8
                except SourceError:
                    classes[address], self.is_complete = -1, False
        return classes

    def _switch_managers(self, classes: Mapping[str, int]) -> list[str]:
        """Returns the functions that manage a B200's or B300's NVSwitches: four of a ConnectX-7 in one slot."""
        cards = [card for card in classes if classes[card] in INFINIBAND_CLASSES and self._model(card) == CONNECTX_7]
        functions_in_slot = Counter(address.rpartition(".")[0] for address in cards)
        return [address for address in cards if functions_in_slot[address.rpartition(".")[0]] == 4]

    def _azure_ethernet(self, classes: Mapping[str, int]) -> list[str]:
        """Returns Azure's accelerated Ethernet functions, which disappear whenever Azure services the host."""
        ethernet = (address for address, pci_class in classes.items() if pci_class == ETHERNET_CLASS)
        return [address for address in ethernet if HYPER_V_BUS.search(os.path.realpath(f"{self._folder}/{address}"))]

    def _rdma_names(self, names: Collection[str], functions: Collection[str]) -> dict[str, str]:
        """Returns the RDMA device of each PCI function that has one, without subfunctions and software devices."""
        found: dict[str, list[str]] = {}
        for name in names:
            folder = f"{self._rdma_folder}/{name}"
            address = link_name(f"{folder}/device")
            if address in functions and optional_text(f"{folder}/node_desc") not in SOFTWARE_DEVICES:
                found.setdefault(address, []).append(name)

        def own_device_first(name: str) -> tuple[int, int, str]:
            """Sorts a card's own device before its management device (more ports) and representors (later names)."""
            return len(names_in(f"{self._rdma_folder}/{name}/ports")), len(name), name

        return {address: min(names, key=own_device_first) for address, names in found.items()}

    def _ports(self, address: str, name: str) -> Iterator[PortRequest]:
        folder = f"{self._rdma_folder}/{name}"
        numbers = sorted(int(number) for number in names_in(f"{folder}/ports") if number.isdecimal())
        # The kernel lists a new device a moment before its ports.
        if not numbers:
            self.is_complete = False
        # In switchdev mode the first port is the wire's, and the rest stand for virtual functions.
        if len(numbers) > 2 and link_name(f"{self._folder}/{address}/driver") == "mlx5_core":
            numbers = numbers[:1]
        nearest = self._nearest_gpus(address)
        gpu = nearest[0] if len(nearest) == 1 and nearest[0] in self._gpus else ""
        for number in numbers:
            yield PortRequest(address, number, name, folder, gpu, len(nearest) in (1, 2), self._number)

    def _nearest_gpus(self, address: str) -> list[str]:
        """Returns the GPUs that share the deepest PCIe bridge with this device. It is empty if none shares one."""
        gpus = [gpu for gpu, device in self._bus.items() if not device.is_virtual_function]
        depths = {gpu: self._shared_bridges(address, gpu) for gpu in gpus}
        deepest = max(depths.values(), default=0)
        return [gpu for gpu in gpus if deepest and depths[gpu] == deepest]

    def _device(self, address: str, kind: DeviceKind, carries_data: bool) -> PciDevice:
        folder = f"{self._folder}/{address}"
        lacks_aer = self._config.data_path.pcie and not any(name.startswith("aer_dev_") for name in names_in(folder))
        driver = link_name(f"{folder}/driver")
        return PciDevice(
            kind,
            self._model(address),
            driver,
            self._bridges(address),
            carries_data=carries_data,
            missing_module="" if carries_data else self._missing_module(driver),
            gaps=NO_AER if lacks_aer else {},
        )

    def _missing_module(self, driver: str) -> str:
        modules, needed = Path(self._config.sampling.sysfs, "module"), RDMA_MODULES.get(driver, "")
        return needed if needed and (modules / driver).exists() and not (modules / needed).exists() else ""

    def _links(self, addresses: list[str]) -> LinksRequest | None:
        """Finds the PCIe links above these devices.

        From the root port down, every second step is a link. The steps between are inside a switch.
        """
        by_upper_end: dict[str, LinkEnds] = {}
        # GPUs come first, so that a link which a GPU shares with another function is known as the GPU's.
        for address in sorted(addresses, key=lambda address: address not in self._gpus):
            steps = (*self._bridges(address), address)
            if len(steps) % 2:
                continue
            if self._has_own_switch(address):
                steps = steps[:-2]
            for upper, lower in zip(steps[::2], steps[1::2], strict=True):
                gpu = address if address in self._gpus and lower == steps[-1] else ""
                by_upper_end.setdefault(upper, LinkEnds(upper, lower, gpu))
        links = tuple(sorted(by_upper_end.values()))
        return LinksRequest(self._folder, links, self._number) if links else None

    def _has_own_switch(self, address: str) -> bool:
        """Returns True for an AMD GPU with a built-in PCIe switch, whose inner link always shows full width."""
        bridges = self._bridges(address)
        is_amd_gpu = address in self._bus and self._bus[address].vendor == "amd"
        return (
            is_amd_gpu
            and len(bridges) >= 3
            and all(self._model(bridge).startswith(AMD_VENDORS) for bridge in bridges[-2:])
        )

    def _peers(self, addresses: list[str], cards: Collection[str]) -> PeersRequest | None:
        gpus = [address for address in addresses if address in self._gpus]
        peers = [address for address in addresses if address in self._gpus or address in cards]
        switch_ports: set[str] = set()
        for gpu in gpus:
            for peer in peers:
                # Two devices meet in a switch if the last bridge that they share is its upstream port.
                if (shared := self._shared_bridges(gpu, peer)) and shared % 2 == 0:
                    switch_ports.update(self._bridges(gpu)[shared::2], self._bridges(peer)[shared::2])
        nvidia = [gpu for gpu in gpus if self._bus[gpu].vendor == "nvidia"]
        # CUDA's limit on peer-to-peer copies is one of x86. Grace needs its IOMMU to translate.
        has_limit = len(nvidia) > 1 and os.uname().machine == "x86_64"
        behind_iommu = tuple(gpu for gpu in nvidia if has_limit and link_name(f"{self._folder}/{gpu}/iommu_group"))
        if not (behind_iommu or switch_ports):
            return None
        return PeersRequest(self._folder, behind_iommu, tuple(sorted(switch_ports)))

    def _is_emulated(self, bridge: str) -> bool:
        return self._model(bridge).startswith(EMULATED_BRIDGES)

    def _shared_bridges(self, one: str, other: str) -> int:
        return len(set(self._bridges(one)) & set(self._bridges(other)))

    def _bridges(self, address: str) -> tuple[str, ...]:
        """Lists the bridges above a device in its own PCI domain. What is above a VMD domain's root is no bridge."""
        if address not in self._paths:
            above: list[str] = []
            with suppress(OSError):
                above = os.readlink(f"{self._folder}/{address}").split("/")[:-1]  # noqa: PTH115
            self._paths[address] = tuple(takewhile(PCI_ADDRESS.fullmatch, reversed(above)))[::-1]
        return self._paths[address]

    def _model(self, address: str) -> str:
        if address not in self._models:
            folder = f"{self._folder}/{address}"
            try:
                self._models[address] = f"{read_int(f'{folder}/vendor'):04x}:{read_int(f'{folder}/device'):04x}"
            except SourceError:
                self._models[address], self.is_complete = "", False
        return self._models[address]


def _rdma_devices(sysfs: str) -> dict[str, int]:
    """Lists RDMA devices with their inode numbers.

    A new number shows that a name has passed to another device, as after a reload of the driver.
    """
    try:
        with os.scandir(f"{sysfs}/class/infiniband") as entries:
            return {entry.name: entry.inode() for entry in entries}
    except OSError:
        return {}


def _runs_under_hypervisor(procfs: str) -> bool:
    with suppress(OSError), Path(procfs, "cpuinfo").open("rb") as file:
        return b"hypervisor" in file.read(CPUINFO_BYTES).split()
    return False
