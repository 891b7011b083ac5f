"""Runs nvidia-smi or amd-smi for `hardware-report`, and maps its output to the exporter's series."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from exporter.base.waiting import comes_true

TOOL_SECONDS = 30
MIB = 1 << 20


class ToolError(Exception):
    """Raised if a vendor's tool gave no answer. The message goes into the report, so it never quotes the tool."""


class ToolExitError(ToolError):
    """Raised if a vendor's tool exited with an error. Unlike a tool that hung, it may be run again."""


class Theirs(NamedTuple):
    """A value from the vendor's tool, in the exporter's unit, with how far the exporter's value may differ from it."""

    value: float | None
    tolerance: float = 0


Values = dict[str, dict[str, Theirs]]  # by PCI address, and then by series


class Field(NamedTuple):
    """Says where a vendor's tool reports one series, which is named by its family and label values after `gpu`.

    `paths` are alternatives, as releases differ, and each may be a sum such as `a+b`.
    """

    series: str
    paths: str
    scale: float = 1
    tolerance: float = 0

    def read(self, find: Callable[[str], object]) -> Theirs:
        for alternative in self.paths.split():
            terms = [re.match(r"-?[0-9]+(\.[0-9]+)?", str(find(path))) for path in alternative.split("+")]
            if all(terms):
                return Theirs(sum(float(term[0]) for term in terms if term) * self.scale, self.tolerance)
        return Theirs(None)


async def output_of(*command: str) -> bytes:
    """Runs a command and returns its output, or raises ToolError.

    A tool that hangs gets SIGTERM and never SIGKILL: it may be inside the driver, where killing it has frozen GPUs.
    """
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL)
        except OSError as error:
            raise ToolError(f"{command[0]} cannot be run: {error.strerror}") from None
        try:
            if not await comes_true(lambda: process.poll() is not None, TOOL_SECONDS):
                raise ToolError(f"{command[0]} gave no answer in {TOOL_SECONDS} s, and was not run again")
        finally:
            process.terminate()
        if process.returncode:
            raise ToolExitError(f"`{' '.join(command)}` exited with status {process.returncode}")
        output.seek(0)
        return output.read()
