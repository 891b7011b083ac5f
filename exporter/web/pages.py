"""One reading's pages, each rendered at most once however many requests share it."""

import gzip
from collections.abc import Awaitable, Callable
from functools import cached_property

from exporter.checks.report import Report
from exporter.collectors.page import Renderer


class Page:
    def __init__(self, report: Report, renderer: Renderer, disabled_families: tuple[str, ...]) -> None:
        self.report = report
        self._renderer = renderer
        self._disabled_families = disabled_families

    @cached_property
    def metrics(self) -> bytes:
        return self._renderer.render(self.report, self._disabled_families)

    @cached_property
    def metrics_gzipped(self) -> bytes:
        # The lowest level already shrinks the page tenfold, at a fraction of the default's time.
        return gzip.compress(self.metrics, compresslevel=1, mtime=0)


# Takes the seconds that the caller is prepared to wait, and whether an unfinished reading is better than the last one.
PageSource = Callable[[float, bool], Awaitable[Page]]
