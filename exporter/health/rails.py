"""Decides which RDMA ports are rails.

A rail is a port that carries the GPUs' traffic between nodes, as opposed to storage or management traffic. Only a fault
on a rail drains the node. docs/reference/data-path.md gives the rule.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from exporter.base.actions import takes_out_of_service
from exporter.base.records import explain
from exporter.config import Config
from exporter.data_path.readings import WIRE_ERRORS, DataPath, PciDevice, RdmaPort
from exporter.health.path_state import RememberedPath, RememberedPort, port_key
from exporter.health.state import Finding
from exporter.health.trends import Key

NEARLY_ALL = 3 / 4


class Port(NamedTuple):
    """A port that the node has had, with its reading if it has one now."""

    key: str
    past: RememberedPort
    model: str
    reading: RdmaPort | None

    @property
    def up(self) -> bool | None:
        return self.reading.up if self.reading else None

    @property
    def card(self) -> str:
        """Returns the card's PCI slot. A card with two ports usually has a PCI function for each."""
        return self.past.address.rpartition(".")[0]

    @property
    def name(self) -> str:
        return self.past.device if self.past.number == 1 else f"{self.past.device} port {self.past.number}"

    def __str__(self) -> str:
        return f"{self.name} ({self.past.address})"


class PathView(NamedTuple):
    """The data path as the rules see it: one reading, and what is remembered."""

    reading: DataPath
    past: RememberedPath
    rails: tuple[Port, ...] = ()
    other_ports: tuple[Port, ...] = ()
    # One port of each card that would count as a rail if it were in use.
    unused_cards: tuple[Port, ...] = ()

    @property
    def devices(self) -> Mapping[str, PciDevice]:
        return self.reading.devices or {}

    def has_left_the_bus(self, address: str) -> bool:
        return self.reading.devices is not None and address not in self.reading.devices

    def may_be_a_rail(self, address: str) -> bool:
        """Returns True for a rail's PCI function, and for one of the rails' model that has never given its state."""
        if any(rail.past.address == address for rail in self.rails):
            return True
        for port in self.other_ports:
            if port.past.address == address and (port.past.has_been_up or port.up is False):
                return False
        return any(rail.model == self.past.network_functions.get(address) for rail in self.rails)


def view_of(
    reading: DataPath, past: RememberedPath, config: Config, gpu_count: int, findings: Iterable[Finding]
) -> PathView:
    """Sorts the ports into rails and other ports.

    A port for which the node is drained stays a rail until that finding ends.
    """
    if not config.data_path.rdma:
        return PathView(reading, past)
    readings = {port_key(port.address, port.port): port for port in reading.ports}
    ports = []
    for key, remembered in sorted(past.ports.items()):
        ports.append(Port(key, remembered, past.network_functions.get(remembered.address, ""), readings.get(key)))
    chosen, unused = _choose_rails(ports, past, gpu_count, config.health.expected_rdma_ports or 0)
    keys = {port.key for port in chosen}
    for finding in findings:
        if takes_out_of_service(finding.tracking.own_action or finding.action):
            keys.update(finding.tracking.parts)
    rails = tuple(port for port in ports if port.key in keys and not port.past.is_dismissed)
    return PathView(reading, past, rails, tuple(port for port in ports if port not in rails), tuple(unused))


def _choose_rails(
    ports: list[Port], past: RememberedPath, gpu_count: int, expected: int
) -> tuple[list[Port], list[Port]]:
    """Returns the rails, and one port of each other card that would count as a rail if it were in use."""
    in_use = [port for port in ports if _is_in_use(port, past, expected)]
    rails = _largest_kind(in_use)
    if not rails:
        return [], []
    unused = _unused_cards_like(rails[0], ports, in_use)
    if len(rails + unused) != expected:
        kept = _without_storage_cards(rails + unused, gpu_count)
        rails = [port for port in rails if port.card in kept]
        unused = [port for port in unused if port.card in kept]
    # With a card for each GPU or pair of GPUs, and nearly all of them in use, the rest have failed.
    needed = min(len(_cards(rails + unused)), gpu_count)
    if gpu_count in (needed, 2 * needed) and len(_cards(rails)) >= NEARLY_ALL * needed:
        return rails + unused, []
    return rails, unused


