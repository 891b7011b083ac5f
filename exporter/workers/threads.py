"""Runs a source on the server's own threads, for quick work that would cost far less than starting Python."""

import asyncio
import os
from collections.abc import Callable
from functools import cache
from typing import Any, Concatenate, Generic

from exporter.base.privileges import keep_only_capabilities
from exporter.base.records import Failure, SourceError
from exporter.base.waiting import in_thread
from exporter.workers.worker import Outcome, P, S, T


class ThreadWorker(Generic[S]):
    """Takes the place of a one-shot worker, with a thread for each call. The source is made by the first call.

    A thread cannot be killed, so a call that misses its deadline is in `stuck` until it returns. The source must not
    load a vendor library or change anything that the whole process shares.
    """

    def __init__(self, make_source: Callable[[], S], stuck: set[asyncio.Future[Any]]) -> None:
        self._source = cache(make_source)
        self._stuck = stuck

    async def call(
        self, seconds: float, method: Callable[Concatenate[S, P], T], /, *arguments: P.args, **keywords: P.kwargs
    ) -> Outcome[T]:
        """Calls a method of the source, and allows it this many seconds."""

        def work() -> Outcome[T]:
            try:
                if os.geteuid() != 0:
                    # A worker process has no capabilities either. This affects only this thread.
                    keep_only_capabilities(0)
                return Outcome(method(self._source(), *arguments, **keywords))
            except SourceError as error:
                return Outcome(failure=error.failure)
            except Exception as error:  # noqa: BLE001 - as in a worker, it must cost only this call
                return Outcome(failure=Failure("error", ascii(error)[:300], origin="exporter"))

        try:
            answer = in_thread(work)
        except RuntimeError:
            return Outcome(failure=Failure("error", "no thread could be started", origin="exporter"))
        await asyncio.wait([answer], timeout=seconds)
        if answer.done():
            return answer.result()
        self._stuck.add(answer)
        answer.add_done_callback(self._stuck.discard)
        return Outcome(failure=Failure("timeout", f"no answer within {seconds:g} s", origin="exporter"))
