"""Gives up privileges."""

import ctypes
import os
import struct
from collections.abc import Iterable

CAP_DAC_OVERRIDE = 1 << 1
CAPABILITY_VERSION_3 = 0x20080522


def keep_only_capabilities(mask: int) -> None:
    """For the calling thread, and those that it starts afterwards. Ambient capabilities go with the rest."""
    header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))
    if ctypes.CDLL(None, use_errno=True).capset(header, struct.pack("6I", mask, mask, 0, 0, 0, 0)):
        raise OSError(ctypes.get_errno(), "cannot drop capabilities")


def become(uid: int, gid: int, groups: Iterable[int], capabilities: int) -> None:
    if set(groups) != set(os.getgroups()):
        os.setgroups(list(groups))
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    keep_only_capabilities(capabilities if uid == 0 else 0)
