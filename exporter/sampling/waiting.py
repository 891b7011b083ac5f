"""Waits for a process, which gives no event to wait on."""

import asyncio
import time
from collections.abc import Callable

POLL_SECONDS = 0.02


async def comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    give_up_at = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= give_up_at:
            return False
        await asyncio.sleep(POLL_SECONDS)
    return True
