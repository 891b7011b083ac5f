"""Replaces a file so that a reader, or a crash, finds the old content or the new and nothing between."""

import errno
import os
import tempfile
from pathlib import Path


def replace_file(path: Path, content: bytes, mode: int) -> None:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        # Renaming over /dev/null or a pipe would destroy it.
        raise OSError(errno.EINVAL, "it is not a regular file")
    descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        Path(temporary).replace(target)
    finally:
        Path(temporary).unlink(missing_ok=True)
