"""What the state file remembers of RDMA ports and NVSwitches, and how a reading, a reboot or an `ack` changes it."""

from collections.abc import Collection

from msgspec.structs import replace

from exporter.base.records import Record
from exporter.config import Config
from exporter.data_path.readings import SWITCHED_OFF, DataPath, DeviceKind, PciDevice, RdmaPort
from exporter.health.link_drops import LinkDrops


class RememberedPort(Record, frozen=True):
    """What is known of an RDMA port from all its readings so far."""

    address: str
    number: int
    device: str
    link_layer: str = ""  # as it was when the port was last up
    is_beside_gpu: bool | None = None  # None if the state file does not say, until the port is next read
    has_been_up: bool = False
    has_carried_rdma: bool = False
    best_bytes_per_second: float = 0
    is_dismissed: bool = False  # a person has said that it has no cable on purpose
    was_switched_off: bool = False  # in this boot
    link_drops: LinkDrops = LinkDrops()


class RememberedPath(Record, frozen=True):
    """The RDMA ports, network functions and NVSwitches that the node has had, across boots."""

    ports: dict[str, RememberedPort] = {}  # by PCI address and number, as in 0000:19:00.0/1
    network_functions: dict[str, str] = {}  # each one's model, by address
    nvswitches: dict[str, str] = {}  # each one's model, by address
    read_at_boot_seconds: float = 0


def port_key(address: str, number: int) -> str:
    return f"{address}/{number}"


def after_reading(
    past: RememberedPath, reading: DataPath, config: Config, now_boot_seconds: float, spacing_seconds: float
) -> RememberedPath:
    """Returns the remembered path, updated from a reading.

    Link drops are counted only in readings that are at least `spacing_seconds` apart.
    """
    functions, nvswitches = past.network_functions, past.nvswitches
    moves: dict[str, str] = {}
    if reading.devices is not None and config.data_path.rdma:
        functions, moves = _expected_devices(functions, reading.devices, "rdma")
    if reading.devices is not None and config.data_path.nvswitch:
        nvswitches, _ = _expected_devices(nvswitches, reading.devices, "nvswitch")

    is_after_gap = now_boot_seconds - past.read_at_boot_seconds > config.health.window + config.sampling.idle_interval
    ports = {}
    for port in past.ports.values():
        address, model = moves.get(port.address, port.address), past.network_functions.get(port.address)
        if model and functions.get(address) != model:
            continue  # another model of card has taken its place
        drops = replace(port.link_drops, last_seen=None) if is_after_gap else port.link_drops
        ports[port_key(address, port.number)] = replace(port, address=address, link_drops=drops)

    readings = {port_key(port.address, port.port): port for port in reading.ports}
    for key, port_reading in readings.items():
        ports[key] = _port_after_reading(ports.get(key), port_reading)
    is_under_way = any(port.link_drops.last_seen for port in ports.values())
    if is_under_way and now_boot_seconds - past.read_at_boot_seconds < spacing_seconds:
        return RememberedPath(ports, functions, nvswitches, past.read_at_boot_seconds)
    for key, port in ports.items():
        ports[key] = replace(port, link_drops=port.link_drops.after_reading(readings.get(key), now_boot_seconds))
    return RememberedPath(ports, functions, nvswitches, now_boot_seconds)


def _expected_devices(
    known: dict[str, str], devices: dict[str, PciDevice], kind: DeviceKind
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the model of each device that the node should have, and the new address of each that has moved.

    A device that is gone has moved if one of its model has appeared, as when a BIOS update renumbers the bus.
    """
    expected = {}
    for address, device in devices.items():
        if device.kind == kind:
            expected[address] = device.model or known.get(address, "")
    arrivals = [address for address in sorted(expected) if known.get(address) != expected[address]]
    moves = {}
    for address, model in sorted(known.items() - expected.items()):
        if arrival := next((arrival for arrival in arrivals if expected[arrival] == model), None):
            arrivals.remove(arrival)
            moves[address] = arrival
        else:
            expected.setdefault(address, model)
    return expected, moves


def _port_after_reading(past: RememberedPort | None, port: RdmaPort) -> RememberedPort:
    past = past or RememberedPort(port.address, port.port, port.device)
    if port.link_layer and (port.up or not past.has_been_up):
        past = replace(past, link_layer=port.link_layer)
    if port.up:
        best = max(past.best_bytes_per_second, port.capacity_bytes_per_second or 0)
        past = replace(past, has_been_up=True, best_bytes_per_second=best, is_dismissed=False)
    return replace(
        past,
        device=port.device,
        # A card still counts as beside a GPU after that GPU has left the bus.
        is_beside_gpu=past.is_beside_gpu or port.is_beside_gpu,
        has_carried_rdma=past.has_carried_rdma or bool(port.receive_bytes_total or port.transmit_bytes_total),
        was_switched_off=past.was_switched_off or port.state == SWITCHED_OFF,
    )


def in_a_pause(past: RememberedPath) -> RememberedPath:
    """Returns the path with drop counting interrupted, because somebody may change cables during a pause."""
    ports = {}
    for key, port in past.ports.items():
        ports[key] = replace(port, link_drops=replace(port.link_drops, last_seen=None))
    return replace(past, ports=ports)


def after_reboot(past: RememberedPath) -> RememberedPath:
    ports = {}
    for key, port in past.ports.items():
        # The drops of an interface that was switched off, as for a pod, say nothing of its cable.
        drops = LinkDrops() if port.was_switched_off else port.link_drops.after_reboot(past.read_at_boot_seconds)
        ports[key] = replace(port, was_switched_off=False, link_drops=drops)
    return replace(past, ports=ports, read_at_boot_seconds=0)


def without_device(past: RememberedPath, address: str) -> RememberedPath:
    """Forgets the card or NVSwitch at this address. Its ports are ignored until they are next up."""
    ports = dict(past.ports)
    for key, port in past.ports.items():
        if port.address == address:
            ports[key] = RememberedPort(address, port.number, port.device, is_dismissed=True)
    functions, nvswitches = dict(past.network_functions), dict(past.nvswitches)
    functions.pop(address, None)
    nvswitches.pop(address, None)
    return replace(past, ports=ports, network_functions=functions, nvswitches=nvswitches)


def without_speeds(past: RememberedPath, keys: Collection[str]) -> RememberedPath:
    """Forgets the best speed of these ports, so that their next speed counts as the right one."""
    ports = {key: replace(port, best_bytes_per_second=0) if key in keys else port for key, port in past.ports.items()}
    return replace(past, ports=ports)


def without_drops(past: RememberedPath) -> RememberedPath:
    """Forgets every port's link drops.

    If only one port's were forgotten, the drops that it shared with another port would look like that port's own.
    """
    return replace(past, ports={key: replace(port, link_drops=LinkDrops()) for key, port in past.ports.items()})
