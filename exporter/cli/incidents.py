"""Prints an incident on a terminal."""

import re
import shutil
from collections.abc import Sequence

from exporter.base.actions import takes_out_of_service
from exporter.base.clock import time_in_words
from exporter.cli.columns import wrapped
from exporter.cli.terminal import say, styled
from exporter.health.incident_records import Incident

ACTION_WIDTH = 9
LABEL_WIDTH = 11
NARROWEST, WIDEST = 60, 120
# A line is not broken inside one of these, so that a command can be copied, and a GPU's name read.
UNBROKEN = re.compile(
    r"gpunode-exporter [a-z]+(?: (?:--finding \w+|--note TEXT|--[a-z]+|[0-9a-f]{4,}:[0-9a-f:.]+\w|ADDRESS))*"
    r"|GPU \d+ \([^()]{1,30}\)"
)


def print_incident(incident: Incident, *, when: str | None = None, with_step: bool = True) -> None:
    """Prints the action and the cause, and the rest under them, within the terminal's width.

    `when` replaces the time at which the incident began. An empty one leaves that line out.
    """
    status = "error" if takes_out_of_service(incident.action) else "warn"
    print_heading(incident.action.upper(), status, incident.cause)
    if when is None:
        when = f"since {time_in_words(incident.since_seconds)}"
    print_field("Evidence", [incident.evidence])
    print_field("When", [when])
    print_field("Serial", [incident.serial])
    if incident.affects_others:
        print_field("Affects", [incident.affects])
    print_field("Effects", incident.effects)
    print_field("Owners", [incident.owners])
    if with_step:
        print_field("Next step", [incident.next_step])


def print_heading(word: str, style: str, text: str) -> None:
    """Prints a text in bold, with a word in that style beside it."""
    margin = styled(word, style) + " " * (ACTION_WIDTH - len(word))
    for line in _wrapped(text, ACTION_WIDTH):
        say(margin + styled(line, "heading"))
        margin = " " * ACTION_WIDTH


def print_field(label: str, texts: Sequence[str]) -> None:
    """Prints texts under an incident's cause, with the label beside the first. An empty text prints nothing."""
    margin = "  " + styled(f"{label}:", "faint") + " " * (LABEL_WIDTH - len(label) - 1)
    hanging = "  " if len(texts) > 1 else ""
    for text in texts:
        for line in _wrapped(text, 2 + LABEL_WIDTH, hanging):
            say(margin + line)
            margin = " " * (2 + LABEL_WIDTH)


def _wrapped(text: str, margin: int, hanging: str = "") -> list[str]:
    width = min(max(shutil.get_terminal_size().columns, NARROWEST), WIDEST)
    lines = wrapped(text, width - margin - len(hanging), keep_together=UNBROKEN)
    return lines[:1] + [hanging + line for line in lines[1:]]
