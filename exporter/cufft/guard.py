"""Decides whether the probe may use a GPU.

A CUDA context takes hundreds of megabytes, which can keep a job from starting, so any doubt is a reason to skip. The
probe skips a node with any Slurm job, and a GPU that the kubelet has given to a pod. A user's own job does not stop
that user's probe, and neither do other jobs if CUDA_VISIBLE_DEVICES names the user's GPUs.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn, TypeVar

from msgspec.structs import replace

from exporter.base.records import explain
from exporter.config import Config
from exporter.core.gpu import Occupancy
from exporter.core.snapshot import GpuStatus
from exporter.core.survey import SurveyContext
from exporter.cufft.readings import Probe, Stopped
from exporter.owners.ownership import owners_in_words, ownership
from exporter.owners.readings import AllocationsBySource
from exporter.owners.source.schedulers import SchedulerSource
from exporter.workers.one_shot import OneShotWorker

T = TypeVar("T")
FREE_BYTES_NEEDED = 2 << 30
# From a container the list of processes can be empty, and memory in use is then the only sign of them.
IDLE_USED_BYTES = 256 << 20
WATCH_INTERVAL_SECONDS = 0.25
# The kubelet's own timeout comes first, since its error says more.
TIMEOUT_MARGIN_SECONDS = 3


class Guard:
    """Asks the schedulers and the driver afresh at each call. A GPU that is not free raises Stopped with the reason."""

    def __init__(self, context: SurveyContext, config: Config, schedulers: OneShotWorker[SchedulerSource]) -> None:
        self.context = context
        self._config = config
        self._schedulers = schedulers

    async def first_free(self, gpus: list[GpuStatus]) -> GpuStatus:
        """Returns the first GPU that is neither allocated nor in use, or raises the first one's reason."""
        refusals = []
        for gpu in gpus:
            try:
                await self.require_free(gpu)
            except Stopped as stopped:
                # A scheduler that does not answer is not asked again for every GPU.
                if stopped.probe.reason == "allocation_unknown":
                    raise
                refusals.append(stopped)
            else:
                return gpu
        raise refusals[0]

    async def require_free(self, gpu: GpuStatus) -> None:
        await self._require_unallocated(gpu)
        occupancy = (await self.context.occupancy(gpu.address)).value
        if reason := _reason_to_skip(occupancy if gpu.identity.uuid else None):
            _skip(gpu, reason)

    async def watch(self, gpu: GpuStatus) -> NoReturn:
        """Raises Stopped as soon as the GPU is allocated. The driver is not asked, as the probe itself uses the GPU."""
        while True:
            await asyncio.sleep(WATCH_INTERVAL_SECONDS)
            await self._require_unallocated(gpu)

    async def _require_unallocated(self, gpu: GpuStatus) -> None:
        await self._require_no_slurm_job(gpu)
        if self._config.owners.kubelet_socket:
            await self._require_no_pod(gpu)
        elif not self.context.for_a_person and await self._ask(SchedulerSource.runs_pods, gpu):
            _skip(gpu, "allocation_unknown", "this node runs pods, and owners.kubelet_socket is not set")

    async def _require_no_slurm_job(self, gpu: GpuStatus) -> None:
        jobs = await self._ask(SchedulerSource.slurm_jobs, gpu) | self.context.hook_job_ids()
        if jobs and self.context.for_a_person:
            own_job = await self._ask(SchedulerSource.own_slurm_job, gpu)
            # Slurm lists a job's GPUs in this variable, and the probe keeps to them.
            if own_job in jobs and "CUDA_VISIBLE_DEVICES" in os.environ:
                return
            jobs.discard(own_job)
        if jobs:
            _skip(gpu, "allocated", f"Slurm job {min(jobs)} is on this node")

    async def _require_no_pod(self, gpu: GpuStatus) -> None:
        snapshot = await self.context.recent_snapshot()
        allocations = AllocationsBySource(kubelet=await self._ask(SchedulerSource.pod_allocations, gpu))
        found = ownership(replace(snapshot, records=(allocations,)), self._config)
        if pods := owners_in_words(found, gpu.address):
            _skip(gpu, "allocated", f"the kubelet has given it to {pods}")
        if devices := found.unknown_devices.get("kubelet"):
            _skip(gpu, "allocation_unknown", f"a pod has the device {min(devices)}, which cannot be matched to a GPU")

    async def _ask(self, method: Callable[[SchedulerSource], T], gpu: GpuStatus) -> T:
        outcome = await self._schedulers.call(self._config.owners.timeout + TIMEOUT_MARGIN_SECONDS, method)
        if outcome.failure:
            _skip(gpu, "allocation_unknown", explain(outcome.failure))
        assert outcome.value is not None
        return outcome.value


@asynccontextmanager
async def open_guard(context: SurveyContext, config: Config) -> AsyncIterator[Guard]:
    """Yields a Guard, whose worker process lasts until the block ends."""
    async with context.workers.start(partial(SchedulerSource, config), config) as schedulers:
        yield Guard(context, config, schedulers)


def _skip(gpu: GpuStatus, reason: str, detail: str = "") -> NoReturn:
    raise Stopped(Probe(gpu.address, "skipped", reason, detail=detail))


def _reason_to_skip(gpu: Occupancy | None) -> str:
    """Returns why the driver's view of a GPU rules out a probe, or an empty string."""
    if gpu is None:
        return "use_unknown"
    if gpu.mig:
        return "mig"
    if gpu.mps:
        return "mps"
    if gpu.exclusive:
        return "exclusive_mode"
    if gpu.processes or gpu.busy:
        return "busy"
    memory = gpu.memory
    if memory is None:
        return "memory_unknown"
    if memory.reserved_bytes is not None and (memory.used_bytes or 0) > IDLE_USED_BYTES:
        return "busy"
    if memory.free_bytes < FREE_BYTES_NEEDED:
        return "low_memory"
    return ""
