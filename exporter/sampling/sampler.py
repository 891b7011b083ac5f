"""Decides when the GPUs are read, and through which sources."""

import asyncio
import math
import time

from msgspec.structs import replace

from exporter.config import Config
from exporter.readings.base import Failure, Vendor
from exporter.readings.gpu import Occupancy
from exporter.readings.snapshot import Snapshot
from exporter.sampling.errands import Errands
from exporter.sampling.inventory import Inventory
from exporter.sampling.lane import SourceKind
from exporter.sampling.nursery import SHUTDOWN_GRACE_SECONDS, Nursery
from exporter.sampling.protocol import Call
from exporter.sampling.round import Chain, ErrorCounts, Round
from exporter.sampling.supervisor import Supervisor
from exporter.sampling.surveys.caches import CacheSurvey
from exporter.sampling.surveys.cufft import CufftSurvey
from exporter.sampling.surveys.demo import DemoSurvey
from exporter.sampling.surveys.host import CudaSurvey, HostSurvey
from exporter.sampling.surveys.schedule import Schedule, Survey, Tools
from exporter.sampling.surveys.software import EnvironmentSurvey, HubSurvey, ModelSurvey, StoreSurvey
from exporter.sampling.worker import Outcome
from exporter.sources.process import UsageMeter

NVML = SourceKind("nvml", "exporter.sources.nvidia.source:NvmlSource", "nvidia")
# AMD SMI is not thread-safe before ROCm 7.2.
AMDSMI = SourceKind("amdsmi", "exporter.sources.amd.source:AmdSmiSource", "amd", one_thread=True)
AMD_SYSFS = SourceKind("sysfs", "exporter.sources.amd.source:SysfsSource", "amd")
DEMO = SourceKind("demo", "exporter.sources.demo:DemoSource", None)
AMD_BACKENDS = {"auto": [AMDSMI, AMD_SYSFS], "amdsmi": [AMDSMI], "sysfs": [AMD_SYSFS]}
SURVEYS: list[type[Survey]] = [
    HostSurvey,
    CudaSurvey,
    CacheSurvey,
    CufftSurvey,
    StoreSurvey,
    HubSurvey,
    EnvironmentSurvey,
    ModelSurvey,
]
DEMO_SURVEYS: list[type[Survey]] = [DemoSurvey]


