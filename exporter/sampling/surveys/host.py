"""The host, and whether the CUDA driver starts on it."""

import os

from exporter.config import Config
from exporter.readings.base import Failure
from exporter.readings.snapshot import Surveys
from exporter.readings.software import CudaStart
from exporter.sampling.protocol import Call
from exporter.sampling.surveys.cuda_errand import cuda_errand
from exporter.sampling.surveys.schedule import Survey
from exporter.sources.host import read_host

START_SOURCE = "exporter.sources.cuda.start:StartSource"
# With persistence mode off, starting eight GPUs can take many seconds.
START_SECONDS = 60


class HostSurvey(Survey):
    name = "host"

    def interval_seconds(self, config: Config) -> float | None:
        return 3600

    async def take(self, config: Config) -> Surveys:
        return Surveys(host=read_host(config.sampling.procfs))


class CudaSurvey(Survey):
    name = "cuda"
    _settled = False

    def settings(self, config: Config) -> object:
        return config.doctor.cuda_init, config.doctor.cuda_init_interval

    def interval_seconds(self, config: Config) -> float | None:
        # At boot the driver or the fabric manager may simply not be up yet, and that must not stand for an hour.
        interval = config.doctor.cuda_init_interval
        return (interval if self._settled else min(interval, 60)) if config.doctor.cuda_init else None

    async def take(self, config: Config) -> Surveys:
        self._settled = False
        gpus = [gpu for gpu in (await self.tools.recent_snapshot()).gpus if gpu.vendor == "nvidia"]
        if not any(gpu.reading for gpu in gpus):
            return Surveys()
        if any(gpu.failure and gpu.failure.reason == "timeout" for gpu in gpus):
            return Surveys(cuda=CudaStart(Failure("timeout", "it was not tried, because it would hang on a stuck GPU")))
        environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        async with cuda_errand(self.tools.errands, START_SOURCE, config, environment) as errand:
            outcome = await errand.ask(Call("start"), CudaStart, START_SECONDS)
        self._settled = outcome.failure is None or outcome.failure.reason == "no_library"
        return Surveys(cuda=outcome.value or CudaStart(outcome.failure))
