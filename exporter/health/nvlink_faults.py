"""Decides which findings a failed NVLink switch can cause. In a rack, one switch can cause them on every node."""

from exporter.core.gpu import Identity
from exporter.health.causes import AT_ONCE_SECONDS
from exporter.health.history import REPEAT_OFFENDER, all_entries, entry_for
from exporter.health.state import Entry, Finding, State

FINDINGS = (
    "link_down", "link_errors_rising", "link_recovering", "link_bit_errors", "fabric_unhealthy", "fabric_not_joined",
)  # fmt: skip
EVENTS = frozenset(("nvlink_fatal", *map(str, (74, 136, *range(144, 151), 155))))
# These findings name no cause. They count as NVLink faults if they begin together with one.
FOLLOWERS = ("recovery_action", "cuda_unusable", REPEAT_OFFENDER)
RECOVERY_REQUEST_PREFIX = "asks_"  # of the events of Xid 154


def has_nvlink_domain(state: State) -> bool:
    return any(gpu.identity.nvlink_domain for gpu in state.gpus.values())


def may_be_of_nvlink_domain(finding: Finding | Entry, state: State) -> bool:
    """Returns True if the node is in an NVLink domain, and a switch of that domain could have caused the finding."""
    if not has_nvlink_domain(state):
        return False
    entry = entry_for(finding, Identity()) if isinstance(finding, Finding) else finding
    if _is_nvlink_fault(entry):
        return True
    only_asks_for_recovery = entry.tracking.events and not _logged_errors(entry)
    if entry.name not in FOLLOWERS and not only_asks_for_recovery:
        return False
    for other in all_entries(state):
        began_together = abs(other.at_seconds - entry.at_seconds) <= AT_ONCE_SECONDS
        if began_together and other.kind == "finding" and entry.gpu in ("", other.gpu) and _is_nvlink_fault(other):
            return True
    return False


def _is_nvlink_fault(entry: Entry) -> bool:
    errors = _logged_errors(entry)
    return entry.name in FINDINGS or (bool(errors) and errors <= EVENTS)


def _logged_errors(entry: Entry) -> set[str]:
    return {event for event in entry.tracking.events if not event.startswith(RECOVERY_REQUEST_PREFIX)}
