"""Judges one user's caches, in a process or thread that already acts as that user."""

import os
import stat
from pathlib import Path

from msgspec.structs import replace

from exporter.base.mounts import NETWORK_FILESYSTEMS, mount_of
from exporter.base.units import printable
from exporter.config.schema import CacheKind, JitCache
from exporter.jit_cache.kinds import KINDS
from exporter.jit_cache.readings import Cache, CacheStatus, CacheUser, Contents, Damage, Problem
from exporter.jit_cache.source.entries import EntryInspection, Walk, measure
from exporter.jit_cache.source.folder import FolderInspection
from exporter.jit_cache.source.identity import UserContext
from exporter.jit_cache.source.locks import LockTable
from exporter.jit_cache.variables import (
    Limit,
    bad_character,
    cpp_temporary_folder,
    cuda_limit,
    is_chosen,
    place_of,
    python_temporary_folders,
    switch_faults,
)

# Since ROCm 5.7, MIOpen leaves a default folder on one of these for the temporary folder (src/expanduser.cpp).
SHUNNED_BY_MIOPEN = ("nfs", "nfs4", "cifs", "smb3", "lustre", "ceph", "afs", "ocfs2", "coda")
# A crash damages the files that were written last. Reading every file from a cold disk would delay a job by seconds.
FILES_READ_BEFORE_A_JOB = 200
# Even listing a large cache would delay a job. This limit is for each level, so that some files are always reached.
ENTRIES_IN_A_LEVEL_BEFORE_A_JOB = 300


