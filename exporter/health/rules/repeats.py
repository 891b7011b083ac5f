"""The rule for a GPU that keeps failing."""

from collections.abc import Iterator

from exporter.base.clock import time_in_words
from exporter.config import Config
from exporter.health.rule import HEALTHY, Answer, Fault, GpuInput, condition

DEFAULT_THRESHOLD = 3


@condition(
    "drain",
    "ack, follows card",
    "Read gpunode-exporter history ADDRESS. Have the GPU reseated, or request an RMA with the file from "
    "gpunode-exporter evidence. To put it back in service, run: gpunode-exporter ack ADDRESS --finding "
    "repeat_offender --note TEXT",
    DEFAULT_THRESHOLD,
    opens="at once",
)
def repeat_offender(inputs: GpuInput) -> Answer:
    """The GPU keeps failing.

    The number of its [incidents](../guides/drained-node.md) that began within one `health.repeat_window` has reached
    the threshold.
    """
    starts, window = inputs.incidents.starts, inputs.config.health.repeat_window
    # Once a card is a repeat offender, its incidents do not expire. They are still counted again at each reading,
    # because one may turn out to have been caused by the node.
    is_already_an_offender = inputs.finding is not None or inputs.incidents.was_repeat_offender
    for together in repeated_incidents(starts, inputs.config):
        is_recent = abs(inputs.snapshot.taken_at.wall_seconds - together[-1]) <= window
        if is_already_an_offender or is_recent:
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
