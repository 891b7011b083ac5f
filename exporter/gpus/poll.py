"""Reads all of the node's GPUs concurrently, through the backends that the config chooses."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from exporter.base.clock import current_moment
from exporter.base.records import Failure, SourceError
from exporter.config import Config
from exporter.core.gpu import Gpu, Occupancy, Vendor
from exporter.core.snapshot import GpuStatus, Snapshot, SourceStatus
from exporter.gpus.backend import Backend, XidListener
from exporter.gpus.demo import DemoSource
from exporter.gpus.inventory import Inventory
from exporter.gpus.pci import PciBus
from exporter.gpus.source import BackendSpec, GpuSource
from exporter.gpus.vendors import VENDORS
from exporter.workers.pool import WorkerPool
from exporter.workers.worker import Outcome

# AMD SMI has one thread, so one hung GPU stops it for all of them. It must give up while sysfs still has time to read
# the others: after this share of the deadline, or twice this share of a scraper's timeout if that is shorter.
LIBRARY_SHARE = 0.3
SHORTEST_LIBRARY_SECONDS = 0.3
DEMO = BackendSpec("demo", DemoSource)
UNANSWERED = Failure("timeout", "no answer within the scraper's timeout", origin="exporter")
NOT_ON_THE_BUS = Failure("no_library", "it is not loaded, because the PCI bus shows only another vendor's GPUs")

ErrorCounts = Counter[tuple[str, str, str]]


class Poll:
    """The deadlines and results of one reading. A Snapshot can be taken before the slowest GPU has answered."""

    def __init__(
        self, inventory: Inventory, errors: ErrorCounts, seconds: float, patience_seconds: float, paused_until: float
    ) -> None:
        self.started = time.monotonic()
        self.deadline = self.started + seconds
        scraper_limit = max(2 * LIBRARY_SHARE * patience_seconds, SHORTEST_LIBRARY_SECONDS)
        self.library_deadline = self.started + min(LIBRARY_SHARE * seconds, scraper_limit)
        self._paused_until = paused_until
        self._taken_at = current_moment()
        self._inventory = inventory
        self._errors = errors
        self._gpus: dict[str, GpuStatus] = {}
        self._first_tries: dict[str, tuple[str, Outcome[Gpu]]] = {}
        self._sources: dict[tuple[str, str], SourceStatus] = {}

    def snapshot(self) -> Snapshot:
        """Returns what has been recorded so far. Unless the exporter is paused, any other GPU has timed out."""
        unanswered = None if self._paused_until else UNANSWERED
        gpus = []
        for address, known in sorted(self._inventory.gpus.items()):
            gpus.append(self._gpus.get(address) or known.status(address, failure=unanswered))
        return Snapshot(
            self._taken_at,
            gpus=tuple(gpus),
            bus=self._inventory.bus,
            sources=tuple(status for _, status in sorted(self._sources.items())),
            source_errors=dict(self._errors),
            paused_until_seconds=self._paused_until,
        )

    def record_first_try(self, address: str, source: str, outcome: Outcome[Gpu]) -> None:
        """Keeps an incomplete outcome, which `record_gpu` uses if the fallback does worse."""
        self._first_tries[address] = source, outcome

    def record_gpu(self, address: str, source: str, outcome: Outcome[Gpu]) -> None:
        """Records a GPU's reading or failure. An outcome with both is the late answer to an earlier poll."""
        first_try = self._first_tries.get(address)
        if first_try and _rank(first_try[1]) > _rank(outcome):
            source, outcome = first_try
        known = self._inventory.gpus[address]
        if outcome.value:
            status = known.record(address, source, outcome.value, current_moment().boot_seconds)
            if outcome.failure:
                status = replace(known.record_failure(address, outcome.failure), late_reading=status.reading)
            self._gpus[address] = status
        elif outcome.failure:
            self._gpus[address] = known.record_failure(address, outcome.failure)

    def record_source(self, status: SourceStatus) -> None:
        self._sources[status.source, status.target] = status
        if status.failure and status.needed:
            self._errors[status.source, status.target, status.failure.reason] += 1


