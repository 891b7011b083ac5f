"""Schedules the checks of the host, CUDA, the Hugging Face cache and Hub, Python environments and models."""

import asyncio
import math
import os
import random
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from exporter.base.records import Failure
from exporter.base.units import printable
from exporter.config import Config
from exporter.core.snapshot import GpuStatus
from exporter.core.survey import Records, Survey, SurveyContext
from exporter.cufft.plan_run import cuda_worker
from exporter.doctor.cuda_state import cuda_state
from exporter.doctor.readings import CudaStart, Environment, Environments, Hub, Model, Models, ModelStore
from exporter.doctor.source.cuda_start import StartSource
from exporter.doctor.source.environments import EnvironmentSource
from exporter.doctor.source.host import read_host
from exporter.doctor.source.hub import HubSource, StoreSource
from exporter.doctor.source.models import ModelSource, model_name
from exporter.workers.worker import Outcome, S, T

# With persistence mode off, starting eight GPUs can take many seconds.
START_SECONDS = 60
# At boot the driver may simply not be up yet, and that must not stand for an hour.
RETRY_SECONDS = 60
# Well within the minute that a failure must last, so that the verdict rests on several tries.
CONFIRM_SECONDS = 20
NOT_TRIED = Failure("timeout", "it was not tried, because it would hang on a stuck GPU", origin="exporter")
HUB_SECONDS = 9


class HostSurvey(Survey):
    """Reads the operating system and the CPU once an hour."""

    name = "host"

    def interval_seconds(self, config: Config) -> float | None:
        return 3600

    async def take(self, config: Config) -> Records:
        return (read_host(config.sampling.procfs, config.sampling.sysfs),)


class CudaSurvey(Survey):
    """Tests whether CUDA starts, and soon tries again if it does not."""

    name = "cuda"
    holds_gpu = True
    is_light = False
    _retry_seconds: float = RETRY_SECONDS
    _has_failed = False  # at the last try, through a fault of the node's
    _last_answer = CudaStart(NOT_TRIED)
    _has_gpus = True  # that NVML could read, at the last try

    def settings(self, config: Config) -> object:
        return config.doctor.cuda_init, config.doctor.cuda_init_interval, config.sampling.ignore_gpus

    def interval_seconds(self, config: Config) -> float | None:
        return min(config.doctor.cuda_init_interval, self._retry_seconds) if config.doctor.cuda_init else None

    def early_seconds(self, config: Config) -> float:
        return 0 if self._has_gpus else RETRY_SECONDS / 2

    async def take(self, config: Config) -> Records:
        had_failed, self._has_failed, self._retry_seconds = self._has_failed, False, RETRY_SECONDS
        snapshot = await self.context.recent_snapshot()
        gpus = [gpu for gpu in snapshot.gpus if gpu.vendor == "nvidia"]
        self._has_gpus = any(gpu.reading for gpu in gpus)
        if not self._has_gpus:
            return ()
        if any(gpu.failure and gpu.failure.reason == "timeout" and not gpu.late_reading for gpu in gpus):
            self._retry_seconds = CONFIRM_SECONDS
            return (CudaStart(NOT_TRIED),)
        try:
            start = self._last_answer = await self._try(config, _cuda_environment(gpus, config))
        except OSError as error:
            start = CudaStart(Failure("error", f"it could not be tried: {error.strerror}", origin="exporter"))
        if start.failure is None or start.failure.reason == "no_library":
            self._retry_seconds = math.inf
            return (start,)
        if cuda_state(start, snapshot).outcome == "fails":
            self._has_failed, self._retry_seconds = True, CONFIRM_SECONDS
        return (replace(start, is_first_failure=not had_failed),)

    async def _try(self, config: Config, environment: dict[str, str]) -> CudaStart:
        source = partial(StartSource, config.sampling.procfs)
        async with cuda_worker(self.context.workers, source, config, environment) as worker:
            if worker.stuck_stage:
                return self._last_answer  # that call still hangs
            prepared = await worker.call(START_SECONDS, StartSource.prepare)
            if failure := prepared.failure:
                # A worker that does not start, or a library that does not load, has not reached the driver.
                return CudaStart(failure if failure.stuck_call else replace(failure, origin="exporter"))
            outcome = await worker.call(START_SECONDS, StartSource.start)
        if (failure := outcome.failure) and prepared.value:
            return CudaStart(replace(failure, detail=f"{failure.detail}, and {prepared.value}", origin="exporter"))
        return outcome.value or CudaStart(failure)


