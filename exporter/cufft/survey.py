"""Runs the cuFFT probe on one free GPU of each model."""

import os
import time
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from exporter.base.units import printable
from exporter.config import Config
from exporter.core.snapshot import GpuStatus
from exporter.core.survey import EXPIRY_INTERVALS, Records, Survey, SurveyContext
from exporter.cufft.guard import Guard, open_guard
from exporter.cufft.plan_run import environment_for, run_stages, visible_gpus
from exporter.cufft.readings import Probe, Probes, Stopped
from exporter.cufft.source import PlanProbe
from exporter.jit_cache.checker import CacheChecker
from exporter.jit_cache.moves import with_moves
from exporter.jit_cache.readings import FIXED_BY_MOVING, CacheUser, Problem

STAGES = (PlanProbe.load, PlanProbe.init, PlanProbe.context, PlanProbe.warm_up, PlanProbe.plan, PlanProbe.close)


class TimedCache(NamedTuple):
    """The CUDA cache that a probe uses: the variables that select it, and the Probe's two fields that describe it."""

    variables: dict[str, str]
    description: str
    problems: tuple[Problem, ...] | None


class CufftSurvey(Survey):
    """Times a plan on one free GPU of each model, and once more with the cache off for comparison."""

    name = "cufft"
    holds_gpu = True
    is_light = False

    def __init__(self, context: SurveyContext) -> None:
        super().__init__(context)
        self._checker = CacheChecker(context.workers)
        self._probes: dict[str, Probe] = {}
        self._controls: dict[str, tuple[object, float]] = {}

    def settings(self, config: Config) -> object:
        return config.cufft, config.owners.kubelet_socket, config.owners.prolog_dir

    def interval_seconds(self, config: Config) -> float | None:
        return config.cufft.interval if config.cufft.enabled else None

    async def take(self, config: Config) -> Records:
        return (await self.probe_each_model(config),)

    async def probe_each_model(self, config: Config) -> Probes:
        by_model: dict[str, list[GpuStatus]] = {}
        for gpu in visible_gpus(await self.context.recent_snapshot()):
            by_model.setdefault(gpu.identity.model, []).append(gpu)
        self._probes = {model: await self._probe(config, model, alike) for model, alike in by_model.items()}
        return Probes(self._probes.values())

    async def _probe(self, config: Config, model: str, gpus: list[GpuStatus]) -> Probe:
        last = self._probes.get(model, Probe(gpus[0].address, "skipped"))
        try:
            async with open_guard(self.context, config) as guard:
                # The same GPU as last time if it is free, so that the series stay put.
                gpu = await guard.first_free(sorted(gpus, key=lambda gpu: gpu.address != last.gpu))
                return replace(await self._measure(guard, config, gpu), failures=last.failures)
        except Stopped as stopped:
            probe = stopped.probe
        succeeded_at = probe.succeeded_at_seconds or last.succeeded_at_seconds
        if probe.outcome == "failed":
            return replace(probe, succeeded_at_seconds=succeeded_at, failures=last.failures + 1)
        if probe.warm_seconds or probe.reason == "cache_hung":
            last = replace(probe, succeeded_at_seconds=succeeded_at, failures=last.failures)
        if time.time() - (succeeded_at or 0) > EXPIRY_INTERVALS * config.cufft.interval:
            last = replace(last, warm_seconds=None, disabled_seconds=None)
        return replace(last, outcome="skipped", reason=probe.reason, stage="", detail=probe.detail)

    async def _measure(self, guard: Guard, config: Config, gpu: GpuStatus) -> Probe:
        model = gpu.identity.model
        cache = await self._choose_cache(config, gpu)
        probe = Probe(gpu.address, "ok", cache=cache.description, cache_problems=cache.problems)
        if {"unresponsive", "lock_stuck"}.intersection(cache.problems or ()):
            detail = "a plan would hang while holding the GPU"
            raise Stopped(replace(probe, outcome="skipped", reason="cache_hung", detail=detail))
        environment = environment_for(gpu) | cache.variables
        versions, seconds = await self._run(guard, config, gpu, environment)
        conditions = versions, gpu.identity.driver_version, config.cufft.shape
        is_new = self._controls.get(model, (None,))[0] != conditions
        if is_new or seconds > config.cufft.slow_above:
            # That run may have been the one that filled the cache.
            _, seconds = await self._run(guard, config, gpu, environment)
        success = replace(probe, detail=versions, warm_seconds=seconds, succeeded_at_seconds=time.time())
        if is_new:
            try:
                _, control_seconds = await self._run(guard, config, gpu, environment | {"CUDA_CACHE_DISABLE": "1"})
            except Stopped as stopped:
                control = stopped.probe
                ended = replace(success, outcome=control.outcome, reason=control.reason, stage=control.stage)
                raise Stopped(replace(ended, detail=f"with the cache off: {control.detail}")) from None
            self._controls[model] = conditions, control_seconds
        return replace(success, disabled_seconds=self._controls[model][1])

    async def _choose_cache(self, config: Config, gpu: GpuStatus) -> TimedCache:
        """Checks the caller's CUDA cache and returns it, or a private one if the daemon's default is unusable."""
        environment, for_a_person = environment_for(gpu), self.context.for_a_person
        own = CacheUser("self", ("cuda",), about_to_use=True)
        (cache,) = await self._checker.check_every_kind(
            own, config, wanted=lambda cache: cache.status.kind == "cuda", environment=environment
        )
        # A person wants to know what their own programs would get, so their cache is not replaced.
        if not for_a_person and not cache.is_chosen:
            (cache,) = await with_moves(self.context.workers, config, [cache], environment, create=True)
        problems = tuple(cache.status.found)
        if cache.move and cache.move.folder:
            folder = os.fsdecode(cache.move.folder)
            description = f"the private cache {printable(folder)} (the exporter's own is unusable)"
            remaining = tuple(problem for problem in problems if problem not in FIXED_BY_MOVING)
            return TimedCache({"CUDA_CACHE_PATH": folder}, description, remaining)
        whose = "your" if for_a_person else "the exporter's own"
        description = f"{whose} cache {cache.path}".rstrip()
        if cache.status.blind and not problems:
            return TimedCache({}, description, None)
        return TimedCache({}, description, problems)

    async def _run(
        self, guard: Guard, config: Config, gpu: GpuStatus, environment: Mapping[str, str]
    ) -> tuple[str, float]:
        """Makes a plan in a new process, and returns the versions that it loaded and the plan's time."""
        stages = await run_stages(guard, config, gpu, environment, STAGES)
        return str(stages[PlanProbe.load].value), float(stages[PlanProbe.plan].value or 0)
