"""The metrics of owners."""

from operator import attrgetter

from exporter.core.family import FamilyCollector, per_node
from exporter.core.report import Report
from exporter.owners.ownership import Holding, ownership_in
from exporter.owners.readings import HOOK, AllocationsBySource
from exporter.owners.utilization import utilization_by_holding

OWNER_LABELS = ("source", "user", "slurm_job", "namespace", "pod", "pod_uid", "container", "unit", "pid")
LABELS = ("gpu", "partition", *OWNER_LABELS)
_owner_labels = attrgetter(*OWNER_LABELS)


def _current(report: Report) -> list[Holding]:
    """Returns the holdings in order. The processes of an unreadable GPU are left out, since they may have ended."""
    readable = {gpu.address for gpu in report.snapshot.gpus if gpu.reading}
    holdings = []
    for holding in report.derive(ownership_in).memory_bytes:
        if holding.gpu in readable or holding.owner.source != "process":
            holdings.append(holding)
    return sorted(holdings)


def _labels_by_holding(report: Report) -> dict[Holding, tuple[str, ...]]:
    """Returns the label values of each holding that is within `owners.max_series`."""
    shown = _current(report)[: report.config.owners.max_series]
    return {holding: (holding.gpu, holding.partition, *_owner_labels(holding.owner)) for holding in shown}


def _memory(report: Report) -> dict[tuple[str, ...], int | None]:
    memory_bytes = report.derive(ownership_in).memory_bytes
    return {labels: memory_bytes[holding] for holding, labels in report.derive(_labels_by_holding).items()}


def _utilization(report: Report) -> dict[tuple[str, ...], float]:
    ratios = utilization_by_holding(report)
    shown = report.derive(_labels_by_holding)
    return {labels: round(ratios[holding], 6) for holding, labels in shown.items() if holding in ratios}


def _sources_up(report: Report) -> dict[str, bool]:
    """Returns whether each source answered. The hook is never asked, so it is neither up nor down."""
    sources = report.snapshot.find(AllocationsBySource) or AllocationsBySource()
    return {name: source.answered for name, source in sources.items() if name != HOOK}


class OwnerCollector(FamilyCollector):
    """The [owners](owners.md) of each GPU. Hardware series have no owner labels, so join them to these on `gpu`."""

    title = "Owners"
    families = (
        per_node(
            "gpu_owner_info",
            "An owner that uses the GPU or partition (source process) or has been allocated it (kubelet, prolog). "
            "The user is empty unless owners.user_names is set.",
            lambda report: dict.fromkeys(_memory(report), 1),
            by=LABELS,
        ),
        per_node("gpu_owner_memory_used_bytes", "GPU memory of the owner's processes.", _memory, by=LABELS),
        per_node(
            "gpu_owner_utilization_ratio",
            "The owner's part of the GPU's compute utilisation, by the driver's samples of its processes (NVML "
            "ProcessUtilization). There is no series where that is not known.",
            _utilization,
            by=LABELS,
        ),
        per_node(
            "gpu_processes_unmatched",
            "Processes on the GPU whose owner could not be found.",
            lambda report: {
                gpu.address: report.derive(ownership_in).unmatched_processes[gpu.address]
                for gpu in report.snapshot.gpus
                if gpu.reading and "processes" not in gpu.reading.gaps and report.config.owners.processes
            },
            by=("gpu",),
        ),
        per_node(
            "owner_source_up",
            "1 if the kubelet, or the prolog's folder, could be read.",
            _sources_up,
            by=("source",),
        ),
        per_node(
            "owners_left_out",
            "Owners that have no series because there are more than owners.max_series.",
            lambda report: max(len(_current(report)) - report.config.owners.max_series, 0),
        ),
    )
