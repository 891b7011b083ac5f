"""Every worker process that exists, from its start until it has been reaped."""

import asyncio
from collections.abc import Mapping

from exporter.sampling.protocol import Start
from exporter.sampling.worker import Worker

MAX_UNREAPED = 4
SHUTDOWN_GRACE_SECONDS = 3.0


class Nursery:
    def __init__(self) -> None:
        self._living: set[Worker] = set()
        self._dying: dict[Worker, asyncio.Task[None]] = {}

    @property
    def pids(self) -> list[int]:
        return [worker.process.pid for worker in (*self._living, *self._dying) if worker.process.returncode is None]

    @property
    def can_replace_stuck_worker(self) -> bool:
        """A process in uninterruptible sleep outlives SIGKILL, and each replacement is likely to join it."""
        return len(self._dying) < MAX_UNREAPED

    def start(self, start: Start, name: str, environment: Mapping[str, str] | None = None) -> Worker:
        worker = Worker(start, name, environment)
        self._living.add(worker)
        return worker

    def stop(self, worker: Worker, kill_after_seconds: float) -> None:
        """SIGTERM now and SIGKILL much later: killing a process inside the driver has frozen GPUs."""
        if worker in self._living:
            self._living.remove(worker)
            worker.terminate()
            self._dying[worker] = asyncio.create_task(worker.reap(kill_after_seconds))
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
