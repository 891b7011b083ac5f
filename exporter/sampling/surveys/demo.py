"""Stands in for every survey under `--demo`."""

from exporter.config import Config
from exporter.readings.snapshot import Surveys
from exporter.sampling.surveys.schedule import Survey
from exporter.sources.demo_surveys import simulated_surveys


class DemoSurvey(Survey):
    name = "demo_surveys"

    def interval_seconds(self, config: Config) -> float | None:
        return 15

    async def take(self, config: Config) -> Surveys:
        return simulated_surveys()
