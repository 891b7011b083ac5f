"""Surveys are the slow sources. The Schedule runs them, and keeps what each last found until it expires."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from typing import ClassVar, NamedTuple

from exporter.base.host import is_in_own_image
from exporter.base.records import Failure
from exporter.base.waiting import wait_for_event
from exporter.config import Config
from exporter.core.gpu import Occupancy
from exporter.core.snapshot import Snapshot, SourceStatus
from exporter.workers.one_shot import OneShotWorkers
from exporter.workers.worker import Outcome

# A survey has timeouts of its own, so only a fault in the exporter lets its results grow this old.
EXPIRY_INTERVALS = 3
EXPIRY_MARGIN_SECONDS = 300
Records = tuple[object, ...]


async def _take_nothing(name: str) -> Records:
    return ()


class SurveyContext(NamedTuple):
    """The workers and the callbacks that a survey may use."""

    workers: OneShotWorkers
    recent_snapshot: Callable[[], Awaitable[Snapshot]]
    occupancy: Callable[[str], Awaitable[Outcome[Occupancy]]]
    for_a_person: bool
    hook_job_ids: Callable[[], set[str]] = set  # the jobs whose allocation the Slurm hook has reported
    take_now: Callable[[str], Awaitable[Records]] = _take_nothing  # runs another survey, by its name

    @property
    def checks_callers_home(self) -> bool:
        """Returns True if the caches in the caller's home matter, because the caller's jobs would use them."""
        return self.for_a_person and not is_in_own_image()


class Survey(ABC):
    """A slow source, such as a cache scan, that runs on an interval of its own. No scrape waits for a survey."""

    name: ClassVar[str]
    holds_gpu: ClassVar[bool] = False  # if True, `pause` stops it
    is_light: ClassVar[bool] = True  # if True, the `metrics` command runs it, perhaps every few seconds
    follows_readings: ClassVar[bool] = False  # if True, it also runs after each reading

    def __init__(self, context: SurveyContext) -> None:
        self.context = context

    def settings(self, config: Config) -> object:
        """Returns the settings that the survey depends on. A reload that changes them restarts the survey."""
        return None

    def first_delay_seconds(self, config: Config) -> float:
        return 0

    def early_seconds(self, config: Config) -> float:
        """Returns how long before its next run is due a reading may start that run, which saves a wake-up."""
        return 0

    def without_outdated(self, found: Records, snapshot: Snapshot, config: Config) -> Records:
        """Returns the last run's records without what a new reading makes untrue. It must not block."""
        return found

    @abstractmethod
    def interval_seconds(self, config: Config) -> float | None:
        """Returns the time between runs, or None if the survey is turned off."""

    @abstractmethod
    async def take(self, config: Config) -> Records:
        """Runs the survey once, and returns the records to add to each Snapshot."""


class Taken(NamedTuple):
    """What a survey found in its last run, and how that run ended."""

    found: Records
    status: SourceStatus
    expires_at: float


class Schedule:
    """Runs each survey in a task of its own. One that fails or hangs costs only its own records."""

    def __init__(self, surveys: Iterable[Survey]) -> None:
        self._surveys = list(surveys)
        self._loops: dict[str, tuple[object, asyncio.Task[None]]] = {}
        self._taken: dict[str, Taken] = {}
        self._config = Config()
        # For each survey that waits for its next run: from when a reading may start it, and the event that does.
        self._waiting: dict[Survey, tuple[float, asyncio.Event]] = {}

    def current(self) -> tuple[Records, list[SourceStatus]]:
        """Returns the records and the status of each survey whose last run has not expired."""
        fresh = [taken for taken in self._taken.values() if taken.expires_at > time.monotonic()]
        records = tuple(record for taken in fresh for record in taken.found)
        return records, sorted((taken.status for taken in fresh), key=lambda status: status.source)

    def start_once(self, config: Config, is_wanted: Callable[[Survey], bool]) -> list[asyncio.Task[None]]:
        for survey in self._surveys:
            if is_wanted(survey) and survey.interval_seconds(config):
                unfinished = SourceStatus(survey.name, failure=Failure("timeout"), is_survey=True)
                self._taken[survey.name] = Taken((), unfinished, math.inf)
                self._loops[survey.name] = None, asyncio.create_task(self._take(survey, config), name=survey.name)
        return [task for _, task in self._loops.values()]

    def follow(self, config: Config, *, paused: bool) -> None:
        """Starts, restarts or stops each survey to match the config."""
        self._config = config
        for survey in self._surveys:
            settings = survey.settings(config), config.sampling.sysfs, config.sampling.procfs
            is_wanted = not (paused and survey.holds_gpu)
            if not is_wanted or survey.name not in self._loops or self._loops[survey.name][0] != settings:
                self.stop(survey.name)
                self._taken.pop(survey.name, None)
                if is_wanted:
                    self._loops[survey.name] = settings, asyncio.create_task(self._repeat(survey, config))

    def record_reading(self, snapshot: Snapshot) -> None:
        """Drops the records that this reading makes untrue, and starts each survey that may run early."""
        for survey in self._surveys:
            if taken := self._taken.get(survey.name):
                found = survey.without_outdated(taken.found, snapshot, self._config)
                self._taken[survey.name] = Taken(found, taken.status, taken.expires_at)
        for earliest, is_due in self._waiting.values():
            if time.monotonic() >= earliest:
                is_due.set()

    async def take_now(self, name: str) -> Records:
        """Runs a survey once more, outside its interval, and returns what it found. One that is off finds nothing."""
        for survey in self._surveys:
            if survey.name == name and survey.interval_seconds(self._config):
                await self._take(survey, self._config)
                return self._taken[name].found
        return ()

    def stop(self, *names: str) -> None:
        for name in names or list(self._loops):
            if name in self._loops:
                self._loops.pop(name)[1].cancel()

    async def _repeat(self, survey: Survey, config: Config) -> None:
        await asyncio.sleep(survey.first_delay_seconds(config))
        is_due = asyncio.Event()
        while survey.interval_seconds(config):
            is_due.clear()
            if survey.follows_readings:
                self._waiting[survey] = 0, is_due  # even a reading that ends during this run
            else:
                self._waiting.pop(survey, None)
            # This uses the latest config, since a reload may change a timeout without restarting the survey.
            await self._take(survey, self._config)
            seconds = survey.interval_seconds(config) or 0
            earliest = time.monotonic() + seconds - survey.early_seconds(self._config)
            self._waiting.setdefault(survey, (earliest, is_due))
            await wait_for_event(is_due, seconds)

    async def _take(self, survey: Survey, config: Config) -> None:
        started, failure = time.monotonic(), None
        found: Records = ()
        try:
            found = await survey.take(config)
        except Exception as error:  # noqa: BLE001 - a broken survey must cost only its own results
            failure = Failure("error", ascii(error))
        status = SourceStatus(survey.name, failure=failure, duration_seconds=time.monotonic() - started, is_survey=True)
        expires_at = (
            time.monotonic() + (survey.interval_seconds(config) or 0) * EXPIRY_INTERVALS + EXPIRY_MARGIN_SECONDS
        )
        self._taken[survey.name] = Taken(found, status, expires_at)
