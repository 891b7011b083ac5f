"""The file by which the privileged helper hands its judgements to the daemon. It holds enums and numbers alone."""

import pwd
import time
import zlib
from pathlib import Path

from msgspec import DecodeError, json
from msgspec.structs import replace

from exporter.config import Config
from exporter.readings.base import Record
from exporter.readings.caches import Cache, Judgement
from exporter.sources import units
from exporter.sources.base import SourceError
from exporter.sources.jit_cache.subject import Subject
from exporter.sources.mounts import known_name
from exporter.sources.sysfs import read_bytes

FORMAT_VERSION = 1


class HelperReport(Record, frozen=True):
    version: int
    # On the monotonic clock, which processes share and which no time server steps.
    expires_at: float
    workloads: tuple[tuple[int, Judgement], ...] = ()  # by uid
    configured: tuple[tuple[int, Judgement], ...] = ()  # by `checksum` of the subject
    left_out: int = 0


def checksum(subject: Subject) -> int:
    return zlib.crc32(subject.key.encode())


class ReportSource:
    def __init__(self, config: Config) -> None:
        self._path = config.jit_cache.helper_report

    def read(self) -> HelperReport:
        if not Path(self._path).exists():
            raise SourceError("not_found", f"{self._path} does not exist")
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
        """With names for the uids. That can ask a directory server, which the helper has no network to reach."""
        return [
            Cache(
                replace(judged, filesystem=judged.filesystem and known_name(judged.filesystem)), "workload", _name(uid)
            )
            for uid, judged in self.read().workloads
        ]


def _name(uid: int) -> str:
    try:
        return units.text(pwd.getpwuid(uid).pw_name)
    except (KeyError, OverflowError):
        return str(uid)
