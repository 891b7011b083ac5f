"""How a finding is declared."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from exporter.config.schema import HealthSettings
from exporter.findings.trends import Trend
from exporter.readings.gpu import Gpu
from exporter.readings.health import Action, RememberedGpu, Tally
from exporter.readings.snapshot import GpuStatus, Snapshot

Ending = Literal["clears", "quiet", "reset"]
ENDINGS: dict[Ending, str] = {
    "clears": "When the condition clears",
    "quiet": "After `health.quiet_time` without it, a reset or a reboot",
    "reset": "After a reset or a reboot",
}


class Evidence(NamedTuple):
    text: str
    # How bad it is. An acknowledged finding comes back when this rises.
    level: float = 1
    action: Action | None = None


class NotKnown(Exception):
    """What a rule needs could not be read. Its finding then neither begins nor ends."""


class Case(NamedTuple):
    """What a rule may look at, for one GPU."""

    gpu: GpuStatus
    snapshot: Snapshot
    remembered: RememberedGpu
    trend: Trend
    new_events: dict[str, Tally]
    settings: HealthSettings
    threshold: float

    def reading(self, *parts: str) -> Gpu:
        """Raises NotKnown unless the GPU, and these parts of it, were read."""
        reading = self.gpu.reading
        if reading is None or reading.suspended or any(part in reading.gaps for part in parts):
            raise NotKnown
        return reading

    def siblings(self) -> list[Gpu]:
        """The other readable GPUs of this model."""
        alike = (gpu for gpu in self.snapshot.gpus if gpu.identity.model == self.gpu.identity.model)
        return [gpu.reading for gpu in alike if gpu.reading and gpu is not self.gpu]


Observer = Callable[[Case], Evidence | None]


class Rule(NamedTuple):
    name: str
    meaning: str
    action: Action
    ending: Ending
    next_step: str
    observe: Observer
    threshold: float | None = None
    # The threshold is the seconds for which the condition must last.
    is_sustained: bool = False


def rule(
    action: Action, ending: Ending, next_step: str, threshold: float | None = None, *, is_sustained: bool = False
) -> Callable[[Observer], Rule]:
    """The function's name is the finding's, and its docstring is the meaning in the docs."""

    def declare(observe: Observer) -> Rule:
        meaning = " ".join((observe.__doc__ or "").split())
        return Rule(observe.__name__, meaning, action, ending, next_step, observe, threshold, is_sustained)

    return declare
