"""Helpers that wait for a condition, an event or a thread without blocking the event loop."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
POLL_SECONDS = 0.02


async def comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    """Polls the condition, and returns True once it is true, or False after this many seconds."""
    give_up_at = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= give_up_at:
            return False
        await asyncio.sleep(POLL_SECONDS)
    return True


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Waits until the event is set, and sets it after this many seconds if nothing else has."""
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()


async def poll_in_thread(condition: Callable[[], bool], interval_seconds: float) -> None:
    """Returns once the condition is true, after at least one interval.

    It polls in a thread, because waking a thread costs a third as much as waking the event loop.
    """
    is_cancelled = threading.Event()

    def poll() -> None:
        while not is_cancelled.wait(interval_seconds) and not condition():
            pass

    try:
        await in_thread(poll)
    except RuntimeError:
        # No thread could be started, so this returns after one interval and the caller checks the condition.
        await asyncio.sleep(interval_seconds)
    finally:
        is_cancelled.set()


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Runs `work` in a new thread and returns its future. Raises RuntimeError if no thread can be started.

    Unlike an executor's thread, this one does not keep the process from exiting if it hangs.
    """
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:  # noqa: BLE001 - whoever waits gets it
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)
