"""The `status` command, which prints the verdict, a row for each GPU, and each incident."""

import os
import sys
from argparse import Namespace
from collections import Counter
from typing import Any

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from exporter.app.gpu_row_record import GpuRow
from exporter.app.health_line import PLAIN, status_of
from exporter.base.clock import time_in_words
from exporter.cli.asking import NoAnswer
from exporter.cli.columns import as_printed, shortened, width_of, wrapped
from exporter.cli.gpu_table import table_lines, table_notes
from exporter.cli.http_client import fetch_health
from exporter.cli.incidents import print_incident
from exporter.cli.terminal import print_json, say, styled
from exporter.health.incident_records import Incident

SCREEN_WIDTH = 80
TIMEOUT_SECONDS = 10
# Long enough for a hung GPU to miss the default `sampling.deadline`. After it, the daemon gives its last reading.
PATIENCE_SECONDS = 4


class Screen(Struct):
    """What `status` shows. It is also the JSON of `--json`."""

    status: str
    action: str
    reason: str
    hostname: str
    read_at_seconds: float | None
    simulated: bool
    gpus: list[GpuRow]
    incidents: list[Incident]


def run(options: Namespace) -> int:
    try:
        screen = screen_of(fetch_health(options, dict[str, Any], TIMEOUT_SECONDS, PATIENCE_SECONDS))
    except NoAnswer as error:
        screen = Screen("unknown", "none", str(error), "", None, False, [], [])
    if options.json:
        print_json(screen)
    else:
        print_screen(screen, _width())
    return PLAIN.exit_code(screen.status)


def screen_of(document: dict[str, Any]) -> Screen:
    """Returns the screen for the JSON of /health. Raises NoAnswer if that is something else."""
    try:
        status, action, reason = status_of(document, acts_on_it=False)
    except (LookupError, TypeError, ValueError):
        raise NoAnswer("what answers there is not gpunode-exporter") from None
    try:
        return convert(document | {"status": status, "action": action, "reason": reason}, Screen)
    except ValidationError as error:
        raise NoAnswer(f"the daemon may be of another release; restart it, or run health. {error}") from None


def _width() -> int:
    """Returns 80, or the terminal's width if it is wider."""
    if not sys.stdout.isatty():
        return SCREEN_WIDTH
    return max(os.get_terminal_size(sys.stdout.fileno()).columns, SCREEN_WIDTH)


def print_screen(screen: Screen, width: int) -> None:
    if screen.read_at_seconds is not None:
        say(_title(screen, screen.read_at_seconds, width))
    for line in wrapped(_verdict(screen), width):
        say(styled(line, screen.status))
    if screen.gpus:
        for line in table_lines(screen.gpus, width):
            say(line)
        for note in table_notes(screen.gpus):
            say(styled(note, "faint"))
    _print_incidents(screen.incidents)


def _print_incidents(incidents: list[Incident]) -> None:
    """Prints a single incident in full. Several get only their causes, GPUs and next steps, to save lines."""
    if not incidents:
        return
    say()
    if len(incidents) == 1:
        print_incident(incidents[0])
        return
    for incident in incidents:
        print_incident(replace(incident, evidence="", effects=[], serial="", owners=""), when="")


def _title(screen: Screen, read_at_seconds: float, width: int) -> str:
    """Returns a line with the host, its GPU models if they fit, and the time of the reading."""
    time = f"  {time_in_words(read_at_seconds)}"
    title = shortened(screen.hostname, width - len(time))
    counts = Counter(gpu.model or gpu.vendor for gpu in screen.gpus)
    models = ", ".join(f"{count} x {model}" for model, count in counts.items())
    with_models = as_printed(f"{screen.hostname}  {models}")
    if models and width_of(with_models + time) <= width:
        title = with_models
    return title + time


def _verdict(screen: Screen) -> str:
    """Returns the line that `health` prints, unless that would only repeat the first incident."""
    if screen.status == "unknown" or not screen.incidents:
        return PLAIN.line(screen.status, screen.action, screen.reason)
    reason = "no new job should start here" if screen.status == "error" else "jobs can still run"
    if screen.simulated:
        reason = f"(simulated) {reason}"
    count = "1 incident" if len(screen.incidents) == 1 else f"{len(screen.incidents)} incidents"
    return PLAIN.line(screen.status, screen.action, f"{reason}; {count}")
