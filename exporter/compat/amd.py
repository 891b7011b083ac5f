"""Makes the metric families of AMD's device-metrics-exporter from its fields and its devices."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from exporter.base.actions import takes_out_of_service
from exporter.compat.amd_devices import LABELS, Device, devices_in, driven_addresses
from exporter.compat.amd_fields import CARD_FIELDS, DIE_FIELDS, LIST_FIELDS, DieField, ListField
from exporter.compat.field import Field
from exporter.compat.units import MEBIBYTES, converted, free_bytes
from exporter.core.family import Family, Labels, Row
from exporter.core.gpu import Die, Gpu
from exporter.core.report import Report
from exporter.health.verdict import action_for, unordered_findings


@lru_cache(maxsize=4)
def families(prefix: str) -> tuple[Family, ...]:
    """Returns every family, with `prefix` at the start of its name. Each is a gauge, even if it ends in `_total`."""
    declared = (
        Family("gpu_nodes_total", "The number of AMD GPUs, counting each partition.", ("hostname",), _device_count),
        Family("gpu_health", "1 if the GPU is healthy, and 0 if it or the node itself has a fault.", LABELS, _health),
        _vram_family("gpu_total_vram", "Total VRAM, in MiB.", lambda total, _: total),
        _vram_family("gpu_used_vram", "Used VRAM, in MiB.", lambda _, used: used),
        _vram_family("gpu_free_vram", "Free VRAM, in MiB.", free_bytes),
        *map(_die_family, DIE_FIELDS),
        *map(_list_family, LIST_FIELDS),
        *map(_card_family, CARD_FIELDS),
    )
    return tuple(family._replace(prefix=prefix, given_type="gauge") for family in declared)


def _device_count(report: Report) -> Iterator[Row]:
    """Yields the number of devices, leaving out those of a card that has left the bus or is not bound to amdgpu."""
    devices = report.derive(devices_in)
    if devices:
        driven = driven_addresses(report.snapshot)
        present = [device for device in devices if device.gpu.reading or device.gpu.address in driven]
        yield (report.snapshot.hostname,), len(present)


def _health(report: Report) -> Iterator[Row]:
    """Yields whether each device is healthy, or nothing for one whose state is unknown.

    A fault of the node itself makes every device unhealthy, as in AMD's exporter, so that existing alerts fire for it.
    """
    node_is_faulty = any(finding.drains and not finding.gpu for finding in unordered_findings(report.snapshot))
    actions = {gpu.address: action_for(gpu, report.snapshot) for gpu in report.snapshot.gpus if gpu.vendor == "amd"}
    for device in report.derive(devices_in):
        if node_is_faulty:
            yield device.labels, False
        elif action := actions[device.gpu.address]:
            yield device.labels, not takes_out_of_service(action)


def _cards(report: Report) -> list[tuple[Labels, Gpu]]:
    """Returns each card's reading, with the labels of its first device."""
    cards = []
    for device in report.derive(devices_in):
        if device.is_first and device.gpu.reading:
            cards.append((device.labels, device.gpu.reading))
    return cards


def _card_family(field: Field) -> Family:
    def rows(report: Report) -> Iterator[Row]:
        for labels, gpu in report.derive(_cards):
            if (value := field.read(gpu)) is not None:
                yield labels, converted(value, field.scale)

    return Family(field.name, field.help, LABELS, rows)


def _list_family(field: ListField) -> Family:
    def rows(report: Report) -> Iterator[Row]:
        for labels, gpu in report.derive(_cards):
            for further_labels, value in field.read(gpu):
                yield labels + further_labels, converted(value, field.scale)

    return Family(field.name, field.help, LABELS + field.labels, rows)


def _dies(report: Report) -> list[tuple[Labels, Die]]:
    """Returns each die, with the labels of its device and its number within that device."""
    dies = []
    for device in report.derive(devices_in):
        if device.gpu.reading is None:
            continue
        partition_id = device.partition.id if device.partition else None
        own_dies = [die for die in device.gpu.reading.dies if die.partition == partition_id]
        for die in own_dies:
            first_index = own_dies[0].index if device.partition else 0
            dies.append(((*device.labels, str(die.index - first_index)), die))
    return dies


def _die_family(field: DieField) -> Family:
    def rows(report: Report) -> Iterator[Row]:
        for labels, die in report.derive(_dies):
            yield labels, converted(field.read(die), field.scale)

    return Family(field.name, field.help, (*LABELS, "xcc_index"), rows)


def _vram_bytes(device: Device) -> tuple[int | None, int | None]:
    """Returns a device's total and used VRAM. A partition's used VRAM is the sum over its processes."""
    gpu, partition = device.gpu.reading, device.partition
    if gpu and partition:
        return partition.memory_total_bytes, gpu.partition_memory_used_bytes.get(partition.id)
    if gpu and gpu.memory:
        return gpu.memory.total_bytes, gpu.memory.used_bytes
    return None, None


def _vram_family(name: str, help: str, read: Callable[[int | None, int | None], int | None]) -> Family:
    def rows(report: Report) -> Iterator[Row]:
        for device in report.derive(devices_in):
            yield device.labels, converted(read(*_vram_bytes(device)), MEBIBYTES)

    return Family(name, help, LABELS, rows)
