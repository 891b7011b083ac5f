"""Finds the one pod or job that a card or a partition belongs to. Other exporters put it on every series."""

from collections.abc import Callable

from exporter.core.family import Labels
from exporter.core.gpu import Partition
from exporter.core.report import Report
from exporter.core.snapshot import GpuStatus
from exporter.owners.ownership import ownership_in
from exporter.owners.readings import Owner

NOBODY = Owner("process")


def sole_owner_labels(
    report: Report, gpu: GpuStatus, partition: Partition | None, labels_of: Callable[[Owner], Labels]
) -> Labels:
    """Returns the labels of the only owner of a partition or a card, or empty labels if it has no owner or several.

    `labels_of` gives an owner's labels, and an owner whose first label is empty does not count. A partitioned card has
    an owner only if that owner has every partition to itself.
    """
    partitions = (partition,) if partition else gpu.partitions
    pieces = {str(piece.id) for piece in partitions} if partitions else {""}
    held_pieces, owners = set(), set()
    for holding in report.derive(ownership_in).memory_bytes:
        if holding.gpu != gpu.address or holding.partition not in pieces:
            continue
        labels = labels_of(holding.owner)
        if labels[0]:
            held_pieces.add(holding.partition)
            owners.add(labels)
    if len(owners) == 1 and held_pieces == pieces:
        return owners.pop()
    return labels_of(NOBODY)
