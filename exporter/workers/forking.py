"""Starts a worker as a copy of a short command, which saves starting Python and importing everything again.

A daemon never does this: it has threads, whose locks a copy would inherit, and secrets that a worker must not hold.
"""

import gc
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from exporter.base.sysfs import names_in

POLL_SECONDS = 0.001
_is_allowed = ContextVar("is_forking_allowed", default=False)


@contextmanager
def forking_allowed() -> Iterator[None]:
    """Lets the workers that are started inside this block be forked. It can also decorate a function."""
    token = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def may_fork() -> bool:
    """Returns True if forking is allowed and the kernel lists only one thread of this process."""
    return _is_allowed.get() and len(names_in("/proc/self/task")) == 1


class ForkedProcess:
    """A forked worker that answers on the given socket. It has the parts of `subprocess.Popen` that a Worker uses."""

    def __init__(self, socket_descriptor: int, environment: Mapping[str, str] | None, *, show_stderr: bool) -> None:
        # Imported here because a daemon does not need it, and before the fork so that all workers share it.
        from exporter.workers import child

        self.returncode: int | None = None
        read_end, write_end = os.pipe()
        try:
            self.pid = os.fork()
        except OSError:
            os.close(read_end)
            os.close(write_end)
            raise
        if self.pid == 0:
            try:
                _detach(read_end, socket_descriptor, show_stderr=show_stderr)
                if environment is not None:
                    _replace_environment(dict(environment))
                sys.argv[1:] = [str(socket_descriptor)]
                child.main()
            except BaseException:  # noqa: BLE001 - as Python does at the top of a program
                traceback.print_exc()
            finally:
                # The copy must never return into the command's own code.
                os._exit(1)
        os.close(read_end)
        self.stdin = os.fdopen(write_end, "wb")

    def poll(self) -> int | None:
        """Returns the exit status, which is negative for a signal, or None while the process runs."""
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:  # SIGCHLD is ignored, so the kernel has discarded the status
                pid, status = self.pid, 0
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    def wait(self, timeout: float) -> int:
        """Returns the exit status, or raises `subprocess.TimeoutExpired`."""
        give_up_at = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() >= give_up_at:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(POLL_SECONDS)
        return status

    def terminate(self) -> None:
        self._send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._send_signal(signal.SIGKILL)

    def _send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _detach(stdin_descriptor: int, socket_descriptor: int, *, show_stderr: bool) -> None:
    """Gives this copy its own session, and only the descriptors and signal handlers that a new worker has.

    A worker that hangs must not hold open the command's output, or the pipes of the other workers.
    """
    # The command's sockets and files must never be collected here, since they would close reused descriptors.
    gc.freeze()
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(stdin_descriptor, 0)
    os.dup2(null, 1)
    if not show_stderr:
        os.dup2(null, 2)
    for descriptor in set(map(int, names_in("/proc/self/fd"))) - {0, 1, 2, socket_descriptor}:
        with suppress(OSError):  # one of them was the listing's own
            os.close(descriptor)
    # The command may have been started with its stdin closed, or have read ahead in it.
    sys.stdin = os.fdopen(0)


def _replace_environment(environment: dict[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    for name, value in environment.items() - os.environ.items():
        os.environ[name] = value
