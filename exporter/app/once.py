"""A single reading, for the commands that do not serve."""

import asyncio
import time
from collections.abc import Callable

from msgspec.structs import replace

from exporter.app.sampler import Sampler
from exporter.config import Config
from exporter.core.snapshot import Snapshot
from exporter.core.survey import Survey
from exporter.workers.forking import forking_allowed

PROGRESS_SECONDS = 0.5


@forking_allowed()
def read_once(
    config: Config,
    is_wanted: Callable[[Survey], bool],
    *,
    simulated: bool,
    for_a_person: bool = False,
    on_wait: Callable[[list[str]], None] = lambda _: None,
) -> Snapshot:
    """Returns one reading of the GPUs, with the results of the wanted surveys, which run at the same time.

    A survey that has not finished by `doctor.deadline` is reported as timed out.
    """
    if for_a_person:
        # Without persistence mode, NVML initialises every GPU again, which takes seconds.
        patience = max(config.sampling.startup_deadline, config.doctor.deadline)
        config = replace(config, sampling=replace(config.sampling, startup_deadline=patience))

    async def read() -> Snapshot:
        deadline = time.monotonic() + config.doctor.deadline
        sampler = Sampler(config, simulated=simulated, for_a_person=for_a_person)
        try:
            reading = asyncio.create_task(sampler.first_snapshot(), name="GPUs")
            pending: set[asyncio.Task[object]] = {reading, *sampler.surveys.start_once(config, is_wanted)}
            while pending and (time.monotonic() < deadline or reading in pending):
                _, pending = await asyncio.wait(pending, timeout=PROGRESS_SECONDS)
                on_wait(sorted(task.get_name() for task in pending))
            return sampler.with_surveys(reading.result())
        finally:
            await sampler.close(grace_seconds=0.5)

    return asyncio.run(read())
