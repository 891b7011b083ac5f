"""Runs a one-off command in the test's own process, which saves starting Python and importing the exporter again.

Its workers are real processes, so the vendor libraries and the users' files are reached as they always are.
"""

import gc
import logging
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from unittest.mock import patch

import structlog

from exporter.cli.main import main


def call_main(arguments, environment, worker_wrapper, folder):
    """Returns what `subprocess.run` would. Each worker is started through the command `worker_wrapper`."""
    with ExitStack() as stack:
        stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("a+", encoding="utf-8")) for _ in range(2))
        if worker_wrapper:
            stack.enter_context(patch.object(sys, "executable", wrapped_python(worker_wrapper, folder)))
        # A copy of this process would have neither the wrapper nor the environment's LD_LIBRARY_PATH.
        stack.enter_context(patch("exporter.workers.worker.may_fork", return_value=False))
        # The command changes both, and expects its process to end.
        stack.callback(gc.enable)
        stack.callback(gc.unfreeze)
        stack.enter_context(patch.object(sys, "argv", ["gpunode-exporter", *arguments]))
        stack.enter_context(patch.dict(os.environ, environment, clear=True))
        # tempfile remembers the TMPDIR that it first saw.
        stack.enter_context(patch.object(tempfile, "tempdir", None))
        with redirect_stdout(stdout), _logs_in(stderr):
            try:
                code = main()
            except SystemExit as ending:
                code = ending.code
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())


def wrapped_python(wrapper, folder):
    script = folder / "wrapped-python"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([*wrapper, sys.executable])} "$@"\n')
    script.chmod(0o755)
    return str(script)


@contextmanager
def _logs_in(file):
    """Whatever would reach stderr goes to the file, and the command's logging set-up ends with it."""
    original = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        with redirect_stderr(file), patch.object(logging.root, "handlers", []):
            yield
    finally:
        os.dup2(original, 2)
        os.close(original)
        structlog.reset_defaults()
