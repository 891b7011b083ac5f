"""Which sources read this node's GPUs."""

import asyncio
import time
from collections.abc import Iterator

from exporter.config import Config
from exporter.readings.base import Failure, Vendor
from exporter.readings.gpu import Occupancy
from exporter.sampling.inventory import Inventory
from exporter.sampling.lane import SourceKind
from exporter.sampling.nursery import Nursery
from exporter.sampling.protocol import Call
from exporter.sampling.round import Chain
from exporter.sampling.supervisor import Supervisor
from exporter.sampling.worker import Outcome

NVML = SourceKind("nvml", "exporter.sources.nvidia.source:NvmlSource", "nvidia")
# AMD SMI is not thread-safe before ROCm 7.2.
AMDSMI = SourceKind("amdsmi", "exporter.sources.amd.source:AmdSmiSource", "amd", one_thread=True)
AMD_SYSFS = SourceKind("sysfs", "exporter.sources.amd.source:SysfsSource", "amd")
DEMO = SourceKind("demo", "exporter.sources.demo:DemoSource", None)
AMD_BACKENDS = {"auto": [AMDSMI, AMD_SYSFS], "amdsmi": [AMDSMI], "sysfs": [AMD_SYSFS]}


class GpuSources:
    def __init__(self, config: Config, nursery: Nursery, *, simulated: bool) -> None:
        self._config = config
        choices = [(config.amd.enabled, AMD_BACKENDS[config.amd.backend]), (config.nvidia.enabled, [NVML])]
        kinds = [[DEMO]] if simulated else [kinds for enabled, kinds in choices if enabled]
        self._chains = [[Supervisor(kind, config, nursery) for kind in chain] for chain in kinds]

    def chains_for(self, inventory: Inventory) -> list[Chain]:
        """NVML can have GPUs that no bus shows, as under WSL. AMD's sources are built on the bus."""
        return [chain for chain in self._chains if chain[0].kind.vendor != "amd" or inventory.addresses("amd")]

    async def warm_up(self, inventory: Inventory) -> None:
        """Gives the vendor libraries longer to start than a reading would."""
        deadline = time.monotonic() + self._config.sampling.startup_deadline
        await asyncio.gather(*(chain[0].shared.open(deadline) for chain in self.chains_for(inventory)))

    def tidy(self, newly_bound: set[Vendor]) -> None:
        for source in self._sources():
            if source.kind.vendor in newly_bound:
                # A library's list of GPUs is fixed when it starts.
                source.renew()
            source.tidy()

    async def occupancy(self, address: str) -> Outcome[Occupancy]:
        for source in self._sources():
            if source.kind is NVML and source.shared.driver:
                deadline = time.monotonic() + self._config.sampling.deadline
                return await source.shared.ask(Call("occupancy", address), Occupancy, deadline)
        return Outcome(failure=Failure("no_driver"))

    def stop(self) -> None:
        """For good: whatever is still under way cannot start another worker."""
        for source in self._sources():
            source.stop()

    def _sources(self) -> Iterator[Supervisor]:
        return (source for chain in self._chains for source in chain)
