"""Asks Slurm's cgroups, the prolog's files and the kubelet what is allocated at this moment."""

import os
from pathlib import Path

from exporter.base.sysfs import optional_text
from exporter.config import Config
from exporter.owners.readings import Allocations
from exporter.owners.source.cgroups import owner_in_cgroups
from exporter.owners.source.kubelet import KubeletSource
from exporter.owners.source.prolog import PrologSource
from exporter.owners.source.slurm_cgroups import running_jobs


class SchedulerSource:
    """Reads the current allocations in one worker, for a caller that cannot wait for the next survey."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._sysfs, self._procfs = config.sampling.sysfs, config.sampling.procfs

    def slurm_jobs(self) -> set[str]:
        """Returns the id of each job that has a cgroup or a prolog's file on this node."""
        jobs = running_jobs(self._sysfs, self._procfs) or set()
        if self._config.owners.prolog_dir:
            for allocation in PrologSource(self._config).allocations().held:
                jobs.add(allocation.owner.slurm_job)
        return jobs

    def own_slurm_job(self) -> str:
        """Returns the id of the job that this process runs in, or an empty string."""
        owner = owner_in_cgroups(optional_text(f"{self._procfs}/self/cgroup"), self._sysfs, self._procfs)
        # A container can hide the job's cgroup from its processes.
        return owner.slurm_job or os.environ.get("SLURM_JOB_ID", "")

    def runs_pods(self) -> bool:
        """Returns True if a kubelet has made its cgroup on this node."""
        mount = Path(self._sysfs, "fs/cgroup")
        return any(mount.glob("kubepods*")) or any(mount.glob("*/*kubepods*"))

    def pod_allocations(self) -> Allocations:
        return KubeletSource(self._config).allocations()