class Judge:
    """Checks caches in three steps, so that a hang keeps what the earlier steps found."""

    def __init__(
        self, settings: JitCache, cache_user: CacheUser, context: UserContext, lock_table: LockTable | None = None
    ) -> None:
        # Whether a folder on the way to a cache refused this user.
        self.was_shut_out = False
        self._settings = settings
        self._cache_user = cache_user
        self._context = context
        self._lock_table = lock_table

    def locate(self) -> list[Cache]:
        """Returns each cache as the environment and the mount table describe it. It touches no filesystem."""
        kinds = self._cache_user.expected if self._cache_user.origin == "path" else KINDS
        caches = (self._describe(kind, self._likely_path(kind)) for kind in kinds)
        return [cache for cache in caches if cache.path or cache.status.found or cache.status.kind == "cuda"]

    def check(self, name: CacheKind) -> Cache:
        """Examines the cache's own folder and its filesystem."""
        kind, path = KINDS[name], self._real_path(name)
        cache = self._describe(name, path)
        if path is None:
            return cache
        if cache.status.problems.get("disabled") and not kind.in_python:
            return replace(cache, status=replace(cache.status, exists=None if name == "cuda" else path.exists()))
        inspection = FolderInspection(self._context, self._lock_table)
        inspection.examine(path, is_file=kind.is_file, has_index=name == "cuda", loads_code=kind.loads_code)
        self.was_shut_out = inspection.was_shut_out
        # With symlinks followed, the filesystem may not be the one that the path's text suggested.
        problems = {it: found for it, found in cache.status.problems.items() if it != "network_filesystem"}
        status = replace(
            cache.status,
            problems=problems | inspection.problems,
            blind="no_permission" if inspection.refused else None,
            filesystem=inspection.mount.filesystem if inspection.mount else "",
            exists=inspection.exists,
            lookup_seconds=inspection.lookup_seconds,
        )
        details = {problem: printable(detail) for problem, detail in inspection.details.items()}
        return replace(cache, status=status, details=cache.details | details)

    def look_inside(self, name: CacheKind, with_size: bool) -> Contents:
        """Examines a cache's entries. Call it only for a cache that `check` has found on a local filesystem."""
        kind, path = KINDS[name], self._real_path(name)
        if path is None:
            return Contents()
        # Resolved as text, because the kernel would follow a link such as /proc/1/root out of a workload's root.
        path = Path(os.path.realpath(path))
        is_working_directory = kind.in_python and self._context.variables.get(kind.variable) == ""
        is_shared = is_working_directory or bool(path.stat().st_mode & stat.S_ISVTX)
        inspection = EntryInspection(path, kind.entries, self._new_walk(), is_shared=is_shared)
        if self._cache_user.about_to_use:
            inspection.examine(ENTRIES_IN_A_LEVEL_BEFORE_A_JOB)
            damage = inspection.find_damage(FILES_READ_BEFORE_A_JOB)
        else:
            inspection.examine()
            damage = inspection.find_damage(None)
        # What this process may read or remove says nothing of what the cache's user may.
        if damage and not self._context.same_rights:
            damage = Damage(damage.description) if damage.description else None
        return Contents(
            obstacle=printable(inspection.obstacle) if self._context.same_rights else "",
            damage=damage,
            stale_locks=tuple(map(os.fsencode, sorted(inspection.stale_locks))),
            is_complete=inspection.is_complete and self._context.same_rights,
            size=measure(path, self._new_walk()) if with_size else None,
        )

    def _new_walk(self) -> Walk:
        return Walk(self._settings.max_entries, self._settings.max_walk_time, self._context.mounts)

    def _likely_path(self, name: CacheKind) -> Path | None:
        return _absolute(self._cache_user.path or place_of(KINDS[name], self._context.variables))

    def _real_path(self, name: CacheKind) -> Path | None:
        """Returns the path that the library would use. Inductor's and MIOpen's defaults depend on the filesystem."""
        kind, variables, path = KINDS[name], self._context.variables, self._likely_path(name)
        if path is None or self._cache_user.path or (is_chosen(kind, variables) and not kind.needed_if):
            return path
        if "{tmp}" in kind.places[-1] and self._context.knows_environment and self._context.same_rights:
            usable = filter(self._takes_a_file, python_temporary_folders(variables))
            return _absolute(place_of(kind, variables, next(usable, "")))
        if kind.expands_tilde == "as MIOpen":
            mount = self._inspect(path).mount
            if mount and mount.filesystem in SHUNNED_BY_MIOPEN:
                return _absolute(place_of(kind, variables | {"HOME": cpp_temporary_folder(variables)}))
        return path

    def _takes_a_file(self, folder: str) -> bool:
        path = _absolute(folder)
        if path is None:
            return False
        inspection = self._inspect(path)
        return bool(inspection.exists) and inspection.problems.get("unwritable") is False and not inspection.is_full

    def _inspect(self, path: Path) -> FolderInspection:
        inspection = FolderInspection(self._context)
        inspection.examine(path, is_file=False, has_index=False)
        return inspection

    def _describe(self, name: CacheKind, path: Path | None) -> Cache:
        kind, variables, cache_user = KINDS[name], self._context.variables, self._cache_user
        limit = cuda_limit(variables) if name == "cuda" else Limit(None, None, {})
        problems, details = self._faults_of_variables(name, path) if self._context.knows_environment else ({}, {})
        if path and kind.bad_characters:
            problems["bad_path"] = False
            if character := bad_character(kind, str(path)):
                problems["bad_path"], details["bad_path"] = True, character
        mount = mount_of(os.path.normpath(path), self._context.mounts) if path else None
        if mount and (kind.in_python or not problems.get("disabled")):
            problems["network_filesystem"] = mount.filesystem in NETWORK_FILESYSTEMS
        filesystem = mount.filesystem if mount else ""
        status = CacheStatus(
            name, problems, filesystem=filesystem, limit_bytes=limit.bytes, limit_assumed=limit.assumed
        )
        chosen = is_chosen(kind, variables)
        has_own_switch = bool(switch_faults(kind._replace(borrowed_switches=()), variables))
        return Cache(
            status,
            cache_user.origin,
            cache_user.user or printable(self._context.user),
            cache_user.path or printable(str(path or "")),
            details,
            is_chosen=chosen,
            in_use=chosen or has_own_switch or name in cache_user.expected,
            mount_point=printable(mount.point) if mount else "",
        )

    def _faults_of_variables(
        self, name: CacheKind, path: Path | None
    ) -> tuple[dict[Problem, bool], dict[Problem, str]]:
        kind, variables = KINDS[name], self._context.variables
        details = {problem: " ".join(names) for problem, names in switch_faults(kind, variables).items()}
        problems: dict[Problem, bool] = {"disabled": False} if kind.switches else {}
        if name == "cuda" and "disabled" not in details:
            problems |= {"no_path": False, **cuda_limit(variables).problems}
            if path is None:
                details["no_path"] = "neither CUDA_CACHE_PATH nor HOME is set"
        if kind.fails_if_empty:
            problems["no_path"] = False
            if variables.get(kind.variable) == "":
                details["no_path"] = f"{kind.variable} is set and empty"
        if path is None and place_of(kind, variables):
            details["no_path"] = "its path is relative, and the working directory has been removed"
        return problems | dict.fromkeys(details, True), details


def _absolute(place: str) -> Path | None:
    try:
        return Path(place).absolute() if place else None
    except FileNotFoundError:  # a relative path, under a working directory that has been removed
        return None
