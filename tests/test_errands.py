"""A pause or a reload stops a survey by cancelling it, so no wait inside an errand may lose a cancellation."""

import asyncio

import pytest

from exporter.config import Config
from exporter.sampling.errands import Errands
from exporter.sampling.protocol import Call


@pytest.mark.parametrize("wait", ["start", "finish"])
def test_a_cancellation_just_as_a_wait_ends_is_not_lost(wait):
    async def cancel_after(turns):
        errands = Errands()
        async with errands.start("exporter.sources.demo:DemoSource", Config()) as errand:
            task = asyncio.create_task(errand.ask(Call("count"), int, 30))
            await asyncio.sleep(0)
            errand.worker.terminate()
            errand.worker.process.wait()
            if wait == "finish":
                await task
                task = asyncio.create_task(errand.finish())
            for _ in range(turns):
                await asyncio.sleep(0)
            was_running = task.cancel()
            await asyncio.wait([task])
        await errands.nursery.close()
        return was_running, task.cancelled()

    assert {asyncio.run(cancel_after(turns)) for turns in range(8)} == {(True, True), (False, False)}
