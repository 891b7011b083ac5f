"""How a rule is declared, what it may look at, and what it may answer.

An event rule judges what was logged, and opens its finding at once. A condition rule judges readings. As with a
Prometheus alert, its condition must last for a time before the finding opens, and be absent for a time before it ends.
"""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, Final, Literal, NamedTuple

from msgspec import Struct

from exporter.base.actions import Action, takes_out_of_service
from exporter.config import Config
from exporter.core.gpu import Gpu
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.health.incidents import Incidents
from exporter.health.rails import PathView
from exporter.health.state import EventCount, Finding, RememberedGpu, Unread
from exporter.health.trends import Trend

# When a condition opens its finding: in the first reading that shows it ("at once"), when a later reading confirms it
# ("confirmed"), or when it has lasted for its threshold in seconds ("sustained").
Opening = Literal["at once", "confirmed", "sustained"]
EventEnding = Literal["quiet", "reset", "reboot", "ack"]
ConditionEnding = Literal[
    "clears", "stays clear", "clears after reset", "load", "quiet", "quiet load", "reboot", "ack, follows card"
]
PathPart = Literal["rdma", "pcie", "nvswitch"]  # as in the config's data_path
ENDINGS: dict[EventEnding | ConditionEnding, str] = {
    "clears": "When the condition clears",
    "stays clear": "When the condition has been absent for the threshold of `{threshold_of}`",
    "clears after reset": "When the error count is zero after a reset or a reboot",
    "load": "When the GPU has run under load for `health.window` without the fault",
    "quiet": "After `health.quiet_time` without the fault, {reset_or}a reboot",
    "quiet load": (
        "After `health.quiet_time` without the fault, including `health.window` under load; or after a reset or a "
        "reboot"
    ),
    "reset": "After a reset or a reboot",
    "reboot": "After a reboot",
    "ack": "Only by `ack`, or when the card is replaced",
    "ack, follows card": "Only by `ack`. The finding follows the card to another slot",
}


class Fault(NamedTuple):
    """A rule's answer when it sees its condition."""

    evidence: str
    # How severe the fault is. An acknowledged finding reopens when this rises.
    level: float = 1
    action: Action | None = None  # if it is not the rule's usual one
    next_step: str = ""  # if it is not the rule's usual one
    events: tuple[str, ...] = ()  # for an event rule: the events that show the fault
    parts: tuple[str, ...] = ()  # the ports, links or devices that it is about
    peers: tuple[str, ...] = ()  # the GPUs at the far ends of its faulty links
    possible_peers: tuple[str, ...] = ()  # the GPUs that a faulty link may lead to, if its far end is not known
    is_effect: bool = False  # another fault often causes it, and then comes first in the verdict's reason
    baseline: float = 0  # the healthy value, which is saved with the finding and passed back to the rule
    adds_up: bool = True  # False if a good reading restarts the count, so intermittent faults open no finding


class NoFault(Enum):
    """A rule's answers other than a fault. HEALTHY is allowed only for a reading that would have shown the fault."""

    HEALTHY = "healthy"
    UNKNOWN = "unknown"


HEALTHY: Final = NoFault.HEALTHY
UNKNOWN: Final = NoFault.UNKNOWN
Answer = Fault | NoFault | Unread


class FindingInput(Struct, frozen=True, kw_only=True):
    """What every rule may look at."""

    config: Config
    path: PathView
    finding: Finding | None = None  # the rule's existing finding, if it has one

    @property
    def baseline(self) -> float:
        return self.finding.tracking.baseline if self.finding else 0

    @property
    def parts(self) -> tuple[str, ...]:
        """Returns the parts that the rule's finding is about."""
        return self.finding.tracking.parts if self.finding else ()

    @property
    def is_draining(self) -> bool:
        """Returns True if the rule has a finding whose own action takes the node out of service."""
        finding = self.finding
        return finding is not None and takes_out_of_service(finding.tracking.own_action or finding.action)


class EventInput(FindingInput, frozen=True, kw_only=True):
    """What an event rule may look at, for one GPU or for the node."""

    events: tuple[str, ...]  # the events of existing findings, followed by the new ones


class NodeInput(FindingInput, frozen=True, kw_only=True):
    """What a condition rule of the whole node may look at."""

    snapshot: Snapshot
    trend: Trend  # the data path's, or the GPU's
    threshold: float = 0

    @property
    def address(self) -> str:
        """Returns the address of the GPU that is judged, which is empty for the node."""
        return ""