class GpuReader:
    """Fills in each Poll from the PCI bus and the backends, and keeps the backends' workers between polls."""

    def __init__(
        self, config: Config, inventory: Inventory, pool: WorkerPool, on_xids: XidListener, *, simulated: bool
    ) -> None:
        self._inventory = inventory
        self._pool = pool
        self._on_xids = on_xids
        self._simulated = simulated
        self._bus_failure: Failure | None = None
        self._backends: list[Backend] = []  # a vendor's fallback comes after its library
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Applies a config. A backend that is still wanted keeps each worker until its successor has opened."""
        self.config = self._inventory.config = config
        self.forget_answers()
        self._pci = PciBus(config.sampling.sysfs)
        previous = {backend.name: backend for backend in self._backends}
        self._backends = []
        for spec, vendor in self._wanted_backends():
            if backend := previous.pop(spec.name, None):
                backend.reconfigure(config)
            else:
                backend = Backend(spec, vendor, config, self._pool, self._on_xids)
            self._backends.append(backend)
        for backend in previous.values():
            backend.stop()

    def forget_answers(self) -> None:
        """Makes the next reading ask the driver again for cached values that can change, such as limits and flags."""
        self._must_forget = True

    def scan_bus(self) -> None:
        """Updates the inventory from the PCI bus, and restarts the library of each GPU that has found its driver."""
        try:
            bus = None if self._simulated else self._pci.scan()
            self._bus_failure = None
        except SourceError as error:
            bus, self._bus_failure = None, error.failure
        newly_bound = self._inventory.record_bus(bus)
        for backend in self._backends:
            if backend.vendor in newly_bound:
                # A library's list of GPUs is fixed when it starts.
                backend.renew()

    async def warm_up(self) -> None:
        """Starts the vendor libraries, and gives them longer for that than a reading would."""
        deadline = time.monotonic() + self.config.sampling.startup_deadline
        await asyncio.gather(*(backends[0].shared.open(deadline) for backends in self._backends_in_use()))

    async def read(self, poll: Poll, *, paused: bool) -> None:
        """Reads every GPU into the poll, by its deadline. A GPU that hangs, crashes or is gone gets a Failure."""
        for backend in self._backends:
            backend.replace_stuck_workers()
        if self._must_forget:
            self._must_forget = False
            await asyncio.gather(*(backend.forget_answers() for backend in self._backends))
        # Sandboxes such as WSL and gVisor have no PCI bus to see.
        if self._inventory.bus is not None or self._bus_failure:
            poll.record_source(SourceStatus("pci", failure=self._bus_failure, needed=not self._bus_failure))
        if not paused:
            for backend in filter(self._is_ruled_out, self._backends):
                poll.record_source(SourceStatus(backend.name, failure=NOT_ON_THE_BUS, needed=False))
            await asyncio.gather(*(self._read_vendor(poll, *backends) for backends in self._backends_in_use()))

    async def occupancy(self, address: str) -> Outcome[Occupancy]:
        for backend in self._backends:
            if backend.shared.opened and address in self._inventory.addresses(backend.vendor):
                deadline = time.monotonic() + self.config.sampling.deadline
                return await backend.shared.call(deadline, GpuSource.occupancy, address)
        return Outcome(failure=Failure("no_driver"))

    async def collect_xids(self) -> None:
        await asyncio.gather(*(backend.collect_xids() for backend in self._backends))

    def watch_xids(self) -> None:
        for backend in self._backends:
            backend.watch_xids()

    def stop(self) -> None:
        """Stops every worker permanently. Readings still in progress cannot start new ones."""
        for backend in self._backends:
            backend.stop()

    def _wanted_backends(self) -> list[tuple[BackendSpec, Vendor | None]]:
        if self._simulated:
            return [(DEMO, None)]
        wanted: list[tuple[BackendSpec, Vendor | None]] = []
        for vendor, row in VENDORS.items():
            if row.is_enabled(self.config):
                wanted += [(spec, vendor) for spec in row.backends(self.config)]
        return wanted

    def _backends_in_use(self) -> list[list[Backend]]:
        """Returns, for each vendor that may have GPUs here, its backend and then any fallback."""
        by_vendor: dict[Vendor | None, list[Backend]] = {}
        for backend in self._backends:
            if self._is_ruled_out(backend):
                continue
            if _finds_gpus_off_the_bus(backend) or self._inventory.addresses(backend.vendor):
                by_vendor.setdefault(backend.vendor, []).append(backend)
        return list(by_vendor.values())

    def _is_ruled_out(self, backend: Backend) -> bool:
        """Returns True if the backend's library need not start, because the PCI bus shows only another vendor's GPUs.

        This applies to a library that can find GPUs off the bus. A sandbox that hides the bus hides every vendor's
        GPUs.
        """
        if not _finds_gpus_off_the_bus(backend) or not self._inventory.bus:
            return False
        return not backend.shared.worker and not self._inventory.count_seen(backend.vendor)

    async def _read_vendor(self, poll: Poll, backend: Backend, fallback: Backend | None = None) -> None:
        """Reads one vendor's GPUs. A fallback reads all of them for as long as the first backend cannot be opened."""
        addresses = self._inventory.addresses(backend.vendor)
        if fallback is None:
            await self._read_gpus(poll, backend, addresses)
        elif await self._open(poll, backend, has_fallback=True):
            await self._read_gpus(poll, fallback, addresses)
        elif incomplete := await self._try_library(poll, backend, fallback, addresses):
            # The fallback reads only these GPUs. It may not know the library's newer table, and would lose series.
            await self._read_gpus(poll, fallback, incomplete)

    async def _try_library(self, poll: Poll, library: Backend, fallback: Backend, addresses: list[str]) -> list[str]:
        """Records each GPU that an open library reads completely, and returns the addresses of the others."""
        outcomes = await asyncio.gather(*(library.read(address, poll.library_deadline) for address in addresses))
        incomplete = []
        for address, outcome in zip(addresses, outcomes, strict=True):
            failure = outcome.failure or _first_failed_part(outcome.value)
            poll.record_source(SourceStatus(library.name, address, failure, outcome.seconds))
            if failure:
                poll.record_first_try(address, library.name, outcome)
                incomplete.append(address)
            else:
                poll.record_gpu(address, library.name, outcome)
                fallback.end_isolation(address)
        return incomplete

    async def _read_gpus(self, poll: Poll, backend: Backend, addresses: list[str]) -> None:
        """Opens a backend and records these GPUs as they answer, with any that only the backend knows of."""
        open_failure = await self._open(poll, backend, has_fallback=False)

        async def read_gpu(address: str) -> None:
            outcome = await backend.read(address, poll.deadline, open_failure)
            if outcome.value or not open_failure:
                poll.record_source(SourceStatus(backend.name, address, outcome.failure, outcome.seconds))
            poll.record_gpu(address, backend.name, outcome)

        readings = [read_gpu(address) for address in addresses]
        if _finds_gpus_off_the_bus(backend) and not open_failure:
            readings.insert(0, self._discover(poll, backend, read_gpu))
        await asyncio.gather(*readings)

    async def _discover(self, poll: Poll, backend: Backend, read_gpu: Callable[[str], Awaitable[None]]) -> None:
        """Asks a library for GPUs that the bus does not show, as under WSL, and reads each new one."""

        async def identify_and_read(index: int) -> None:
            for address in self._inventory.add(await backend.identify(index, poll.deadline)):
                await read_gpu(address)

        count = await backend.unknown_gpus(self._inventory.count_seen(backend.vendor), poll.deadline)
        await asyncio.gather(*map(identify_and_read, range(count.value or 0)))
        if count.failure and not self._inventory.addresses(backend.vendor):
            poll.record_source(SourceStatus(backend.name, failure=count.failure))

    async def _open(self, poll: Poll, backend: Backend, *, has_fallback: bool) -> Failure | None:
        """Opens a backend's shared worker and records how that went. Returns the failure, if there was one."""
        failure = await backend.shared.open(poll.library_deadline if has_fallback else poll.deadline)
        if failure is None:
            needed = True
        elif has_fallback and failure.reason in ("no_library", "asleep"):
            needed = False
        elif self._inventory.bus is None and failure.reason not in ("no_library", "no_driver"):
            # With no bus to ask, a library that is installed and fails suggests that there are GPUs behind it.
            needed = True
        else:
            needed = bool(self._inventory.addresses(backend.vendor))
        poll.record_source(SourceStatus(backend.name, failure=failure, driver=backend.shared.opened, needed=needed))
        return failure


def _finds_gpus_off_the_bus(backend: Backend) -> bool:
    return backend.vendor is None or VENDORS[backend.vendor].finds_gpus_off_the_bus


def _rank(outcome: Outcome[Gpu]) -> tuple[bool, bool]:
    """Returns a key by which a fresh reading is better than a late one, and a late one better than none."""
    return outcome.value is not None, outcome.failure is None


def _first_failed_part(gpu: Gpu | None) -> Failure | None:
    """Returns why a part of the reading is missing, unless all that is missing is unsupported."""
    if gpu is None:
        return None
    return next((gap for gap in gpu.gaps.values() if gap.reason != "unsupported"), None)
