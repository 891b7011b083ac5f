"""Gives DCGM's fields the labels that dcgm-exporter had up to 4.8."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from exporter.compat.dcgm_fields import FIELDS
from exporter.compat.field import Field
from exporter.compat.sole_owner import sole_owner_labels
from exporter.compat.units import converted
from exporter.config.schema import Compat
from exporter.core.family import Family, Labels, Row
from exporter.core.gpu import Partition
from exporter.core.report import Report
from exporter.core.snapshot import GpuStatus
from exporter.gpus.vendors import VENDORS
from exporter.health.state import EventCount, Health

LABELS = (
    "gpu", "UUID", "pci_bus_id", "device", "modelName", "Hostname", "hostname", "DCGM_FI_DRIVER_VERSION",
    "GPU_I_ID", "GPU_I_PROFILE", "namespace", "pod", "container", "hpc_job",
)  # fmt: skip


class Card(NamedTuple):
    """A Card is a GPU with its labels, and each of its MIG instances with theirs."""

    gpu: GpuStatus
    labels: Labels
    instances: list[tuple[Labels, Partition]]


def _cards(report: Report) -> list[Card]:
    cards = []
    for gpu in report.snapshot.gpus:
        instances = gpu.reading.partitions if gpu.reading and gpu.reading.mig_enabled else ()
        cards.append(Card(gpu, _labels(report, gpu), [(_labels(report, gpu, it), it) for it in instances]))
    return cards


def _labels(report: Report, gpu: GpuStatus, part: Partition | None = None) -> tuple[str, ...]:
    who, host, place = gpu.identity, report.snapshot.hostname, (gpu.address, str(part.id) if part else "")
    domain, _, rest = gpu.address.upper().partition(":")
    return (
        "" if who.index is None else str(who.index),
        who.uuid,
        f"{domain:0>8}:{rest}",
        "" if who.minor is None else f"{VENDORS[gpu.vendor].device_file_prefix}{who.minor}",
        who.model,
        host,
        host,
        who.driver_version,
        place[1],
        part.profile if part else "",
        *sole_owner_labels(report, gpu, part, lambda owner: (owner.namespace, owner.pod, owner.container)),
        *sole_owner_labels(report, gpu, part, lambda owner: (owner.slurm_job,)),
    )


def _family(field: Field) -> Family:
    def rows(report: Report) -> Iterator[Row]:
        for gpu, labels, instances in report.derive(_cards):
            if gpu.reading and not (instances and field.is_divided):
                yield labels, converted(field.read(gpu.reading), field.scale)
            if gpu.reading and field.of_partition:
                yield from (
                    (own, converted(field.of_partition(gpu.reading, instance), field.scale))
                    for own, instance in instances
                )

    return Family(field.name, field.help, LABELS, rows, "DCGM_FI_", field.type)


def _xids(report: Report, gpu: GpuStatus) -> list[EventCount]:
    health = report.snapshot.find(Health)
    return [it for it in health.state.event_counts if it.gpu == gpu.address and it.event.isdecimal()] if health else []


def _last_xids(report: Report) -> Iterator[Row]:
    for gpu, labels, _ in report.derive(_cards):
        if xids := sorted(_xids(report, gpu), key=lambda it: it.last_at_seconds):
            yield labels, int(xids[-1].event)
        elif gpu.reading and gpu.reading.xids_seen:
            yield labels, 0


def _xid_counts(report: Report) -> Iterator[Row]:
    for gpu, labels, _ in report.derive(_cards):
        yield from (((*labels, xid.event), xid.count) for xid in _xids(report, gpu))


FAMILIES = (
    *map(_family, FIELDS),
    Family("DEV_XID_ERRORS", "The code of the last Xid, or 0.", LABELS, _last_xids, "DCGM_FI_"),
    Family("XID_ERRORS_TOTAL", "Xids since the boot, by `xid`.", (*LABELS, "xid"), _xid_counts, "DCGM_EXP_", "counter"),
)


def families(compat: Compat) -> Sequence[Family]:
    return FAMILIES if compat.dcgm else ()
