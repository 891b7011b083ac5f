"""A GPU that keeps failing."""

from collections.abc import Iterator

from exporter.base.clock import time_in_words
from exporter.config import Config
from exporter.health.rule import HEALTHY, Answer, Fault, GpuInput, condition

DEFAULT_THRESHOLD = 3


@condition(
    "drain",
    "hold",
    "Read gpunode-exporter history ADDRESS. Have the GPU reseated, or return it with the file from gpunode-exporter "
    "evidence. To trust it again: gpunode-exporter ack ADDRESS --finding repeat_offender --note TEXT",
    DEFAULT_THRESHOLD,
    opens="at once",
)
def repeat_offender(inputs: GpuInput) -> Answer:
    """This many of the GPU's [incidents](../guides/drained-node.md) began within one `health.repeat_window`."""
    starts, window = inputs.incidents.starts, inputs.config.health.repeat_window
    # Once a card is held, no incident grows too old. One may yet turn out to be the whole node's.
    is_held = inputs.finding is not None or inputs.incidents.was_held_elsewhere
    for together in repeated_incidents(starts, inputs.config):
        is_recent = abs(inputs.snapshot.taken_at.wall_seconds - together[-1]) <= window
        if is_held or is_recent:
            count = len(starts) - starts.index(together[0])
            return Fault(f"it has had {count} incidents, the first at {time_in_words(together[0])}", count)
    return HEALTHY


def repeated_incidents(starts: tuple[float, ...], config: Config) -> Iterator[list[float]]:
    """Yields the start times of each group of incidents that is large and close enough for `repeat_offender`."""
    threshold = config.health.thresholds.get(repeat_offender.name, DEFAULT_THRESHOLD)
    for place, first in enumerate(starts):
        together = [start for start in starts[place:] if start - first <= config.health.repeat_window]
        if len(together) >= threshold:
            yield together
