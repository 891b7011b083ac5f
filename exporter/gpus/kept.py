"""Caches driver answers that need not be fetched at every reading, because each call takes locks that jobs need."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from exporter.base.records import Failure, SourceError

T = TypeVar("T")
# A little under a minute, so that a scraper whose interval divides a minute gets a new answer in each.
KEEP_SECONDS = 57.0


class KeptAnswer(NamedTuple):
    """A cached value, or the Failure that says it is unsupported, with the conditions under which it is valid."""

    value: Any
    unsupported: Failure | None
    stamp: object
    expires_at: float


class KeptAnswers:
    """Caches some of one GPU's answers. "Unsupported" is cached for a minute, and other failures are not cached."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._answers: dict[Hashable, KeptAnswer] = {}

    def get(
        self,
        name: Hashable,
        ask: Callable[[], T],
        *,
        stamp: object = None,
        seconds: float = KEEP_SECONDS,
        keep_if: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """Returns the cached answer, or calls `ask` if `seconds` have passed or `stamp` has changed.

        `stamp` is whatever the answer depends on. With infinite `seconds` nothing would ever correct a wrong value, so
        the value is cached only once two answers in a row agree.
        """
        now, kept = self._clock(), self._answers.get(name)
        if kept and kept.stamp == stamp and now < kept.expires_at:
            if kept.unsupported:
                raise SourceError(kept.unsupported.reason, kept.unsupported.detail, kept.unsupported.origin)
            value: T = kept.value
            return value
        self._answers.pop(name, None)
        try:
            value = ask()
        except SourceError as error:
            if error.failure.reason == "unsupported":
                self._answers[name] = KeptAnswer(None, error.failure, stamp, now + KEEP_SECONDS)
            raise
        if math.isinf(seconds) and (kept is None or kept.value != value):
            seconds = 0
        if keep_if(value):
            self._answers[name] = KeptAnswer(value, None, stamp, now + seconds)
        return value

    def forget(self) -> None:
        self._answers.clear()
