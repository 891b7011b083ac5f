"""XGMI, NVLink and PCIe, and slowdown."""

import re

from exporter.findings.memory import grown, uncorrected
from exporter.findings.rule import Case, Evidence, NotKnown, rule
from exporter.readings.gpu import Gpu
from exporter.readings.health import Action

LINK_REPAIR = (
    "Drain the node and reset its GPUs. If this comes back, have the modules reseated or the baseboard checked."
)
LINK_WATCH = "See whether it goes on. A link's errors often rise for days before it fails."
# Cards whose links need a bridge, which may or may not be fitted.
BRIDGED_MODELS = re.compile(r"PCIE|NVL\b|RTX|QUADRO|TITAN|\bA[34]0\b", re.IGNORECASE)


def links_up(gpu: Gpu) -> int:
    return sum(link.up is True for link in gpu.links)


@rule("drain", "clears", LINK_REPAIR)
def link_down(case: Case) -> Evidence | None:
    """A wired XGMI port is down; or an NVLink is, and the GPU has fewer up than it had or than its siblings have."""
    gpu = case.reading()
    if not (down := [link for link in gpu.links if link.up is False]):
        if any(
            gap.reason != "unsupported" for part, gap in gpu.gaps.items() if part in ("links", "link_state", "table")
        ):
            raise NotKnown
        return None
    if down[0].protocol == "nvlink":
        # Links are idle by design on a card with no bridge, a lone GPU in a virtual machine, and under MIG.
        siblings = [] if BRIDGED_MODELS.search(gpu.identity.model) and not links_up(gpu) else case.siblings()
        if gpu.mig_enabled or links_up(gpu) >= max([case.remembered.most_links_up, *map(links_up, siblings)]):
            return None
    ports = ", ".join(f"{link.port}{link.peer and ' to '}{link.peer}" for link in down)
    protocol = "XGMI" if down[0].protocol == "xgmi" else "NVLink"
    return Evidence(f"{len(down)} of {len(gpu.links)} {protocol} links down: port {ports}", len(down))


@rule("drain", "clears", LINK_REPAIR)
def xgmi_uncorrectable(case: Case) -> Evidence | None:
    """An uncorrectable XGMI error since the driver loaded."""
    return uncorrected(case, xgmi=True)


@rule("watch", "quiet", LINK_WATCH, 10)
def xgmi_corrected_rising(case: Case) -> Evidence | None:
    """This many corrected XGMI errors within `health.window`."""
    return grown(case, "xgmi_corrected", "corrected XGMI errors")


@rule("watch", "quiet", LINK_WATCH, 100)
def link_errors_rising(case: Case) -> Evidence | None:
    """This many replay, CRC, receive or integrity errors on one NVLink within `health.window`."""
    return grown(case, "link_errors", "errors on NVLink {part}")


@rule("watch", "quiet", LINK_WATCH, 1)
def link_recovering(case: Case) -> Evidence | None:
    """This many recoveries of one NVLink within `health.window`."""
    return grown(case, "link_recoveries", "recoveries of NVLink {part}")


@rule("drain", "clears", "Read the log of nvidia-fabricmanager. Restart it with the node drained, or reboot.")
def fabric_unhealthy(case: Case) -> Evidence | None:
    """The GPU failed to join the NVLink fabric, or the fabric is unhealthy. Limited capacity is only watched."""
    gpu = case.reading("fabric")
    if gpu.fabric_state == "failed" or gpu.fabric_health == "unhealthy":
        return Evidence(f"the fabric is {gpu.fabric_health if gpu.fabric_state != 'failed' else 'not joined'}", 2)
    return Evidence("the fabric has limited capacity", 1, "watch") if gpu.fabric_health == "limited" else None


@rule(
    "watch",
    "clears",
    "Start nvidia-fabricmanager. CUDA cannot start on this GPU until it has joined.",
    300,
    is_sustained=True,
)
def fabric_not_joined(case: Case) -> Evidence | None:
    """The GPU has been waiting to join the NVLink fabric for this many seconds."""
    state = case.reading("fabric").fabric_state
    return (
        Evidence(f"joining the fabric is {state}".replace("_", " "))
        if state in ("not_started", "in_progress")
        else None
    )


@rule("drain", "clears", "Let the running job finish, and reboot. If it stays narrow, have the GPU reseated.")
def pcie_narrow(case: Case) -> Evidence | None:
    """Its PCIe link is narrower than it can be, and than most of its siblings'. With few siblings, it is watched."""
    gpu = case.reading("pcie_link")
    width, siblings = gpu.pcie_width_lanes or 0, case.siblings()
    wider = [other.pcie_width_lanes or 0 for other in siblings if (other.pcie_width_lanes or 0) > width]
    if width == gpu.pcie_max_width_lanes:
        return None
    if len(wider) * 2 <= len(siblings):
        if any(other.failure for other in case.snapshot.gpus):
            raise NotKnown
        return None
    # A workstation's slots are often of different widths, and a desktop card narrows its link at idle.
    action: Action | None = None if len(wider) > 2 and gpu.ecc_errors_total else "watch"
    return Evidence(f"PCIe is x{width}, and {len(wider)} of its siblings are x{min(wider)}", 32 - width, action)


@rule("watch", "quiet", "See whether it goes on. PCIe errors often come before a GPU falls off the bus.", 80)
def pcie_replays_rising(case: Case) -> Evidence | None:
    """This many PCIe replays within `health.window`."""
    return grown(case, "pcie_replays", "PCIe replays")


@rule(
    "drain", "clears", "Check the fans, the airflow or coolant, and the heat sink. Compare it with its siblings.", 300
)
def thermal_slowdown(case: Case) -> Evidence | None:
    """Heat has held the clocks down for this many seconds within `health.window`. A power cap does not count."""
    return _slowed_down(case, "thermal")


@rule("drain", "clears", "Check the power supplies and their feeds, in the BMC's log.", 300)
def power_brake(case: Case) -> Evidence | None:
    """The same for a brake from outside the GPU: NVIDIA's power brake, or AMD's PROCHOT."""
    return _slowed_down(case, "brake")


def _slowed_down(case: Case, signal: str) -> Evidence | None:
    evidence = grown(case, signal, "s of slowdown ({part})")
    if evidence is None and case.trend.seconds_followed < case.settings.window:
        # After a restart or a pause, a finding stands until there is a whole window to judge it by.
        raise NotKnown
    return evidence


RULES = (
    link_down,
    xgmi_uncorrectable,
    xgmi_corrected_rising,
    link_errors_rising,
    link_recovering,
    fabric_unhealthy,
    fabric_not_joined,
    pcie_narrow,
    pcie_replays_rising,
    thermal_slowdown,
    power_brake,
)
