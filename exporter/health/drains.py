"""Gives each of the node's drains an id, and records how its faults ended.

A drain is a period in which the node has findings that take it out of service. A scheduler keeps the id of the drain
that it acted on, so that it can tell a fault that ended from one that was lost with the state file.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.health.rules import RULES
from exporter.health.state import ENDED_BY_ITSELF, Drain, EndedBy, Finding, State

MAX_DRAINS = 20
ID_RANGE = 1 << 24
# A reboot does not end these, and a daemon that has lost its state could not find them again.
NEEDS_STATE = ("rdma_port_down", "rdma_card_missing", "nvswitch_missing")


def is_settled_by_reboot(name: str) -> bool:
    """Returns True if, after a reboot, this finding has either ended or shows again on an idle node."""
    return RULES[name].ending not in ("load", "ack", "ack, follows card") and name not in NEEDS_STATE


class Drains:
    """The latest drains, oldest first. Only the last can be open."""

    def __init__(self, state: State) -> None:
        self.all = state.drains

    def record_possible_reset(self) -> None:
        """Records that a GPU may have been reset during the open drain.

        A reset can hide a fault without fixing it, so a fault that ends after this is marked as untested.
        """
        if self.all and self.all[-1].is_open:
            self.all = (*self.all[:-1], replace(self.all[-1], may_have_been_reset=True))

    def record_ending(self, finding: Finding, ended_by: EndedBy, *, by_a_person: bool) -> None:
        """Marks the finding's GPU as untested in the open drain, unless its fault was seen to clear by itself."""
        if not (finding.drains and self.all and self.all[-1].is_open):
            return
        rule, drain = RULES[finding.name], self.all[-1]
        has_cleared = ended_by in ENDED_BY_ITSELF and not drain.may_have_been_reset
        # An RDMA port that is up again is known to work, even after a reset or a reboot.
        if has_cleared or (rule.path_part == "rdma" and rule.is_always_visible):
            return
        untested = drain.untested | {finding.gpu: "acknowledged" if by_a_person else "silenced"}
        self.all = (*self.all[:-1], replace(drain, untested=untested))

    def update(self, findings: Iterable[Finding], now: Moment) -> None:
        """Opens a drain if a finding calls for one, and ends the open one if none does."""
        draining = [finding for finding in findings if finding.drains]
        is_open = bool(self.all) and self.all[-1].is_open
        if draining and not is_open:
            self.all = (*self.all, Drain(self._new_id(now)))[-MAX_DRAINS:]
        if draining or is_open:
            drain = self.all[-1]
            is_settled = drain.is_settled_by_reboot and all(is_settled_by_reboot(one.name) for one in draining)
            self.all = (*self.all[:-1], replace(drain, is_open=bool(draining), is_settled_by_reboot=is_settled))

    def _new_id(self, now: Moment) -> str:
        """Returns an unused id. It comes from the clock, so that one is not used again after the state is lost."""
        used, number = {drain.id for drain in self.all}, int(now.wall_seconds * 10)
        while (text := f"{number % ID_RANGE:06x}") in used:
            number += 1
        return text
