"""Stands in for every survey under `--demo`."""

from exporter.config import Config
from exporter.readings.snapshot import Surveys
from exporter.sampling.surveys.schedule import Tools
from exporter.sources.demo_surveys import simulated_surveys


class DemoSurvey:
    name = "demo_surveys"

    def __init__(self, tools: Tools) -> None:
        pass

    def settings(self, config: Config) -> object:
        return None

    def interval_seconds(self, config: Config) -> float | None:
        return 15

    async def take(self, config: Config) -> Surveys:
        return simulated_surveys()
