"""Rules for InfiniBand and RoCE ports.

Only a rail, which is a port that carries the GPUs' traffic, can drain the node: see exporter/health/rails.py.
"""

from bisect import bisect_left, bisect_right
from statistics import median_low

from exporter.base.actions import Action
from exporter.data_path.device_messages import FIRMWARE_STOPPED, DeviceEvent
from exporter.data_path.readings import LINK_DOWNED, SWITCHED_OFF
from exporter.health.rails import PathView, Port
from exporter.health.rule import HEALTHY, UNKNOWN, Answer, EventInput, Fault, NodeInput, condition, event_rule
from exporter.health.rules.parts import combined, is_drained_for
from exporter.health.rules.shared import within_window

IF_REMOVED = "If it was removed on purpose, run: gpunode-exporter ack --removed ADDRESS"
CABLE = "Clean and reseat the cable at both ends, or replace it."
NO_DRIVER = f"Look in the kernel log for why its driver did not start, and reboot. {IF_REMOVED}"
NO_MODULE = "Load the module. After a kernel update, the driver may need to be rebuilt."
EXPECTED_COUNT = "count"
# If no rail is known, a PCI function with one of these drivers and no RDMA device may be a rail in a pod or a guest.
RDMA_DRIVERS = ("mlx5_core", "mlx4_core", "ionic", "efa", "hfi1", "vfio-pci")
BITS_PER_GIGABIT = 1e9
DROPS_IN_A_DAY = 5


def _judge_port_state(path: PathView, port: Port, action: Action) -> Answer:
    device = path.devices.get(port.past.address)
    if port.reading is None and device and not device.kernel_driver:
        return Fault(f"RDMA port {port} has no driver", action=action, next_step=NO_DRIVER, adds_up=False)
    if port.reading is None and device and device.missing_module:
        evidence = f"RDMA port {port} is missing because {device.missing_module} is not loaded"
        return Fault(evidence, action=action, next_step=NO_MODULE, adds_up=False)
    # With a driver and no RDMA device, it was moved into a pod, bonded, or given to a guest.
    if port.reading is None or port.up is None:
        return UNKNOWN
    state = f": {port.reading.state}" if port.reading.state not in ("", "down") else ""
    return HEALTHY if port.up else Fault(f"RDMA port {port} is down{state}", action=action, adds_up=False)


def _is_left_off_by_a_pod(inputs: NodeInput, rail: Port) -> bool:
    """Returns True for a RoCE rail whose interface is switched off, unless a count of rails is expected.

    A pod leaves the interface off when it releases a card, and on a drained node no pod would come to turn it on.
    """
    is_off = rail.reading is not None and rail.reading.state == SWITCHED_OFF
    return is_off and not inputs.config.health.expected_rdma_ports


def _count_hidden_rails(path: PathView) -> int:
    """Returns how many further rails there may be that cannot be read, or that are in a pod or a guest."""
    hidden = sum(
        port.reading is not None and port.up is None and not port.past.has_been_up for port in path.other_ports
    )
    models = {rail.model for rail in path.rails}
    seen = {rail.past.address for rail in path.rails} | {port.address for port in path.reading.ports}
    for address, device in path.devices.items():
        if device.kind == "rdma" and address not in seen and device.kernel_driver and not device.missing_module:
            hidden += device.model in models if models else device.kernel_driver in RDMA_DRIVERS
    return hidden


def _count_rails(path: PathView, expected: int) -> Answer:
    """Returns a fault if the node has fewer rails than `health.expected_rdma_ports`."""
    if len(path.rails) >= expected:
        return HEALTHY
    if path.reading.devices is None or len(path.rails) + _count_hidden_rails(path) >= expected:
        return UNKNOWN
    evidence = f"only {len(path.rails)} of {expected} RDMA rails have ever been up"
    candidates = path.unused_cards if path.rails else path.other_ports
    if never_up := [port.name for port in candidates if not port.past.has_been_up]:
        evidence += f" (never up: {', '.join(never_up[:expected])})"
    return Fault(evidence, expected - len(path.rails), "drain", adds_up=False)


@condition(
    "drain",
    "stays clear",
    "Check whether other nodes have this too, which suggests that a switch or the subnet manager is down. If not, "
    f"reseat or replace the cable. {IF_REMOVED}",
    60,
    opens="sustained",
    path_part="rdma",
)
def rdma_port_down(inputs: NodeInput) -> Answer:
    """A [rail](data-path.md) has been down for longer than the threshold, in seconds.

    The finding also opens if the node has fewer rails than `health.expected_rdma_ports`.
    """
    path = inputs.path
    answers: dict[str, Answer] = {}
    for rail in path.rails:
        answers[rail.key] = UNKNOWN if _is_left_off_by_a_pod(inputs, rail) else _judge_port_state(path, rail, "drain")
    answers[EXPECTED_COUNT] = _count_rails(path, inputs.config.health.expected_rdma_ports or 0)
    answer = combined(inputs, answers)
    rails = path.rails
    are_all_down = all(rail.up is False and answers[rail.key] is not UNKNOWN for rail in rails)
    if isinstance(answer, Fault) and len(rails) > 1 and are_all_down:
        names = ", ".join(rail.name for rail in rails)
        cause = "which points at the switch or the subnet manager"
        return answer._replace(evidence=f"all {len(rails)} RDMA rails are down, {cause}: {names}")
    return answer


