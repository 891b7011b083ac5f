from msgspec.structs import astuple

from exporter.checks.owners import Holding
from exporter.checks.report import Report
from exporter.collectors.family import Subject, per_node
from exporter.readings.owners import Owner

LABELS = ("gpu", "partition", *Owner.__struct_fields__)


def _current(report: Report) -> list[Holding]:
    """What a GPU's processes were is of use in a message, and is not a reading."""
    readable = {gpu.address for gpu in report.snapshot.gpus if gpu.reading}
    return sorted(it for it in report.owners.memory_bytes if it.gpu in readable or it.owner.source != "process")


def _memory(report: Report) -> dict[tuple[str, ...], int | None]:
    shown = _current(report)[: report.config.owners.max_series]
    return {(it.gpu, it.partition, *astuple(it.owner)): report.owners.memory_bytes[it] for it in shown}


class OwnerCollector(Subject):
    """[Owners](owners.md). Join them on `gpu`: hardware series never carry an owner."""

    title = "Owners"
    families = (
        per_node(
            "gpu_owner_info",
            "An owner that uses the GPU or partition (source process) or holds it (kubelet, prolog).",
            lambda report: dict.fromkeys(_memory(report), 1),
            by=LABELS,
        ),
        per_node("gpu_owner_memory_used_bytes", "GPU memory of the owner's processes.", _memory, by=LABELS),
        per_node(
            "gpu_processes_unmatched",
            "Processes on the GPU whose owner could not be found.",
            lambda report: {
                gpu.address: report.owners.unmatched_processes[gpu.address]
                for gpu in report.snapshot.gpus
                if gpu.reading and "processes" not in gpu.reading.gaps and report.config.owners.processes
            },
            by=("gpu",),
        ),
        per_node(
            "owner_source_up",
            "1 if the kubelet, or the prolog's folder, could be read.",
            lambda report: {name: it.answered for name, it in (report.snapshot.surveys.allocations or {}).items()},
            by=("source",),
        ),
        per_node(
            "owners_left_out",
            "Owners beyond owners.max_series.",
            lambda report: max(len(_current(report)) - report.config.owners.max_series, 0),
        ),
    )
