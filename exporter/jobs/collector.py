"""The metrics of jobs."""

from exporter.core.family import Family, FamilyCollector, Labels, Row, per_each
from exporter.core.report import Report
from exporter.jobs.state import Job, JobKey, ServedJobs

JOB_LABELS = JobKey._fields


def _jobs(report: Report) -> list[tuple[Labels, Job]]:
    served = report.snapshot.find(ServedJobs) or ServedJobs()
    return [(tuple(job.key), job) for job in served.jobs]


def _info(report: Report) -> list[Row]:
    rows: list[Row] = []
    for labels, job in report.derive(_jobs):
        user = job.record.user if report.config.owners.user_names else ""
        rows.append(((*labels, user, job.record.account), 1))
    return rows


def _shares(report: Report) -> list[Row]:
    served = report.snapshot.find(ServedJobs) or ServedJobs()
    labels = {job.number: own for own, job in report.derive(_jobs)}
    return [((*labels[number], gpu), ratio) for (number, gpu), ratio in served.held_ratios.items() if number in labels]


def _rounded(total: float | None) -> float | None:
    return None if total is None else round(total, 3)


per_job = per_each(_jobs, *JOB_LABELS)


class JobCollector(FamilyCollector):
    """The totals of each Slurm job and pod on this node. An ended job keeps its series for 5 minutes."""

    title = "Jobs"
    families = (
        Family(
            "job_info",
            "A job that has a GPU, or has just ended. The user is empty unless owners.user_names is set.",
            (*JOB_LABELS, "user", "account"),
            _info,
        ),
        Family(
            "job_gpu_share_ratio",
            "The share of the card that is charged to a running job. A card's shares add up to at most 1.",
            (*JOB_LABELS, "gpu"),
            _shares,
        ),
        per_job(
            "job_gpu_seconds_total",
            "The job's GPU time. A shared GPU, a MIG instance or a partition counts as its share.",
            lambda job: _rounded(job.record.gpu_seconds),
        ),
        per_job(
            "job_gpu_busy_seconds_total",
            "The job's GPU time, weighted by utilisation.",
            lambda job: _rounded(job.record.busy_seconds),
        ),
        per_job(
            "job_gpu_energy_joules_total",
            "The job's share of its GPUs' energy.",
            lambda job: _rounded(job.record.energy_joules),
        ),
        per_job(
            "job_gpu_throttled_seconds_total",
            "The job's GPU time during which heat or a power brake slowed the GPU.",
            lambda job: _rounded(job.record.throttled_seconds),
        ),
        per_job(
            "job_hardware_faults_total",
            "Hardware faults that began on the job's GPUs or its node between its start and the reading that found it "
            "ended. A fault and its effects count once, and findings with the action watch do not count.",
            lambda job: job.faults,
        ),
    )
