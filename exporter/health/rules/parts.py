"""Combines a rule's answers for several ports, links or devices (its "parts") into one answer for the node."""

from collections.abc import Mapping

from exporter.base.actions import ACTIONS, takes_out_of_service, worst
from exporter.health.rule import HEALTHY, UNKNOWN, Answer, Fault, FindingInput

MAX_NAMED = 3
LEVELS_PER_ACTION = 1_000_000


def combined(inputs: FindingInput, answers: Mapping[str, Answer]) -> Answer:
    """Returns one answer that combines the most severe faults, so that an outage opens only one finding.

    Each fault must state its action. A part that cannot be read keeps the finding open only if the finding is about
    that part.
    """
    unread = [part for part in inputs.parts if answers.get(part) is UNKNOWN]
    faults = {part: answer for part, answer in answers.items() if isinstance(answer, Fault)}
    action = worst(*(fault.action for fault in faults.values() if fault.action))
    if unread and (not faults or (inputs.is_draining and not takes_out_of_service(action))):
        return UNKNOWN
    if not faults:
        return HEALTHY
    most_severe = {part: fault for part, fault in faults.items() if fault.action == action}
    evidence = list(dict.fromkeys(fault.evidence for fault in most_severe.values()))
    if len(evidence) > MAX_NAMED:
        evidence[MAX_NAMED:] = [f"and {len(evidence) - MAX_NAMED} more"]
    level = ACTIONS.index(action) * LEVELS_PER_ACTION + sum(fault.level for fault in most_severe.values())
    if inputs.finding and inputs.finding.acknowledged and most_severe.keys() - inputs.parts:
        level = max(level, inputs.finding.level + 1)  # nobody has acknowledged this part
    return next(iter(most_severe.values()))._replace(
        evidence="; ".join(evidence),
        level=level,
        events=tuple(event for fault in faults.values() for event in fault.events),
        parts=(*most_severe, *unread),
        baseline=max(fault.baseline for fault in most_severe.values()),
    )


def is_drained_for(inputs: FindingInput, part: str) -> bool:
    """Returns True if the rule's finding drains the node and is about this port, link or device."""
    return inputs.is_draining and part in inputs.parts
