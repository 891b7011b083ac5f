"""Tracks every worker process, from its start until it has been reaped."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from exporter.workers.worker import S, Worker, WorkerSpec

MAX_UNREAPED = 4
SHUTDOWN_GRACE_SECONDS = 3.0


class WorkerPool:
    """Starts and stops workers, and keeps track of those that have been stopped and will not die."""

    def __init__(self) -> None:
        self._living: set[Worker[Any]] = set()
        self._dying: dict[Worker[Any], asyncio.Task[None]] = {}

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in (*self._living, *self._dying) if worker.process.returncode is None]

    @property
    def can_replace_stuck_worker(self) -> bool:
        """False while too many stopped workers have not exited.

        A process in uninterruptible sleep survives SIGKILL, and its replacement is likely to get stuck too.
        """
        return len(self._dying) < MAX_UNREAPED

    def start(self, spec: WorkerSpec[S]) -> Worker[S]:
        worker = Worker(spec)
        self._living.add(worker)
        return worker

    def stop(
        self,
        worker: Worker[S],
        kill_after_seconds: float,
        last_call: Callable[[Worker[S]], Awaitable[None]] | None = None,
    ) -> None:
        """Sends SIGTERM after any last call, and SIGKILL much later: a kill inside the driver has frozen GPUs."""
        if worker in self._living:
            self._living.remove(worker)

            async def end() -> None:
                if last_call:
                    await last_call(worker)
                    worker.terminate()
                await worker.reap(kill_after_seconds)

            if not last_call:
                worker.terminate()
            self._dying[worker] = asyncio.create_task(end())
            self._dying[worker].add_done_callback(lambda _: self._dying.pop(worker))

    async def close(self, grace_seconds: float = SHUTDOWN_GRACE_SECONDS) -> None:
        for worker in list(self._living):
            self.stop(worker, grace_seconds)
        if self._dying:
            await asyncio.wait(self._dying.values(), timeout=grace_seconds)
        for worker in self._dying:
            worker.process.kill()
        if self._dying:
            await asyncio.wait(self._dying.values(), timeout=0.5)
