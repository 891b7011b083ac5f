"""Builds the JSON of the `history`, `evidence` and `jobs` commands."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import to_builtins

from exporter import __version__
from exporter.base.clock import Moment
from exporter.base.host import node_name
from exporter.core.gpu import Identity
from exporter.health.evidence_files import CardFile
from exporter.health.history import address_in, all_entries, card_key, entries_named
from exporter.health.incident_text import GpuNames
from exporter.health.past_incidents import interventions, past_incidents
from exporter.health.state import Entry, State
from exporter.jobs.readings import JobRecord
from exporter.jobs.words import pod_id

EVIDENCE_FORMAT = 1
OF_EVERY_ENTRY = ("kind", "at_seconds", "gpu", "serial", "uuid")
OF_EACH_KIND = {
    "finding": ("name", "action", "evidence", "ended_seconds", "ended_by"),
    "ack": ("name", "note", "user"),
    "reset": (),
}
OF_THE_GPU = ("serial", "uuid", "model", "driver_version", "vbios_version", "part_number")


class UnknownName(LookupError):
    """Raised if a name matches no GPU, or several. The message is meant for the user."""


class Card(NamedTuple):
    """A GPU that the node has or had, with its last PCI address."""

    address: str
    identity: Identity

    @property
    def key(self) -> str:
        return card_key(self.address, self.identity.uuid, self.identity.serial)


def history_document(state: State, name: str | None) -> dict[str, object]:
    """Returns the history of the node, or of the GPU with this name. Its incidents include other GPUs' findings."""
    everything = all_entries(state)
    entries = everything if name is None else entries_named(state, name)
    if entries is None:
        raise _unknown(name or "")
    names = GpuNames({address: gpu.identity for address, gpu in state.gpus.items()})
    return {
        "entries": _in_json(entries),
        "incidents": to_builtins(past_incidents(everything, set(entries), names)),
        "interventions": to_builtins(interventions(entries, names)),
    }


def evidence_document(state: State, files: list[CardFile], name: str, now: Moment) -> dict[str, object]:
    """Returns the identity, history and saved captures of the card with this name, as evidence for an RMA."""
    card = _card_named(state, files, name)
    keys = {card.key, card.identity.serial}
    entries = (entry for entry in all_entries(state) if card_key(entry.gpu, entry.uuid, entry.serial) in keys)
    host = {"name": node_name(), "kernel": os.uname().release}
    return {
        "format": EVIDENCE_FORMAT,
        "created_seconds": round(now.wall_seconds, 3),
        "host": host | {"exporter_version": __version__},
        "gpu": {"address": card.address} | {field: getattr(card.identity, field) for field in OF_THE_GPU},
        "history": _in_json(entries),
        "captures": [capture for file in files if file.key == card.key for capture in file.captures.values()],
    }


def _card_named(state: State, files: list[CardFile], name: str) -> Card:
    """Returns the card with this address, serial or UUID. An address means the card there now, or else the last."""
    cards = [
        *(Card(entry.gpu, Identity(uuid=entry.uuid, serial=entry.serial)) for entry in all_entries(state) if entry.gpu),
        *(Card(file.address, file.identity) for file in files),
        *(Card(address, gpu.identity) for address, gpu in state.gpus.items()),
    ]
    if address := address_in(name):
        matches = [card for card in cards if card.address == address][-1:]
    else:
        matches = list(
            {card.key: card for card in cards if name in (card.identity.serial, card.identity.uuid)}.values()
        )
        matches = [card for card in matches if card.identity.uuid] or matches
    if len(matches) > 1:
        raise UnknownName(f"several GPUs have that serial; name one of {', '.join(card.key for card in matches)}")
    if not matches:
        raise _unknown(name)
    return matches[0]


def _unknown(name: str) -> UnknownName:
    return UnknownName(f"no GPU with the {'address' if address_in(name) else 'serial or UUID'} {name} is known here")


def _in_json(entries: Iterable[Entry]) -> list[dict[str, object]]:
    return [
        {field: getattr(entry, field) for field in (*OF_EVERY_ENTRY, *OF_EACH_KIND[entry.kind])} for entry in entries
    ]


def jobs_document(records: list[JobRecord], job_id: str | None) -> dict[str, object]:
    """Returns the records with this Slurm job id or `namespace/pod`, or else all."""
    if job_id is not None:
        records = [record for record in records if job_id in (record.slurm_job, pod_id(record))]
    return {"jobs": records}
