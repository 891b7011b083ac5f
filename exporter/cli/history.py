"""Prints what has happened to the node's GPUs: each incident once, and the acks and resets between them."""

from argparse import Namespace

from msgspec import Struct, convert

from exporter.app.control_messages import History
from exporter.base.clock import time_in_words
from exporter.cli.client import ask
from exporter.cli.incidents import print_field, print_heading, print_incident
from exporter.cli.terminal import print_json, say
from exporter.health.incident_records import Intervention, PastIncident


class Timeline(Struct):
    """The part of the daemon's answer that is printed for a person."""

    incidents: list[PastIncident]
    interventions: list[Intervention]


def run(options: Namespace) -> int:
    if (reply := ask(options, History(options.name))) is None:
        return 1
    if options.json or "incidents" not in reply.document:  # The daemon may not have restarted since an upgrade.
        print_json(reply.document)
        return 0
    timeline = convert(reply.document, Timeline)
    items: list[PastIncident | Intervention] = [*timeline.incidents, *timeline.interventions]
    if not items:
        say("No finding, reset or ack is on record.")
    for place, item in enumerate(sorted(items, key=_began_at)):
        if place:
            say()
        if isinstance(item, PastIncident):
            print_incident(item, when=_duration(item))
        else:
            print_heading("NOTE", "faint", item.text)
            print_field("When", [time_in_words(item.at_seconds)])
            print_field("Why", [item.note])
    return 0


def _began_at(item: PastIncident | Intervention) -> float:
    return item.since_seconds if isinstance(item, PastIncident) else item.at_seconds


def _duration(incident: PastIncident) -> str:
    began = time_in_words(incident.since_seconds)
    if incident.ended_seconds is None:
        return f"since {began}, and still open"
    return f"{began} to {time_in_words(incident.ended_seconds)} (ended: {', '.join(incident.ended_by)})"
