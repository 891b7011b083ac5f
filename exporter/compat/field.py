"""One row in the table of another exporter's metrics."""

from collections.abc import Callable
from typing import NamedTuple

from exporter.core.gpu import Gpu, Partition

Read = Callable[[Gpu], float | None]
ReadPartition = Callable[[Gpu, Partition], float | None]


class Field(NamedTuple):
    """A metric of another exporter, with how to read it from a GPU and scale it to that exporter's unit."""

    name: str
    help: str
    read: Read
    scale: float = 1  # one of the factors in `units`
    type: str = "gauge"
    of_partition: ReadPartition | None = None
    # True if the partitions' values add up to the card's. The card's series is then left out, to keep sums correct.
    is_divided: bool = False