class Sampler:
    def __init__(self, config: Config, *, simulated: bool = False, for_a_person: bool = False) -> None:
        self.reload_error = ""
        self._simulated = simulated
        self._nursery = Nursery()
        self._inventory = Inventory(config, simulated=simulated)
        self._errors = ErrorCounts()
        self._usage = UsageMeter()
        self._latest: tuple[Round, asyncio.Task[Snapshot]] | None = None
        self._config = self._next_config = config
        self._chains = self._make_chains()
        self._errands = Errands()
        self._first: asyncio.Task[Snapshot] | None = None
        self.tools = Tools(self._errands, self._recent_snapshot, self._occupancy, for_a_person)
        self.surveys = Schedule(survey(self.tools) for survey in (DEMO_SURVEYS if simulated else SURVEYS))

    @property
    def config(self) -> Config:
        return self._next_config

    @property
    def seconds_since_reading(self) -> float:
        return time.monotonic() - self._latest[0].started if self._latest else math.inf

    def reconfigure(self, config: Config) -> None:
        """Takes effect with the next reading, so that none is cut short."""
        self._next_config = config

    def vendors_on_bus(self) -> set[Vendor]:
        self._inventory.refresh()
        return {gpu.vendor for gpu in self._inventory.gpus.values()}

    async def first_snapshot(self) -> Snapshot:
        """Gives the vendor libraries longer to start than a reading would."""

        async def warm_up_and_read() -> Snapshot:
            self._inventory.refresh()
            deadline = time.monotonic() + self._config.sampling.startup_deadline
            await asyncio.gather(*(chain[0].shared.open(deadline) for chain in self._chains_in_use()))
            return await self.snapshot()

        self._first = self._first or asyncio.create_task(warm_up_and_read())
        return await asyncio.shield(self._first)

    async def snapshot(self, patience_seconds: float = math.inf) -> Snapshot:
        """Joins the reading that is under way or has just been made, or starts one.

        An impatient caller gets what has come in so far. The reading goes on, so nobody else sees its gaps.
        """
        if not self._latest or (
            self._latest[1].done() and self.seconds_since_reading >= self.config.sampling.share_window
        ):
            self._latest = self._start_round(patience_seconds)
        current, task = self._latest
        if not task.done():
            await asyncio.wait([task], timeout=None if math.isinf(patience_seconds) else patience_seconds)
        return task.result() if task.done() else replace(self._complete(current.snapshot()), partial=True)

    async def close(self, grace_seconds: float = SHUTDOWN_GRACE_SECONDS) -> None:
        for task in filter(None, (self._first, self._latest and self._latest[1])):
            task.cancel()
        self.surveys.stop()
        await asyncio.gather(self._nursery.close(), self._errands.nursery.close(grace_seconds))

    async def _recent_snapshot(self) -> Snapshot:
        """For the surveys, which want to know what GPUs there are and have no need of a new reading."""
        first = await self.first_snapshot()
        return await asyncio.shield(self._latest[1]) if self._latest else first

    async def _occupancy(self, address: str) -> Outcome[Occupancy]:
        for source, *_ in self._chains:
            if source.kind is NVML and source.shared.driver:
                deadline = time.monotonic() + self._config.sampling.deadline
                return await source.shared.ask(Call("occupancy", address), Occupancy, deadline)
        return Outcome(failure=Failure("no_driver"))

    def _start_round(self, patience_seconds: float) -> tuple[Round, asyncio.Task[Snapshot]]:
        self._adopt_config()
        newly_bound = self._inventory.refresh()
        for chain in self._chains:
            for source in chain:
                if source.kind.vendor in newly_bound:
                    # A library's list of GPUs is fixed when it starts.
                    source.renew()
                source.tidy()
        current = Round(self._inventory, self._errors, self._config.sampling.deadline, patience_seconds)

        async def run() -> Snapshot:
            await current.run(self._chains_in_use())
            return self._complete(current.snapshot())

        return current, asyncio.create_task(run())

    def _adopt_config(self) -> None:
        old, self._config = self._config, self._next_config
        if (old.sampling, old.amd, old.nvidia) != (self._config.sampling, self._config.amd, self._config.nvidia):
            for chain in self._chains:
                for source in chain:
                    source.stop()
            self._chains = self._make_chains()
            self._inventory.configure(self._config)

    def _make_chains(self) -> list[Chain]:
        amd, nvidia = self._config.amd, self._config.nvidia
        choices = (
            [(True, [DEMO])]
            if self._simulated
            else [(amd.enabled, AMD_BACKENDS[amd.backend]), (nvidia.enabled, [NVML])]
        )
        return [[Supervisor(kind, self._config, self._nursery) for kind in kinds] for on, kinds in choices if on]

    def _chains_in_use(self) -> list[Chain]:
        """NVML can have GPUs that no bus shows, as under WSL. AMD's sources are built on the bus."""
        return [chain for chain in self._chains if chain[0].kind.vendor != "amd" or self._inventory.addresses("amd")]

    def with_surveys(self, snapshot: Snapshot) -> Snapshot:
        surveys, statuses = self.surveys.current()
        others = (status for status in snapshot.sources if not status.is_survey)
        return replace(snapshot, for_a_person=self.tools.for_a_person, surveys=surveys, sources=(*others, *statuses))

    def _complete(self, snapshot: Snapshot) -> Snapshot:
        usage = self._usage.measure([*self._nursery.pids, *self._errands.nursery.pids])
        return replace(
            self.with_surveys(snapshot), usage=usage, simulated=self._simulated, reload_error=self.reload_error
        )
