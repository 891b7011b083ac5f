"""Rules for a GPU's own links: XGMI, NVLink, C2C and PCIe."""

import re
from collections.abc import Iterable

from exporter.base.actions import Action
from exporter.core.gpu import Gpu, Link
from exporter.data_path.readings import DataPath
from exporter.health.rule import HEALTHY, UNKNOWN, Answer, Fault, GpuInput, condition
from exporter.health.rules.memory import RELOAD_AMDGPU, uncorrected
from exporter.health.rules.shared import LET_THE_JOB_FINISH, failed_to_read, judge_growth
from exporter.health.state import Unread

LINK_REPAIR = (
    "Drain the node and run gpunode-exporter reset --all. If this comes back, have the modules reseated or the "
    "baseboard checked."
)
LINK_WATCH = "Watch whether the errors continue. A link's errors often rise for days before it fails."
# Cards whose links need a bridge, which may or may not be fitted. A "GB200 NVL" is wired to its rack.
BRIDGED_MODELS = re.compile(r"PCIE|(?<!GB\d00 )NVL\b|RTX|QUADRO|TITAN|\bA[34]0\b", re.IGNORECASE)
AMPERE = (8, 0)
GPUS_OF_A_FULL_MESH = 8


def links_up(gpu: Gpu) -> int:
    return [link.up for link in gpu.links].count(True)


@condition("drain", "clears", LINK_REPAIR, needs=("links", "link_state", "table"))
def link_down(inputs: GpuInput) -> Answer:
    """A connected XGMI port is down, or the GPU has fewer XGMI links or NVLinks up than expected.

    The expected number comes from the GPU's earlier readings, and from the node's other GPUs of the same model.
    """
    if (gpu := inputs.reading()) is None or (gpu.mig_enabled and inputs.finding):
        return UNKNOWN
    is_xgmi = inputs.gpu.vendor == "amd"
    down = [link for link in gpu.links if link.up is False]
    # A link whose state was not read may be up. If the links cannot be counted, only those reported as down count.
    unread = sum(link.up is None for link in gpu.links)
    is_uncounted = (
        "links" in gpu.gaps or failed_to_read(inputs, "link_state", "table") or (is_xgmi and "link_state" in gpu.gaps)
    )
    should_be_up = _expected_xgmi_links(inputs, gpu) if is_xgmi else _expected_nvlinks(inputs, gpu)
    missing = should_be_up - links_up(gpu) - unread
    if is_uncounted:
        missing = min(missing, len(down))
    if missing <= 0:
        return UNKNOWN if is_uncounted or unread else HEALTHY
    protocol = "XGMI" if is_xgmi else "NVLink"
    evidence = f"{missing} of {should_be_up} {protocol} links down"
    if down:
        evidence += f": port {', '.join(map(_port_and_peer, down))}"
    baseline = should_be_up + _idle_for_mig(inputs, gpu)
    fault = Fault(evidence, missing, is_effect=True, baseline=baseline)
    return _with_peers(fault, inputs, _ports_that_failed(inputs, gpu))


def _ports_that_failed(inputs: GpuInput, gpu: Gpu) -> list[int]:
    """Returns the ports that are down or no longer listed, except those that are idle because a peer has MIG on."""
    ports = {link.port for link in gpu.links if link.up is False}
    ports |= inputs.past.link_peers.keys() - {link.port for link in gpu.links}
    return [port for port in sorted(ports) if not _leads_to_mig(inputs, port)]


def _leads_to_mig(inputs: GpuInput, port: int) -> bool:
    peer = inputs.remembered.get(inputs.past.link_peers.get(port, ""))
    return peer is not None and peer.mig_enabled


def _with_peers(answer: Answer, inputs: GpuInput, ports: list[int]) -> Answer:
    """Returns the answer with the GPUs at the far ends of these ports added.

    If `ports` is empty, the faulty link is not known, so every peer is added as a possible one.
    """
    if not isinstance(answer, Fault):
        return answer
    known = inputs.past.link_peers
    if peers := {known[port] for port in ports if port in known}:
        return answer._replace(peers=tuple(sorted(peers)))
    if known and not ports:
        return answer._replace(possible_peers=tuple(sorted(set(known.values()))))
    if known or inputs.gpu.vendor == "amd":
        return answer._replace(possible_peers=tuple(inputs.siblings()))
    return answer  # Its NVLinks lead to a switch.


