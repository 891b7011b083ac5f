"""XGMI links, from the table's eight slots and the driver's map of ports.

A slot is a port, never a destination GPU. Drivers before mid-2025 fill the slots in the firmware's order, later ones
in port order, and nothing in the table says which. Where the order is in doubt, `port` is the slot and has no peer.
"""

import re

from exporter.readings.base import Failure
from exporter.readings.gpu import Link
from exporter.sources import units
from exporter.sources.amd.table import Table
from exporter.sources.base import Parts
from exporter.sources.sysfs import link_name, optional_text
from exporter.sources.versions import version_in

PORT_OF_SLOT = {"port": (0, 1, 2, 3, 4, 5, 6, 7), "firmware": (0, 3, 1, 2, 7, 6, 4, 5)}
TRAFFIC_FIELDS = ("xgmi_read_data_acc", "xgmi_write_data_acc")


def read_peers(device: str) -> dict[int, str]:
    """The PCI address at the far end of each wired port. Lines are `node:port -> node:port`, in hex."""
    wiring = re.findall(r"(?m)^[0-9a-f]+:([0-9a-f]+) -> +([0-9a-f]+):", optional_text(f"{device}/xgmi_port_num"))
    return {int(port, 16): link_name(f"{device}/xgmi_hive_info/node{int(node, 16)}") for port, node in wiring}


def slot_order(configured: str, table: Table, module_version: str) -> str | None:
    if configured != "auto":
        return configured
    if table.version >= (1, 9) or (table.version == (1, 8) and version_in(module_version) >= (6, 16, 6)):
        return "port"
    return None


def read_links(
    parts: Parts, table: Table, peers: dict[int, str], order: str | None, *, virtual: bool
) -> tuple[Link, ...]:
    if all(table.get(field, slot) is None for field in (*TRAFFIC_FIELDS, "xgmi_link_status") for slot in range(8)):
        # MI200 has links and no counters, so no slots. Where a table with slots has merely failed to be read, `port`
        # must not change its meaning for one scrape.
        certain = table.version == (1, 3) or order
        return tuple(Link("xgmi", port, peer) for port, peer in sorted(peers.items()) if certain)

    slots = _wired_slots(table, peers, order)
    states = parts.each("link_state", slots, lambda slot: units.flag(table.number("xgmi_link_status", slot)))
    if virtual and not any(states.values()):
        # A virtual function cannot see link state, and some drivers then report working links as down.
        states = {}
        parts.gaps["link_state"] = Failure("unsupported")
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


def _wired_slots(table: Table, peers: dict[int, str], order: str | None) -> list[int]:
    """Slots that are links under every order in question, or that show signs of being one."""
    orders = [PORT_OF_SLOT[order]] if order else PORT_OF_SLOT.values()
    return [
        slot
        for slot in range(8)
        if all(ports[slot] in peers for ports in orders)
        or (
            (not peers or any(ports[slot] in peers for ports in orders))
            and (table.get("xgmi_link_status", slot) == 1 or any(table.get(field, slot) for field in TRAFFIC_FIELDS))
        )
    ]


def _capacity(table: Table) -> float:
    gigabits_per_lane = units.within(table.number("xgmi_link_speed"), 1, 1000)
    return units.lanes(table.number("xgmi_link_width")) * gigabits_per_lane * 1e9 / 8
