"""Reads the AER counts, the links and the peer-to-peer settings of PCI functions."""

import os
import re
from contextlib import suppress

from exporter.base.driver_calls import DriverCall
from exporter.base.records import Failure, Record, SourceError
from exporter.base.sysfs import read_attribute, read_text
from exporter.data_path.readings import PcieLink, PeerSettings, Severity
from exporter.data_path.source.requests import LinkEnds, LinksRequest, PeersRequest

# Each severity's file, and the label of its total. The file's other lines vary, and may not add up to the total.
AER_FILES: dict[Severity, tuple[str, bytes]] = {
    "corrected": ("aer_dev_correctable", b"TOTAL_ERR_COR "),
    "nonfatal": ("aer_dev_nonfatal", b"TOTAL_ERR_NONFATAL "),
    "fatal": ("aer_dev_fatal", b"TOTAL_ERR_FATAL "),
}
# A link that is down has width 0. A device that does not answer has 63, and an unknown maximum is 255.
WIDTHS = {str(lanes).encode(): lanes for lanes in (1, 2, 4, 8, 12, 16, 32)}
SPEED = re.compile(rb"(\d{1,3}(?:\.\d)?) GT/s")
ASLEEP = (b"suspended", b"suspending", b"resuming")
EXTENDED_CAPABILITIES, CONFIG_BYTES = 0x100, 0x1000
ACS_CAPABILITY = 0x000D
# Request redirect, completion redirect and egress control: those that Linux's own P2PDMA code looks at.
ACS_REDIRECTS = 0x04 | 0x08 | 0x20


class AerCounts(Record, frozen=True):
    """The errors that one PCI function has reported in this boot."""

    errors_total: dict[Severity, int]
    gaps: dict[str, Failure]


def read_errors(folder: str) -> AerCounts:
    counts, gaps = {}, dict[str, Failure]()
    for severity, (file, total) in AER_FILES.items():
        try:
            _, found, rest = read_attribute(f"{folder}/{file}").rpartition(total)
        except SourceError as error:
            gaps[severity] = error.failure
            continue
        if found and (count := rest.strip()).isdigit() and len(count) < 19:
            counts[severity] = int(count)
        else:
            gaps[severity] = Failure("garbage", f"{folder}/{file} has no total")
    return AerCounts(counts, gaps)


class LinkReader:
    """Reads links at their lower end, and keeps their maxima from one scan of the topology to the next."""

    def __init__(self) -> None:
        self._scan = 0
        self._maxima: dict[LinkEnds, tuple[int | None, float | None]] = {}

    def read(self, request: LinksRequest) -> list[PcieLink]:
        if request.scan != self._scan:
            self._scan, self._maxima = request.scan, {}
        return [self._read_link(request.folder, ends) for ends in request.links]

    def _read_link(self, folder: str, ends: LinkEnds) -> PcieLink:
        lower = f"{folder}/{ends.lower}"
        # A bridge is awake while anything below it is, so the upper end needs no such check.
        if _is_asleep(lower):
            return PcieLink(*ends)
        max_width, max_speed = self._maxima.get(ends, (None, None))
        if max_width is None or max_speed is None:
            both = (f"{folder}/{ends.upper}", lower)
            max_width = min(_width(f"{end}/max_link_width") or 0 for end in both) or None
            max_speed = min(_speed(f"{end}/max_link_speed") or 0 for end in both) or None
            self._maxima[ends] = max_width, max_speed
        width, speed = _width(f"{lower}/current_link_width"), _speed(f"{lower}/current_link_speed")
        return PcieLink(*ends, width, max_width, speed, max_speed)


def read_peer_settings(request: PeersRequest) -> PeerSettings:
    modes, redirects, gaps = {}, {}, {}
    for gpu in request.gpus:
        try:
            modes[gpu] = read_text(f"{request.folder}/{gpu}/iommu_group/type")
        except SourceError as error:
            gaps["iommu"] = error.failure
    for port in request.switch_ports:
        try:
            redirects[port] = _acs_redirects(f"{request.folder}/{port}")
        except SourceError as error:
            gaps["acs"] = error.failure
    return PeerSettings(modes, redirects, gaps)


def _is_asleep(folder: str) -> bool:
    """Returns True for a suspended device. Reading its link would wake it, or on older kernels give all ones."""
    try:
        return read_attribute(f"{folder}/power/runtime_status").startswith(ASLEEP)
    except SourceError:
        return False


def _width(path: str) -> int | None:
    try:
        return WIDTHS.get(read_attribute(path).strip())
    except SourceError:
        return None


def _speed(path: str) -> float | None:
    with suppress(SourceError):
        if speed := SPEED.match(read_attribute(path)):
            return float(speed[1]) * 1e9
    return None


def _acs_redirects(folder: str) -> bool:
    if _is_asleep(folder):
        raise SourceError("asleep")
    offset, seen = EXTENDED_CAPABILITIES, set()
    while offset >= EXTENDED_CAPABILITIES and offset not in seen:
        seen.add(offset)
        header = _read_register(f"{folder}/config", offset)
        if header & 0xFFFF == ACS_CAPABILITY:
            return bool(_read_register(f"{folder}/config", offset + 4) >> 16 & ACS_REDIRECTS)
        offset = header >> 20 & (CONFIG_BYTES - 4)
    return False


def _read_register(path: str, offset: int) -> int:
    try:
        with DriverCall("config"), open(path, "rb", buffering=0) as file:  # noqa: PTH123
            content = os.pread(file.fileno(), 4, offset)
    except OSError as error:
        raise SourceError.from_os_error(error, path) from None
    # Without CAP_SYS_ADMIN the file ends after 64 bytes, with no error.
    if len(content) < 4:
        raise SourceError("no_permission", "only root can read that part of a PCI device's config")
    if content == b"\xff\xff\xff\xff":
        raise SourceError("garbage", f"{path} reads as all ones")
    return int.from_bytes(content, "little")
