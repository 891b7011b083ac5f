"""One reading of every GPU. Results land as they come, so a Snapshot can be had before the slowest is in."""

import asyncio
import time
from collections import Counter

from exporter.readings.base import Failure, Vendor
from exporter.readings.gpu import Gpu
from exporter.readings.snapshot import GpuStatus, Snapshot, SourceStatus
from exporter.sampling.inventory import Inventory
from exporter.sampling.supervisor import Supervisor
from exporter.sampling.worker import Outcome

# A source with another behind it gets this share of the time, and leaves the rest to the other.
FIRST_CHOICE_SHARE = 0.3
# An impatient scraper shortens that, but never so far that a healthy library would miss it.
SHORTEST_FIRST_CHOICE_SECONDS = 0.3
UNANSWERED = Failure("timeout", "no answer within the scraper's timeout")
NOT_INSTALLED = ("no_library", "asleep")

Chain = list[Supervisor]
ErrorCounts = Counter[tuple[str, str, str]]


class Round:
    def __init__(
        self, inventory: Inventory, errors: ErrorCounts, seconds: float, patience_seconds: float, paused_until: float
    ) -> None:
        self._paused_until = paused_until
        self.started = time.monotonic()
        self._taken_at = time.time()
        self._inventory = inventory
        self._errors = errors
        self._deadline = self.started + seconds
        self._first_choice_deadline = self.started + min(
            seconds * FIRST_CHOICE_SHARE, max(patience_seconds * 2 * FIRST_CHOICE_SHARE, SHORTEST_FIRST_CHOICE_SECONDS)
        )
        self._openings: dict[Supervisor, asyncio.Task[Failure | None]] = {}
        self._gpus: dict[str, GpuStatus] = {}
        self._sources: dict[tuple[str, str], SourceStatus] = {}

    async def run(self, chains: list[Chain]) -> None:
        """Each chain holds the sources of one vendor, best first."""
        if self._inventory.bus is not None or self._inventory.bus_failure:
            # Sandboxes such as WSL and gVisor have no PCI bus to see.
            self._note(SourceStatus("pci", failure=self._inventory.bus_failure, needed=not self._inventory.bus_failure))
        await asyncio.gather(*map(self._read_vendor, chains))

    def snapshot(self) -> Snapshot:
        gpus = (
            self._gpus.get(address) or known.status(address, failure=None if self._paused_until else UNANSWERED)
            for address, known in sorted(self._inventory.gpus.items())
        )
        return Snapshot(
            self._taken_at,
            gpus=tuple(gpus),
            bus=self._inventory.bus,
            sources=tuple(status for _, status in sorted(self._sources.items())),
            source_errors=dict(self._errors),
            paused_until_seconds=self._paused_until,
        )

    async def _read_vendor(self, chain: Chain) -> None:
        known = self._inventory.addresses(chain[0].kind.vendor)
        await asyncio.gather(self._discover(chain), *(self._read_gpu(chain, address) for address in known))

    async def _discover(self, chain: Chain) -> None:
        """Asks the library for GPUs that the bus does not show, as under WSL. AMD's sources go by the bus."""
        source, vendor = chain[0], chain[0].kind.vendor
        if await self._opened(chain, source) or vendor == "amd":
            return

        async def identify_and_read(index: int) -> None:
            for address in self._inventory.add(await source.identify(index, self._deadline)):
                await self._read_gpu(chain, address)

        count = await source.unknown_gpus(self._inventory.count_seen(vendor), self._deadline)
        await asyncio.gather(*map(identify_and_read, range(count.value or 0)))
        if count.failure and not self._inventory.addresses(vendor):
            self._note(SourceStatus(source.kind.name, failure=count.failure))

    def _opened(self, chain: Chain, source: Supervisor) -> asyncio.Task[Failure | None]:
        """A source is opened when first needed, and once for all of its GPUs."""
        if source not in self._openings:
            self._openings[source] = asyncio.create_task(self._open(chain, source))
        return self._openings[source]

    async def _open(self, chain: Chain, source: Supervisor) -> Failure | None:
        failure = await source.shared.open(self._deadline_for(chain, source))
        has_stand_in = source is not chain[-1] and failure is not None and failure.reason in NOT_INSTALLED
        needed = failure is None or (self._has_gpus(source.kind.vendor, failure) and not has_stand_in)
        self._note(SourceStatus(source.kind.name, failure=failure, driver=source.shared.driver, needed=needed))
        return failure

    async def _read_gpu(self, chain: Chain, address: str) -> None:
        best: tuple[str, Outcome[Gpu]] | None = None
        for source in chain:
            open_failure = await self._opened(chain, source)
            outcome = await source.read(address, self._deadline_for(chain, source), open_failure)
            if not open_failure or outcome.value:
                failure = outcome.failure or (_worst_gap(outcome.value) if source is not chain[-1] else None)
                self._note(SourceStatus(source.kind.name, address, failure, outcome.seconds))
            if best is None or outcome.value or not best[1].value:
                best = source.kind.name, outcome
            if outcome.value and not _worst_gap(outcome.value):
                break
        assert best
        self._record(address, *best)

    def _record(self, address: str, source: str, outcome: Outcome[Gpu]) -> None:
        known = self._inventory.gpus[address]
        if outcome.value:
            known.learn(outcome.value)
            reading = known.continuity.follow(outcome.value, time.monotonic())
            self._gpus[address] = known.status(address, source, reading)
        elif outcome.failure:
            known.continuity.note_failure(outcome.failure)
            self._gpus[address] = known.status(address, failure=outcome.failure)

    def _note(self, status: SourceStatus) -> None:
        self._sources[status.source, status.target] = status
        if status.failure and status.needed:
            self._errors[status.source, status.target, status.failure.reason] += 1

    def _deadline_for(self, chain: Chain, source: Supervisor) -> float:
        return self._deadline if source is chain[-1] else self._first_choice_deadline

    def _has_gpus(self, vendor: Vendor | None, failure: Failure) -> bool:
        """With no bus to ask, a library that is installed and fails suggests that there are GPUs behind it."""
        if self._inventory.bus is None and failure.reason not in ("no_library", "no_driver"):
            return True
        return bool(self._inventory.addresses(vendor))


def _worst_gap(gpu: Gpu | None) -> Failure | None:
    return next((gap for gap in gpu.gaps.values() if gap.reason != "unsupported"), None) if gpu else None
