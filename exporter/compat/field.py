"""One row in the table of another exporter's metrics."""

from collections.abc import Callable
from typing import NamedTuple

from exporter.core.gpu import Gpu, Partition

Read = Callable[[Gpu], float | None]
ReadPartition = Callable[[Gpu, Partition], float | None]


class Field(NamedTuple):
    """A Field is a metric of another exporter, with how to read it from a GPU and scale it to that exporter's unit."""

    name: str
    help: str
    read: Read
    scale: float = 1  # one of the factors in `units`
    type: str = "gauge"
    of_partition: ReadPartition | None = None
    # The partitions' values add up to the card's, which is then left out so that sums stay right.
    is_divided: bool = False
