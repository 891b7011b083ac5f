"""Finds a process's owner from its cgroups. Its command line and its environment are never read."""

import pwd
import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from exporter.base import units
from exporter.base.sysfs import optional_text, sees_host_processes
from exporter.config import Config
from exporter.owners.readings import Owner
from exporter.owners.source.slurm_cgroups import SLUID, job_id_of

SLURM_V1 = re.compile(r"/slurm(?:_[^/]+)?/uid_([0-9]{1,10})/job_([0-9]{1,12})(?:/|$)")
SLURM_V2 = re.compile(rf"^/?(.*?slurmstepd\.scope/(?:job_[0-9]{{1,12}}|{SLUID}))(?:/|$)")
POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
CONTAINER = re.compile(r"[/:-]([0-9a-f]{12})[0-9a-f]{52}(?:\.scope)?(?:/|$)")
UNIT = re.compile(r"/([^/]+\.(?:service|scope))(?=/|$)")


def owner_in_cgroups(text: str, sysfs: str, procfs: str) -> Owner:
    """Returns the owner that a process's `cgroup` file names, with the id of its Slurm job if it has one."""
    owner, job_cgroup = parse_cgroups(text)
    if job_cgroup:
        return replace(owner, slurm_job=job_id_of(Path(sysfs, "fs/cgroup", job_cgroup), procfs))
    return owner


def parse_cgroups(text: str) -> tuple[Owner, str]:
    """Returns the owner, and the path of its Slurm job under cgroup v2, where the path may not hold the job's id.

    The owner has no user. It has a uid and a job only under cgroup v1.
    """
    # A user can name cgroups inside their own subtree, so a job's path there proves nothing.
    paths = [line.split(":", 2)[-1] for line in text.split("\n")]
    trusted = [re.sub(r"(/user@[0-9]+\.service)/.*", r"\1", path) for path in paths]

    def first(pattern: re.Pattern[str], among: list[str]) -> re.Match[str] | None:
        return next(filter(None, map(pattern.search, among)), None)

    v1, v2 = first(SLURM_V1, trusted), first(SLURM_V2, trusted)
    pod, container = first(POD, trusted), first(CONTAINER, paths)
    uid, job, job_cgroup = "", "", ""
    if v1:
        uid, job = v1.groups()
    elif v2:
        job_cgroup = v2[1]
    units_found = UNIT.findall(max(trusted, key=lambda path: bool(UNIT.search(path))))
    unit = ""
    if units_found and not (job or job_cgroup or container or pod):
        unit = units.text(units_found[-1])
    owner = Owner(
        "process",
        slurm_job=job,
        pod_uid=pod[1].replace("_", "-") if pod else "",
        container=container[1] if container else "",
        unit=unit,
        uid=uid,
    )
    return owner, job_cgroup


def user_name(uid: str) -> str:
    """Returns the name of a user, or the uid if it has none. The lookup can hang."""
    with suppress(KeyError, OverflowError):
        return units.text(pwd.getpwuid(int(uid)).pw_name)
    return uid


class CgroupSource:
    """Finds the owners of processes and the names of users. Either can hang, so each is a call of its own."""

    def __init__(self, config: Config) -> None:
        self._procfs, self._sysfs = config.sampling.procfs, config.sampling.sysfs

    def owners(self, pids: tuple[int, ...]) -> dict[int, Owner]:
        """Returns each process's owner, without the user's name. One that has exited or is hidden is left out."""
        # The drivers give the host's pids, and in a container's own /proc those are other processes.
        if not sees_host_processes(self._procfs):
            return {}
        return {pid: owner for pid in pids if (owner := self._owner(pid))}

    def user_name(self, uid: str) -> str:
        return user_name(uid)

    def _owner(self, pid: int) -> Owner | None:
        owner = owner_in_cgroups(optional_text(f"{self._procfs}/{pid}/cgroup"), self._sysfs, self._procfs)
        if not (status := re.search(r"(?m)^Uid:\s+([0-9]+)", optional_text(f"{self._procfs}/{pid}/status"))):
            return None
        return replace(owner, uid=owner.uid or status[1])
