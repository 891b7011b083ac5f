"""Rules for PCIe errors, and for the links between the CPU and each GPU, rail or NVSwitch.

A rail is an RDMA port that carries the GPUs' traffic: see exporter/health/rails.py.
"""

from collections.abc import Iterable

from exporter.base.actions import Action
from exporter.data_path.readings import PcieLink
from exporter.health.rails import PathView
from exporter.health.rule import HEALTHY, UNKNOWN, Answer, Fault, NodeInput, condition
from exporter.health.rules.parts import combined, is_drained_for
from exporter.health.rules.shared import LET_THE_JOB_FINISH, within_window

KINDS = {"gpu": "GPU", "rdma": "network card", "nvswitch": "NVSwitch", "bridge": "PCIe bridge"}
RESEAT = (
    f"{LET_THE_JOB_FINISH}, and reboot. If the link does not recover, have that link's card, riser or cable reseated."
)
WIDER_SIBLINGS_TO_DRAIN = 3
TRANSFERS_PER_GIGATRANSFER = 1e9


def _name(path: PathView, address: str) -> str:
    device = path.devices.get(address)
    port = next((port for port in path.reading.ports if port.address == address), None)
    if port:
        return f"{port.device} ({address})"
    return f"{KINDS[device.kind]} {address}" if device else address


def _with_bridges(path: PathView, addresses: Iterable[str]) -> set[str]:
    """Returns those of these devices that are on the bus, and the bridges above them."""
    found: set[str] = set()
    for address in addresses:
        if device := path.devices.get(address):
            found.update((address, *device.bridges))
    return found


def _carrying_data(inputs: NodeInput) -> set[str]:
    """Returns the GPUs and the rails' cards, with the bridges above them."""
    addresses = [gpu.address for gpu in inputs.snapshot.gpus if not gpu.identity.is_integrated]
    for rail in inputs.path.rails:
        addresses += [rail.past.address, f"{rail.card}.0"]
    return _with_bridges(inputs.path, addresses)


def _nvswitches(inputs: NodeInput) -> set[str]:
    return _with_bridges(inputs.path, inputs.path.past.nvswitches)


@condition(
    "reboot",
    "reboot",
    "Drain the node and reboot it. If this comes back, have the device, its riser or the board checked.",
    path_part="pcie",
)
def pcie_fatal_error(inputs: NodeInput) -> Answer:
    """A GPU, a [rail](data-path.md), an NVSwitch or a bridge above one has had a fatal PCIe error since boot.

    An error on a GPU is a finding of that GPU, and any other is a finding of the node. On an RDMA card that is not a
    rail, the action is `watch`.
    """
    devices = inputs.path.devices
    if inputs.address:
        device = devices.get(inputs.address)
        count = device.errors_total.get("fatal") if device else None
        return Fault(f"fatal PCIe errors since the boot: {count}", count) if count else HEALTHY
    answers: dict[str, Answer] = {}
    for address, device in devices.items():
        if device.kind != "gpu" and (count := device.errors_total.get("fatal")):
            is_needed = address in _carrying_data(inputs) | _nvswitches(inputs)
            evidence = f"fatal PCIe errors on {_name(inputs.path, address)} since the boot: {count}"
            if is_needed or device.carries_data:
                answers[address] = Fault(evidence, count, "reboot" if is_needed else "watch")
    return combined(inputs, answers)


@condition(
    "watch",
    "quiet",
    "Watch whether the errors continue. PCIe errors often come before a device falls off the bus, and reseating the "
    "device often fixes them.",
    1000,
    signals=("aer_corrected", "aer_nonfatal"),
    path_part="pcie",
    opens="at once",
)
def pcie_errors_rising(inputs: NodeInput) -> Answer:
    """A device on the [data path](data-path.md) has had too many PCIe errors within `health.window`.

    Either its corrected errors rose by at least the threshold, or it had an uncorrectable non-fatal error.
    """
    if inputs.path.reading.devices is None:
        return UNKNOWN
    answers: dict[str, Answer] = {}
    for signal, word, least in (("aer_corrected", "corrected", inputs.threshold), ("aer_nonfatal", "non-fatal", 1)):
        for address, count in inputs.trend.growth(signal).items():
            if count and count >= least:
                evidence = f"{count:.0f} {word} PCIe errors on {_name(inputs.path, address)} {within_window(inputs)}"
                answers[address] = Fault(evidence, action="watch")
    return combined(inputs, answers)


def _unread_links(inputs: NodeInput) -> dict[str, Answer]:
    """Returns UNKNOWN for each of the finding's links that could not be read, unless its device has left the bus."""
    read = {link.lower for link in inputs.path.reading.links if link.width_lanes and link.transfers_per_second}
    return {part: UNKNOWN for part in inputs.parts if part not in read and not inputs.path.has_left_the_bus(part)}


