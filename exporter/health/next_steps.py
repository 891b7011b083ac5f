"""Chooses the next step for a finding, and for an incident with several findings."""

from exporter.base.actions import ACTIONS, takes_out_of_service
from exporter.health.causes import LINK_FINDINGS, Group
from exporter.health.rules import RULES
from exporter.health.state import Finding

CHECK_THE_LINK = (
    "The link itself is the likely cause. If this comes back, have both GPUs reseated and the baseboard or bridge "
    "between them checked before either GPU is replaced."
)
# The next step for a faulty link, by its action.
LINK_STEPS = {
    "watch": (
        "The link is the likely cause, rather than either GPU. Watch whether the errors continue: they often rise "
        "for days before a link fails."
    ),
    "drain": f"Drain the node and run gpunode-exporter reset --all. {CHECK_THE_LINK}",
    "reboot": f"Drain the node and reboot it. {CHECK_THE_LINK}",
}
# A finding with one of these endings stays open after a reset or a reboot.
ENDINGS_THAT_NEED_AN_ACK = ("ack", "ack, follows card")


def step_for(finding: Finding, *, resets_all: bool = False) -> str:
    """Returns one finding's next step, with its GPU's address filled in.

    `resets_all` is for a node on which the reset of one GPU would leave other findings open.
    """
    step = finding.tracking.next_step or RULES[finding.name].next_step
    if resets_all:
        step = step.replace("reset ADDRESS", "reset --all")
    return step.replace("ADDRESS", finding.gpu) if finding.gpu else step


def incident_step(group: Group) -> str:
    """Returns the next step of the most severe finding, followed by the steps of findings that it would not clear."""
    most_severe = max(group.findings, key=_severity)
    if group.link and most_severe.action != "replace":
        steps = [_link_step(group, most_severe)]
    else:
        step = step_for(most_severe, resets_all=_needs_several_resets(group))
        steps = [step]
        alike = [finding for finding in group.findings if finding.name == most_severe.name]
        if len(alike) > 1 and (most_severe.gpu in step or most_severe.action == "replace"):
            steps.append("Do the same for each GPU that has this finding.")
    for finding in group.findings:
        is_replaced = most_severe.action == "replace" and finding.gpu == most_severe.gpu
        stays_open = finding.drains and RULES[finding.name].ending in ENDINGS_THAT_NEED_AN_ACK
        if stays_open and finding.name != most_severe.name and not is_replaced:
            steps.append(f"{finding.name} will keep the node drained after that. {step_for(finding)}")
    return " ".join(steps)


def _severity(finding: Finding) -> tuple[int, bool]:
    """Returns a sort key by action. `xgmi_uncorrectable` wins a tie, because a GPU reset does not clear it."""
    return ACTIONS.index(finding.action), finding.name == "xgmi_uncorrectable"


def _link_step(group: Group, most_severe: Finding) -> str:
    if not takes_out_of_service(most_severe.action):
        return LINK_STEPS["watch"]
    if most_severe.action == "reboot" or any(finding.name == "xgmi_uncorrectable" for finding in group.findings):
        return LINK_STEPS["reboot"]
    return LINK_STEPS["drain"]


def _needs_several_resets(group: Group) -> bool:
    """Returns True if resetting one GPU would leave a finding open.

    Link findings do not count, because the peers' links recover when the faulty GPU is reset.
    """
    places = {finding.gpu for finding in group.findings if finding.drains and finding.name not in LINK_FINDINGS}
    return len(places) > 1
