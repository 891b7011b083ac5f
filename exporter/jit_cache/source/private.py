"""Private folders for the caches that are unusable where they are."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from exporter.base.records import SourceError
from exporter.base.units import printable
from exporter.config import Config
from exporter.config.schema import CacheKind
from exporter.jit_cache.kinds import KINDS
from exporter.jit_cache.readings import FIXED_BY_MOVING, CacheUser
from exporter.jit_cache.source.folder import FolderInspection
from exporter.jit_cache.source.identity import act_as
from exporter.jit_cache.source.judge import Judge
from exporter.jit_cache.variables import bad_character

# Inside a user namespace, this is the owner of whatever belongs to the host's root.
OVERFLOW_UID = 65534


class PrivateFolderSource:
    """Judges a private folder as the library would find it, and makes it if asked to."""

    def __init__(self, config: Config) -> None:
        self._settings = config.jit_cache
        self._context = act_as(CacheUser("self"), config.sampling.procfs)

    def find(self, kind: CacheKind, parent: str, create: bool) -> bytes:
        """Returns the private folder for this kind in `parent`, or raises SourceError if it is unusable."""
        folder = Path(parent, f"gpunode-{kind}-cache-{os.geteuid()}")
        try:
            folder = folder.absolute()
            _require_private(folder)
            if problems := sorted(
                FIXED_BY_MOVING.intersection(self._problems_in(kind, folder, is_before_a_job=create))
            ):
                raise _objection(folder, f"is unusable too ({', '.join(problems)})")
            if create:
                with suppress(FileExistsError):
                    folder.mkdir(mode=0o700)
                # Someone else may have been quicker.
                _require_private(folder)
        except OSError as error:
            raise _objection(folder, f"cannot be made ({error.strerror})") from None
        return os.fsencode(folder)

    def _problems_in(self, name: CacheKind, folder: Path, *, is_before_a_job: bool) -> list[str]:
        kind = KINDS[name]
        if kind.expands_tilde == "as MIOpen" and "~" in str(folder):
            raise _objection(folder, "has a tilde, which MIOpen would expand")
        if character := bad_character(kind, str(folder)):
            raise _objection(folder, f"has {character} in its path, which breaks {kind.title}'s builds")
        if not folder.exists():
            inspection = FolderInspection(self._context)
            inspection.examine(folder, is_file=False, has_index=False, loads_code=kind.loads_code)
            return [problem for problem, present in inspection.problems.items() if present]
        context = self._context._replace(variables=self._context.variables | kind.exports(str(folder)))
        judge = Judge(self._settings, CacheUser("self", (name,), about_to_use=is_before_a_job), context)
        cache = judge.check(name)
        if cache.can_be_walked:
            cache = cache.with_contents(judge.look_inside(name, with_size=False))
        return [*cache.status.found]


def _require_private(folder: Path) -> None:
    """Raises SourceError if another user could write to the folder or replace it.

    The folder's name can be guessed, and a cache contains code that gets run.
    """
    parent = folder.parent.stat()
    is_open = parent.st_mode & 0o022 and not parent.st_mode & stat.S_ISVTX
    if is_open or parent.st_uid not in (0, OVERFLOW_UID, os.geteuid()):
        raise _objection(folder, "could be swapped by other users")
    try:
        status = folder.lstat()
    except FileNotFoundError:
        return
    if not stat.S_ISDIR(status.st_mode):
        raise _objection(folder, "is not a real folder")
    if status.st_uid != os.geteuid():
        raise _objection(folder, "belongs to another user")
    if status.st_mode & 0o077:
        raise _objection(folder, "is open to other users")


def _objection(folder: Path, words: str) -> SourceError:
    return SourceError("no_permission", f"{printable(str(folder))} {words}")
