"""Runs a command, with a private CUDA cache if the default one is unusable."""

import asyncio
import os
import signal
import sys
from argparse import Namespace
from pathlib import Path

from exporter.checks.caches import problem_message
from exporter.cli.terminal import inert
from exporter.config import Config
from exporter.config.schema import JitCache
from exporter.sampling.errands import Errands
from exporter.sampling.surveys.cache_judge import CacheJudge, Placement

# A job is waiting to start.
IMPATIENT = Config(jit_cache=JitCache(timeout=2))


def run(options: Namespace) -> int:
    command = options.program[options.program[:1] == ["--"] :]
    if not command or not command[0]:
        options.parser.error("no command to run")
    environment = _environment_as_given()
    if not environment.get("CUDA_CACHE_PATH") and environment.get("CUDA_CACHE_DISABLE") != "1":
        placement = asyncio.run(_place(environment))
        _explain(placement)
        if placement.private_path:
            environment["CUDA_CACHE_PATH"] = placement.private_path
    # Python ignores these two, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        _tell(f"cannot run {command[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126


def _environment_as_given() -> dict[str, str]:
    """In the C locale, Python adds LC_CTYPE to its own environment."""
    environment = dict(os.environ)
    if "LC_CTYPE" in environment and b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        del environment["LC_CTYPE"]
    return environment


async def _place(environment: dict[str, str]) -> Placement:
    errands = Errands()
    try:
        return await CacheJudge(errands).place_cuda_cache(IMPATIENT, environment, may_move=True)
    finally:
        await errands.nursery.close(grace_seconds=0.2)


def _explain(placement: Placement) -> None:
    for problem in placement.cache.judgement.found:
        _tell(f"{problem_message(placement.cache, problem)}.")
    if placement.private_path:
        _tell(f"Using CUDA_CACHE_PATH={placement.private_path} instead.")
    elif placement.objection:
        _tell(f"Leaving it where it is, because {placement.objection}.")


def _tell(message: str) -> None:
    print(f"gpunode-exporter: {inert(message)}", file=sys.stderr, flush=True)
