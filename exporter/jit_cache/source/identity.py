"""Makes this process act as a cache's user: with that user's identity, root folder and variables.

Root's own answer would be wrong, since root can write to a folder that its user cannot. There is no way back, so this
runs in a worker, or a thread, that checks one user's caches and ends.
"""

import os
import pwd
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from exporter.base.files import read_small
from exporter.base.mounts import Mount, read_mounts
from exporter.base.privileges import CAP_DAC_OVERRIDE, become, borrow_rights
from exporter.base.records import SourceError
from exporter.jit_cache.readings import CacheUser, Process
from exporter.jit_cache.source.processes import start_ticks
from exporter.jit_cache.variables import cache_variables

OWN_MOUNTS = Path("/proc/self/mountinfo")


class UserContext(NamedTuple):
    """Holds the variables and mounts that a cache's user sees, and says how closely this process matches that user."""

    user: str
    variables: dict[str, str]
    mounts: list[Mount]
    # Whether what the kernel allows or refuses to this process is what it would to the cache's user.
    same_rights: bool = True
    knows_environment: bool = True
    has_own_mounts: bool = True
    # Whether only this thread's effective ids are the user's.
    is_borrowed: bool = False


class Account(NamedTuple):
    """A uid's entry in the password database. An unknown uid has an empty name and home."""

    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    name: str = ""
    home: str = ""

    def context(self, environment: Mapping[str, str], mounts: list[Mount]) -> UserContext:
        variables = cache_variables(environment, self.home, self.name or f"uid_{self.uid}")
        return UserContext(self.name or str(self.uid), variables, mounts)


def act_as(cache_user: CacheUser, procfs: str) -> UserContext:
    if cache_user.process:
        return _enter(cache_user.process, procfs)
    mounts = read_mounts(OWN_MOUNTS)
    if cache_user.origin == "self":
        return _account(os.geteuid(), with_groups=False).context(os.environ, mounts)
    account = _configured_account(cache_user)
    same_rights = account.uid == os.geteuid() or _succeeds(partial(become, capabilities=0), account)
    return _configured_context(account, mounts)._replace(same_rights=same_rights)


class ThreadIdentities:
    """Lets each thread of one worker act as another configured user. A thread that has done so must then end."""

    def __init__(self) -> None:
        self._mounts = read_mounts(OWN_MOUNTS)
        self._account_of = cache(_configured_account)

    def describe(self, cache_user: CacheUser) -> UserContext:
        """Describes the user without taking their rights, and without asking a filesystem who owns a path."""
        account = self._account_of(cache_user) if cache_user.user else Account(0, 0)
        context = _configured_context(account, self._mounts)
        return context if cache_user.user else context._replace(user="")

    def act_as(self, cache_user: CacheUser) -> UserContext:
        account = self._account_of(cache_user)
        context = _configured_context(account, self._mounts)
        if account.uid == os.geteuid():
            return context
        succeeded = _succeeds(borrow_rights, account)
        return context._replace(same_rights=succeeded, is_borrowed=succeeded)


def _configured_account(cache_user: CacheUser) -> Account:
    account = _account(_uid_of(cache_user.user) if cache_user.user else _owner_of(Path(cache_user.path)))
    if cache_user.origin == "user" and not account.home:
        raise SourceError("not_found")
    return account


def _configured_context(account: Account, mounts: list[Mount]) -> UserContext:
    return account.context({"HOME": account.home}, mounts)._replace(knows_environment=False)


def _account(uid: int, *, with_groups: bool = True) -> Account:
    try:
        entry = pwd.getpwuid(uid)
    except (KeyError, OverflowError):
        return Account(uid, uid)
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid) if with_groups else ()
    return Account(uid, entry.pw_gid, tuple(groups), entry.pw_name, entry.pw_dir)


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


def _succeeds(change: Callable[[int, int, tuple[int, ...]], None], account: Account) -> bool:
    try:
        change(account.uid, account.gid, account.groups)
    except (OSError, OverflowError):
        return False
    return True


def _enter(process: Process, procfs: str) -> UserContext:
    """Enters the process's root and working directory.

    After chroot no symlink leads out of the process's root, and no descriptor of an outside folder stays open.
    """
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
    return UserContext(
        "", variables, mounts, same_rights=overrides == process.overrides_permissions, has_own_mounts=False
    )


def _home_and_name_in_own_root(uid: int) -> tuple[str, str]:
    """Returns a uid's home and name from the passwd file under the current root.

    It parses the file itself, because the name service would load libraries from the workload's files.
    """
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
