"""A private CUDA cache, for when the default one is unusable."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from exporter.config import Config
from exporter.sources.base import SourceError


class FallbackSource:
    def __init__(self, config: Config) -> None:
        pass

    def prepare(self) -> str:
        """The name can be guessed, and a cache holds code that the GPU runs. So nobody else may have a hand in it."""
        folder = Path(f"/var/tmp/gpunode-cuda-cache-{os.geteuid()}")
        try:
            with suppress(FileExistsError):
                folder.mkdir(mode=0o700)
            status, parent = folder.lstat(), folder.parent.stat()
        except OSError as error:
            raise SourceError.from_os_error(error, folder) from None
        objections = {
            "is not a real folder": not stat.S_ISDIR(status.st_mode),
            "belongs to another user": status.st_uid != os.geteuid(),
            "is open to other users": status.st_mode & 0o077,
            "could be swapped by other users": parent.st_mode & 0o022 and not parent.st_mode & stat.S_ISVTX,
        }
        for objection, applies in objections.items():
            if applies:
                raise SourceError("no_permission", f"{folder} {objection}")
        return str(folder)