def _port_and_peer(link: Link) -> str:
    return f"{link.port} to {link.peer}" if link.peer else str(link.port)


def _links_up_of(addresses: Iterable[str], inputs: GpuInput) -> Iterable[int]:
    return map(inputs.snapshot.links_up.__getitem__, addresses)


def _expected_xgmi_links(inputs: GpuInput, gpu: Gpu) -> int:
    """Returns how many XGMI links should be up.

    A link that never trained can be left out of the driver's map, so the other GPUs' counts are used too.
    """
    if "table" in gpu.gaps or (gpu.links and all(link.up is None for link in gpu.links)):
        return 0
    counts = sorted(_links_up_of(inputs.siblings(), inputs))
    most_siblings_have = counts[(len(counts) - 1) // 2] if counts else 0
    return max(len(gpu.links), inputs.past.most_links_up, most_siblings_have, int(inputs.baseline))


def _expected_nvlinks(inputs: GpuInput, gpu: Gpu) -> int:
    """Returns how many NVLinks should be up.

    Links are idle by design on a card with no bridge, on a lone GPU in a virtual machine, and under MIG.
    """
    if gpu.mig_enabled:
        return 0
    own_past = max(inputs.past.most_links_up, int(inputs.baseline)) - _idle_for_mig(inputs, gpu)
    peers, siblings = set(inputs.past.link_peers.values()), inputs.siblings()
    needs_bridge = BRIDGED_MODELS.search(gpu.identity.model)
    if needs_bridge and not links_up(gpu):
        return own_past
    # Before Ampere, only a full board gives every GPU the same number of links. On part of a board, some are idle.
    is_mesh = peers and (gpu.identity.compute_capability or AMPERE) < AMPERE
    if is_mesh and (needs_bridge or len(siblings) + 1 < GPUS_OF_A_FULL_MESH):
        return own_past
    has_switch = not peers and links_up(gpu)
    if not has_switch and any(other.mig_enabled for other in inputs.remembered.values()):
        # MIG disables links only on the GPU's direct peers, so compare only GPUs that are linked to each other.
        siblings = {address: other for address, other in siblings.items() if address in peers or not peers}
    return max([own_past, *_links_up_of(siblings, inputs)])


def _idle_for_mig(inputs: GpuInput, gpu: Gpu) -> int:
    """Returns how many of the GPU's links are down because they lead to a GPU with MIG on."""
    up = {link.port for link in gpu.links if link.up}
    return sum(_leads_to_mig(inputs, port) for port in inputs.past.link_peers if port not in up)


@condition("drain", "clears after reset", RELOAD_AMDGPU, needs=("ecc",))
def xgmi_uncorrectable(inputs: GpuInput) -> Answer:
    """The GPU has had an uncorrectable XGMI error since the driver loaded."""
    if inputs.gpu.vendor != "amd":
        return HEALTHY
    return _with_peers(uncorrected(inputs, xgmi=True), inputs, [])


@condition("watch", "quiet", LINK_WATCH, 10, signals=("xgmi_corrected",), opens="at once")
def xgmi_corrected_rising(inputs: GpuInput) -> Answer:
    """The GPU's count of corrected XGMI errors rose by at least the threshold within `health.window`."""
    return _with_peers(judge_growth(inputs, "xgmi_corrected", "corrected XGMI errors", "ecc"), inputs, [])


@condition("watch", "quiet", LINK_WATCH, 100, signals=("link_errors",), opens="at once")
def link_errors_rising(inputs: GpuInput) -> Answer:
    """One NVLink's replay, CRC, receive and integrity errors rose by at least the threshold within `health.window`."""
    return _judge_nvlink_growth(inputs, "link_errors", "errors on NVLink {part}")


@condition("watch", "quiet", LINK_WATCH, 1, signals=("link_recoveries",), opens="at once")
def link_recovering(inputs: GpuInput) -> Answer:
    """One NVLink's count of recoveries rose by at least the threshold within `health.window`."""
    return _judge_nvlink_growth(inputs, "link_recoveries", "recoveries of NVLink {part}")


@condition("watch", "clears", LINK_WATCH, 1e-12)
def link_bit_errors(inputs: GpuInput) -> Answer:
    """The effective bit error rate of one of the GPU's NVLinks is above the threshold."""
    if (gpu := inputs.reading()) is None or failed_to_read(inputs, "link_bit_errors", "links", "link_state"):
        return UNKNOWN
    rate = gpu.worst_link_bit_error_ratio
    if rate is None or rate <= inputs.threshold:
        return HEALTHY
    return Fault(f"an NVLink's effective bit error rate is {rate:.2g}")


@condition("watch", "quiet", LINK_WATCH, 100, signals=("c2c_errors",), opens="at once")
def c2c_errors_rising(inputs: GpuInput) -> Answer:
    """Errors of one kind on the C2C links to the Grace CPU rose by at least the threshold within `health.window`."""
    return judge_growth(inputs, "c2c_errors", "C2C errors ({part})", "c2c_errors")


def _judge_nvlink_growth(inputs: GpuInput, signal: str, what: str) -> Answer:
    """Returns a fault if a counter of any NVLink has grown by the threshold. The fault names those links' peers."""
    answer = judge_growth(inputs, signal, what, "links", "link_errors")
    if not isinstance(answer, Fault):
        return answer
    ports = [int(port) for port, amount in inputs.trend.growth(signal).items() if amount >= inputs.threshold]
    return _with_peers(answer, inputs, ports)


@condition(
    "drain",
    "clears",
    f"{LET_THE_JOB_FINISH}, and reboot. If the link still has too few lanes, have the GPU reseated.",
    needs=("pcie_link",),
)
def pcie_narrow(inputs: GpuInput) -> Answer:
    """The GPU's PCIe link has fewer lanes than the card and its slot allow, and than most GPUs of its model have.

    The action is `watch` if fewer than three other GPUs have a wider link, or if the card has no ECC.
    """
    if (gpu := inputs.reading("pcie_link")) is None or not (width := gpu.pcie_width_lanes):
        return UNKNOWN
    path = inputs.snapshot.find(DataPath) or DataPath()
    # amdgpu reports the card's maximum width, whatever the slot. The data path gives the lower of the two ends' maxima.
    maxima = [link.max_width_lanes for link in path.links if link.gpu == inputs.gpu.address]
    if width == gpu.pcie_max_width_lanes or width in maxima:
        return HEALTHY
    widths = _pcie_widths_of_siblings(inputs, gpu)
    wider = [other for other in widths if other > width]
    if len(wider) * 2 <= len(widths):
        # The link is not fixed just because the other GPUs' links have narrowed too, or cannot be read.
        is_in_doubt = width < inputs.baseline or not all(widths) or any(other.failure for other in inputs.snapshot.gpus)
        return UNKNOWN if is_in_doubt else HEALTHY
    if inputs.is_draining and len(wider) <= 2:
        return UNKNOWN
    if path.links_failure and width >= inputs.past.most_pcie_lanes:
        return Unread(f"GPU {inputs.gpu.address} is x{width}, and its slot's width could not be read")
    # A workstation's slots are often of different widths, and a desktop card narrows its link at idle.
    action: Action = "drain" if len(wider) > 2 and (gpu.ecc_errors_total or inputs.is_draining) else "watch"
    evidence = f"its PCIe link is x{width}, while {len(wider)} other GPUs have x{min(wider)}"
    return Fault(evidence, 32 - width, action, baseline=min(wider))


def _pcie_widths_of_siblings(inputs: GpuInput, gpu: Gpu) -> list[int]:
    """Returns the PCIe width of each other GPU of this model, or 0 for one that reports none.

    A GPU that cannot be read now counts with the highest width that it has had.
    """
    widths = [sibling.pcie_width_lanes or 0 for sibling in inputs.siblings().values()]
    for other in inputs.snapshot.gpus:
        past = inputs.remembered[other.address]
        if not other.reading and past.most_pcie_lanes and past.identity.model == gpu.identity.model:
            widths.append(past.most_pcie_lanes)
    return widths


@condition(
    "watch",
    "quiet",
    "Watch whether the replays continue. PCIe errors often come before a GPU falls off the bus.",
    80,
    signals=("pcie_replays",),
    opens="at once",
)
def pcie_replays_rising(inputs: GpuInput) -> Answer:
    """The GPU's count of PCIe replays rose by at least the threshold within `health.window`."""
    return judge_growth(inputs, "pcie_replays", "PCIe replays", "pcie_errors")


RULES = (
    link_down,
    xgmi_uncorrectable,
    xgmi_corrected_rising,
    link_errors_rising,
    link_recovering,
    link_bit_errors,
    c2c_errors_rising,
    pcie_narrow,
    pcie_replays_rising,
)
