"""The file in which the privileged helper hands its results to the daemon."""

import pwd
import time
import zlib
from pathlib import Path

from msgspec import DecodeError, json
from msgspec.structs import replace

from exporter.base import units
from exporter.base.mounts import known_name
from exporter.base.records import Record, SourceError
from exporter.base.sysfs import read_bytes
from exporter.config import Config
from exporter.jit_cache.readings import Cache, CacheStatus, CacheUser

FORMAT_VERSION = 1


class HelperReport(Record, frozen=True):
    """The content of the helper's file. It has only enums and numbers, so that no user's text reaches the daemon."""

    version: int
    # On the monotonic clock, which processes share and which no time server steps.
    expires_at: float
    workloads: tuple[tuple[int, CacheStatus], ...] = ()  # by uid
    configured: tuple[tuple[int, CacheStatus], ...] = ()  # by the `checksum` of a CacheUser
    left_out: int = 0


def checksum(cache_user: CacheUser) -> int:
    return zlib.crc32(cache_user.key.encode())


class ReportSource:
    """Reads the helper's file in a worker, and refuses one that is stale or malformed."""

    def __init__(self, config: Config) -> None:
        self._path = config.jit_cache.helper_report

    def read(self) -> HelperReport:
        try:
            Path(self._path).stat()
        except FileNotFoundError:
            raise SourceError("not_found", f"{self._path} does not exist") from None
        except PermissionError as error:
            raise SourceError("no_permission", f"{self._path}: {error.strerror}") from None
        try:
            report = json.decode(read_bytes(self._path), type=HelperReport)
        except DecodeError as error:
            raise SourceError("garbage", f"{self._path}: {units.text(str(error))}") from None
        if report.version != FORMAT_VERSION:
            raise SourceError("version_mismatch", f"{self._path} has format {report.version}")
        if time.monotonic() > report.expires_at:
            raise SourceError("timeout", f"{self._path} is stale")
        return report

    def workload_caches(self) -> list[Cache]:
        """Returns the workloads' caches with names for the uids.

        Finding a name can ask a directory server, which the helper has no network to reach.
        """
        return [
            Cache(
                replace(status, filesystem=known_name(status.filesystem) if status.filesystem else ""),
                "workload",
                _name(uid),
            )
            for uid, status in self.read().workloads
        ]


def _name(uid: int) -> str:
    try:
        return units.text(pwd.getpwuid(uid).pw_name)
    except (KeyError, OverflowError):
        return str(uid)