@condition(
    "reboot",
    "clears",
    f"Drain the node and reboot it. If the card is still missing, reseat or replace it. {IF_REMOVED}",
    path_part="rdma",
)
def rdma_card_missing(inputs: NodeInput) -> Answer:
    """The network card of a [rail](data-path.md) is no longer on the PCI bus."""
    if inputs.path.reading.devices is None:
        return UNKNOWN
    answers = {}
    for rail in inputs.path.rails:
        if inputs.path.has_left_the_bus(rail.past.address):
            answers[rail.key] = Fault(f"RDMA port {rail} is no longer on the PCI bus", action="reboot")
    return combined(inputs, answers)


def _gigabits(bytes_per_second: float) -> str:
    return f"{bytes_per_second * 8 / BITS_PER_GIGABIT:g} Gb/s"


def _judge_speed(inputs: NodeInput, rail: Port, speeds: dict[str, float]) -> Answer:
    """Returns a fault if the rail is slower than it has been, or slower than the other rails."""
    if not (speed := speeds.get(rail.key)):
        return UNKNOWN
    best, rail_count = rail.past.best_bytes_per_second, len(inputs.path.rails)
    faster = [other for other in speeds.values() if other > speed]
    action: Action
    if is_drained_for(inputs, rail.key) and speed < inputs.baseline:
        # The rail is still slow, even if the others have slowed too.
        usual, action = inputs.baseline, "drain"
    elif best > speed and best in faster:
        usual, action = best, "drain"
    elif len(faster) * 2 > rail_count and inputs.snapshot.card_count in (rail_count, 2 * rail_count):
        # With one rail for each GPU or pair of GPUs, this card cannot be a slower one for storage.
        usual, action = min(faster), "drain"
    elif best > speed or len(faster) * 2 >= rail_count:
        usual, action = max([best, *faster]), "watch"
    else:
        return HEALTHY
    evidence = f"RDMA port {rail} runs at {_gigabits(speed)} instead of {_gigabits(usual)}"
    return Fault(evidence, usual / speed, action, baseline=usual if action == "drain" else 0)


@condition(
    "drain",
    "stays clear",
    f"{CABLE} If the lower speed is intended, run: gpunode-exporter ack --finding rdma_port_slow",
    threshold_of="rdma_port_down",
    path_part="rdma",
)
def rdma_port_slow(inputs: NodeInput) -> Answer:
    """A [rail](data-path.md) is slower than it used to be and than other rails still are, or slower than most rails.

    If all rails have slowed equally, the action is `watch`.
    """
    rails = inputs.path.rails
    speeds = {rail.key: rail.reading.capacity_bytes_per_second or 0 for rail in rails if rail.reading and rail.up}
    return combined(inputs, {rail.key: _judge_speed(inputs, rail, speeds) for rail in rails})


def _drops_of_most(rails: list[Port], since: float, first_drop: float) -> int:
    """Returns the median number of link drops on these rails since that time.

    A rail that could not be read, or whose counter is at its maximum, may have missed drops. So the median is also
    taken without those rails, and the higher one is returned.
    """
    counts, complete_counts = [], []
    for rail in rails:
        drops = rail.past.link_drops
        counts.append(len(drops.since(since)))
        has_stopped = rail.reading and LINK_DOWNED in rail.reading.saturated_errors
        if drops.last_seen and drops.last_seen.since_boot_seconds < first_drop and not has_stopped:
            complete_counts.append(counts[-1])
    return max(median_low(counts or [0]), median_low(complete_counts or [0]))


def _unshared_drops(inputs: NodeInput, rail: Port, others: list[Port]) -> list[float]:
    """Returns the times of the rail's drops that no other rail shared, except those too new to tell."""
    wait = inputs.config.health.window / 10
    # Two ports can show the same drop up to two readings apart.
    margin = max(wait, 2 * inputs.config.sampling.idle_interval)
    theirs = sorted(at for other in others for at in other.past.link_drops.at_boot_seconds)
    unshared = []
    for at in rail.past.link_drops.at_boot_seconds:
        is_shared = bisect_left(theirs, at - margin) < bisect_right(theirs, at + margin)
        if not is_shared and at <= inputs.path.past.read_at_boot_seconds - wait:
            unshared.append(at)
    return unshared


