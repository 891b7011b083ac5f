"""The Hugging Face cache and Hub, Python environments, and models."""

import asyncio
import random
from typing import TypeVar

from msgspec.structs import replace

from exporter.config import Config
from exporter.readings.base import Failure
from exporter.readings.snapshot import Surveys
from exporter.readings.software import Environment, Hub, Model, ModelStore
from exporter.sampling.protocol import Call
from exporter.sampling.surveys.schedule import Survey, Tools
from exporter.sampling.worker import Outcome
from exporter.sources.models.source import model_name
from exporter.sources.units import printable

T = TypeVar("T")
HUB_SECONDS = 9


async def _ask_each(
    tools: Tools, config: Config, method: str, paths: tuple[str, ...], result: type[T]
) -> list[Outcome[T]]:
    """One worker with a thread for each path, so that a hung mount costs only the paths on it."""
    source_class, _, name = method.rpartition(".")
    async with tools.errands.start(source_class, config, subject=repr(paths)) as errand:
        asked = (errand.ask(Call(name, str(number)), result, config.doctor.timeout) for number in range(len(paths)))
        return await asyncio.gather(*asked)


class StoreSurvey(Survey):
    """A service account's own home is nobody's model cache, so the daemon looks only at a configured one."""

    name = "hf_cache"

    def settings(self, config: Config) -> object:
        return config.doctor

    def interval_seconds(self, config: Config) -> float | None:
        return config.doctor.interval if config.doctor.hf_cache or self.tools.for_a_person else None

    async def take(self, config: Config) -> Surveys:
        call = Call("as_caller" if self.tools.for_a_person else "as_owner")
        source, path = "exporter.sources.hub:StoreSource", config.doctor.hf_cache or ""
        outcome = await self.tools.errands.ask(source, config, call, ModelStore, config.doctor.timeout, path)
        return Surveys(store=outcome.value or ModelStore(path, outcome.failure))


class HubSurvey(Survey):
    """A fleet shares one quota with its jobs, so nodes ask seldom and not in step."""

    name = "hub"

    def settings(self, config: Config) -> object:
        return config.doctor.hub, config.doctor.hub_model, config.doctor.hub_interval

    def first_delay_seconds(self, config: Config) -> float:
        return random.uniform(0, config.doctor.hub_interval / 12)

    def interval_seconds(self, config: Config) -> float | None:
        return config.doctor.hub_interval * random.uniform(0.8, 1.2) if config.doctor.hub else None

    async def take(self, config: Config) -> Surveys:
        outcome = await self.tools.errands.ask("exporter.sources.hub:HubSource", config, Call("ask"), Hub, HUB_SECONDS)
        # Only the reason, since the detail of an unforeseen error could hold the token.
        reason = (outcome.failure or Failure("error")).reason
        return Surveys(hub=outcome.value or Hub("The Hub", "unreachable", detail=reason))


class EnvironmentSurvey(Survey):
    name = "environments"

    def settings(self, config: Config) -> object:
        return config.doctor

    def interval_seconds(self, config: Config) -> float | None:
        return config.doctor.interval if config.doctor.python else None

    async def take(self, config: Config) -> Surveys:
        paths, method = config.doctor.python, "exporter.sources.environments:EnvironmentSource.inspect"
        outcomes = await _ask_each(self.tools, config, method, paths, Environment)
        found = (it.value or Environment(printable(path), it.failure) for path, it in zip(paths, outcomes, strict=True))
        return Surveys(environments=tuple({environment.path: environment for environment in found}.values()))


class ModelSurvey(Survey):
    name = "models"

    def settings(self, config: Config) -> object:
        return config.models, config.doctor.timeout

    def interval_seconds(self, config: Config) -> float | None:
        return config.models.interval if config.models.paths else None

    async def take(self, config: Config) -> Surveys:
        paths, method = config.models.paths, "exporter.sources.models.source:ModelSource.describe"
        outcomes = await _ask_each(self.tools, config, method, paths, Model)
        models = {
            path: outcome.value or Model(model_name(path), printable(path), outcome.failure)
            for path, outcome in zip(paths, outcomes, strict=True)
        }.values()
        names = [model.name for model in models]
        return Surveys(models=tuple(replace(it, name=it.path) if names.count(it.name) > 1 else it for it in models))
