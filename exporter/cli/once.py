"""A single reading, for the commands that do not serve."""

import asyncio
from collections.abc import Iterable

from exporter.config import Config
from exporter.readings.snapshot import Snapshot
from exporter.sampling.sampler import Sampler


def read_once(config: Config, surveys: Iterable[str], *, simulated: bool) -> Snapshot:
    async def read() -> Snapshot:
        sampler = Sampler(config, simulated=simulated)
        try:
            await sampler.warm_up()
            snapshot = await sampler.snapshot()
            await sampler.surveys.run_once(config, surveys)
            return sampler.with_surveys(snapshot)
        finally:
            await sampler.close()

    return asyncio.run(read())
