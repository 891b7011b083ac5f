"""A single reading, for the commands that do not serve."""

import asyncio

from exporter.config import Config
from exporter.readings import Snapshot
from exporter.sampling.sampler import Sampler


def read_once(config: Config, *, simulated: bool) -> Snapshot:
    async def read() -> Snapshot:
        sampler = Sampler(config, simulated=simulated)
        try:
            await sampler.warm_up()
            return await sampler.snapshot()
        finally:
            await sampler.close()

    return asyncio.run(read())
