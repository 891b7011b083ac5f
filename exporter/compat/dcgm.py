"""Makes metric families of DCGM's fields, with the labels of dcgm-exporter up to 4.8 and with those of 4.9."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from exporter.compat import dcgm_4_9_fields, dcgm_fields
from exporter.compat.field import Field
from exporter.compat.sole_owner import sole_owner_labels
from exporter.compat.units import converted
from exporter.config.schema import Compat
from exporter.core.family import Family, Labels, Row
from exporter.core.gpu import Partition
from exporter.core.report import Report
from exporter.core.snapshot import GpuStatus
from exporter.gpus.nvidia.xids import UNLISTED, XIDS
from exporter.gpus.vendors import VENDORS
from exporter.health.state import EventCount, Health

FIELD_PREFIX = "DCGM_FI_"
COMMON_LABELS = (
    "gpu", "UUID", "pci_bus_id", "device", "modelName", "hostname", "GPU_I_ID", "GPU_I_PROFILE",
    "namespace", "pod", "container", "hpc_job",
)  # fmt: skip


class Card(NamedTuple):
    """A GPU with its label values, and each of its MIG instances with their label values."""

    gpu: GpuStatus
    labels: Labels
    instances: list[tuple[Labels, Partition]]


class Version:
    """Declares families with the labels of one version of dcgm-exporter."""

    def __init__(self, *own_labels: str) -> None:
        self._label_names = (*COMMON_LABELS, *own_labels)

    def family(self, field: Field) -> Family:
        def rows(report: Report) -> Iterator[Row]:
            for gpu, labels, instances in report.derive(self._cards):
                if not gpu.reading:
                    continue
                if not (instances and field.is_divided):
                    yield labels, converted(field.read(gpu.reading), field.scale)
                if field.of_partition:
                    for instance_labels, instance in instances:
                        yield instance_labels, converted(field.of_partition(gpu.reading, instance), field.scale)

        return Family(field.name, field.help, self._label_names, rows, FIELD_PREFIX, field.type)

    def last_xid(self, name: str, *, with_message: bool) -> Family:
        def rows(report: Report) -> Iterator[Row]:
            for gpu, labels, _ in report.derive(self._cards):
                code = _last_xid(report, gpu)
                if code is not None:
                    yield (*labels, str(code), _xid_message(code)) if with_message else labels, code

        label_names = (*self._label_names, "err_code", "err_msg") if with_message else self._label_names
        return Family(name, "The code of the last Xid, or 0.", label_names, rows, FIELD_PREFIX)

    def xid_counts(self) -> Family:
        def rows(report: Report) -> Iterator[Row]:
            for gpu, labels, _ in report.derive(self._cards):
                for xid in _xids(report, gpu):
                    yield (*labels, xid.event), xid.count

        label_names = (*self._label_names, "xid")
        return Family("XID_ERRORS_TOTAL", "Xids since the boot, by `xid`.", label_names, rows, "DCGM_EXP_", "counter")

    def _cards(self, report: Report) -> list[Card]:
        cards = []
        for gpu in report.snapshot.gpus:
            instances = gpu.reading.partitions if gpu.reading and gpu.reading.mig_enabled else ()
            labelled = [(self._labels(report, gpu, instance), instance) for instance in instances]
            cards.append(Card(gpu, self._labels(report, gpu, None), labelled))
        return cards

    def _labels(self, report: Report, gpu: GpuStatus, instance: Partition | None) -> Labels:
        values = _label_values(report, gpu, instance)
        return tuple(values[name] for name in self._label_names)


def _label_values(report: Report, gpu: GpuStatus, instance: Partition | None) -> dict[str, str]:
    """Returns the labels of a card or of a MIG instance, under the names of both versions."""
    identity = gpu.identity
    domain, _, rest = gpu.address.upper().partition(":")
    namespace, pod, container = sole_owner_labels(
        report, gpu, instance, lambda owner: (owner.namespace, owner.pod, owner.container)
    )
    (job,) = sole_owner_labels(report, gpu, instance, lambda owner: (owner.slurm_job,))
    return {
        "gpu": "" if identity.index is None else str(identity.index),
        "UUID": identity.uuid,
        "pci_bus_id": f"{domain:0>8}:{rest}",
        "device": "" if identity.minor is None else f"{VENDORS[gpu.vendor].device_file_prefix}{identity.minor}",
        "modelName": identity.model,
        "Hostname": report.snapshot.hostname,
        "hostname": report.snapshot.hostname,
        "DCGM_FI_DRIVER_VERSION": identity.driver_version,
        "DCGM_FI_SYSTEM_DRIVER_VERSION": identity.driver_version,
        "GPU_I_ID": str(instance.id) if instance else "",
        "GPU_I_PROFILE": instance.profile if instance else "",
        "namespace": namespace,
        "pod": pod,
        "container": container,
        "hpc_job": job,
    }


def _xids(report: Report, gpu: GpuStatus) -> list[EventCount]:
    health = report.snapshot.find(Health)
    if not health:
        return []
    return [count for count in health.state.event_counts if count.gpu == gpu.address and count.event.isdecimal()]


def _last_xid(report: Report, gpu: GpuStatus) -> int | None:
    """Returns the code of a GPU's last Xid. With no Xid, it returns 0 if NVML would have reported one, or else None."""
    if xids := sorted(_xids(report, gpu), key=lambda count: count.last_at_seconds):
        return int(xids[-1].event)
    return 0 if gpu.reading and gpu.reading.xids_seen else None


def _xid_message(code: int) -> str:
    if code == 0:
        return "No Error"
    return XIDS.get(code, UNLISTED).meaning or f"Xid {code}"


UP_TO_4_8 = Version("Hostname", "DCGM_FI_DRIVER_VERSION")
FAMILIES = (
    *map(UP_TO_4_8.family, dcgm_fields.FIELDS),
    UP_TO_4_8.last_xid("DEV_XID_ERRORS", with_message=False),
    UP_TO_4_8.xid_counts(),
)
FROM_4_9 = Version("DCGM_FI_SYSTEM_DRIVER_VERSION")
FAMILIES_4_9 = (
    *(FROM_4_9.family(entry.field) for entry in dcgm_4_9_fields.ENTRIES),
    FROM_4_9.last_xid("DEV_XID_ERROR", with_message=True),
    FROM_4_9.xid_counts(),
)
OLDER_NAMES = {family.name for family in FAMILIES}
# A name that both versions have is served once, with the older labels.
FAMILIES_OF_BOTH = (*FAMILIES, *(family for family in FAMILIES_4_9 if family.name not in OLDER_NAMES))


def families(compat: Compat) -> Sequence[Family]:
    """Returns the families to serve, given that `compat.dcgm`, `compat.dcgm_4_9` or both are on."""
    if compat.dcgm and compat.dcgm_4_9:
        return FAMILIES_OF_BOTH
    return FAMILIES if compat.dcgm else FAMILIES_4_9