class GpuInput(NodeInput, frozen=True, kw_only=True):
    """What a condition rule of one GPU may look at."""

    gpu: GpuStatus
    remembered: Mapping[str, RememberedGpu]  # by address
    event_counts: Mapping[str, EventCount]  # the GPU's events since the boot
    incidents: Incidents = Incidents()  # filled in only for `repeat_offender`

    @property
    def address(self) -> str:
        return self.gpu.address

    @property
    def past(self) -> RememberedGpu:
        return self.remembered[self.gpu.address]

    def reading(self, *parts: str) -> Gpu | None:
        """Returns the GPU's reading, or None if the GPU or any of these parts of it was not read."""
        reading = self.gpu.reading
        if reading is None or reading.suspended or not reading.gaps.keys().isdisjoint(parts):
            return None
        return reading

    def siblings(self) -> dict[str, Gpu]:
        """Returns the other readable GPUs of this model, by address."""
        siblings = dict(self.snapshot.readings_by_model.get(self.gpu.identity.model, {}))
        siblings.pop(self.gpu.address, None)
        return siblings


class Rule(Struct, frozen=True, kw_only=True):
    """One kind of finding: what it means, which action it needs, and how it ends."""

    name: str
    meaning: str
    action: Action
    next_step: str
    ending: EventEnding | ConditionEnding
    path_part: PathPart | None = None  # it is about the data path, which no reset of a GPU repairs
    threshold: float | None = None
    threshold_of: str = ""  # another finding, whose threshold it shares

    @property
    def ends(self) -> str:
        """Returns the ending in words, for the manual."""
        reset_or = "or " if self.path_part else "a reset or "
        return ENDINGS[self.ending].format(threshold_of=self.threshold_of or self.name, reset_or=reset_or)

    @property
    def ends_with_reset(self) -> bool:
        return self.ending in ("quiet", "quiet load", "reset") and not self.path_part

    @property
    def ends_with_reboot(self) -> bool:
        return self.ending in ("quiet", "quiet load", "reset", "reboot")

    @property
    def is_always_visible(self) -> bool:
        """Returns True if a reading shows the fault for as long as it lasts, so that it need not be remembered."""
        return self.ending in ("clears", "stays clear", "ack, follows card")

    def is_enabled(self, config: Config) -> bool:
        if self.path_part and not getattr(config.data_path, self.path_part):
            return False
        return config.health.actions.get(self.name) != "none"

    def action_for(self, own_action: Action | None, config: Config) -> Action:
        """Returns the action from `health.actions` if it is set, or else `own_action`, or else the rule's default."""
        return config.health.actions.get(self.name) or own_action or self.action


class EventRule(Rule, frozen=True, kw_only=True):
    """A rule that judges Xids and kernel messages."""

    judge: Callable[[EventInput], Answer]


class ConditionRule(Rule, frozen=True, kw_only=True):
    """A rule that judges readings."""

    judge: Callable[[Any], Answer]  # takes a GpuInput or a NodeInput
    opens: Opening
    signals: tuple[str, ...]  # the Trend signals that the rule reads, whose growth an `ack` discards
    needs: tuple[str, ...]  # parts of a GPU's reading whose failure makes the verdict unknown


def ask(rule: EventRule | ConditionRule, inputs: Any) -> Answer:
    """Runs the rule and returns its answer. If it raises an error, returns Unread so that the other rules still run."""
    try:
        return rule.judge(inputs)
    except Exception as error:  # noqa: BLE001 - a broken rule must not take the verdict with it
        return Unread(f"the rule {rule.name} failed: {ascii(error)[:200]}", broken_rule=rule.name)


def event_rule(
    action: Action, ending: EventEnding, next_step: str, *, path_part: PathPart | None = None
) -> Callable[[Callable[[EventInput], Answer]], EventRule]:
    """Declares an event rule. The function's name is the finding's, and its docstring is the meaning in the docs."""
    return lambda judge: EventRule(
        name=judge.__name__,
        meaning=_docstring(judge),
        judge=judge,
        action=action,
        ending=ending,
        next_step=next_step,
        path_part=path_part,
    )


def condition(
    action: Action,
    ending: ConditionEnding,
    next_step: str,
    threshold: float | None = None,
    *,
    opens: Opening = "confirmed",
    threshold_of: str = "",
    signals: tuple[str, ...] = (),
    needs: tuple[str, ...] = (),
    path_part: PathPart | None = None,
) -> Callable[[Callable[[GpuInput], Answer]], ConditionRule]:
    """Declares a condition rule. The function's name is the finding's, and its docstring is the meaning in the docs."""
    return lambda judge: ConditionRule(
        name=judge.__name__,
        meaning=_docstring(judge),
        judge=judge,
        action=action,
        ending=ending,
        next_step=next_step,
        path_part=path_part,
        threshold=threshold,
        threshold_of=threshold_of,
        opens=opens,
        signals=signals,
        needs=needs,
    )


def _docstring(function: object) -> str:
    return " ".join((function.__doc__ or "").split())
