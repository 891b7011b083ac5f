"""Runs a vendor's tool to change a GPU, under a time limit."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress

POLL_SECONDS = 0.05
GRACE_SECONDS = 5
MAX_OUTPUT_BYTES = 4096


class ToolFailedError(Exception):
    """Raised if the tool could not be started, or exited with an error. The message quotes what it printed."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ToolStoppedError(Exception):
    """Raised if the tool ran out of time, or the user interrupted it. What the tool has changed is unknown."""


class ToolRunner:
    """Runs commands that share one time limit. Once that has passed, or the user has interrupted, it starts no more."""

    def __init__(self, seconds: float, is_interrupted: Callable[[], bool] = lambda: False) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._is_interrupted = is_interrupted

    def run(self, *command: str) -> str:
        """Returns what the command printed, as one line, if it exits with 0."""
        name = f"`{' '.join(command)}`"
        if reason := self._reason_to_stop():
            raise ToolStoppedError(f"{name} was not run: {reason}")
        try:
            with tempfile.TemporaryFile() as output:
                # In a session of its own, it does not get the Ctrl-C or the hangup that is meant for this process.
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
                )
                self._wait_for(process, name)
                output.seek(0)
                text = " ".join(output.read(MAX_OUTPUT_BYTES).decode(errors="replace").split())
        except OSError as error:
            raise ToolFailedError(f"{name} cannot be run: {error.strerror}") from None
        if status := process.returncode:
            raise ToolFailedError(f"{name} exited with status {status}: {text or 'it printed nothing'}", status)
        return text

    def _wait_for(self, process: subprocess.Popen[bytes], name: str) -> None:
        """Waits for the process to end, or sends it SIGTERM. SIGKILL inside the driver has frozen GPUs."""
        while process.poll() is None:
            if reason := self._reason_to_stop():
                with suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGTERM)
                    process.wait(GRACE_SECONDS)
                if process.returncode is None:
                    raise ToolStoppedError(f"{name} ignores SIGTERM, and still runs as process {process.pid}: {reason}")
                raise ToolStoppedError(f"{name} was stopped: {reason}")
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)

    def _reason_to_stop(self) -> str:
        if self._is_interrupted():
            return "the reset was interrupted"
        if time.monotonic() >= self._deadline:
            return f"the time limit of {self._seconds:g} s has passed"
        return ""
