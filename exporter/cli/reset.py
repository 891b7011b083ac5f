"""Resets GPUs with the vendor's tool while the daemon is paused, and tells the daemon which ones were reset."""

import shutil
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from msgspec import convert
from msgspec.structs import replace

from exporter.app.control_messages import RESET_PAUSE_SECONDS, BeginReset, FinishReset, Reply
from exporter.cli.asking import NoAnswer
from exporter.cli.client import ControlConnection, complain
from exporter.cli.terminal import inert, say
from exporter.gpus.reset import ResetGroup
from exporter.gpus.reset_tool import ToolRunner
from exporter.gpus.vendors import VENDORS

# The rest of the daemon's pause is left for turning persistence mode on again.
TOOL_SECONDS = RESET_PAUSE_SECONDS / 2
AFTER_A_FAILURE = "Fix the cause and try again, or reboot the node"


def run(options: Namespace) -> int:
    if bool(options.gpus) == options.all:
        options.parser.error("name one or more GPUs, or else give --all")
    tools = tuple(row.reset_tool for row in VENDORS.values() if shutil.which(row.reset_tool))
    try:
        with _deferred_signals() as is_interrupted, closing(ControlConnection.from_flags(options)) as daemon:
            reply = daemon.ask(BeginReset(tuple(options.gpus), tools))
            if not reply.done:
                complain(f"{reply.message}\nnothing was reset")
                return 1
            groups = convert(reply.document["groups"], list[ResetGroup])
            finish = convert(reply.document["finish"], FinishReset)
            _announce(groups, options.gpus, reply.message)
            # Nothing is printed from here until the daemon has resumed, since the terminal may be gone.
            reset_gpus, problems = _reset(groups, ToolRunner(TOOL_SECONDS, is_interrupted))
            began_at = min(reset_gpus.values(), default=0)
            reply = _finish(daemon, replace(finish, gpus=tuple(reset_gpus), began_at_boot_seconds=began_at), options)
    except NoAnswer as error:
        complain(f"{error}\nnothing was reset")
        return 1
    if reset_gpus:
        say(inert(f"Reset {_in_words(list(reset_gpus))}."))
    for note in reply.document.get("notes", []):
        say(inert(note))
    if not reply.done:
        problems.append(reply.message)
    for problem in problems:
        complain(problem)
    return 1 if problems else 0


@contextmanager
def _deferred_signals() -> Iterator[Callable[[], bool]]:
    """Keeps Ctrl-C, SIGTERM and SIGHUP from ending the process. Yields a function that says whether one has come."""
    received = []
    numbers = [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _announce(groups: list[ResetGroup], named: list[str], warning: str) -> None:
    for group in groups:
        line = f"Resetting {_in_words(list(group.gpus))} with {VENDORS[group.vendor].reset_tool}"
        if named and not set(group.gpus).issubset(named):
            line += f", because {group.why_together}"
        say(inert(f"{line}."))
    if warning:
        say(inert(warning))
    sys.stdout.flush()


def _reset(groups: list[ResetGroup], runner: ToolRunner) -> tuple[dict[str, float], list[str]]:
    """Resets each group in turn. Returns when the reset of each GPU began, by address, and all that went wrong."""
    reset_gpus: dict[str, float] = {}
    problems = []
    for group in groups:
        outcome = VENDORS[group.vendor].reset(group, runner)
        problems += outcome.problems
        if outcome.began_at_boot_seconds is not None:
            reset_gpus |= dict.fromkeys(group.gpus, outcome.began_at_boot_seconds)
        else:
            problems.append(f"no reset is recorded for {_in_words(list(group.gpus))}. {AFTER_A_FAILURE}")
    return reset_gpus, problems


def _finish(daemon: ControlConnection, request: FinishReset, options: Namespace) -> Reply:
    """Has the daemon record the reset and resume. One that has restarted meanwhile is asked on a new connection."""
    try:
        return daemon.ask(request)
    except NoAnswer:
        pass
    try:
        with closing(ControlConnection.from_flags(options)) as restarted:
            return restarted.ask(request)
    except NoAnswer as error:
        advice = "When it is back, run `gpunode-exporter resume`, and `ack` each GPU that was reset"
        return Reply(False, f"{error}\nthe daemon was not told that the reset has ended. {advice}")


def _in_words(addresses: list[str]) -> str:
    noun = "GPU" if len(addresses) == 1 else "GPUs"
    return f"{noun} {', '.join(sorted(addresses))}"
