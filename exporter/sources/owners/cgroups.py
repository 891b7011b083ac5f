"""A process's owner, from its cgroups. Its command line and its environment are never read."""

import os
import pwd
import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from exporter.config import Config
from exporter.readings.owners import Owner
from exporter.sources import units
from exporter.sources.sysfs import names_in, optional_text

SLURM_V1 = re.compile(r"/slurm(?:_[^/]+)?/uid_([0-9]{1,10})/job_([0-9]{1,12})(?:/|$)")
SLURM_V2 = re.compile(r"^(.*?slurmstepd\.scope/(?:job_([0-9]{1,12})|(s[0-9A-HJKMNP-TV-Z]{13})))(?:/|$)")
POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12})")
CONTAINER = re.compile(r"[/:-]([0-9a-f]{12})[0-9a-f]{52}(?:\.scope)?(?:/|$)")
UNIT = re.compile(r"/([^/]+\.(?:service|scope))(?=/|$)")
INITIAL_PID_NAMESPACE = "pid:[4026531836]"


def parse_cgroups(text: str) -> tuple[Owner, str]:
    """The owner, with a uid for its user if Slurm names one; and the job's cgroup if it has only a SLUID."""
    # A user can name cgroups inside their own subtree, so a job's path there proves nothing.
    paths = [line.split(":", 2)[-1] for line in text.split("\n")]
    trusted = [re.sub(r"(/user@[0-9]+\.service)/.*", r"\1", path) for path in paths]

    def first(pattern: re.Pattern[str], among: list[str]) -> re.Match[str] | None:
        return next(filter(None, map(pattern.search, among)), None)

    v1, v2, pod, container = (
        first(SLURM_V1, trusted),
        first(SLURM_V2, trusted),
        first(POD, trusted),
        first(CONTAINER, paths),
    )
    job = v1[2] if v1 else v2[2] or v2[3] if v2 else ""
    units_found = UNIT.findall(max(trusted, key=lambda path: bool(UNIT.search(path))))
    owner = Owner(
        "process",
        user=v1[1] if v1 else "",
        slurm_job=job,
        pod_uid=pod[1].replace("_", "-") if pod else "",
        container=container[1] if container else "",
        unit=units.text(units_found[-1]) if units_found and not (job or container or pod) else "",
    )
    return owner, v2[1] if v2 and v2[3] else ""


def job_of_sluid(cgroup: str, procfs: str) -> str:
    """A SLUID does not encode the job's id. The title of each of its step daemons does: `slurmstepd: [123.0]`."""
    for step in names_in(cgroup):
        for pid in optional_text(f"{cgroup}/{step}/slurm/cgroup.procs").split():
            if title := re.match(r"slurmstepd: \[([0-9]{1,12})\.", optional_text(f"{procfs}/{pid}/cmdline")):
                return title[1]
    return ""


class CgroupSource:
    def __init__(self, config: Config) -> None:
        self._procfs, self._sysfs = config.sampling.procfs, config.sampling.sysfs

    def owners(self, pids: str) -> dict[int, Owner]:
        """A process that has exited, or cannot be seen from here, is left out."""
        # The drivers give the host's pids, and in a container's own /proc those are other processes.
        if self._procfs == "/proc" and str(Path("/proc/self/ns/pid").readlink()) != INITIAL_PID_NAMESPACE:
            return {}
        return {int(pid): owner for pid in pids.split() if (owner := self._owner(pid))}

    def _owner(self, pid: str) -> Owner | None:
        owner, sluid_cgroup = parse_cgroups(optional_text(f"{self._procfs}/{pid}/cgroup"))
        if not (uid := re.search(r"(?m)^Uid:\s+([0-9]+)", optional_text(f"{self._procfs}/{pid}/status"))):
            return None
        if sluid_cgroup:
            job = job_of_sluid(os.path.normpath(f"{self._sysfs}/fs/cgroup/{sluid_cgroup}"), self._procfs)
            owner = replace(owner, slurm_job=job or owner.slurm_job)
        user = owner.user or uid[1]
        with suppress(KeyError, OverflowError):
            user = units.text(pwd.getpwuid(int(user)).pw_name)
        return replace(owner, user=user)
