"""MIG instances. They are listed afresh each time, because handles are reused when a GPU is sliced again."""

import re
from typing import Any

from exporter.readings.gpu import Partition
from exporter.sources import units
from exporter.sources.base import Parts, SourceError
from exporter.sources.nvidia.nvml import call


def is_enabled(parts: Parts, handle: object) -> bool | None:
    return parts.one("partitions", lambda: units.flag(call("nvmlDeviceGetMigMode", handle)[0]))


def read_instances(parts: Parts, handle: object) -> tuple[Partition, ...]:
    slots = parts.one("partitions", lambda: units.within(call("nvmlDeviceGetMaxMigDeviceCount", handle), 0, 64))
    found = parts.each("partitions", range(slots or 0), lambda slot: _instance(parts, handle, slot))
    # Memory belongs to the GPU instance, and each compute instance inside it reports all of it.
    instances: dict[int, Partition] = {}
    for instance in filter(None, found.values()):
        instances.setdefault(instance.id, instance)
    return tuple(instance for _, instance in sorted(instances.items()))


def _instance(parts: Parts, parent: object, slot: int) -> Partition | None:
    try:
        handle = call("nvmlDeviceGetMigDeviceHandleByIndex", parent, slot)
    except SourceError as error:
        if error.failure.reason == "not_found":
            return None
        raise
    memory = parts.one("partition_memory", lambda: _memory(call("nvmlDeviceGetMemoryInfo", handle)))
    name = units.text(call("nvmlDeviceGetName", handle))
    return Partition(
        id=call("nvmlDeviceGetGpuInstanceId", handle),
        # In "1c.4g.40gb", the first part describes the compute instance.
        profile=re.sub(r"^\d+c\.", "", name.rpartition("MIG ")[2]),
        uuid=units.text(call("nvmlDeviceGetUUID", handle)),
        memory_total_bytes=memory[0] if memory else None,
        memory_used_bytes=memory[1] if memory else None,
    )


def _memory(info: Any) -> tuple[int, int]:
    return units.memory(info.total, info.free, info.used).total_bytes, info.used