def _judge_drops(inputs: NodeInput, rail: Port) -> Answer:
    """Returns a fault if the rail's link drops more often than the other rails' links."""
    now, window = inputs.path.past.read_at_boot_seconds, inputs.config.health.window
    since = max(now - window, 1)  # the drops of earlier boots have times up to 0
    recent = rail.past.link_drops.since(since)
    # If the interface has been switched off in this boot, as a pod does, a drop may not be a fault.
    if recent and not rail.past.was_switched_off:
        others = [other for other in inputs.path.rails if other is not rail]
        if rail.up and len(recent) - _drops_of_most(others, since, recent[0]) >= max(inputs.threshold, 1):
            return Fault(f"RDMA port {rail} dropped {len(recent)} times {within_window(inputs)}", action="drain")
        own = _unshared_drops(inputs, rail, others)
        if len(own) >= max(inputs.threshold, DROPS_IN_A_DAY) and own[-1] >= since:
            return Fault(
                f"RDMA port {rail} dropped {len(own)} times in a day, while the other rails stayed up", action="drain"
            )
    # Once its counter is at its maximum, a rail can drop between two readings without being noticed.
    is_counted = rail.reading and LINK_DOWNED not in rail.reading.saturated_errors
    return HEALTHY if rail.up and is_counted else UNKNOWN


@condition(
    "drain",
    "quiet",
    f"{CABLE} Then run gpunode-exporter ack --finding rdma_port_flapping",
    3,
    path_part="rdma",
    opens="at once",
)
def rdma_port_flapping(inputs: NodeInput) -> Answer:
    """The link of a [rail](data-path.md) keeps dropping.

    Within `health.window`, its drops exceed those of most other rails by at least the threshold. Five drops in a day
    that no other rail shared also count.
    """
    return combined(inputs, {rail.key: _judge_drops(inputs, rail) for rail in inputs.path.rails})


@condition(
    "watch",
    "quiet",
    "Watch whether the errors continue. If they do, clean and reseat the cable at both ends, or replace it.",
    100,
    signals=("wire_errors",),
    path_part="rdma",
    opens="at once",
)
def rdma_errors_rising(inputs: NodeInput) -> Answer:
    """The errors on one RDMA port rose by at least the threshold within `health.window`.

    Symbol, receive, link-recovery and link-integrity errors count.
    """
    growth = inputs.trend.growth("wire_errors")
    answers: dict[str, Answer] = {}
    for port in (*inputs.path.rails, *inputs.path.other_ports):
        if (errors := growth.get(port.key, 0)) and errors >= inputs.threshold:
            answers[port.key] = Fault(
                f"{errors:.0f} errors on RDMA port {port} {within_window(inputs)}", action="watch"
            )
        elif port.up is None:
            answers[port.key] = UNKNOWN
    return combined(inputs, answers)


@condition(
    "watch",
    "stays clear",
    f"If the port should be up, check its cable, its interface and the subnet manager. {IF_REMOVED}",
    opens="sustained",
    threshold_of="rdma_port_down",
    path_part="rdma",
)
def rdma_other_port_down(inputs: NodeInput) -> Answer:
    """An RDMA port that jobs may not need is down.

    It is not a [rail](data-path.md), or its interface was switched off, or it has never been up. A port that has never
    been up counts only if its card is the same model as the rails' cards, or if it has a cable but no subnet manager.
    """
    path = inputs.path
    answers: dict[str, Answer] = {}
    for rail in path.rails:
        if _is_left_off_by_a_pod(inputs, rail):
            answers[rail.key] = _judge_port_state(path, rail, "watch")
    for port in path.other_ports:
        if port.past.is_dismissed:
            continue
        if port.past.has_been_up and path.has_left_the_bus(port.past.address):
            answers[port.key] = Fault(f"RDMA port {port} is no longer on the PCI bus", action="watch", adds_up=False)
        elif port.past.has_been_up or (port.reading and port.reading.state == "init"):
            answers[port.key] = _judge_port_state(path, port, "watch")
        elif port in path.unused_cards:
            fault = Fault(
                f"RDMA port {port} is the same model as the rails, but has never been up", action="watch", adds_up=False
            )
            answers[port.key] = fault if port.up is False else UNKNOWN
    return combined(inputs, answers)


@event_rule(
    "reboot",
    "reboot",
    "Drain the node and reboot it. If this comes back, update the card's firmware or replace it.",
    path_part="rdma",
)
def rdma_firmware_stopped(inputs: EventInput) -> Answer:
    """The kernel logged that the firmware of an RDMA card has stopped.

    If the card has no [rail](data-path.md), the action is `watch`.
    """
    ports = {port.past.address: port for port in (*inputs.path.other_ports, *inputs.path.rails)}
    answers: dict[str, Answer] = {}
    for event in filter(None, map(DeviceEvent.named, inputs.events)):
        # The functions that are not remembered are virtual, or manage NVSwitches.
        if event.kind == FIRMWARE_STOPPED and (
            event.address in ports or event.address in inputs.path.past.network_functions
        ):
            evidence = f"the kernel logged that the firmware of {ports.get(event.address, event.address)} has stopped"
            is_rail = inputs.path.may_be_a_rail(event.address) or is_drained_for(inputs, event.address)
            answers[event.address] = Fault(evidence, action="reboot" if is_rail else "watch", events=(event.name,))
    return combined(inputs, answers)


RULES = (
    rdma_card_missing,
    rdma_firmware_stopped,
    rdma_port_down,
    rdma_port_slow,
    rdma_port_flapping,
    rdma_errors_rising,
    rdma_other_port_down,
)
