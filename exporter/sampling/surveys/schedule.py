"""Runs the surveys, and keeps what they last found until it expires."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from typing import ClassVar, NamedTuple

from msgspec.structs import asdict

from exporter.config import Config
from exporter.readings.base import Failure
from exporter.readings.gpu import Occupancy
from exporter.readings.snapshot import Snapshot, SourceStatus, Surveys
from exporter.sampling.errands import Errands
from exporter.sampling.worker import Outcome

# A survey has timeouts of its own, so only a fault in the exporter lets its results grow this old.
EXPIRY_INTERVALS = 3
EXPIRY_MARGIN_SECONDS = 300


class Tools(NamedTuple):
    errands: Errands
    recent_snapshot: Callable[[], Awaitable[Snapshot]]
    occupancy: Callable[[str], Awaitable[Outcome[Occupancy]]]
    for_a_person: bool


class Survey(ABC):
    name: ClassVar[str]

    def __init__(self, tools: Tools) -> None:
        self.tools = tools

    def settings(self, config: Config) -> object:
        """What it depends on. A reload that changes this starts it afresh."""
        return None

    def first_delay_seconds(self, config: Config) -> float:
        return 0

    @abstractmethod
    def interval_seconds(self, config: Config) -> float | None:
        """None if it is off."""

    @abstractmethod
    async def take(self, config: Config) -> Surveys:
        """Sets its own fields, and leaves the others."""


class Taken(NamedTuple):
    found: Surveys
    status: SourceStatus
    expires_at: float


class Schedule:
    def __init__(self, surveys: Iterable[Survey]) -> None:
        self._surveys = list(surveys)
        self._loops: dict[str, tuple[object, asyncio.Task[None]]] = {}
        self._taken: dict[str, Taken] = {}

    def current(self) -> tuple[Surveys, list[SourceStatus]]:
        fresh = [taken for taken in self._taken.values() if taken.expires_at > time.monotonic()]
        fields = {name: value for it in fresh for name, value in asdict(it.found).items() if value is not None}
        return Surveys(**fields), sorted((taken.status for taken in fresh), key=lambda status: status.source)

    def start_once(self, config: Config, names: Iterable[str]) -> list[asyncio.Task[None]]:
        for survey in self._surveys:
            if survey.name in names and survey.interval_seconds(config):
                unfinished = SourceStatus(survey.name, failure=Failure("timeout"), is_survey=True)
                self._taken[survey.name] = Taken(Surveys(), unfinished, math.inf)
                self._loops[survey.name] = None, asyncio.create_task(self._take(survey, config), name=survey.name)
        return [task for _, task in self._loops.values()]

    def follow(self, config: Config, without: Iterable[str]) -> None:
        """Starts, restarts or stops each survey to match the config."""
        for survey in self._surveys:
            settings, is_wanted = survey.settings(config), survey.name not in without
            if not is_wanted or survey.name not in self._loops or self._loops[survey.name][0] != settings:
                self.stop(survey.name)
                self._taken.pop(survey.name, None)
                if is_wanted:
                    self._loops[survey.name] = settings, asyncio.create_task(self._repeat(survey, config))

    def stop(self, *names: str) -> None:
        for name in names or list(self._loops):
            if name in self._loops:
                self._loops.pop(name)[1].cancel()

    async def _repeat(self, survey: Survey, config: Config) -> None:
        await asyncio.sleep(survey.first_delay_seconds(config))
        while survey.interval_seconds(config):
            await self._take(survey, config)
            await asyncio.sleep(survey.interval_seconds(config) or 0)

    async def _take(self, survey: Survey, config: Config) -> None:
        started, found, failure = time.monotonic(), Surveys(), None
        try:
            found = await survey.take(config)
        except Exception as error:  # noqa: BLE001 - a broken survey must cost only its own results
            failure = Failure("error", ascii(error))
        status = SourceStatus(survey.name, failure=failure, duration_seconds=time.monotonic() - started, is_survey=True)
        expires_at = (
            time.monotonic() + (survey.interval_seconds(config) or 0) * EXPIRY_INTERVALS + EXPIRY_MARGIN_SECONDS
        )
        self._taken[survey.name] = Taken(found, status, expires_at)
