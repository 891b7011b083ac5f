"""Judges the caches of one subject, in three steps so that a hang in one leaves what the steps before it found."""

import os
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

from exporter.config import Config
from exporter.readings.cache_kinds import KINDS
from exporter.readings.caches import Cache, CacheKind, Judgement, Problem
from exporter.sources.jit_cache import folder, settings
from exporter.sources.jit_cache.locks import LockTable
from exporter.sources.jit_cache.standpoint import take_standpoint
from exporter.sources.jit_cache.subject import Subject
from exporter.sources.mounts import NETWORK_FILESYSTEMS, mount_of
from exporter.sources.units import printable


class CacheSource:
    def __init__(self, config: Config, brief: bytes) -> None:
        self._settings = config.jit_cache
        self._subject = msgpack.decode(brief, type=Subject)
        self._lock_table = None if self._subject.about_to_use else LockTable(config.sampling.procfs)
        self._standpoint = take_standpoint(self._subject, config.sampling.procfs)

    def locate(self) -> list[tuple[Cache, bool]]:
        """Each cache as the environment and the mount table describe it, and whether it is sure to be in use."""
        kinds = self._subject.expected if self._subject.origin == "path" else KINDS
        return [(self._locate(kind), self._is_in_use(kind)) for kind in kinds if kind == "cuda" or self._path(kind)]

    def judge(self, kind: CacheKind) -> Cache:
        cache, path = self._locate(kind), self._path(kind)
        if path is None:
            return cache
        if cache.judgement.problems.get("disabled"):
            # Whether it exists says whether the library is used here. CUDA's needs no such sign.
            return replace(cache, judgement=replace(cache.judgement, exists=None if kind == "cuda" else path.exists()))
        look = folder.Examination(self._standpoint, self._lock_table)
        look.examine(path, is_file=KINDS[kind].is_file, has_index=kind == "cuda")
        # With symlinks followed, the filesystem may not be the one that the path's text suggested.
        problems = {name: found for name, found in cache.judgement.problems.items() if name != "network_filesystem"}
        judgement = replace(
            cache.judgement,
            problems=problems | look.problems,
            blind="no_permission" if look.refused else None,
            filesystem=look.mount.filesystem if look.mount else "",
            exists=look.exists,
            lookup_seconds=look.lookup_seconds,
        )
        return replace(cache, judgement=judgement, details={name: printable(it) for name, it in look.details.items()})

    def measure(self, kind: CacheKind) -> tuple[int, int] | None:
        path = self._path(kind)
        return folder.measure(path, self._settings.max_entries, self._settings.max_walk_time) if path else None

    def _path(self, kind: CacheKind) -> Path | None:
        place = self._subject.path or settings.place_of(KINDS[kind], self._standpoint.variables)
        try:
            return Path(place).absolute() if place else None
        except FileNotFoundError:  # a relative path, under a working directory that has been removed
            return None

    def _is_in_use(self, kind: CacheKind) -> bool:
        return kind in self._subject.expected or KINDS[kind].variable in self._standpoint.variables

    def _locate(self, kind: CacheKind) -> Cache:
        variables, path = self._standpoint.variables, self._path(kind)
        problems: dict[Problem, bool] = {}
        limit = settings.cuda_limit(variables) if kind == "cuda" else settings.Limit(None, None, {})
        if self._standpoint.knows_environment and KINDS[kind].off_switch:
            problems["disabled"] = settings.is_switched_off(KINDS[kind], variables)
        if self._standpoint.knows_environment and kind == "cuda" and not problems["disabled"]:
            problems |= {"no_path": path is None, **limit.problems}
        mount = mount_of(os.path.normpath(path), self._standpoint.mounts) if path else None
        if mount and not problems.get("disabled"):
            problems["network_filesystem"] = mount.filesystem in NETWORK_FILESYSTEMS
        judgement = Judgement(
            kind,
            problems,
            filesystem=mount.filesystem if mount else "",
            limit_bytes=limit.bytes,
            limit_assumed=limit.assumed,
        )
        shown = self._subject.path or printable(str(path or ""))
        return Cache(judgement, self._subject.origin, self._subject.user or printable(self._standpoint.user), shown)
