"""The GPUs that should be there: those on the bus, those that a library lists, and those seen since the start."""

from dataclasses import dataclass, field

from exporter.config import Config
from exporter.readings.base import Failure, Vendor
from exporter.readings.gpu import Gpu, GpuProcess, Identity, Partition
from exporter.readings.health import RememberedGpu
from exporter.readings.snapshot import BusDevice, GpuStatus
from exporter.sampling.continuity import Continuity
from exporter.sources.base import SourceError
from exporter.sources.pci import PciBus


@dataclass
class KnownGpu:
    vendor: Vendor
    identity: Identity = field(default_factory=Identity)
    processes: tuple[GpuProcess, ...] = ()
    partitions: tuple[Partition, ...] | None = None
    continuity: Continuity = field(default_factory=Continuity)

    def learn(self, gpu: Gpu) -> None:
        """Keeps what a passing error left blank, so that a GPU's labels hold still."""
        self.processes = gpu.processes
        if "identity" not in gpu.gaps or not self.identity.uuid:
            self.identity = gpu.identity
        if gpu.partitions or not (gpu.suspended or "partitions" in gpu.gaps):
            self.partitions = gpu.partitions

    def status(
        self, address: str, source: str = "", reading: Gpu | None = None, failure: Failure | None = None
    ) -> GpuStatus:
        return GpuStatus(address, self.vendor, self.identity, source, reading, failure, self.processes, self.partitions)


class Inventory:
    def __init__(self, config: Config, *, simulated: bool) -> None:
        self.gpus: dict[str, KnownGpu] = {}
        self.bus: dict[str, BusDevice] | None = None
        self.bus_failure: Failure | None = None
        self._seen: dict[str, Vendor] = {}
        self._simulated = simulated
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._config = config
        self._pci = PciBus(config.sampling.sysfs)

    def recall(self, remembered: dict[str, RememberedGpu], *, has_rebooted: bool) -> None:
        self.refresh()
        # Addresses can shift with a reboot, as when a virtual machine moves. With none lacking, none is missing.
        if has_rebooted and len(self.gpus) >= len(remembered):
            remembered = {address: gpu for address, gpu in remembered.items() if address in self.gpus}
        self.add({address: gpu.vendor for address, gpu in remembered.items()})
        for address in remembered.keys() & self.gpus.keys():
            self.gpus[address].identity = remembered[address].identity

    def forget(self, address: str) -> bool:
        """Only a GPU that is not on the bus can be forgotten."""
        self.refresh()
        if address not in self.gpus or address in (self.bus or {}):
            return False
        del self.gpus[address], self._seen[address]
        return True

    def refresh(self) -> set[Vendor]:
        """Scans the bus. Returns the vendors with a GPU that has newly come or found its driver."""
        before = self.bus
        try:
            self.bus, self.bus_failure = None if self._simulated else self._pci.scan(), None
        except SourceError as error:
            self.bus, self.bus_failure = None, error.failure
        bus = self.bus or {}
        self.gpus = {address: gpu for address, gpu in self.gpus.items() if self._is_wanted(address, gpu.vendor)}
        self.add(self._seen | {address: device.vendor for address, device in bus.items()})
        changed = () if before is None else (bus[address] for address in bus if before.get(address) != bus[address])
        return {device.vendor for device in changed if device.kernel_driver and not device.passed_through}

    def add(self, vendors: dict[str, Vendor]) -> list[str]:
        """Returns the addresses that are new."""
        self._seen |= vendors
        new = [
            address for address in vendors if address not in self.gpus and self._is_wanted(address, vendors[address])
        ]
        self.gpus |= {address: KnownGpu(vendors[address]) for address in new}
        return new

    def count_seen(self, vendor: Vendor | None) -> int:
        """Ignored GPUs too, since a library counts them."""
        return sum(vendor in (None, seen) for seen in self._seen.values())

    def addresses(self, vendor: Vendor | None) -> list[str]:
        return sorted(address for address, gpu in self.gpus.items() if vendor in (None, gpu.vendor))

    def _is_wanted(self, address: str, vendor: Vendor) -> bool:
        device = (self.bus or {}).get(address)
        enabled = self._config.amd.enabled if vendor == "amd" else self._config.nvidia.enabled
        return enabled and address not in self._config.sampling.ignore_gpus and not (device and device.passed_through)
