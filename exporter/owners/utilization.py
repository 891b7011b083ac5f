"""Charges the utilisation of a GPU's processes to its owners."""

from collections import defaultdict

from exporter.core.report import Report
from exporter.owners.ownership import Holding, owner_of, ownership_in
from exporter.owners.readings import Owner


def utilization_by_holding(report: Report) -> dict[Holding, float]:
    """Returns each owner's measured utilisation of each GPU.

    Owners from the kubelet have none, because the kubelet gives a pod's name and a process has only its pod's uid.
    """
    found: dict[Holding, float] = {}
    for gpu in report.snapshot.gpus:
        if not (gpu.reading and gpu.reading.process_utilization_ratio):
            continue
        by_owner: defaultdict[Owner | None, float] = defaultdict(float)
        for pid, ratio in gpu.reading.process_utilization_ratio.items():
            by_owner[owner_of(pid, report.snapshot, report.config)] += ratio
        found |= {Holding(gpu.address, "", owner): ratio for owner, ratio in by_owner.items() if owner}
        found |= _by_prolog_job(report, gpu.address, by_owner)
    return found


def _by_prolog_job(report: Report, gpu: str, by_owner: dict[Owner | None, float]) -> dict[Holding, float]:
    """Returns the utilisation of each Slurm job that was allocated this GPU, or nothing if other work is on it."""
    held = []
    for holding in report.derive(ownership_in).memory_bytes:
        if holding.gpu == gpu and holding.owner.source == "prolog":
            held.append(holding)
    by_job: defaultdict[str, float] = defaultdict(float)
    for owner, ratio in by_owner.items():
        if ratio:
            by_job[owner.slurm_job if owner else ""] += ratio
    # Work that cannot be traced to one of these jobs may still be theirs, so none of them is known to be idle.
    if not by_job.keys() <= {holding.owner.slurm_job for holding in held}:
        return {}
    return {holding: by_job[holding.owner.slurm_job] for holding in held}
