"""Reads the data path together with the GPUs, in a worker that runs only if there is something to read."""

import asyncio
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from exporter.base.records import Failure
from exporter.config import Config
from exporter.core.snapshot import BusDevice
from exporter.data_path.readings import DataPath, PciDevice, PcieLink, PeerSettings, RdmaPort
from exporter.data_path.source import DataPathSource
from exporter.data_path.source.pcie import AerCounts
from exporter.data_path.source.requests import PeersRequest, PortRequest
from exporter.data_path.source.topology import Topology, TopologyCache
from exporter.gpus.poll import UNANSWERED
from exporter.workers.pool import WorkerPool
from exporter.workers.restarting import RestartingWorker
from exporter.workers.worker import Outcome, WorkerSpec

Request = TypeVar("Request", bound=Hashable)
T = TypeVar("T")
# How long a reading waits for a request that missed its previous deadline.
RETRY_SECONDS = 0.2
# The GPUs take longest to answer, so their calls go out first.
HEAD_START_SECONDS = 0.001
# This worker holds no GPU, so it can be killed at once.
SHUTDOWN_GRACE_SECONDS = 0.2


class DataPathPoll:
    """One reading of the data path in progress. `record` returns the answers that have arrived so far."""

    def __init__(self, topology: Topology, identities: Mapping[PortRequest, RdmaPort], deadline: float) -> None:
        self.topology = topology
        self.deadline = deadline
        self.ports: dict[PortRequest, Outcome[RdmaPort]] = {}
        self.errors: Outcome[dict[str, AerCounts]] = Outcome(failure=UNANSWERED)
        self.links: Outcome[list[PcieLink]] = Outcome(failure=UNANSWERED)
        self.peer_settings: PeerSettings | None = None
        self._identities = identities

    def record(self) -> DataPath:
        topology = self.topology
        links = self.links.value or [PcieLink(*ends) for ends in (topology.links.links if topology.links else ())]
        return DataPath(
            tuple(map(self._port, topology.ports)),
            self._devices(),
            tuple(links),
            self.peer_settings,
            hides_links=topology.hides_links,
            links_failure=self.links.failure if topology.links else None,
            errors_failure=self.errors.failure if topology.errors else None,
        )

    def _port(self, request: PortRequest) -> RdmaPort:
        outcome = self.ports.get(request, Outcome(failure=UNANSWERED))
        if outcome.value:
            return outcome.value
        # The last known link layer is kept, so that the port's labels do not change.
        known = self._identities.get(request)
        return RdmaPort(
            request.device,
            request.port,
            request.address,
            known.link_layer if known else "",
            request.gpu,
            request.is_beside_gpu,
            gaps={"state": outcome.failure or UNANSWERED},
        )

    def _devices(self) -> dict[str, PciDevice] | None:
        if self.topology.devices is None or self.topology.errors is None:
            return self.topology.devices
        devices = dict(self.topology.devices)
        unread = AerCounts({}, {"errors": self.errors.failure or UNANSWERED})
        for address in self.topology.errors.addresses:
            counts = (self.errors.value or {}).get(address, unread)
            devices[address] = replace(devices[address], errors_total=counts.errors_total, gaps=counts.gaps)
        return devices


class DataPathReader:
    """Reads the data path through a worker in a separate pool, so that `pause` never waits for a blocked port."""

    def __init__(self, config: Config) -> None:
        self.pool = WorkerPool()
        self._config = config
        self._cache = TopologyCache()
        spec = WorkerSpec("data_path", DataPathSource, show_stderr=config.log.level == "debug")
        self._worker = RestartingWorker(spec, DataPathSource.open, config.sampling, self.pool)
        self._identities: dict[PortRequest, RdmaPort] = {}
        self._overdue: set[Hashable] = set()
        self._peer_settings: tuple[PeersRequest, PeerSettings] | None = None

    def start_poll(
        self, config: Config, bus: Mapping[str, BusDevice] | None, our_gpus: Collection[str], seconds: float
    ) -> DataPathPoll:
        self._config = config
        self._worker.reconfigure(None, config.sampling)
        now = time.monotonic()
        topology = self._cache.current(config, bus or {}, our_gpus, now)
        self._identities = {port: self._identities[port] for port in topology.ports if port in self._identities}
        return DataPathPoll(topology, self._identities, now + seconds)

    async def warm_up(self, poll: DataPathPoll) -> None:
        if poll.topology.needs_worker:
            await self._worker.open(poll.deadline)

    async def read(self, poll: DataPathPoll, *, paused: bool) -> None:
        """Fills in the poll, and returns by its deadline even if a card does not answer."""
        topology = poll.topology
        if not topology.needs_worker:
            self._worker.stop()
            return
        await asyncio.sleep(HEAD_START_SECONDS)
        if self._worker.long_stuck_calls():
            self._worker.renew()
        self._worker.advance_renewal()
        open_failure = await self._worker.open(poll.deadline)

        async def ask(method: Callable[[DataPathSource, Request], T], request: Request) -> Outcome[T]:
            return Outcome(failure=open_failure) if open_failure else await self._ask(method, request, poll.deadline)

        async def read_port(request: PortRequest) -> None:
            poll.ports[request] = outcome = await ask(DataPathSource.port, request)
            if outcome.value:
                self._identities[request] = outcome.value

        async def read_errors() -> None:
            if topology.errors:
                poll.errors = await ask(DataPathSource.errors, topology.errors)

        async def read_links() -> None:
            # A pause is for a reset, which takes a GPU's link down and trains it again.
            if paused:
                poll.links = Outcome()
            elif topology.links:
                poll.links = await ask(DataPathSource.links, topology.links)

        async def read_peer_settings() -> None:
            if self._peer_settings and self._peer_settings[0] is topology.peers:
                poll.peer_settings = self._peer_settings[1]
            elif topology.peers:
                outcome = await ask(DataPathSource.peer_settings, topology.peers)
                if outcome.value:
                    self._peer_settings = topology.peers, outcome.value
                poll.peer_settings = outcome.value or _unread(topology.peers, outcome.failure or UNANSWERED)

        await asyncio.gather(read_errors(), read_links(), read_peer_settings(), *map(read_port, topology.ports))

    async def close(self) -> None:
        self._worker.retire()
        await self.pool.close(SHUTDOWN_GRACE_SECONDS)

    async def _ask(
        self, method: Callable[[DataPathSource, Request], T], request: Request, deadline: float
    ) -> Outcome[T]:
        """Calls the worker. A request that has timed out gets only RETRY_SECONDS until it answers quickly again."""
        if request in self._overdue:
            late = self._worker.worker.late_answer(method, request) if self._worker.worker else None
            if not (late and late.seconds and late.seconds < self._config.sampling.deadline / 2):
                deadline = min(deadline, time.monotonic() + RETRY_SECONDS)
        outcome = await self._worker.call(deadline, method, request)
        if outcome.failure and outcome.failure.reason == "timeout":
            self._overdue.add(request)
        else:
            self._overdue.discard(request)
        return outcome


def _unread(request: PeersRequest, failure: Failure) -> PeerSettings:
    asked = {"iommu": request.gpus, "acs": request.switch_ports}
    return PeerSettings(gaps={part: failure for part, addresses in asked.items() if addresses})
