"""A job's record in words, for the `jobs` command and for the line that the Epilog logs."""

from typing import Literal

from exporter.base.actions import takes_out_of_service
from exporter.health.cause_words import WORDS
from exporter.jobs.readings import JobFinding, JobRecord

Seen = Literal["fault", "watch", "app", "none"]
NOT_MEASURED = "not measured"
JOULES_PER_WATT_HOUR = 3600


def job_id(record: JobRecord) -> str:
    """Returns the ID that `jobs` takes: a Slurm job id, `namespace/pod`, or the uid of a pod that has no name."""
    return record.slurm_job or pod_id(record)


def pod_id(record: JobRecord) -> str:
    if record.namespace:
        return f"{record.namespace}/{record.pod}"
    return record.pod


def job_name(record: JobRecord) -> str:
    """Returns "job 4711" or "pod team/trainer"."""
    kind = "job" if record.slurm_job else "pod"
    return f"{kind} {job_id(record)}"


def totals_line(record: JobRecord) -> str:
    """Returns a job's totals on this node, and its first fault, in one line. It names no user."""
    gpus = "1 GPU" if len(record.gpus) == 1 else f"{len(record.gpus)} GPUs"
    parts = [
        f"GPU time {duration_in_words(record.gpu_seconds)} on {gpus}",
        f"busy {busy_in_words(record)}",
        f"energy {energy_in_words(record.energy_joules)}",
        f"throttled {duration_in_words(record.throttled_seconds)}",
    ]
    if faults := faults_of(record):
        parts.append(f"hardware fault: {faults[0].name} on {_place(faults[0])}")
    else:
        parts.append("no hardware fault seen")
    return f"{job_name(record)}: {', '.join(parts)}"


def faults_of(record: JobRecord) -> list[JobFinding]:
    """Returns the job's findings that drain a node."""
    return [finding for finding in record.findings if takes_out_of_service(finding.action)]


def worst_seen(record: JobRecord) -> Seen:
    """Returns one word for the worst that was seen during a job. "app" is an error that applications usually cause."""
    if faults_of(record):
        return "fault"
    if record.findings:
        return "watch"
    return "app" if record.application_xids else "none"


def hardware_answer(record: JobRecord) -> str:
    """Returns the sentence that answers "Was it the hardware?" for a job, as far as this node knows."""
    if faults := faults_of(record):
        return f"The hardware failed during {job_name(record)}: {finding_in_words(faults[0])}."
    nothing_seen = f"No new hardware fault was seen for {job_name(record)} on this node"
    if record.findings:
        watched = finding_in_words(record.findings[0])
        return f"{nothing_seen}, but {watched}, which does not drain the node and may not be the cause."
    if record.application_xids:
        gpu, code = record.application_xids[0]
        return f"{nothing_seen}, but GPU {gpu} logged Xid {code}, which usually points at the application."
    return f"{nothing_seen}. If it also ran on other nodes, check those too."


def finding_in_words(finding: JobFinding) -> str:
    """Returns what happened, such as "GPU 0000:18:00.0 fell off the bus"."""
    return f"{_place(finding)} {WORDS.get(finding.name, f'has {finding.name}')}"


def duration_in_words(seconds: float | None) -> str:
    """Returns a time in the unit that suits it, such as "42 s", "12.5 min" or "310.0 h"."""
    if seconds is None:
        return NOT_MEASURED
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def energy_in_words(joules: float | None) -> str:
    if joules is None:
        return NOT_MEASURED
    watt_hours = joules / JOULES_PER_WATT_HOUR
    if watt_hours < 1000:
        return f"{watt_hours:.1f} Wh"
    return f"{watt_hours / 1000:.2f} kWh"


def busy_in_words(record: JobRecord) -> str:
    """Returns the busy time as a percentage of the GPU time that the job held."""
    if record.busy_seconds is None or not record.gpu_seconds:
        return NOT_MEASURED
    return f"{record.busy_seconds / record.gpu_seconds:.0%}"


def _place(finding: JobFinding) -> str:
    return f"GPU {finding.gpu}" if finding.gpu else "the node"
