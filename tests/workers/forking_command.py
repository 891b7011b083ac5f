"""Stands for a short command: starts workers, and prints what it saw of them as JSON."""

import asyncio
import json
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from exporter.workers.forking import ForkedProcess, forking_allowed
from exporter.workers.worker import Worker, WorkerSpec

PATIENCE_SECONDS = 120


def descriptors():
    targets = []
    for link in sorted(Path("/proc/self/fd").iterdir(), key=lambda link: int(link.name)):
        with suppress(FileNotFoundError):
            targets.append(str(link.readlink()).partition(":")[0])
    return targets


class Source:
    def surroundings(self) -> dict:
        return {
            "descriptors": descriptors(),
            "variables": [f"{name}={value}" for name, value in os.environ.items()],
            "leads_a_session": os.getsid(0) == os.getpid(),
        }

    def hang(self) -> None:
        threading.Event().wait()

    def crash(self) -> None:
        # A signal to the process could go to another thread, and this one would then answer before it died.
        signal.raise_signal(signal.SIGSEGV)


async def stop(worker):
    worker.terminate()
    await worker.reap(PATIENCE_SECONDS)


async def is_forked():
    worker = Worker(WorkerSpec("source", object))
    await stop(worker)
    return isinstance(worker.process, ForkedProcess)


async def observe():
    seen = {"is_forked": {}}
    with forking_allowed():
        seen["is_forked"]["allowed"] = await is_forked()
        hanging = Worker(WorkerSpec("source", Source))
        crashing = Worker(WorkerSpec("source", Source, environment={"ONLY": "this"}))
    seen["is_forked"]["afterwards"] = await is_forked()
    deadline = time.monotonic() + PATIENCE_SECONDS
    seen["surroundings"] = (await crashing.call(deadline, Source.surroundings)).value
    await hanging.call(deadline, Source.surroundings)
    for worker, method, until in ((hanging, Source.hang, 0), (crashing, Source.crash, deadline)):
        outcome = await worker.call(until, method)
        await stop(worker)
        seen[method.__name__] = [outcome.failure.reason, worker.process.returncode]
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    with forking_allowed():
        seen["is_forked"]["with_a_thread"] = await is_forked()
    return seen


if __name__ == "__main__":
    inherited = len(descriptors())
    seen = asyncio.run(observe())
    seen["left_behind"] = descriptors()[inherited:]
    with suppress(ChildProcessError):
        seen["left_behind"].append(os.waitpid(-1, os.WNOHANG))
    print(json.dumps(seen))
