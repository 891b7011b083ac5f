"""fuse.py FOLDER TYPE BEHAVIOUR_FILE: mounts a filesystem that holds one empty file, `index`.

It speaks the kernel's protocol itself, so that it needs no libfuse. The behaviour file may say `hang` or `no_locks`,
and may change at any time. A request that has been read and not answered leaves its caller deaf even to SIGKILL.
"""

import ctypes
import errno
import os
import select
import struct
import sys
from pathlib import Path

LOOKUP, FORGET, GETATTR, OPEN, STATFS, INIT, OPENDIR, READDIR, GETLK, INTERRUPT, BATCH_FORGET = (
    1, 2, 3, 14, 17, 26, 27, 28, 31, 36, 42,
)  # fmt: skip
POSIX_LOCKS = 1 << 1
ROOT, INDEX = 1, 2


def attributes(node):
    mode = 0o40700 if node == ROOT else 0o100600
    return struct.pack("6Q10I", node, *[0] * 8, mode, 1, os.getuid(), os.getgid(), 0, 4096, 0)


def answer(operation, node, body, behaviour):
    """A reply's body, or an errno."""
    if operation == LOOKUP:
        return struct.pack("4Q2I", INDEX, *[0] * 5) + attributes(INDEX) if body == b"index\0" else errno.ENOENT
    if operation == GETLK:
        return errno.ENOLCK if behaviour == "no_locks" else struct.pack("2Q2I", 0, 0, 2, 0)
    return {
        INIT: struct.pack("4I2HI40x", 7, 31, 0, POSIX_LOCKS, 16, 12, 4096),
        GETATTR: bytes(16) + attributes(node),
        STATFS: struct.pack("5Q4I24x", *[1000] * 5, 4096, 255, 4096, 0),
        OPEN: bytes(16),
        OPENDIR: bytes(16),
        READDIR: b"",
    }.get(operation, errno.ENOSYS)


def main(folder, kind, behaviour_file):
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    if ctypes.CDLL(None, use_errno=True).mount(b"rig", folder.encode(), kind.encode(), 0, options.encode()):
        sys.exit(os.strerror(ctypes.get_errno()))
    print("mounted", flush=True)
    waiting = []
    while True:
        if select.select([device], [], [], 0.1)[0]:
            waiting.append(os.read(device, 1 << 17))
        behaviour = Path(behaviour_file).read_text().strip()
        for request in list(waiting):
            _, operation, unique, node = struct.unpack_from("2I2Q", request)
            if behaviour == "hang" and operation != INIT:
                continue
            waiting.remove(request)
            if operation not in (FORGET, INTERRUPT, BATCH_FORGET):
                reply = answer(operation, node, request[40:], behaviour)
                error, body = (-reply, b"") if isinstance(reply, int) else (0, reply)
                os.write(device, struct.pack("IiQ", 16 + len(body), error, unique) + body)


if __name__ == "__main__":
    main(*sys.argv[1:])
