"""The GPUs that should be there: those on the bus, those that a library lists, and those seen since the start."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from exporter.base.records import Failure
from exporter.config import Config
from exporter.core.gpu import Gpu, GpuProcess, Identity, Partition, Vendor
from exporter.core.snapshot import BusDevice, GpuStatus
from exporter.gpus.counter_filter import CounterFilter
from exporter.gpus.stale_table import StaleTableDetector
from exporter.gpus.vendors import VENDORS


@dataclass
class KnownGpu:
    """What is kept of a GPU from one reading to the next."""

    vendor: Vendor
    identity: Identity = field(default_factory=Identity)
    processes: tuple[GpuProcess, ...] = ()
    partitions: tuple[Partition, ...] | None = None
    counters: CounterFilter = field(default_factory=CounterFilter)
    stale_table: StaleTableDetector = field(default_factory=StaleTableDetector)

    def record(self, address: str, source: str, gpu: Gpu, boot_seconds: float) -> GpuStatus:
        """Remembers a new reading and returns the GPU's status, with suspect counters and stale tables filtered out."""
        gpu = self._with_last_domain(gpu)
        self._learn(gpu)
        if failure := self.stale_table.failure_of(gpu, boot_seconds):
            return self.record_failure(address, failure)
        return self.status(address, source, self.counters.apply(gpu, boot_seconds))

    def record_failure(self, address: str, failure: Failure) -> GpuStatus:
        self.counters.record_failure(failure)
        return self.status(address, failure=failure)

    def _with_last_domain(self, gpu: Gpu) -> Gpu:
        """Returns the reading with the card's last NVLink domain, if it names none while its fabric is not working."""
        last = self.identity
        if not last.nvlink_domain or gpu.identity.nvlink_domain or gpu.identity.uuid not in ("", last.uuid):
            return gpu
        if gpu.fabric_state == "completed" and gpu.fabric_health in ("healthy", None):
            return gpu
        return replace(gpu, identity=replace(gpu.identity, nvlink_domain=last.nvlink_domain))

    def _learn(self, gpu: Gpu) -> None:
        """Remembers the identity, processes and partitions.

        Labels that a passing error left blank keep their values.
        """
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
    """The GPUs that the node should have. It does no I/O: each scan of the PCI bus is handed in."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.gpus: dict[str, KnownGpu] = {}
        self.bus: dict[str, BusDevice] | None = None
        self._seen: dict[str, Vendor] = {}

    def recall(self, remembered: Mapping[str, tuple[Vendor, Identity]], *, has_rebooted: bool) -> None:
        """Adds the GPUs that an earlier run of the exporter saw. Call `record_bus` first."""
        remembered = {address: gpu for address, gpu in remembered.items() if not self._is_for_a_guest(address, gpu[1])}
        # Addresses can change at a reboot, as when a virtual machine moves. If the count has not fallen, no GPU is
        # missing.
        if has_rebooted and len(self.gpus) >= len(remembered):
            remembered = {address: gpu for address, gpu in remembered.items() if address in self.gpus}
        self.add({address: vendor for address, (vendor, _) in remembered.items()})
        for address in remembered.keys() & self.gpus.keys():
            _, self.gpus[address].identity = remembered[address]

    def forget(self, address: str) -> bool:
        """Forgets a GPU and returns True, unless it is unknown or still on the bus."""
        if address not in self.gpus or address in (self.bus or {}):
            return False
        del self.gpus[address], self._seen[address]
        return True

    def record_bus(self, scan: dict[str, BusDevice] | None) -> set[Vendor]:
        """Records a scan of the PCI bus, and returns the vendors that have a GPU which is newly bound to a driver."""
        before, self.bus = self.bus, scan
        bus = scan or {}
        self.gpus = {address: gpu for address, gpu in self.gpus.items() if self._is_wanted(address, gpu.vendor)}
        # A GPU that is reserved for a virtual machine is forgotten, so that it never counts as missing.
        seen = self._seen | {address: device.vendor for address, device in bus.items()}
        self._seen = {address: vendor for address, vendor in seen.items() if not self._is_passed_through(address)}
        self.add(self._seen)
        changed = () if before is None else (bus[address] for address in bus if before.get(address) != bus[address])
        return {device.vendor for device in changed if device.kernel_driver and not device.passed_through}

    def add(self, vendors: dict[str, Vendor]) -> list[str]:
        """Adds these GPUs, unless they are ignored, and returns the addresses that are new."""
        self._seen |= vendors
        new = [
            address for address in vendors if address not in self.gpus and self._is_wanted(address, vendors[address])
        ]
        self.gpus |= {address: KnownGpu(vendors[address]) for address in new}
        return new

    def count_seen(self, vendor: Vendor | None) -> int:
        """Returns how many of this vendor's GPUs have been seen.

        Ignored GPUs count, since a library counts them too.
        """
        return sum(vendor in (None, seen) for seen in self._seen.values())

    def addresses(self, vendor: Vendor | None) -> list[str]:
        return sorted(address for address, gpu in self.gpus.items() if vendor in (None, gpu.vendor))

    def _is_wanted(self, address: str, vendor: Vendor) -> bool:
        if address in self.config.sampling.ignore_gpus or self._is_passed_through(address):
            return False
        return VENDORS[vendor].is_enabled(self.config)

    def _is_passed_through(self, address: str) -> bool:
        device = (self.bus or {}).get(address)
        return bool(device and device.passed_through)

    def _is_for_a_guest(self, address: str, identity: Identity) -> bool:
        """Returns True if a remembered GPU is reserved for a virtual machine.

        An older state file lists a vGPU host's virtual functions as GPUs, and they may since have been removed. Such a
        function was never read, and has the bus number of its GPU, since a PCIe link has only one device behind it.
        """
        bus = self.bus or {}
        if address in bus:
            return bus[address].passed_through
        return not (identity.uuid or identity.model) and f"{address.rpartition(':')[0]}:00.0" in bus
