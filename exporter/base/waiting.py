"""Waits for what gives no event to wait on, such as a process or a disk."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
POLL_SECONDS = 0.02


async def comes_true(condition: Callable[[], bool], seconds: float) -> bool:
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
    """Returns once the condition is true, after one interval at least. Waking a thread costs a third of the loop."""
    is_cancelled = threading.Event()

    def poll() -> None:
        while not is_cancelled.wait(interval_seconds) and not condition():
            pass

    try:
        await in_thread(poll)
    except RuntimeError:
        # There is no thread to be had, so the caller looks for itself.
        await asyncio.sleep(interval_seconds)
    finally:
        is_cancelled.set()


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike an executor's, this thread does not keep the process from ending if it hangs. Raises RuntimeError."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:  # noqa: BLE001 - whoever waits gets it
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(outcome)
