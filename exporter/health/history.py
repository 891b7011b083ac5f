"""The history of each GPU. It is limited in size, and follows a card from one slot to another."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain

from exporter.base.actions import ACTIONS, takes_out_of_service
from exporter.config import forms
from exporter.core.gpu import Identity
from exporter.health.state import Entry, Finding, PastFinding, RememberedGpu, State, Tracking

ENTRIES_PER_GPU = 100
# The newest entries are kept however mild they are, so that old serious ones cannot crowd them out.
NEWEST_KEPT = 20
MAX_GPUS = 64
RECENT_FINDINGS_PER_GPU = 20
THE_NODE = "node"
REPEAT_OFFENDER = "repeat_offender"
Entries = dict[str, tuple[Entry, ...]]


def card_key(address: str, uuid: str, serial: str) -> str:
    """Returns the key under which a card's history is saved: the best identifier that it has."""
    return uuid or serial or address or THE_NODE


def keys_of(address: str, card: Identity) -> list[str]:
    """Returns the keys under which a card's entries may be. Imported entries can have its serial and no UUID."""
    key = card_key(address, card.uuid, card.serial)
    return [card.serial, key] if card.uuid and card.serial else [key]


def identity_at(gpus: Mapping[str, RememberedGpu], address: str) -> Identity:
    return gpus[address].identity if address in gpus else Identity()


def entry_for(finding: Finding, card: Identity) -> Entry:
    """Returns the history entry for a finding on this card, with no ending filled in."""
    return Entry(
        "finding",
        finding.since_seconds,
        finding.gpu,
        card.serial or finding.serial,
        card.uuid,
        finding.name,
        finding.action,
        finding.evidence,
        incident=finding.tracking.incident if finding.tracking.counts_as_incident else 0,
        tracking=_kept_in_history(finding.tracking),
    )


def _kept_in_history(tracking: Tracking) -> Tracking:
    return Tracking(
        own_action=tracking.own_action,
        events=tracking.events,
        parts=tracking.parts,
        peers=tracking.peers,
        possible_peers=tracking.possible_peers,
        is_effect=tracking.is_effect,
        next_step=tracking.next_step,
    )


def with_entry(entries: Entries, entry: Entry, gpus: Mapping[str, RememberedGpu]) -> Entries:
    """Returns the history with one more entry. If that makes too many cards, one that is not in `gpus` goes first."""
    key = _key_of(entry)
    result = {other: kept for other, kept in entries.items() if other != key}
    result[key] = _within_limit([*entries.get(key, ()), entry])
    if len(result.keys() - {THE_NODE}) > MAX_GPUS:
        present = {card_key(address, gpu.identity.uuid, gpu.identity.serial) for address, gpu in gpus.items()}
        others = (other for other in result if other not in (key, THE_NODE))
        del result[min(others, key=lambda other: (other in present, max(map(_severity, result[other]))))]
    return result


def recent_findings(state: State) -> dict[str, tuple[PastFinding, ...]]:
    """Returns the last findings to have ended, by serial or else by address. It is the `history` of `/health`."""
    groups: dict[str, list[PastFinding]] = {}
    for entry in chain.from_iterable(state.entries.values()):
        if entry.ended_seconds is not None and entry.ended_by:
            past = PastFinding(
                entry.name,
                entry.gpu,
                entry.action,
                entry.evidence,
                entry.at_seconds,
                entry.ended_seconds,
                entry.ended_by,
            )
            groups.setdefault(card_key(entry.gpu, "", entry.serial), []).append(past)
    return {key: tuple(group[-RECENT_FINDINGS_PER_GPU:]) for key, group in groups.items()}


def all_entries(state: State) -> list[Entry]:
    """Returns the whole history with the open findings, oldest first."""
    groups = {key: list(entries) for key, entries in state.entries.items()}
    for finding in state.open_findings:
        entry = entry_for(finding, identity_at(state.gpus, finding.gpu))
        groups.setdefault(_key_of(entry), []).append(entry)
    return sorted(chain.from_iterable(map(_within_limit, groups.values())), key=lambda entry: entry.at_seconds)


def entries_named(state: State, name: str) -> list[Entry] | None:
    """Returns the history of a PCI address, a serial number or a UUID, or None if that name was never seen."""
    entries = all_entries(state)
    if address := address_in(name):
        # A finding of the whole node names its devices in its evidence.
        chosen = [entry for entry in entries if entry.gpu == address or (not entry.gpu and address in entry.evidence)]
        is_known = address in (*state.gpus, *state.path.network_functions, *state.path.nvswitches)
    else:
        cards = [card for card in _cards(state, entries) if name in (card.serial, card.uuid)]
        keys = {card.uuid for card in cards} | {card.serial for card in cards}
        chosen = [entry for entry in entries if _key_of(entry) in keys]
        is_known = bool(cards)
    return chosen if chosen or is_known else None


def address_in(name: str) -> str:
    """Returns the name as a normalised PCI address, or an empty string if it is not one."""
    with suppress(ValueError):
        return forms.pci_address(name)
    return ""


def _cards(state: State, entries: Iterable[Entry]) -> Iterator[Entry | Identity]:
    yield from entries
    yield from (gpu.identity for gpu in state.gpus.values())


def _key_of(entry: Entry) -> str:
    return card_key(entry.gpu, entry.uuid, entry.serial)


def _severity(entry: Entry) -> int:
    if entry.kind != "finding":
        return 2 if entry.kind == "ack" else 1
    return 2 + ACTIONS.index(entry.action) if takes_out_of_service(entry.action) else 0


def _within_limit(entries: list[Entry]) -> tuple[Entry, ...]:
    while len(entries) > ENTRIES_PER_GPU:
        entries.remove(min(entries[:-NEWEST_KEPT], key=_severity))
    return tuple(entries)
