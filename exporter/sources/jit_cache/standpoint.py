"""Puts this process in a subject's place: its identity, its root and its variables.

Root's own answer would be wrong, since root can write to a folder that its user cannot. There is no way back, so this
runs in a worker that judges one subject and ends.
"""

import os
import pwd
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from exporter.sources.base import SourceError
from exporter.sources.jit_cache.processes import start_ticks
from exporter.sources.jit_cache.settings import cache_variables
from exporter.sources.jit_cache.subject import Process, Subject
from exporter.sources.mounts import Mount, read_mounts
from exporter.sources.privileges import CAP_DAC_OVERRIDE, become
from exporter.sources.user_files import read_small


class Standpoint(NamedTuple):
    user: str
    variables: dict[str, str]
    mounts: list[Mount]
    # Whether what the kernel allows or refuses to this process is what it would to the subject.
    same_rights: bool = True
    knows_environment: bool = True


def take_standpoint(subject: Subject, procfs: str) -> Standpoint:
    if subject.process:
        return _enter(subject.process, procfs)
    mounts = read_mounts(Path("/proc/self/mountinfo"))
    if subject.origin == "self":
        name, home = _name_and_home(os.geteuid())
        return Standpoint(name, cache_variables(os.environ, home, name), mounts)
    uid = _uid_of(subject.user) if subject.user else _owner_of(Path(subject.path))
    name, home = _name_and_home(uid)
    if subject.origin == "user" and not home:
        raise SourceError("not_found")
    return Standpoint(name, cache_variables({"HOME": home}, home, name), mounts, _try_to_become(uid), False)


def _name_and_home(uid: int) -> tuple[str, str]:
    try:
        account = pwd.getpwuid(uid)
    except (KeyError, OverflowError):
        return str(uid), ""
    return account.pw_name, account.pw_dir


def _uid_of(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise SourceError("not_found") from None


def _owner_of(path: Path) -> int:
    for place in (path, *path.parents):
        with suppress(OSError):
            return place.stat().st_uid
    return 0


def _try_to_become(uid: int) -> bool:
    if uid == os.geteuid():
        return True
    try:
        account = pwd.getpwuid(uid)
        gid, groups = account.pw_gid, os.getgrouplist(account.pw_name, account.pw_gid)
    except (KeyError, OverflowError):
        gid, groups = uid, []
    try:
        become(uid, gid, groups, capabilities=0)
    except (OSError, OverflowError):
        return False
    return True


def _enter(process: Process, procfs: str) -> Standpoint:
    """After chroot no symlink leads out of the process's root, and no descriptor of an outside folder stays open."""
    try:
        # Through the working directory, so that every file is of one process even if its pid is used again.
        os.chdir(f"{procfs}/{process.pid}")
        if start_ticks(Path("stat").read_bytes()) != process.start_ticks:
            raise ProcessLookupError
        mounts = read_mounts(Path("mountinfo"))
        root, working_directory = (os.open(name, os.O_PATH | os.O_DIRECTORY) for name in ("root", "cwd"))
        os.fchdir(root)
        # From here on, an import would run code from the workload's files.
        sys.meta_path.clear()
        os.chroot(".")
        _change_directory_if_inside(working_directory)
        os.close(root)
        os.close(working_directory)
        overrides = process.overrides_permissions and process.uid == 0 and not process.in_user_namespace
        become(process.uid, process.gid, process.groups, CAP_DAC_OVERRIDE if overrides else 0)
    except (FileNotFoundError, ProcessLookupError):
        raise SourceError("lost") from None
    except OSError:
        raise SourceError("no_permission") from None
    environment = {name: os.fsdecode(value) for name, value in (process.environment or {}).items()}
    variables = cache_variables(environment, *_home_and_name_in_own_root(process.uid))
    # Root of a user namespace may override permissions in ways that cannot be copied from outside it.
    return Standpoint("", variables, mounts, same_rights=overrides == process.overrides_permissions)


def _home_and_name_in_own_root(uid: int) -> tuple[str, str]:
    """Read as text, because the name service would load libraries from the workload's files."""
    with suppress(SourceError):
        for line in os.fsdecode(read_small(Path("/etc/passwd"))).splitlines():
            if len(fields := line.split(":")) == 7 and fields[2] == str(uid):
                return fields[5], fields[0]
    return "", f"uid_{uid}"


def _change_directory_if_inside(folder: int) -> None:
    try:
        os.fchdir(folder)
        inside = Path.cwd()
    except OSError:
        inside = Path("/")
    os.chdir(inside if inside.is_absolute() else "/")
