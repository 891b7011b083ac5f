"""Reads the files that a site's Slurm Prolog writes for another exporter, one for each GPU.

For dcgm-exporter, a file is named `2`, `2.1` for a MIG instance, or by UUID, and has one job id on each line. For
Jobstats, it is named `2` or by UUID, and has `JOBID UID`. For AMD's exporter, it is named `2` or by a render minor such
as `130`, and has JSON with SLURM_JOB_ID, SLURM_JOB_USER and SLURM_JOB_PARTITION.
"""

import re
import time
from contextlib import suppress
from pathlib import Path

from exporter.base import units
from exporter.base.files import parse_json, problem, read_small, require_folder, require_listable
from exporter.base.records import SourceError
from exporter.config import Config
from exporter.owners.hook_jobs import SECONDS_TO_START
from exporter.owners.readings import Allocation, Allocations, Owner
from exporter.owners.source.cgroups import user_name
from exporter.owners.source.slurm_cgroups import running_jobs

JOB_ID = re.compile(r"[0-9][0-9_+]{0,30}")
JOB_LINE = re.compile(rf"({JOB_ID.pattern})(?:\s+([0-9]{{1,10}}))?")
MAX_FILES = 1024


class PrologSource:
    """Reads the prolog's folder in a worker, and reports files that are left over from ended jobs."""

    def __init__(self, config: Config) -> None:
        self._folder = Path(config.owners.prolog_dir or "")
        self._sysfs, self._procfs = config.sampling.sysfs, config.sampling.procfs

    def allocations(self) -> Allocations:
        try:
            require_folder(self._folder)
        except SourceError as error:
            raise SourceError(error.failure.reason, f"{self._folder}: {error}") from None
        require_listable(self._folder)
        held, problems, living = [], [], None
        # Without Slurm's cgroups, a file is left over only if it predates the boot.
        with suppress(SourceError):
            living = running_jobs(self._sysfs, self._procfs)
        for path in sorted(self._folder.glob("[!.]*"))[:MAX_FILES]:
            try:
                vendor, owners = _parse(path)
                age = time.time() - path.stat().st_mtime
            except (SourceError, FileNotFoundError) as error:
                if path.exists():
                    problems.append(units.printable(str(error)))
                continue
            for owner in owners:
                has_ended = living is not None and owner.slurm_job.isdecimal() and owner.slurm_job not in living
                if age > time.clock_gettime(time.CLOCK_BOOTTIME) or (has_ended and age > SECONDS_TO_START):
                    problems.append(f"{units.text(path.name)} is left over from job {owner.slurm_job}")
                else:
                    held.append(Allocation(f"{vendor}#{units.text(path.name)}", owner))
        return Allocations(_without_repeats(held), tuple(problems))


def _without_repeats(held: list[Allocation]) -> tuple[Allocation, ...]:
    """Drops the numbered files of a job that also has files named by UUID. Jobstats writes both for each GPU."""
    named_by_uuid = {allocation.owner for allocation in held if "#GPU-" in allocation.device}
    kept = []
    for allocation in held:
        if not (allocation.owner in named_by_uuid and allocation.device.partition("#")[2].isdecimal()):
            kept.append(allocation)
    return tuple(kept)


def _parse(path: Path) -> tuple[str, list[Owner]]:
    """Returns the vendor whose numbering the file's name follows, and the jobs in it."""
    content = read_small(path)
    if content.lstrip().startswith(b"{"):
        fields = parse_json(path, content)
        job, user = str(fields.get("SLURM_JOB_ID", "")), str(fields.get("SLURM_JOB_USER", ""))
        if not JOB_ID.fullmatch(job):
            raise problem(path, "does not hold job ids")
        partition = units.text(str(fields.get("SLURM_JOB_PARTITION", "")))
        return "amd", [Owner("prolog", units.text(user), job, slurm_partition=partition)]
    owners = []
    for line in filter(str.strip, content.decode(errors="replace").splitlines()[:MAX_FILES]):
        if not (match := JOB_LINE.fullmatch(line.strip())):
            raise problem(path, "does not hold job ids")
        job, uid = match.groups("")
        owners.append(Owner("prolog", user_name(uid) if uid else "", job, uid=uid))
    return "any", owners