def _cuda_environment(gpus: list[GpuStatus], config: Config) -> dict[str, str]:
    """Returns the exporter's environment without whatever hides GPUs from CUDA or changes its calls."""
    environment = {}
    for name, value in os.environ.items():
        if name != "LD_PRELOAD" and (not name.startswith("CUDA_") or name.startswith("CUDA_CACHE_")):
            environment[name] = value
    uuids = [gpu.identity.uuid for gpu in gpus if gpu.reading]
    if config.sampling.ignore_gpus and all(uuids):
        # An ignored GPU may be broken, and one broken GPU can fail the whole call.
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    return environment


async def _ask_each(
    context: SurveyContext, config: Config, source: partial[S], method: Callable[[S, str], T], paths: tuple[str, ...]
) -> list[Outcome[T]]:
    """Calls `method` on each path, with a thread for each, so that a hung mount costs only the paths on it."""
    async with context.workers.start(source, config, target=repr(paths)) as worker:
        return await asyncio.gather(*(worker.call(config.doctor.timeout, method, path) for path in paths))


class StoreSurvey(Survey):
    """Checks the Hugging Face cache. The daemon checks only a configured one, as no job uses its own home."""

    name = "hf_cache"

    def settings(self, config: Config) -> object:
        return config.doctor

    def interval_seconds(self, config: Config) -> float | None:
        return config.doctor.interval if config.doctor.hf_cache or self.context.checks_callers_home else None

    async def take(self, config: Config) -> Records:
        method = StoreSource.as_caller if self.context.checks_callers_home else StoreSource.as_owner
        source, path = partial(StoreSource, config), config.doctor.hf_cache or ""
        outcome = await self.context.workers.run(source, config, config.doctor.timeout, method, path)
        return (outcome.value or ModelStore(path, outcome.failure),)


class HubSurvey(Survey):
    """Asks the Hugging Face Hub, seldom and at random times, because a fleet shares one quota with its jobs."""

    name = "hub"
    is_light = False

    def settings(self, config: Config) -> object:
        return config.doctor.hub, config.doctor.hub_model, config.doctor.hub_interval

    def first_delay_seconds(self, config: Config) -> float:
        return random.uniform(0, config.doctor.hub_interval / 12)

    def interval_seconds(self, config: Config) -> float | None:
        return config.doctor.hub_interval * random.uniform(0.8, 1.2) if config.doctor.hub else None

    async def take(self, config: Config) -> Records:
        outcome = await self.context.workers.run(partial(HubSource, config), config, HUB_SECONDS, HubSource.ask)
        # Only the reason, since the detail of an unforeseen error could hold the token.
        reason = (outcome.failure or Failure("error")).reason
        return (outcome.value or Hub("The Hub", "unreachable", detail=reason),)


class EnvironmentSurvey(Survey):
    """Reads each Python environment in `doctor.python`."""

    name = "environments"

    def settings(self, config: Config) -> object:
        return config.doctor

    def interval_seconds(self, config: Config) -> float | None:
        return config.doctor.interval if config.doctor.python else None

    async def take(self, config: Config) -> Records:
        paths = config.doctor.python
        outcomes = await _ask_each(self.context, config, partial(EnvironmentSource), EnvironmentSource.inspect, paths)
        found = (it.value or Environment(printable(path), it.failure) for path, it in zip(paths, outcomes, strict=True))
        return (Environments({environment.path: environment for environment in found}.values()),)


class ModelSurvey(Survey):
    """Reads each model folder in `models.paths`."""

    name = "models"

    def settings(self, config: Config) -> object:
        return config.models, config.doctor.timeout

    def interval_seconds(self, config: Config) -> float | None:
        return config.models.interval if config.models.paths else None

    async def take(self, config: Config) -> Records:
        paths = config.models.paths
        outcomes = await _ask_each(self.context, config, partial(ModelSource), ModelSource.describe, paths)
        models = {
            path: outcome.value or Model(model_name(path), printable(path), outcome.failure)
            for path, outcome in zip(paths, outcomes, strict=True)
        }.values()
        names = [model.name for model in models]
        return (Models(replace(it, name=it.path) if names.count(it.name) > 1 else it for it in models),)
