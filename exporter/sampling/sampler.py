"""Decides when the GPUs are read, and puts the Snapshot together."""

import asyncio
import math
import os
import time

from msgspec.structs import replace

from exporter.config import Config
from exporter.readings.base import Failure, Vendor
from exporter.readings.health import Finding
from exporter.readings.snapshot import Snapshot
from exporter.sampling.errands import Errands
from exporter.sampling.gpu_sources import GpuSources
from exporter.sampling.inventory import Inventory
from exporter.sampling.monitor import Monitor
from exporter.sampling.nursery import SHUTDOWN_GRACE_SECONDS, Nursery
from exporter.sampling.round import ErrorCounts, Round
from exporter.sampling.surveys.catalogue import DEMO_SURVEYS, SURVEYS, SURVEYS_THAT_HOLD_GPUS
from exporter.sampling.surveys.schedule import Schedule, Tools
from exporter.sampling.waiting import comes_true
from exporter.sources.process import UsageMeter
from exporter.sources.units import text

RELEASE_MARGIN_SECONDS = 5


class Sampler:
    def __init__(
        self, config: Config, *, simulated: bool = False, for_a_person: bool = False, is_daemon: bool = False
    ) -> None:
        self.reload_error = ""
        self.config = self._config_in_use = config
        self._simulated = simulated
        self._nursery = Nursery()
        self._errands = Errands()
        self._errors = ErrorCounts()
        self._usage = UsageMeter()
        self._monitor = Monitor(config, is_daemon=is_daemon, simulated=simulated)
        self._inventory = Inventory(config, simulated=simulated)
        self._inventory.recall(self._monitor.saved.gpus, has_rebooted=self._monitor.has_rebooted)
        self._sources = GpuSources(config, self._nursery, simulated=simulated)
        self._first: asyncio.Task[Snapshot] | None = None
        self._latest: tuple[Round, asyncio.Task[Snapshot]] | None = None
        self._is_outdated = False
        self._background: asyncio.Task[None] | None = None
        self.tools = Tools(self._errands, self._recent_snapshot, lambda gpu: self._sources.occupancy(gpu), for_a_person)
        self.surveys = Schedule(survey(self.tools) for survey in (DEMO_SURVEYS if simulated else SURVEYS))

    @property
    def seconds_since_reading(self) -> float:
        return time.monotonic() - self._latest[0].started if self._latest else math.inf

    def vendors_on_bus(self) -> set[Vendor]:
        return {gpu.vendor for gpu in self._inventory.gpus.values()}

    def start_background_work(self) -> None:
        self._background = asyncio.create_task(self._monitor.events.keep_up())
        self._follow_surveys()

    def reconfigure(self, config: Config) -> None:
        """The sources change with the next reading, so that none is cut short."""
        self.config = config
        self._follow_surveys()

    async def first_snapshot(self) -> Snapshot:
        async def warm_up_and_read() -> Snapshot:
            warming = [] if self._paused_until else [self._sources.warm_up(self._inventory)]
            await asyncio.gather(self._monitor.events.catch_up(), *warming)
            return await self.snapshot()

        self._first = self._first or asyncio.create_task(warm_up_and_read())
        return await asyncio.shield(self._first)

    async def snapshot(self, patience_seconds: float = math.inf) -> Snapshot:
        """Joins the reading that is under way or has just been made, or starts one.

        An impatient caller gets what has come in so far. The reading goes on, so nobody else sees its gaps.
        """
        is_old = self._is_outdated or self.seconds_since_reading >= self.config.sampling.share_window
        if not self._latest or (self._latest[1].done() and is_old):
            self._latest, self._is_outdated = self._start_round(patience_seconds), False
        current, task = self._latest
        if not task.done():
            await asyncio.wait([task], timeout=None if math.isinf(patience_seconds) else patience_seconds)
        return task.result() if task.done() else replace(self._complete(current.snapshot()), partial=True)

    def with_surveys(self, snapshot: Snapshot) -> Snapshot:
        surveys, statuses = self.surveys.current()
        others = (status for status in snapshot.sources if not status.is_survey)
        return replace(snapshot, for_a_person=self.tools.for_a_person, surveys=surveys, sources=(*others, *statuses))

    async def pause(self, seconds: float) -> list[int]:
        """Returns once no worker can hold a GPU, or else with the pids of those that will not die."""
        self._monitor.paused_until_seconds = round(time.time() + seconds, 3)
        self._follow_surveys()
        await self._settle()
        self._replace_sources()
        for gpu in self._inventory.gpus.values():
            gpu.continuity.note_failure(Failure("no_driver"))
        self._monitor.ledger.forget_pending()
        await self._publish()
        await comes_true(lambda: not self._pids_on_gpus, self.config.sampling.kill_after + RELEASE_MARGIN_SECONDS)
        return self._pids_on_gpus

    async def resume(self) -> Snapshot:
        await self._settle()
        self._monitor.paused_until_seconds = 0
        self._inventory.refresh()
        await self._sources.warm_up(self._inventory)
        await self._settle()
        self._is_outdated = True
        self._follow_surveys()
        return await self.snapshot()

    async def acknowledge(self, gpu: str | None, name: str | None) -> list[Finding]:
        await self._settle()
        ended = self._monitor.ledger.acknowledge(gpu, name)
        await self._publish()
        return ended

    async def forget_gpu(self, address: str) -> bool:
        await self._settle()
        if forgotten := self._inventory.forget(address):
            self._monitor.ledger.forget_gpu(address)
            await self._publish()
        return forgotten

    async def close(self, grace_seconds: float = SHUTDOWN_GRACE_SECONDS) -> None:
        for task in filter(None, (self._first, self._latest and self._latest[1], self._background)):
            task.cancel()
        self.surveys.stop()
        self._sources.stop()
        await asyncio.gather(
            self._nursery.close(), self._errands.nursery.close(grace_seconds), self._monitor.publish(always_save=True)
        )

    @property
    def _paused_until(self) -> float:
        return self._monitor.paused_until_seconds if self._monitor.paused_until_seconds > time.time() else 0

    @property
    def _pids_on_gpus(self) -> list[int]:
        return self._nursery.pids + self._errands.pids_in_driver

    def _follow_surveys(self) -> None:
        if self._background:
            self.surveys.follow(self.config, without=SURVEYS_THAT_HOLD_GPUS if self._paused_until else ())

    async def _settle(self) -> None:
        """Waits until no reading is under way."""
        while self._latest and not self._latest[1].done():
            await asyncio.wait([self._latest[1]])

    async def _publish(self) -> None:
        await self._monitor.publish()
        self._is_outdated = True

    async def _recent_snapshot(self) -> Snapshot:
        """For the surveys, which want to know what GPUs there are and have no need of a new reading."""
        first = await self.first_snapshot()
        if self._is_outdated:
            return await self.snapshot()
        return await asyncio.shield(self._latest[1]) if self._latest else first

    def _start_round(self, patience_seconds: float) -> tuple[Round, asyncio.Task[Snapshot]]:
        old, config = self._config_in_use, self.config
        if (old.sampling, old.amd, old.nvidia) != (config.sampling, config.amd, config.nvidia):
            self._replace_sources()
        paused_until = self._paused_until
        if self._monitor.paused_until_seconds and not paused_until:
            self._monitor.paused_until_seconds = 0
            self._follow_surveys()
        self._sources.tidy(self._inventory.refresh())
        current = Round(self._inventory, self._errors, config.sampling.deadline, patience_seconds, paused_until)

        async def run() -> Snapshot:
            await current.run([] if paused_until else self._sources.chains_for(self._inventory))
            snapshot = current.snapshot()
            await self._monitor.follow(snapshot, config)
            return self._complete(snapshot)

        return current, asyncio.create_task(run())

    def _replace_sources(self) -> None:
        self._sources.stop()
        self._config_in_use = self.config
        self._sources = GpuSources(self.config, self._nursery, simulated=self._simulated)
        self._inventory.configure(self.config)

    def _complete(self, snapshot: Snapshot) -> Snapshot:
        return replace(
            self.with_surveys(snapshot),
            health=self._monitor.reported,
            usage=self._usage.measure([*self._nursery.pids, *self._errands.nursery.pids]),
            hostname=text(os.environ.get("NODE_NAME") or os.uname().nodename),
            simulated=self._simulated,
            reload_error=self.reload_error,
        )
