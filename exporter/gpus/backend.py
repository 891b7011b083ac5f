"""Reads GPUs through one source, and keeps a failing GPU from affecting the readings of the others.

Healthy GPUs share a worker. A GPU that has hung that worker, or may have crashed it, gets a worker of its own until it
can be read again. That worker can crash or be restarted without affecting the other GPUs.
"""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from exporter.base.records import Failure
from exporter.config import Config
from exporter.core.gpu import Driver, Gpu, Vendor, XidsSeen
from exporter.gpus.source import BackendSpec, GpuSource
from exporter.workers.pool import WorkerPool
from exporter.workers.protocol import Call
from exporter.workers.restarting import RestartingWorker
from exporter.workers.worker import Job, Outcome, Worker, WorkerSpec

LAST_CALL_SECONDS = 1.5
XID_POLL_SECONDS = 0.75
FORGET_SECONDS = 0.2
XidListener = Callable[[str, XidsSeen], None]
LONGEST_RENEWAL_FACTOR = 16


class Backend:
    """Manages the workers of one GpuSource. `vendor` is None for the demo, which has GPUs of both vendors."""

    def __init__(
        self, spec: BackendSpec, vendor: Vendor | None, config: Config, pool: WorkerPool, on_xids: XidListener
    ) -> None:
        self.name = spec.name
        self.vendor = vendor
        self._spec = spec
        self._config = config
        self._pool = pool
        self._on_xids = on_xids
        self._collecting: asyncio.Task[None] | None = None
        self._watches: dict[Worker[GpuSource], asyncio.Task[None]] = {}
        self.shared = self._new_worker()
        self._isolated: dict[str, RestartingWorker[GpuSource, Driver]] = {}
        self._recovered: set[str] = set()
        self._is_stopped = False
        self._listed_by: Worker[GpuSource] | None = None
        # For each GPU that keeps failing: when the library's next restart is due, and the current interval.
        self._renewals: dict[str, tuple[float, float]] = {}

    def reconfigure(self, config: Config) -> None:
        needs_new_workers = _source_settings(config) != _source_settings(self._config)
        self._config = config
        for worker in (self.shared, *self._isolated.values()):
            worker.reconfigure(self._worker_spec() if needs_new_workers else None, config.sampling)

    def replace_stuck_workers(self) -> None:
        """Replaces stuck workers, and returns recovered GPUs to the shared worker. Call it only between readings."""
        for own in self._isolated.values():
            if stuck := own.long_stuck_calls():
                own.fail(_stopped(stuck))
            own.advance_renewal()
        # A stuck `identify` call blocks no other call, so it is no reason to replace the worker.
        stuck = {
            call: job
            for call, job in self.shared.long_stuck_calls().items()
            if call.method != GpuSource.identify.__name__
        }
        if stuck and (self._spec.one_thread or not self.shared.opened):
            self.shared.fail(_stopped(stuck))
        elif stuck:
            for call in stuck:
                self._isolate(_address_in(call))
            self.shared.renew()
        self.shared.advance_renewal()
        self._return_recovered_gpus()

    async def unknown_gpus(self, known: int, deadline: float) -> Outcome[int]:
        """Returns the library's count of GPUs if some of them are unknown and have yet to be listed, or else 0."""
        if self._listed_by is self.shared.worker or self._isolated:
            return Outcome(0)
        outcome = await self._count(deadline)
        if outcome.value is not None and outcome.value <= known:
            self._listed_by = self.shared.worker
            return Outcome(0)
        return outcome

    async def identify(self, index: int, deadline: float) -> dict[str, Vendor]:
        """Returns the address and vendor of the library's GPU with this index, or nothing if that call fails."""
        return (await self.shared.call(deadline, GpuSource.identify, index)).value or {}

    async def read(self, address: str, deadline: float, open_failure: Failure | None = None) -> Outcome[Gpu]:
        """Reads one GPU through the shared worker, or through its own if it is isolated.

        `open_failure` is why the shared worker could not be opened. A value that comes with a failure is a late one.
        """
        if address not in self._isolated:
            if open_failure:
                return Outcome(failure=_of_library(open_failure))
            outcome = await self._read_through(self.shared, address, deadline)
            reason = outcome.failure.reason if outcome.failure else None
            if reason == "no_driver":
                await self._count(deadline)
            self._renew_while_failing(address, failing=reason not in (None, "timeout", "crashed"))
            if reason != "crashed" or not self._isolate(address):
                return outcome
            # The GPU that may have caused the crash now has its own back-off, so the others need not wait.
            self.shared.end_backoff()
        return await self._read_alone(address, deadline)

    def end_isolation(self, address: str) -> None:
        """Marks the GPU's own worker, if any, to be stopped before the next reading: another backend has read it."""
        if address in self._isolated:
            self._recovered.add(address)

    async def collect_xids(self) -> None:
        await asyncio.gather(*map(self._collect_xids, self._open_workers()))

    def watch_xids(self) -> None:
        """Makes each open worker report new Xids between readings, until that worker ends."""

        async def watch(worker: Worker[GpuSource]) -> None:
            while news := (await worker.call(math.inf, GpuSource.next_xids, XID_POLL_SECONDS)).value:
                for address, seen in news.items():
                    self._on_xids(address, seen)
            del self._watches[worker]

        for worker in self._open_workers():
            if self._spec.queues_xids and worker not in self._watches:
                self._watches[worker] = asyncio.create_task(watch(worker))

    async def forget_answers(self) -> None:
        if self._spec.keeps_answers:
            deadline = time.monotonic() + FORGET_SECONDS
            await asyncio.gather(*(worker.call(deadline, GpuSource.forget_answers) for worker in self._open_workers()))

    def renew(self) -> None:
        self.shared.renew()
        for own in self._isolated.values():
            if not own.opened:
                own.renew()

    def stop(self) -> None:
        self._is_stopped = True
        for own in (self.shared, *self._isolated.values()):
            own.retire()

    def _return_recovered_gpus(self) -> None:
        """Stops the own worker of each recovered GPU, unless its old call is still stuck in the shared worker."""
        if self.shared.worker and self.shared.opened:
            still_stuck = {_address_in(call) for call in self.shared.worker.stuck_calls()}
            for address in self._recovered - still_stuck:
                self._isolated.pop(address).stop()
            self._recovered &= still_stuck

    def _open_workers(self) -> list[Worker[GpuSource]]:
        return [own.worker for own in (self.shared, *self._isolated.values()) if own.worker and own.opened]

    def _worker_spec(self) -> WorkerSpec[GpuSource]:
        make_source = partial(self._spec.make_source, self._config)
        return WorkerSpec(self.name, make_source, self._spec.one_thread, show_stderr=self._config.log.level == "debug")

    def _new_worker(self) -> RestartingWorker[GpuSource, Driver]:
        last_call = self._collect_xids if self._spec.queues_xids else None
        return RestartingWorker(self._worker_spec(), GpuSource.open, self._config.sampling, self._pool, last_call)

    async def _read_through(
        self, through: RestartingWorker[GpuSource, Driver], address: str, deadline: float
    ) -> Outcome[Gpu]:
        outcome = await through.call(deadline, GpuSource.read, address)
        worker = through.worker
        late = worker.late_answer(GpuSource.read, address) if worker else None
        if worker is None or outcome.failure is None:
            return outcome
        # The driver's queue may hold the only copy of the Xid that says why the reading failed.
        self._collecting = asyncio.create_task(self._collect_xids(worker))
        await asyncio.wait([self._collecting], timeout=max(deadline - time.monotonic(), 0))
        if late is None or outcome.failure.reason != "timeout":
            return outcome
        return late if late.failure else Outcome(late.value, replace(outcome.failure, origin="slowness"))

    async def _collect_xids(self, worker: Worker[GpuSource]) -> None:
        if self._spec.queues_xids:
            outcome = await worker.call(time.monotonic() + LAST_CALL_SECONDS, GpuSource.xids)
            for address, seen in (outcome.value or {}).items():
                self._on_xids(address, seen)

    async def _count(self, deadline: float) -> Outcome[int]:
        """Counts the GPUs, and replaces the shared worker if the answer shows that the whole driver has restarted."""
        worker = self.shared.worker
        outcome = await self.shared.call(deadline, GpuSource.count)
        if outcome.failure and outcome.failure.reason == "no_driver" and worker and worker is self.shared.worker:
            self.shared.fail(outcome.failure)
        return outcome

    def _renew_while_failing(self, address: str, *, failing: bool) -> None:
        """Restarts the library, at doubling intervals, while it keeps failing this GPU.

        A library may go on failing a GPU that has since been reset or set up, until it is started again.
        """
        if not failing:
            self._renewals.pop(address, None)
            return
        now, first_wait = time.monotonic(), self._config.sampling.terminate_after
        due, wait = self._renewals.setdefault(address, (now + first_wait, first_wait))
        if now >= due:
            wait = min(wait * 2, first_wait * LONGEST_RENEWAL_FACTOR)
            self._renewals[address] = now + wait, wait
            self.shared.renew()

    def _isolate(self, address: str) -> bool:
        """Gives the GPU a worker of its own and returns True, if that is possible."""
        # The only single-threaded source is AMD SMI, which opens every GPU at its start. Sysfs is its fallback.
        if self._spec.one_thread or not address or self._is_stopped:
            return False
        self._isolated.setdefault(address, self._new_worker())
        return True

    async def _read_alone(self, address: str, deadline: float) -> Outcome[Gpu]:
        own = self._isolated[address]
        self._recovered.discard(address)
        if failure := await own.open(deadline):
            return Outcome(failure=_of_library(failure))
        outcome = await self._read_through(own, address, deadline)
        if outcome.failure is None:
            self._recovered.add(address)
        elif own.worker and not own.worker.stuck_calls() and not outcome.value:
            own.fail(outcome.failure)
        return outcome


def _address_in(call: Call) -> str:
    return str(call.arguments[0]) if call.arguments else ""


def _source_settings(config: Config) -> tuple[object, ...]:
    """Returns the settings that a worker uses. The workers are replaced if a reload changes any of them."""
    return (
        config.amd,
        config.nvidia,
        config.compat.has_dcgm_names,
        config.compat.amd,
        config.owners.processes,
        config.sampling.sysfs,
        config.sampling.procfs,
        config.log.level,
    )


def _stopped(stuck: dict[Call, Job]) -> Failure:
    failure = next(iter(stuck.values())).timeout()
    return replace(failure, detail="its worker was stuck, and has been stopped", stuck_seconds=None)


def _of_library(failure: Failure) -> Failure:
    """Returns a failure to start the library with an origin that blames no single GPU."""
    return replace(failure, origin="library" if failure.origin == "target" else "exporter")
