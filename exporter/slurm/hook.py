"""Gathers what the decision needs, and carries it out through `scontrol` and the files in STATE_DIR."""

import fcntl
import re
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from msgspec import DecodeError, json

from exporter.base.units import printable
from exporter.slurm.decision import Context, Decision, Situation, decide, decide_without_slurm, needs_slurm
from exporter.slurm.nhc import decide_for_nhc
from exporter.slurm.node import Node
from exporter.slurm.record import DrainRecord
from exporter.slurm.settings import Settings
from exporter.slurm.verdict import Verdict

LOCK_SECONDS = 2
SCONTROL_SECONDS = 20
# NHC has 30 s for all of its checks.
NHC_SCONTROL_SECONDS = 8
KERNEL_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# The text after a finding's name and GPU changes with each reading, so a dry run ignores it when it looks for changes.
EVIDENCE = re.compile(r"(GPU [0-9a-f:.]+[0-7]|The node|unknown): .*")


class CommandError(Exception):
    """A command could not be run, or failed. The message says why."""


class Hook:
    """One run of the hook on one node.

    A Prolog runs this before each job, so modules that are needed only to act on a fault are imported late.
    """

    def __init__(self, settings: Settings, context: Context, verdict: Verdict) -> None:
        self._settings = settings
        self._context = context
        self._verdict = verdict
        self._folder = settings.state_dir
        self._messages = [f"{mistake}. The node is not resumed until that is fixed" for mistake in settings.mistakes]

    def run(self) -> bool:
        """Runs the hook, and returns False if it must exit with 1. In a Prolog, Slurm then requeues the job."""
        try:
            is_ok = self._run()
        finally:
            self._log()
        if self._context == "timer":
            return is_ok and not self._settings.mistakes
        return is_ok or self._settings.is_dry_run

    def run_for_nhc(self) -> tuple[bool, str]:
        """Returns whether NHC's check passes, and its message."""
        file, node = self._folder / "nhc-drain.json", None
        situation = self._situation(file)
        try:
            node = self._show_node(NHC_SCONTROL_SECONDS)
        except CommandError as error:
            self._messages.append(str(error))
        decision = decide_for_nhc(situation, node)
        self._messages += filter(None, [decision.message])
        is_our_drain = node is not None and node.has_our_nhc_drain
        if decision.record and self._settings.is_dry_run and not is_our_drain:
            self._messages.append(f"dry run: would drain as {decision.record.cause}")
            decision = decision._replace(record=None)
        self._save(file, decision.record, situation.saved)
        if decision.record is None:
            return True, "; ".join(self._messages) if self._is_news() else ""
        self._log(to=sys.stderr)
        return False, decision.record.cause

    def _run(self) -> bool:
        file = self._folder / "drain.json"
        situation = self._situation(file)
        if not needs_slurm(situation):
            self._carry_out(decide_without_slurm(situation), situation, file)
            return True
        from exporter.slurm.return_check import read_check

        has_lock = self._settings.is_dry_run or self._take_lock()
        situation = self._situation(file)._replace(return_check=self._return_check)
        if not has_lock:
            situation = situation._replace(why_not_resumed="another run of the hook is in progress")
        with suppress(OSError):
            situation = situation._replace(check=read_check(self._folder))
        try:
            decision = decide(situation, self._show_node(SCONTROL_SECONDS))
            is_done = self._carry_out(decision, situation, file)
        except CommandError as error:
            self._messages.append(str(error))
            return False
        return is_done and not (self._context == "prolog" and decision.keeps_jobs_away)

    @cached_property
    def _return_check(self) -> str:
        from exporter.slurm.return_check import command_for

        return command_for(self._settings, self._verdict)

    def _situation(self, file: Path) -> Situation:
        """Returns the inputs of the decision, with the drain record that is saved in this file."""
        settings, saved = self._settings, None
        boots = {self._verdict.boot_id}
        with suppress(OSError):
            boots.add(KERNEL_BOOT_ID.read_text().strip())
        with suppress(OSError, DecodeError):
            saved = json.decode(file.read_bytes(), type=DrainRecord)
        situation = Situation(self._context, self._verdict, saved, frozenset(boots - {""}), settings.node)
        if saved:
            situation = situation._replace(return_check=self._return_check)
        why_not_resumed = "its settings have a mistake" if settings.mistakes else ""
        return situation._replace(drains_on_unknown=settings.drains_on_unknown, why_not_resumed=why_not_resumed)

    def _carry_out(self, decision: Decision, situation: Situation, file: Path) -> bool:
        """Takes the decision's steps, or logs them in a dry run. Returns False if the check could not be started.

        Raises CommandError if `scontrol` fails.
        """
        name, updates, is_done = self._settings.node, decision.updates, True
        self._messages += filter(None, [decision.message])
        if self._settings.is_dry_run:
            if decision.check == "start":
                self._messages.append(f"dry run: would resume {name} once this has passed: {situation.return_check}")
            self._messages += [f"dry run: would update {name}: {' '.join(_words(*update))}" for update in updates]
            if decision.record is None and not updates:
                self._save(file, None, situation.saved)  # A person has ended a drain from before the dry run.
            return True
        if decision.record:
            self._save(file, decision.record, situation.saved)
        try:
            if decision.check == "start":
                self._start_check(situation.return_check)
        except OSError as error:
            self._messages.append(f"{name} stays drained: cannot write to {self._folder}: {error.strerror}")
            unwritable = "untested: cannot write to STATE_DIR"
            node, is_done = self._show_node(SCONTROL_SECONDS), False
            updates = (("DRAIN", node.reason_with(f"{unwritable} | {node.our_words.rpartition(' | ')[2]}")),)
        # A passed check is kept until Slurm has resumed the node, so that a failed `scontrol` does not repeat it.
        if decision.check == "stop" and decision.record:
            self._stop_check()
        for update in updates:
            self._messages.append(f"updating {name}: {' '.join(_words(*update))}")
            self._scontrol(["update", f"NodeName={name}", *_words(*update)], SCONTROL_SECONDS)
        if decision.record is None:
            self._save(file, None, situation.saved)
            if decision.check == "stop":
                self._stop_check()
        return is_done

    def _start_check(self, command: str) -> None:
        from exporter.slurm.return_check import start_check

        self._stop_check()
        start_check(command, self._settings, self._verdict)
        self._messages.append(f"started the RETURN_CHECK, with its output in {self._folder}/output: {command}")

    def _stop_check(self) -> None:
        """Removes the check's status file, which stops a running check and discards a finished one's result."""
        with suppress(OSError):
            for status in self._folder.glob("status.*"):
                status.unlink()

    def _save(self, file: Path, record: DrainRecord | None, saved: DrainRecord | None) -> None:
        """Saves or removes the record. If that fails, Slurm's reason is the only record."""
        if record == saved:
            return
        from exporter.base.files import replace_file

        try:
            if record:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                replace_file(file, json.encode(record), mode=0o600)
            else:
                file.unlink(missing_ok=True)
        except OSError as error:
            self._messages.append(f"cannot write to {self._folder}: {error.strerror}")

    def _take_lock(self) -> bool:
        """Waits for any other run of the hook to end, and returns False if one is still running after LOCK_SECONDS.

        If the lock file cannot be created, it returns True, so that a full disk does not stop the hook.
        """
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self._folder / "check.lock").touch(mode=0o600)
            self._lock = (self._folder / "hook.lock").open("ab")
        except OSError:
            return True
        give_up_at = time.monotonic() + LOCK_SECONDS
        while time.monotonic() < give_up_at:
            with suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            time.sleep(0.05)
        return False

    def _show_node(self, seconds: float) -> Node:
        if node := Node.parse(self._scontrol(["show", "node", self._settings.node], seconds)):
            return node
        raise CommandError(f"{self._settings.scontrol} gave no state for {self._settings.node}")

    def _scontrol(self, arguments: list[str], seconds: float) -> str:
        return _output_of([self._settings.scontrol, *arguments], self._settings, seconds)

    def _log(self, to: IO[str] | None = None) -> None:
        if not self._is_news():
            return
        for message in self._messages:
            log_line(message, self._settings, to)

    def _is_news(self) -> bool:
        """Returns True if this run's messages should be logged. A dry run logs only changes, except at a terminal."""
        if not self._settings.is_dry_run or sys.stdout.isatty():
            return True
        file = self._folder / f"dry-run.{self._context}"
        decision, last = "\n".join(EVIDENCE.sub(r"\1", printable(message)) for message in self._messages), ""
        with suppress(OSError):
            last = file.read_text(errors="replace")
        if decision == last:
            return False
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.write_text(decision, errors="replace")
        self._messages = self._messages or [f"dry run: would now leave {self._settings.node} as it is"]
        return True


def log_line(message: str, settings: Settings, to: IO[str] | None = None) -> None:
    """Prints a message, and sends it to the system log if that can be done."""
    message = printable(message)
    print(message, file=to)
    with suppress(CommandError):
        _output_of([settings.logger, "-t", "gpunode-health-check", "--", message], settings, 2)


def _words(state: str, reason: str) -> list[str]:
    return [f"{name}={value}" for name, value in (("State", state), ("Reason", reason)) if value]


def _output_of(command: list[str], settings: Settings, seconds: float) -> str:
    """Runs a command and returns its output. Raises CommandError if it cannot start, fails or takes too long."""
    import subprocess

    try:
        done = subprocess.run(
            command,
            env=settings.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
            check=False,
        )
    except OSError as error:
        raise CommandError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise CommandError(f"{command[0]} {command[1]} gave no answer in {seconds} s") from None
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace").strip()
        raise CommandError(f"{command[0]} {command[1]} exited with {done.returncode}: {said}")
    return done.stdout.decode(errors="replace")
