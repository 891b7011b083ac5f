"""Runs the cuFFT probe on one idle GPU of each model."""

import time
from collections.abc import Mapping

from msgspec.structs import replace

from exporter.config import Config
from exporter.readings.caches import Probe
from exporter.readings.snapshot import GpuStatus, Surveys
from exporter.sampling.surveys.cache_judge import CacheJudge
from exporter.sampling.surveys.plan_run import Stopped, environment_for, first_idle, run_stages, visible_gpus
from exporter.sampling.surveys.schedule import EXPIRY_INTERVALS, Survey, Tools

STAGES = ("load", "init", "context", "warm_up", "plan", "close")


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
            gpu = await first_idle(self.tools, sorted(gpus, key=lambda gpu: gpu.address != last.gpu))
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
        environment = environment_for(gpu)
        # A person wants to know what their own programs would get, so their cache is not replaced.
        placement = await self._judge.place_cuda_cache(config, environment, may_move=not self.tools.for_a_person)
        if placement.private_path:
            return environment | {"CUDA_CACHE_PATH": placement.private_path}
        if {"unresponsive", "lock_stuck"}.intersection(placement.cache.judgement.found):
            raise Stopped(Probe(gpu.address, "skipped", "cache_hung", detail="a plan would hang while holding the GPU"))
        return environment

    async def _run(self, config: Config, gpu: GpuStatus, environment: Mapping[str, str]) -> tuple[str, float]:
        """One new process: the versions that it loaded, and its plan's time."""
        stages = await run_stages(self.tools, config, gpu, environment, STAGES)
        return str(stages["load"].value), float(stages["plan"].value or 0)
