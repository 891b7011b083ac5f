"""Renders the page, with a guard round each collector."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

import structlog

from exporter.checks.report import Report
from exporter.collectors.caches import CacheCollector, CufftCollector
from exporter.collectors.dcgm import DcgmCollector
from exporter.collectors.encoder import Encoder
from exporter.collectors.exporter import ExporterCollector, SourceCollector
from exporter.collectors.family import Family, Subject
from exporter.collectors.health import HealthCollector
from exporter.collectors.interconnect import LinkCollector, PcieCollector
from exporter.collectors.inventory import InventoryCollector
from exporter.collectors.load import LoadCollector
from exporter.collectors.owners import OwnerCollector
from exporter.collectors.readiness import ModelCollector, ReadinessCollector
from exporter.collectors.reliability import ReliabilityCollector
from exporter.collectors.thermal import ThermalCollector

COLLECTORS: tuple[type[Subject], ...] = (
    InventoryCollector,
    LoadCollector,
    ThermalCollector,
    ReliabilityCollector,
    LinkCollector,
    PcieCollector,
    CacheCollector,
    CufftCollector,
    ReadinessCollector,
    ModelCollector,
    OwnerCollector,
    DcgmCollector,
    HealthCollector,
    SourceCollector,
    ExporterCollector,
)
COLLECTOR_UP = Family("collector_up", "1 if the collector rendered its families.", ("collector",), lambda _: ())
ALL_FAMILIES = (*(family for collector in COLLECTORS for family in collector.families), COLLECTOR_UP)
SIMULATED_BANNER = b"# SIMULATED: this page comes from gpunode-exporter --demo, and describes no real hardware.\n"


@lru_cache(maxsize=8)
def families_matching(patterns: Iterable[str]) -> frozenset[str]:
    return frozenset(
        family.name for family in ALL_FAMILIES for pattern in patterns if fnmatchcase(family.name, pattern)
    )


class Renderer:
    def __init__(self, collectors: Sequence[type[Subject]] = COLLECTORS) -> None:
        self._collectors = collectors
        self._encoder = Encoder()
        self._working: dict[str, bool] = {}

    def render(self, report: Report, disabled_patterns: tuple[str, ...] = ()) -> bytes:
        disabled = families_matching(disabled_patterns)
        sections = [self._guarded(collector(report, disabled)) for collector in self._collectors]

        class Outcomes(Subject):
            families = (COLLECTOR_UP._replace(rows=lambda _: (((name,), up) for name, up in self._working.items())),)

        banner = SIMULATED_BANNER if report.snapshot.simulated else b""
        return b"".join([banner, *sections, self._encode(Outcomes(report, disabled))])

    def _encode(self, collector: Subject) -> bytes:
        return "".join([self._encoder.encode(family, rows) for family, rows in collector.rows()]).encode()

    def _guarded(self, collector: Subject) -> bytes:
        name = type(collector).__name__.removesuffix("Collector").lower()
        was_working = self._working.get(name, True)
        try:
            text = self._encode(collector)
        except Exception as error:  # noqa: BLE001 - one collector's fault must not empty the page
            if was_working:
                structlog.get_logger().error("collector failed", collector=name, error=repr(error))
            self._working[name] = False
            return b""
        self._working[name] = True
        return text
