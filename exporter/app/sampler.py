"""Decides when the GPUs are read, and puts the Snapshot together."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from exporter.app.demo import DemoSurvey
from exporter.app.features import SURVEYS
from exporter.app.hook_allocations import HookAllocations
from exporter.app.rendering import render_for_evidence
from exporter.app.usage import UsageMeter
from exporter.base.clock import current_moment
from exporter.base.host import node_name
from exporter.base.meminfo import available_memory_bytes
from exporter.base.records import Failure
from exporter.base.waiting import comes_true, wait_for_event
from exporter.config import Config
from exporter.core.gpu import Vendor
from exporter.core.snapshot import Snapshot
from exporter.core.survey import Records, Schedule, SurveyContext
from exporter.data_path.demo import simulated_data_path
from exporter.data_path.reader import DataPathPoll, DataPathReader
from exporter.data_path.readings import DataPath
from exporter.data_path.source.topology import Topology
from exporter.gpus.inventory import Inventory
from exporter.gpus.poll import ErrorCounts, GpuReader, Poll
from exporter.health.service import HealthService, Role
from exporter.health.state import AckedBy, Finding, Health
from exporter.jobs.service import JobService
from exporter.owners.survey import AllocationSurvey
from exporter.workers.one_shot import OneShotWorkers
from exporter.workers.pool import SHUTDOWN_GRACE_SECONDS, WorkerPool

RELEASE_MARGIN_SECONDS = 5
# In a storm of events, this limits how often they are judged and saved.
JUDGING_PAUSE_SECONDS = 0.3
# The idle interval is stretched a little, so that a scraper with the same interval arrives first and the GPUs are not
# read twice.
IDLE_SLACK = 1.05
# A reading waits for a backlog of kernel lines until this share of its deadline has passed.
LOG_SHARE = 0.5


class Sampler:
    """Takes Snapshots of the node. It owns the workers, the surveys and the health tracker.

    Every method runs on one event loop, and none blocks it on a driver. At most one reading is under way, and callers
    share it. A Snapshot is ready within `sampling.deadline`, plus a moment to save the state. A GPU, library or survey
    that fails raises nothing here: it is named in the Snapshot, and is tried again.
    """

    def __init__(
        self, config: Config, *, simulated: bool = False, for_a_person: bool = False, role: Role = "command"
    ) -> None:
        self.reload_error = ""
        self.config = config
        # Set by a daemon that publishes to Kubernetes, to add its status to each Snapshot.
        self.publisher_records: Callable[[], Records] | None = None
        self._simulated = simulated
        self._pool = WorkerPool()
        self._one_shots = OneShotWorkers()
        self._errors = ErrorCounts()
        self._usage = UsageMeter()
        self._has_event = asyncio.Event()
        self._may_be_due = asyncio.Event()
        self.health = HealthService(
            config, role, self._on_event, simulated=simulated, render_metrics=render_for_evidence
        )
        self._tracker = self.health.tracker
        self.jobs = JobService(config, role, simulated=simulated)
        self._inventory = Inventory(config)
        self._reader = GpuReader(config, self._inventory, self._pool, self.health.add_xids, simulated=simulated)
        self._reader.scan_bus()
        remembered = {address: (gpu.vendor, gpu.identity) for address, gpu in self.health.saved.gpus.items()}
        self._inventory.recall(remembered, has_rebooted=self._tracker.has_rebooted)
        self._data_path = DataPathReader(config)
        self._data_path_poll = DataPathPoll(Topology(), {}, 0)
        self._started = time.monotonic()
        self._first: asyncio.Task[Snapshot] | None = None
        self._latest: tuple[Poll, asyncio.Task[Snapshot]] | None = None
        self._is_outdated = False
        self._newest: Snapshot | None = None
        self._on_snapshot: Callable[[Snapshot], None] = lambda _: None
        self._background: list[asyncio.Task[None]] = []
        self.hook_allocations = HookAllocations(config, role, simulated=simulated)
        self.context = SurveyContext(
            self._one_shots,
            self._recent_snapshot,
            lambda gpu: self._reader.occupancy(gpu),
            for_a_person,
            self.hook_allocations.job_ids,
            lambda name: self.surveys.take_now(name),
        )
        self.surveys = Schedule(survey(self.context) for survey in ((DemoSurvey,) if simulated else SURVEYS))

    @property
    def seconds_since_reading(self) -> float:
        return time.monotonic() - self._latest[0].started if self._latest else math.inf

    @property
    def gpus_read_before(self) -> set[str]:
        return {address for address, gpu in self._tracker.state.gpus.items() if gpu.identity.model}

    def vendors_on_bus(self) -> set[Vendor]:
        return {gpu.vendor for gpu in self._inventory.gpus.values()}

    async def keep_reading(self, on_snapshot: Callable[[Snapshot], None]) -> None:
        """Runs the surveys, judges fault events as they come, and reads the GPUs if nobody else has for a while.

        `on_snapshot` gets every finished reading, whoever asked for it, and the last one again when events have changed
        the verdict.
        """
        first = await self.first_snapshot()
        loops = (self.health.follow_kernel_log(), self._judge_events(), self._read_when_due())
        self._background = [asyncio.create_task(loop) for loop in loops]
        self._follow_surveys()
        self._watch_xids()
        self._on_snapshot = on_snapshot
        on_snapshot(self._newest or first)
        await asyncio.gather(*self._background)

    def reconfigure(self, config: Config) -> None:
        """Applies a new config. The GPU sources change at the next reading, so that no reading is interrupted."""
        self.config = config
        self._tracker.reconfigure(config)
        self._may_be_due.set()
        self._follow_surveys()

    async def first_snapshot(self) -> Snapshot:
        """Returns the first reading, which also starts the libraries and reads the kernel log's backlog."""

        async def warm_up_and_read() -> Snapshot:
            warming = [] if self.paused_until else [self._reader.warm_up()]
            path = self._start_data_path_poll(self.config.sampling.startup_deadline)
            backlog = self.health.catch_up(time.monotonic() + self.config.sampling.startup_deadline)
            await asyncio.gather(backlog, self._data_path.warm_up(path), *warming)
            return await self.snapshot()

        self._first = self._first or asyncio.create_task(warm_up_and_read())
        return await asyncio.shield(self._first)

    async def snapshot(self, patience_seconds: float = math.inf) -> Snapshot:
        """Returns a current Snapshot. It shares a reading that is under way or very recent, or else starts one.

        After `patience_seconds` it returns a partial Snapshot of the values that have arrived. The reading continues,
        so other callers still get all of it.
        """
        is_old = self._is_outdated or self.seconds_since_reading >= self.config.sampling.share_window
        is_shared = True
        if not self._latest or (self._latest[1].done() and is_old):
            self._latest, self._is_outdated, is_shared = self._start_poll(patience_seconds), False, False
        current, task = self._latest
        if not task.done():
            await asyncio.wait([task], timeout=None if math.isinf(patience_seconds) else patience_seconds)
        if not task.done():
            return replace(self._complete(self._so_far(current)), partial=True)
        finished = task.result()
        if is_shared:
            # The shared reading may be older than a kernel log line that this caller's verdict must include.
            await self.health.publish_latest_lines()
            if self._newest and self._newest.find(Health) is not self.health.reported:
                self._announce(self.with_surveys(self._newest))
        await self.jobs.wait_until_saved()
        return self._newest or finished

    async def fresh_snapshot(self) -> Snapshot:
        """Returns a new reading, in which the driver is asked again even for the values that are usually cached."""
        await self._settle()
        self._reader.forget_answers()
        self._is_outdated = True
        return await self.snapshot()

    async def read_now(self) -> None:
        """Waits for the reading that is under way, or else for a new one, however recent the last is."""
        await self.first_snapshot()
        if self._latest and self._latest[1].done():
            self._is_outdated = True
        await self.snapshot()

    def with_surveys(self, snapshot: Snapshot) -> Snapshot:
        """Returns the Snapshot with the latest records of health, jobs, allocations and the surveys."""
        records, statuses = self.surveys.current()
        records = self.hook_allocations.added_to(records)
        if self.publisher_records:
            records += self.publisher_records()
        return replace(
            snapshot,
            for_a_person=self.context.for_a_person,
            records=(self.health.reported, snapshot.find(DataPath) or DataPath(), self.jobs.served, *records),
            sources=(*(status for status in snapshot.sources if not status.is_survey), *statuses),
        )

    async def refresh_allocations(self) -> None:
        """Asks who holds each GPU now, and announces the last reading again with the answer."""
        await self.surveys.take_now(AllocationSurvey.name)
        self.announce_again()

    def announce_again(self) -> None:
        """Announces the last reading again, with what is known now of its owners."""
        if self._newest:
            self._announce(self.with_surveys(self._newest))

    async def pause(self, seconds: float) -> list[int]:
        """Stops every worker that uses a GPU, for this many seconds. Returns the pids of any that did not exit."""
        await self._settle()
        # What has been queued or logged so far is from before the pause, and so from before any reset in it.
        await self._reader.collect_xids()
        self.health.apply_events()
        self._tracker.pause(seconds, current_moment())
        self._follow_surveys()
        await self._settle()
        self._replace_reader()
        for gpu in self._inventory.gpus.values():
            gpu.counters.record_failure(Failure("no_driver"))
        await self._publish()
        await comes_true(lambda: not self._pids_on_gpus, self.config.sampling.kill_after + RELEASE_MARGIN_SECONDS)
        return self._pids_on_gpus

    async def resume(self) -> Snapshot:
        """Ends a pause, starts the libraries again, and returns a new reading."""
        await self._settle()
        self.health.apply_events()
        self._tracker.resume(current_moment())
        self._reader.scan_bus()
        await self._reader.warm_up()
        await self._settle()
        self._is_outdated = True
        self._follow_surveys()
        return await self.snapshot()

    async def record_reset(self, addresses: Iterable[str], began_at_boot_seconds: float) -> None:
        """Records that these GPUs were reset, which clears the faults that were last seen before the reset began."""
        await self._settle()
        self.health.apply_events()
        self._tracker.record_reset(addresses, began_at_boot_seconds, current_moment())
        await self._publish()

    async def acknowledge(self, gpu: str | None, name: str | None, acked_by: AckedBy) -> list[Finding]:
        """Clears the open findings that match, and returns them. None matches any GPU, or any name."""
        await self._settle()
        self.health.apply_events()
        ended = self._tracker.acknowledge(gpu, name, acked_by, current_moment())
        await self._publish()
        return ended

    async def forget_gpu(self, address: str, acked_by: AckedBy) -> bool:
        """Stops expecting a GPU that was removed on purpose. Returns False if it is unknown or still on the bus."""
        await self._settle()
        self._reader.scan_bus()
        if forgotten := self._inventory.forget(address):
            self._tracker.forget_gpu(address, acked_by, current_moment())
            await self._publish()
        return forgotten

    async def forget_device(self, address: str, acked_by: AckedBy) -> bool:
        await self._settle()
        if forgotten := self._tracker.forget_device(address, acked_by, current_moment()):
            await self._publish()
        return forgotten

    async def close(self, grace_seconds: float = SHUTDOWN_GRACE_SECONDS) -> None:
        for task in filter(None, (self._first, self._latest and self._latest[1], *self._background)):
            task.cancel()
        self.surveys.stop()
        self._reader.stop()
        await asyncio.gather(self._pool.close(), self._one_shots.pool.close(grace_seconds), self._data_path.close())
        await asyncio.gather(self.health.close(), self.jobs.close())
        await self.hook_allocations.close()

    @property
    def paused_until(self) -> float:
        return self._tracker.paused_until(current_moment())

    @property
    def _pids_on_gpus(self) -> list[int]:
        return self._pool.pids + self._one_shots.pids_in_driver

    def _follow_surveys(self) -> None:
        if self._background:
            self.surveys.follow(self.config, paused=bool(self.paused_until))

    async def _read_when_due(self) -> None:
        while True:
            await self._settle()
            self._may_be_due.clear()
            if (due_in := self._seconds_until_due()) > 0:
                await wait_for_event(self._may_be_due, due_in)
            else:
                self._latest, self._is_outdated = self._start_poll(math.inf), False
                await asyncio.shield(self._latest[1])

    def _seconds_until_due(self) -> float:
        """Returns how soon the GPUs must be read: after an idle interval, or sooner to confirm a pending fault."""
        if self._is_outdated and self.publisher_records:
            return 0  # The node's conditions must follow an `ack` or a pause, and no scrape may come to show it.
        seconds = self.config.sampling.idle_interval * IDLE_SLACK - self.seconds_since_reading
        if (confirm_at := self._tracker.debouncer.next_reading_at(self.config)) is not None:
            return min(seconds, confirm_at - current_moment().boot_seconds)
        return seconds

    async def _judge_events(self) -> None:
        """Applies fault events as they arrive. It takes no reading, which a failing GPU could delay."""
        while await self._has_event.wait():
            self._has_event.clear()
            if await self.health.publish_new_events() and self._newest:
                self._announce(self.with_surveys(self._newest))
            await asyncio.sleep(JUDGING_PAUSE_SECONDS)

    def _on_event(self) -> None:
        self._reader.forget_answers()
        self._has_event.set()

    def _watch_xids(self) -> None:
        if self._background and not self.health.sees_every_xid:
            self._reader.watch_xids()

    def _announce(self, snapshot: Snapshot) -> None:
        self._newest = self.jobs.with_totals(snapshot, self.config)
        self._on_snapshot(self._newest)

    async def _settle(self) -> None:
        """Waits until no reading is under way."""
        while self._latest and not self._latest[1].done():
            await asyncio.wait([self._latest[1]])

    async def _publish(self) -> None:
        await self.health.publish()
        self._is_outdated = True
        self._may_be_due.set()

    async def _recent_snapshot(self) -> Snapshot:
        """Returns the latest reading unless it is outdated. The surveys only want to know what GPUs there are."""
        first = await self.first_snapshot()
        if self._is_outdated:
            return await self.snapshot()
        return await asyncio.shield(self._latest[1]) if self._latest else first

    def _start_poll(self, patience_seconds: float) -> tuple[Poll, asyncio.Task[Snapshot]]:
        config = self.config
        if config is not self._reader.config:
            self._reader.configure(config)
        paused_until = self.paused_until
        if self._tracker.state.paused_until_seconds and not paused_until:
            self._tracker.resume(current_moment())
            self._follow_surveys()
        self._reader.scan_bus()
        self._inventory.add(self._tracker.lost_gpus(self._inventory.bus or {}))
        current = Poll(self._inventory, self._errors, config.sampling.deadline, patience_seconds, paused_until)
        if self._tracker.debouncer.awaits_confirmation:
            # A pending finding must be confirmed by a fresh answer from the driver, and not by a cached one.
            self._reader.forget_answers()
        self.hook_allocations.look_if_due(config)
        path = self._data_path_poll = self._start_data_path_poll(config.sampling.deadline)

        async def run() -> Snapshot:
            paused = bool(paused_until)
            await asyncio.gather(self._reader.read(current, paused=paused), self._data_path.read(path, paused=paused))
            await self.health.catch_up(current.started + LOG_SHARE * config.sampling.deadline)
            snapshot = self._so_far(current)
            self.surveys.record_reading(snapshot)
            # The rules also look at what the surveys have found.
            await self.health.apply_reading(self.with_surveys(snapshot))
            snapshot = self._complete(snapshot)
            self._watch_xids()
            self._announce(snapshot)
            self._may_be_due.set()
            return snapshot

        return current, asyncio.create_task(run())

    def _start_data_path_poll(self, seconds: float) -> DataPathPoll:
        if self._simulated:
            return self._data_path_poll
        return self._data_path.start_poll(self.config, self._inventory.bus, self._inventory.gpus, seconds)

    def _so_far(self, current: Poll) -> Snapshot:
        """Returns a Snapshot of the GPU and data path values that have arrived so far in this reading."""
        if self._simulated:
            path = simulated_data_path(self.config.data_path, current.started - self._started)
        else:
            path = self._data_path_poll.record()
        return replace(current.snapshot(), records=(path,))

    def _replace_reader(self) -> None:
        self._reader.stop()
        self._reader = GpuReader(
            self.config, self._inventory, self._pool, self.health.add_xids, simulated=self._simulated
        )

    def _complete(self, snapshot: Snapshot) -> Snapshot:
        return replace(
            self.with_surveys(snapshot),
            usage=self._usage.measure([*self._pool.pids, *self._one_shots.pool.pids, *self._data_path.pool.pids]),
            hostname=node_name(),
            available_memory_bytes=available_memory_bytes(self.config.sampling.procfs),
            simulated=self._simulated,
            reload_error=self.reload_error,
        )
