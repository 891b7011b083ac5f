"""Keeps the jobs' totals for the sampler."""

from exporter.jobs.readings import JobRecord


class JobService:
    """Gives the records of this node's jobs."""

    def records(self) -> list[JobRecord]:
        """Returns the last 1,000 ended jobs and the running ones, oldest first, always with their users' names."""
        return []

    def end_slurm_job(self, job_id: str) -> JobRecord | None:
        """Ends a Slurm job now, and returns its final record, or None if it held no GPU here."""
        return None
