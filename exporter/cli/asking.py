"""The error and the retry loop that the HTTP client and the control socket client share."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
TIMEOUT_SECONDS = 2
RETRY_SECONDS = 0.25


class NoAnswer(Exception):
    """The daemon could not be reached, or gave no usable answer. The message tells the user why."""


def ask_until(ask_once: Callable[[float], T], is_settled: Callable[[T], bool], seconds: float) -> T:
    """Calls `ask_once` until `is_settled` accepts its answer or the time is up, and returns the last answer.

    Each call gets the remaining time as its timeout, but at least 2 s.
    """
    give_up_at = time.monotonic() + seconds
    while True:
        answer = ask_once(max(give_up_at - time.monotonic(), TIMEOUT_SECONDS))
        left = give_up_at - time.monotonic()
        if is_settled(answer) or left <= 0:
            return answer
        time.sleep(min(RETRY_SECONDS, left))
