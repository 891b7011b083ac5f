"""Which filesystem holds a path. Reading the mount table touches no filesystem, so it works when one hangs."""

import os
import re
from pathlib import Path
from typing import NamedTuple

NETWORK_FILESYSTEMS = frozenset({
    "9p", "afs", "beegfs", "ceph", "cifs", "gfs2", "gpfs", "lustre", "nfs", "nfs4", "ocfs2", "panfs", "pvfs2",
    "smb3", "wekafs", "fuse.blobfuse2", "fuse.ceph-fuse", "fuse.daos", "fuse.gcsfuse", "fuse.glusterfs",
    "fuse.juicefs", "fuse.mfs", "fuse.mountpoint-s3", "fuse.quobyte", "fuse.rclone", "fuse.s3fs", "fuse.sshfs",
})  # fmt: skip
# Anyone who mounts FUSE chooses its subtype, so only known names reach a label.
FILESYSTEMS = NETWORK_FILESYSTEMS | frozenset({
    "bcachefs", "btrfs", "erofs", "ext2", "ext3", "ext4", "f2fs", "fuse", "fuseblk", "overlay", "ramfs", "squashfs",
    "tmpfs", "vfat", "virtiofs", "xfs", "zfs",
})  # fmt: skip


class Mount(NamedTuple):
    """One line of a process's mount table."""

    point: str
    device: int
    filesystem: str
    read_only_everywhere: bool  # the filesystem is read-only, and not only this mount


def read_mounts(mountinfo: Path) -> list[Mount]:
    mounts = []
    for line in os.fsdecode(mountinfo.read_bytes()).split("\n"):
        own, _, shared = (part.split(" ") for part in line.partition(" - "))
        if len(own) >= 6 and len(shared) >= 3:
            point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), own[4])
            device = os.makedev(*map(int, own[2].split(":")))
            mounts.append(Mount(point, device, known_name(shared[0]), "ro" in shared[2].split(",")))
    return mounts


def known_name(filesystem: str) -> str:
    return next((name for name in (filesystem, filesystem.partition(".")[0]) if name in FILESYSTEMS), "other")


def mount_of(path: str, mounts: list[Mount], device: int | None = None) -> Mount | None:
    """Returns the mount that contains the path: the deepest one, and of those the latest.

    `device`, if it is known, rules out mounts that another mount covers.
    """
    above = [mount for mount in reversed(mounts) if f"{path}/".startswith(mount.point.rstrip("/") + "/")]
    return max(above, key=lambda mount: (mount.device == device, len(mount.point)), default=None)
