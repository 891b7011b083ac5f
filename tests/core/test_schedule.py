"""When a survey runs, on a simulated clock."""

import asyncio
import time

import pytest

from exporter.config import Config
from exporter.core.survey import Schedule, Survey
from tests.rigs.simulated_workers import Machine, simulated


class Timed(Survey):
    name = "timed"

    def __init__(self, early):
        self.early, self.runs, self.started = early, [], time.monotonic()

    def interval_seconds(self, config):
        return 100

    def early_seconds(self, config):
        return self.early

    async def take(self, config):
        self.runs.append(round(time.monotonic() - self.started))
        return ()


@pytest.fixture
def machine():
    return Machine()


@pytest.mark.parametrize(("early", "runs"), [(0, [0, 100, 200]), (20, [0, 90, 190])])
@simulated
async def test_a_reading_may_start_a_survey_early_and_without_one_it_is_never_late(machine, early, runs):
    survey = Timed(early)
    schedule = Schedule([survey])
    schedule.follow(Config(), paused=False)
    for _ in range(8):
        await asyncio.sleep(15)
        schedule.record_reading(None)
    await asyncio.sleep(100)
    assert survey.runs == runs
