"""XGMI links, from the table's eight slots and the driver's map of ports.

A slot is a port, never a destination GPU. Drivers before mid-2025 fill the slots in the firmware's order, later ones
in port order, and nothing in the table says which. Where the order is in doubt, `port` is the slot and has no peer.
A chip with SMU 15.0.8 counts the traffic of all its ports together, and so has one value in place of eight slots.
The counters' unit is taken as 1024 bytes, as AMD's own tools take it.
"""

import re
from functools import lru_cache

from exporter.base import units
from exporter.base.records import Failure, SourceError
from exporter.base.sysfs import link_name, optional_text
from exporter.base.versions import version_in
from exporter.core.gpu import Link
from exporter.gpus.amd.table import Table
from exporter.gpus.source import Parts

PORT_OF_SLOT = {"port": (0, 1, 2, 3, 4, 5, 6, 7), "firmware": (0, 3, 1, 2, 7, 6, 4, 5)}
TRAFFIC_FIELDS = ("xgmi_read_data_acc", "xgmi_write_data_acc")
STATUS_NOT_AVAILABLE = 2  # what Linux 7.2 gives a virtual function


def read_peers(device: str) -> dict[int, str]:
    """Returns the PCI address at the far end of each wired port. Lines are `node:port -> node:port`, in hex."""
    wiring = re.findall(r"(?m)^[0-9a-f]+:([0-9a-f]+) -> +([0-9a-f]+):", optional_text(f"{device}/xgmi_port_num"))
    return {int(port, 16): link_name(f"{device}/xgmi_hive_info/node{int(node, 16)}") for port, node in wiring}


def slot_order(configured: str, table: Table, module_version: str) -> str | None:
    """Returns the order of the table's slots, "port" or "firmware", or None if it is not certain."""
    if configured != "auto":
        return configured
    if table.version >= (1, 9) or (table.version == (1, 8) and version_in(module_version) >= (6, 16, 6)):
        return "port"
    return None


def read_totals(parts: Parts, table: Table) -> dict[str, int]:
    """Returns the bytes received and sent by a chip that counts all its ports together, or nothing for other chips."""
    if not has_totals(table):
        return {}
    fields = dict(zip(("receive", "transmit"), TRAFFIC_FIELDS, strict=True))
    return parts.each("link_traffic", fields, lambda field: units.count(table.number(field)) * 1024)


def has_totals(table: Table) -> bool:
    """Returns True for a chip that counts the traffic of all its ports together."""
    return len(table.values.get(TRAFFIC_FIELDS[0], ())) == 1


def read_links(
    parts: Parts, table: Table, peers: dict[int, str], order: str | None, *, virtual: bool
) -> tuple[Link, ...]:
    """Returns the card's XGMI links. They have peers only if `order`, the order of the table's slots, is known."""
    if has_totals(table):
        table = Table(table.version, table.values | dict.fromkeys(TRAFFIC_FIELDS, ()))  # They do not belong to port 0.
    if all(table.get(field, slot) is None for field in (*TRAFFIC_FIELDS, "xgmi_link_status") for slot in range(8)):
        # MI200 has links and no counters, so no slots. Where a table with slots has merely failed to be read, `port`
        # must not change its meaning for one scrape.
        certain = table.version == (1, 3) or order
        return tuple(Link("xgmi", port, peer) for port, peer in sorted(peers.items()) if certain)

    mapped, possible = _slots_by_wiring(tuple(peers), order)
    slots = [slot for slot in sorted(possible) if slot in mapped or _is_active(table, slot)]
    states = parts.each("link_state", slots, lambda slot: _is_up(table, slot))
    if virtual and not any(states.values()):
        # A virtual function cannot see link state, and some drivers then report working links as down.
        states = {}
        parts.gaps["link_state"] = Failure("unsupported")
    elif states and not virtual:
        # The driver leaves a disabled port unreported (`amdgpu_get_xgmi_link_status`). Beside ports that have a
        # state, one that is wired and has none is down.
        for slot in mapped.difference(states):
            if table.get("xgmi_link_status", slot) is None:
                states[slot] = False
    received, transmitted = (
        parts.each("link_traffic", slots, lambda slot: units.count(table.number(field, slot)) * 1024)  # noqa: B023
        for field in TRAFFIC_FIELDS
    )
    capacity = parts.one("link_capacity", lambda: _capacity(table)) if slots else None
    ports = {PORT_OF_SLOT[order or "port"][slot]: slot for slot in slots}
    return tuple(
        Link(
            "xgmi",
            port,
            peer=peers.get(port, "") if order else "",
            up=states.get(slot),
            capacity_bytes_per_second=capacity,
            receive_bytes_total=received.get(slot),
            transmit_bytes_total=transmitted.get(slot),
        )
        for port, slot in sorted(ports.items())
    )


def _is_up(table: Table, slot: int) -> bool:
    status = table.number("xgmi_link_status", slot)
    if status == STATUS_NOT_AVAILABLE:
        raise SourceError("unsupported")
    return units.flag(status)


@lru_cache
def _slots_by_wiring(wired_ports: tuple[int, ...], order: str | None) -> tuple[frozenset[int], frozenset[int]]:
    """Returns the slots that are certainly wired, and those that may be. They differ if the order is unknown."""
    certain, possible = set(), set()
    for slot in range(8):
        ports = {ports[slot] for name, ports in PORT_OF_SLOT.items() if order in (None, name)}
        if ports.issubset(wired_ports):
            certain.add(slot)
        if not wired_ports or ports.intersection(wired_ports):
            possible.add(slot)
    return frozenset(certain), frozenset(possible)


def _is_active(table: Table, slot: int) -> bool:
    return table.get("xgmi_link_status", slot) == 1 or any(table.get(field, slot) for field in TRAFFIC_FIELDS)


def _capacity(table: Table) -> float:
    gigabits_per_lane = units.within(table.number("xgmi_link_speed"), 1, 1000)
    return units.lanes(table.number("xgmi_link_width")) * gigabits_per_lane * 1e9 / 8
