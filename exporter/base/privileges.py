"""Gives up privileges."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable, Sequence

CAP_DAC_OVERRIDE = 1 << 1
CAPABILITY_VERSION_3 = 0x20080522
LIBC = ctypes.CDLL(None, use_errno=True)
# The numbers of setgroups, setresgid and setresuid.
CREDENTIAL_CALLS = {"x86_64": (116, 119, 117), "aarch64": (159, 149, 147)}
# Passing this to setresgid or setresuid leaves that id unchanged.
NO_ID = 0xFFFFFFFF


def keep_only_capabilities(mask: int) -> None:
    """Drops all other capabilities, ambient ones too, in the calling thread and those that it starts later."""
    header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))
    if LIBC.capset(header, struct.pack("6I", mask, mask, 0, 0, 0, 0)):
        raise OSError(ctypes.get_errno(), "cannot drop capabilities")


def become(uid: int, gid: int, groups: Iterable[int], capabilities: int) -> None:
    if set(groups) != set(os.getgroups()):
        os.setgroups(list(groups))
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    keep_only_capabilities(capabilities if uid == 0 else 0)


def borrow_rights(uid: int, gid: int, groups: Sequence[int]) -> None:
    """Permanently gives the calling thread, and no other, a user's file permissions.

    libc would change every thread, so this makes raw system calls. The real and saved ids stay as they are, which keeps
    that user from sending signals to a process that also serves others.
    """
    if (numbers := CREDENTIAL_CALLS.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, "the system calls of this architecture are not known")
    if not 0 <= uid < NO_ID or not 0 <= gid < NO_ID:
        raise OverflowError("an id has 32 bits")
    setgroups, setresgid, setresuid = numbers
    group_list = (ctypes.c_uint32 * len(groups))(*groups)
    for call in (
        (setgroups, len(groups), ctypes.addressof(group_list)),
        (setresgid, NO_ID, gid, NO_ID),
        (setresuid, NO_ID, uid, NO_ID),
    ):
        if LIBC.syscall(*map(ctypes.c_ulong, call)):
            raise OSError(ctypes.get_errno(), "cannot take on a user's identity")
    keep_only_capabilities(0)
