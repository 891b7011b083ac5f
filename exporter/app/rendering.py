"""Renders /metrics. A collector that raises loses only its own families."""

import gzip
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import TypeVar

from exporter.app.features import COLLECTORS
from exporter.base.clock import current_moment
from exporter.config import Config
from exporter.config.schema import Compat
from exporter.core.encoder import Encoder
from exporter.core.family import Family, FamilyCollector, Row
from exporter.core.report import Report
from exporter.core.snapshot import Snapshot
from exporter.data_path import feature as data_path
from exporter.gpus import feature as gpus
from exporter.health import feature as health

T = TypeVar("T")
COLLECTOR_UP = Family(
    "collector_up", "1 if this group of metrics was rendered without an error.", ("collector",), lambda _: ()
)
ALL_FAMILIES = (*(family for collector in COLLECTORS for family in collector.families), COLLECTOR_UP)
SIMULATED_BANNER = b"# SIMULATED: these metrics come from gpunode-exporter --demo, and describe no real hardware.\n"


def families_under(compat: Compat) -> list[Family]:
    """Returns ALL_FAMILIES, which are the exporter's own, and those that the `compat` keys add."""
    families = [family for collector in COLLECTORS for family in collector.families_under(compat)]
    return [*families, COLLECTOR_UP]


@lru_cache(maxsize=8)
def families_matching(patterns: Iterable[str], compat: Compat) -> frozenset[str]:
    return frozenset(
        family.name for pattern in patterns for family in families_under(compat) if fnmatchcase(family.name, pattern)
    )


class OutcomeCollector(FamilyCollector):
    """Says whether each of the other collectors worked."""

    families = (COLLECTOR_UP,)

    def __init__(self, report: Report, disabled: frozenset[str], working: Mapping[str, bool]) -> None:
        super().__init__(report, disabled)
        self._working = working

    def rows(self) -> Iterator[tuple[Family, Iterable[Row]]]:
        for family, _ in super().rows():
            yield family, [((name,), is_up) for name, is_up in self._working.items()]


class Renderer:
    """Runs every collector on a Report. One that raises costs only its own families, and is logged once."""

    def __init__(self, collectors: Sequence[type[FamilyCollector]] = COLLECTORS) -> None:
        self._collectors = collectors
        self._encoder = Encoder()
        self._working: dict[str, bool] = {}

    def render(self, report: Report) -> bytes:
        banner = SIMULATED_BANNER if report.snapshot.simulated else b""
        return b"".join([banner, *self.run_collectors(report, self._encode)])

    def run_collectors(self, report: Report, run: Callable[[FamilyCollector], T]) -> Iterator[T]:
        disabled = families_matching(report.config.web.disabled_families, report.config.compat)
        for collector in self._collectors:
            name = collector.name()
            try:
                output = run(collector(report, disabled))
            except Exception as error:  # noqa: BLE001 - one collector's fault must not empty /metrics
                if self._working.get(name, True):
                    logging.getLogger(__name__).error(
                        "collector failed", extra={"collector": name, "error": repr(error)}
                    )
                self._working[name] = False
            else:
                self._working[name] = True
                yield output
        report.drop_derived()
        yield run(OutcomeCollector(report, disabled, self._working))

    def _encode(self, collector: FamilyCollector) -> bytes:
        return "".join([self._encoder.encode(family, rows) for family, rows in collector.rows()]).encode()


def render_for_evidence(snapshot: Snapshot) -> str:
    """Returns the series of hardware and health. It leaves out the owners' and DCGM's, which name jobs and pods."""
    collectors = (*gpus.FEATURE.collectors, *data_path.FEATURE.collectors, *health.FEATURE.collectors)
    return Renderer(collectors).render(Report(snapshot, Config(), (), current_moment())).decode()


class RenderedReport:
    """A Report with its `/metrics` text, which is rendered at most once however many requests share it."""

    def __init__(self, report: Report, renderer: Renderer) -> None:
        self.report = report
        self._renderer = renderer

    @cached_property
    def metrics(self) -> bytes:
        return self._renderer.render(self.report)

    @cached_property
    def metrics_gzipped(self) -> bytes:
        # The lowest level already shrinks the text tenfold, in a fraction of the default level's time.
        return gzip.compress(self.metrics, compresslevel=1, mtime=0)