def _cards(ports: Collection[Port]) -> set[str]:
    return {port.card for port in ports}


def _is_in_use(port: Port, past: RememberedPath, expected: int) -> bool:
    """Returns True if the port has been up, unless it looks like plain Ethernet for storage or management."""
    if not port.past.has_been_up:
        return False
    if port.past.link_layer != "ethernet" or port.past.has_carried_rdma or port.past.is_beside_gpu:
        return True
    # A site that sets `health.expected_rdma_ports` has a fabric. Assume that it uses this model of card if the node has
    # enough of them to supply more than half of the expected ports.
    return 0 < expected < 2 * list(past.network_functions.values()).count(port.model)


def _largest_kind(ports: list[Port]) -> list[Port]:
    """Groups ports by model and link layer, and returns the group with the most capacity. InfiniBand wins a tie.

    Only the model tells a rail that has always been slow from a storage card on the same PCIe switch.
    """
    kinds = defaultdict(list)
    for port in ports:
        kinds[port.model, port.past.link_layer].append(port)

    def weight(kind: list[Port]) -> tuple[float, bool]:
        return sum(port.past.best_bytes_per_second for port in kind), kind[0].past.link_layer == "infiniband"

    return max(kinds.values(), key=weight, default=[])


def _unused_cards_like(rail: Port, ports: list[Port], in_use: list[Port]) -> list[Port]:
    """Returns one port of each card that is like this rail's and has no port in use, preferring one with a cable."""
    cards_in_use = _cards(in_use)
    unused: dict[str, Port] = {}
    for port in sorted(ports, key=lambda port: not port.past.has_been_up):
        is_alike = port.model == rail.model and port.past.link_layer in (rail.past.link_layer, "")
        if is_alike and port.card not in cards_in_use:
            unused.setdefault(port.card, port)
    return list(unused.values())


def _without_storage_cards(ports: list[Port], gpu_count: int) -> set[str]:
    """Returns these ports' cards, without those that are probably for storage.

    Those are a minority of cards that are not beside a GPU, and the slower cards if every GPU has a faster one.
    """
    beside_gpus = [port for port in ports if port.past.is_beside_gpu is not False]
    if 2 * len(_cards(beside_gpus)) > len(_cards(ports)):
        ports = beside_gpus
    top_speed = max((port.past.best_bytes_per_second for port in ports), default=0)
    fastest = _cards([port for port in ports if port.past.best_bytes_per_second == top_speed])
    return fastest if len(fastest) >= gpu_count else _cards(ports)


def failed_readings(path: PathView) -> Iterator[str]:
    """Yields a sentence for each reading of the data path that the verdict needs and that failed.

    A rail that was moved into a pod or a guest has no reading to fail.
    """
    if path.reading.devices is None and path.rails:
        yield "the PCI bus cannot be listed, so the RDMA rails cannot be read"
    for port in (*path.rails, *path.other_ports):
        if port.reading is None or port.up is not None or port.reading.gaps["state"].reason == "unsupported":
            continue
        is_unknown_port = not path.rails and not port.past.has_been_up
        if is_unknown_port or path.may_be_a_rail(port.past.address):
            yield f"RDMA port {port} cannot be read: {explain(port.reading.gaps['state'])}"
    if path.reading.errors_failure:
        yield f"the PCIe error counts cannot be read: {explain(path.reading.errors_failure)}"
    if path.reading.links_failure:
        yield f"the PCIe links cannot be read: {explain(path.reading.links_failure)}"


def counters_of(path: PathView) -> Iterator[tuple[Key, float]]:
    """Yields the error counters whose growth the node's trend follows."""
    for port in path.reading.ports:
        # A counter that has just saturated has grown by at least this much.
        for error, count in (port.errors_total | port.saturated_errors).items():
            if error in WIRE_ERRORS:
                yield ("wire_errors", port_key(port.address, port.port), error), count
    for address, device in path.devices.items():
        if device.carries_data:
            for severity, count in device.errors_total.items():
                yield (f"aer_{severity}", address, ""), count