def _judged_links(inputs: NodeInput) -> list[PcieLink]:
    """Returns the links above GPUs, rails and NVSwitches. Other cards often sit in slots with too few lanes."""
    judged = _carrying_data(inputs) | _nvswitches(inputs)
    return [link for link in inputs.path.reading.links if link.lower in judged]


def _siblings(inputs: NodeInput, link: PcieLink, links: list[PcieLink]) -> list[PcieLink]:
    """Returns the other links of the same maximum width to devices of the same model."""
    devices = inputs.path.devices
    siblings = []
    for other in links:
        is_same_model = devices[other.lower].model == devices[link.lower].model
        if other is not link and is_same_model and other.max_width_lanes == link.max_width_lanes:
            siblings.append(other)
    return siblings


def _hop(path: PathView, link: PcieLink) -> str:
    return f"the PCIe link from {link.upper} to {_name(path, link.lower)}"


def _judge_width(inputs: NodeInput, link: PcieLink, width: int, links: list[PcieLink]) -> Answer:
    """Returns whether a link that is below its maximum width is a fault, by comparing it with similar links."""
    gpu = next((gpu.reading for gpu in inputs.snapshot.gpus if gpu.address == link.gpu), None)
    is_drained = is_drained_for(inputs, link.lower)
    if gpu and gpu.pcie_width_lanes and gpu.pcie_width_lanes <= width and not is_drained:
        return HEALTHY  # the GPU reports this itself, and pcie_narrow judges it
    widths = [other.width_lanes for other in _siblings(inputs, link, links) if other.width_lanes]
    wider = sum(other > width for other in widths)
    if not wider and (widths or link.gpu) and not is_drained:
        return HEALTHY  # the slots are wired with fewer lanes
    # A desktop card, which has no ECC, narrows its link at idle.
    stands_out = (
        wider >= WIDER_SIBLINGS_TO_DRAIN
        and wider * 2 > len(widths)
        and (not link.gpu or (gpu and gpu.ecc_errors_total))
    )
    action: Action = "drain" if is_drained or (stands_out and link.lower in _carrying_data(inputs)) else "watch"
    evidence = f"{_hop(inputs.path, link)} is x{width}, although both ends allow x{link.max_width_lanes}"
    return Fault(evidence, 32 - width, action)


@condition("drain", "clears", RESEAT, path_part="pcie")
def pcie_path_narrow(inputs: NodeInput) -> Answer:
    """A PCIe link between the CPU and a GPU or a [rail](data-path.md) has fewer lanes than both its ends allow.

    The action is `drain` if most links to devices of the same model, and at least three, are wider. Otherwise it is
    `watch`. If all those links have the same width, there is no finding.
    """
    answers = _unread_links(inputs)
    if any((link.width_lanes or 0) < (link.max_width_lanes or 0) for link in inputs.path.reading.links):
        links = _judged_links(inputs)
        for link in links:
            if link.width_lanes and link.width_lanes < (link.max_width_lanes or 0):
                answers[link.lower] = _judge_width(inputs, link, link.width_lanes, links)
    return combined(inputs, answers)


def _is_below_its_speed(link: PcieLink) -> bool:
    return not link.gpu and 0 < (link.transfers_per_second or 0) < (link.max_transfers_per_second or 0)


@condition("watch", "clears", RESEAT, path_part="pcie")
def pcie_path_slow(inputs: NodeInput) -> Answer:
    """A PCIe link between the CPU and a GPU or a [rail](data-path.md) is slower than both its ends allow.

    Most similar links must be faster. A GPU's own link is not checked, because it slows down when the GPU is idle.
    """
    answers = _unread_links(inputs)
    links = _judged_links(inputs) if any(map(_is_below_its_speed, inputs.path.reading.links)) else []
    for link in filter(_is_below_its_speed, links):
        speed = link.transfers_per_second or 0
        speeds = [other.transfers_per_second or 0 for other in _siblings(inputs, link, links)]
        faster = [other for other in speeds if other > speed]
        if len(faster) * 2 > len(speeds):
            rates = (f"{rate / TRANSFERS_PER_GIGATRANSFER:g} GT/s" for rate in (speed, min(faster)))
            answers[link.lower] = Fault(
                f"{_hop(inputs.path, link)} runs at {', while others run at '.join(rates)}", action="watch"
            )
    return combined(inputs, answers)


RULES = (pcie_fatal_error, pcie_path_narrow, pcie_path_slow, pcie_errors_rising)
