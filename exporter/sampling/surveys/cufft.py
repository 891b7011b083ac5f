"""Runs the cuFFT probe on one idle GPU of each model.

A context takes hundreds of megabytes, which can keep a job from starting. So the GPU is checked afresh before each
process, and any doubt is a reason to skip.
"""

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from exporter.config import Config
from exporter.readings.base import Failure
from exporter.readings.caches import Probe
from exporter.readings.gpu import Occupancy
from exporter.readings.snapshot import GpuStatus, Snapshot, Surveys
from exporter.sampling.protocol import Call
from exporter.sampling.surveys.cache_judge import CacheJudge
from exporter.sampling.surveys.cuda_errand import cuda_errand
from exporter.sampling.surveys.schedule import EXPIRY_INTERVALS, Survey, Tools
from exporter.sampling.worker import Outcome

SOURCE = "exporter.sources.cuda.cufft:PlanProbe"
STAGES = ("load", "init", "context", "warm_up", "plan", "close")
FREE_BYTES_NEEDED = 2 << 30
# From a container the list of processes can be empty, and memory in use is then the only sign of them.
IDLE_USED_BYTES = 256 << 20


class Stopped(Exception):
    def __init__(self, probe: Probe) -> None:
        self.probe = probe


class CufftSurvey(Survey):
    name = "cufft"

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._judge = CacheJudge(tools.errands)
        self._probes: dict[str, Probe] = {}
        self._controls: dict[str, tuple[object, float]] = {}

    def settings(self, config: Config) -> object:
        return config.cufft

    def interval_seconds(self, config: Config) -> float | None:
        return config.cufft.interval if config.cufft.enabled else None

    async def take(self, config: Config) -> Surveys:
        by_model: dict[str, list[GpuStatus]] = {}
        for gpu in visible_gpus(await self.tools.recent_snapshot()):
            by_model.setdefault(gpu.identity.model, []).append(gpu)
        self._probes = {model: await self._probe(config, model, alike) for model, alike in by_model.items()}
        return Surveys(probes=tuple(self._probes.values()))

    async def _probe(self, config: Config, model: str, gpus: list[GpuStatus]) -> Probe:
        last = self._probes.get(model, Probe(gpus[0].address, "skipped"))
        try:
            # The same GPU as last time if it is free, so that the series stay put.
            gpu = await self.first_idle(sorted(gpus, key=lambda gpu: gpu.address != last.gpu))
            return replace(await self._measure(config, gpu), failures=last.failures)
        except Stopped as stopped:
            probe = stopped.probe
        if probe.outcome == "failed":
            succeeded_at = probe.succeeded_at_seconds or last.succeeded_at_seconds
            return replace(probe, succeeded_at_seconds=succeeded_at, failures=last.failures + 1)
        last = replace(probe, failures=last.failures) if probe.warm_seconds else last
        age = time.time() - (last.succeeded_at_seconds or 0)
        if age > EXPIRY_INTERVALS * config.cufft.interval or probe.reason == "cache_hung":
            last = replace(last, warm_seconds=None, disabled_seconds=None)
        return replace(last, outcome="skipped", reason=probe.reason, stage="", detail=probe.detail)

    async def _measure(self, config: Config, gpu: GpuStatus) -> Probe:
        model, environment = gpu.identity.model, await self._environment(config, gpu)
        versions, seconds = await self._run(config, gpu, environment)
        conditions = versions, gpu.identity.driver_version, config.cufft.shape
        is_new = self._controls.get(model, (None,))[0] != conditions
        if is_new or seconds > config.cufft.slow_above:
            # That run may have been the one that filled the cache.
            _, seconds = await self._run(config, gpu, environment)
        success = Probe(gpu.address, "ok", detail=versions, warm_seconds=seconds, succeeded_at_seconds=time.time())
        if is_new:
            try:
                _, control_seconds = await self._run(config, gpu, environment | {"CUDA_CACHE_DISABLE": "1"})
            except Stopped as stopped:
                kept = replace(stopped.probe, warm_seconds=seconds, succeeded_at_seconds=success.succeeded_at_seconds)
                raise Stopped(replace(kept, detail=f"with the cache off: {kept.detail}")) from None
            self._controls[model] = conditions, control_seconds
        return replace(success, disabled_seconds=self._controls[model][1])

    async def _environment(self, config: Config, gpu: GpuStatus) -> dict[str, str]:
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu.identity.uuid, "CUDA_MODULE_LOADING": "LAZY"}
        # A person wants to know what their own programs would get, so their cache is not replaced.
        placement = await self._judge.place_cuda_cache(config, environment, may_move=not self.tools.for_a_person)
        if placement.private_path:
            return environment | {"CUDA_CACHE_PATH": placement.private_path}
        if {"unresponsive", "lock_stuck"}.intersection(placement.cache.judgement.found):
            raise Stopped(Probe(gpu.address, "skipped", "cache_hung", detail="a plan would hang while holding the GPU"))
        return environment

    async def first_idle(self, gpus: list[GpuStatus]) -> GpuStatus:
        reasons = []
        for gpu in gpus:
            occupancy = (await self.tools.occupancy(gpu.address)).value
            reasons.append(_reason_to_skip(occupancy if gpu.identity.uuid else None))
            if not reasons[-1]:
                return gpu
        raise Stopped(Probe(gpus[0].address, "skipped", reasons[0]))

    async def _run(self, config: Config, gpu: GpuStatus, environment: Mapping[str, str]) -> tuple[str, float]:
        """One new process: the versions that it loaded, and its plan's time."""
        stages = await self.run_stages(config, gpu, environment, STAGES)
        return str(stages["load"].value), float(stages["plan"].value or 0)

    async def run_stages(
        self, config: Config, gpu: GpuStatus, environment: Mapping[str, str], stages: Iterable[str]
    ) -> dict[str, Outcome[Any]]:
        answers = {}
        async with cuda_errand(self.tools.errands, SOURCE, config, environment) as errand:
            for stage in stages:
                if stage in ("load", "context") and not errand.stuck_stage:
                    await self.first_idle([gpu])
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
