"""One process that times a cuFFT plan, and the choice of a GPU on which that is safe.

A context takes hundreds of megabytes, which can keep a job from starting. So the GPU is checked afresh before each
process, and any doubt is a reason to skip.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from exporter.config import Config
from exporter.readings.base import Failure
from exporter.readings.caches import Probe
from exporter.readings.gpu import Occupancy
from exporter.readings.snapshot import GpuStatus, Snapshot
from exporter.sampling.protocol import Call
from exporter.sampling.surveys.cuda_errand import cuda_errand
from exporter.sampling.surveys.schedule import Tools
from exporter.sampling.worker import Outcome

SOURCE = "exporter.sources.cuda.cufft:PlanProbe"
FREE_BYTES_NEEDED = 2 << 30
# From a container the list of processes can be empty, and memory in use is then the only sign of them.
IDLE_USED_BYTES = 256 << 20


class Stopped(Exception):
    def __init__(self, probe: Probe) -> None:
        self.probe = probe


def environment_for(gpu: GpuStatus) -> dict[str, str]:
    return {**os.environ, "CUDA_VISIBLE_DEVICES": gpu.identity.uuid, "CUDA_MODULE_LOADING": "LAZY"}


async def first_idle(tools: Tools, gpus: list[GpuStatus]) -> GpuStatus:
    reasons = []
    for gpu in gpus:
        occupancy = (await tools.occupancy(gpu.address)).value
        reasons.append(_reason_to_skip(occupancy if gpu.identity.uuid else None))
        if not reasons[-1]:
            return gpu
    raise Stopped(Probe(gpus[0].address, "skipped", reasons[0]))


async def run_stages(
    tools: Tools, config: Config, gpu: GpuStatus, environment: Mapping[str, str], stages: Iterable[str]
) -> dict[str, Outcome[Any]]:
    answers = {}
    async with cuda_errand(tools.errands, SOURCE, config, environment) as errand:
        for stage in stages:
            if stage in ("load", "context") and not errand.stuck_stage:
                await first_idle(tools, [gpu])
            outcome = await errand.ask(Call(stage), object, config.cufft.timeout)
            if outcome.failure:
                raise Stopped(_stopped_at(gpu.address, errand.stuck_stage or stage, outcome.failure))
            answers[stage] = outcome
        # Its context must be gone before the GPU is next checked for other users.
        await errand.finish()
    return answers


def _stopped_at(gpu: str, stage: str, failure: Failure) -> Probe:
    if failure.reason == "no_library":
        return Probe(gpu, "skipped", "no_library", detail=failure.detail)
    name, colon, _ = failure.detail.partition(": ")
    reason = name if failure.reason == "error" and colon and name.isidentifier() else failure.reason
    return Probe(gpu, "skipped" if reason == "exclusive_mode" else "failed", reason, stage, failure.detail)


def _reason_to_skip(gpu: Occupancy | None) -> str:
    if gpu is None:
        return "use_unknown"
    memory = gpu.memory
    in_use = memory is not None and memory.reserved_bytes is not None and (memory.used_bytes or 0) > IDLE_USED_BYTES
    reasons = {
        "mig": gpu.mig,
        "mps": gpu.mps,
        "exclusive_mode": gpu.exclusive,
        "busy": gpu.processes or gpu.busy or in_use,
        "memory_unknown": memory is None,
        "low_memory": memory and memory.free_bytes < FREE_BYTES_NEEDED,
    }
    return next((reason for reason, applies in reasons.items() if applies), "")


def visible_gpus(snapshot: Snapshot) -> list[GpuStatus]:
    """Keeps to the caller's GPUs. A number is sure to mean PCI order only if all are readable and of one model."""
    gpus = [gpu for gpu in snapshot.gpus if gpu.vendor == "nvidia"]
    if (setting := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [gpu for gpu in gpus if gpu.reading]
    names = [name.strip() for name in setting.split(",")]
    numbers_are_sure = all(gpu.reading for gpu in gpus) and len({gpu.identity.model for gpu in gpus}) == 1
    return [
        gpu
        for number, gpu in enumerate(gpus)
        if gpu.reading
        and any(
            (numbers_are_sure and name == str(number)) or (len(name) > 4 and gpu.identity.uuid.startswith(name))
            for name in names
        )
    ]
