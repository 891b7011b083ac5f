"""A Snapshot with the results of its checks. One Report feeds /metrics, /health, the status page and the log."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.check import Check
from exporter.core.snapshot import Snapshot

T = TypeVar("T")


class Report:
    """A Snapshot with its config and the results of its checks. Collectors read nothing else."""

    def __init__(self, snapshot: Snapshot, config: Config, checks: Iterable[Check], made_at: Moment) -> None:
        self.snapshot = snapshot
        self.config = config
        self.made_at = made_at
        self.results = [result for check in checks for result in check.run(snapshot, config)]
        self._derived: dict[object, Any] = {}

    def derive(self, compute: Callable[["Report"], T]) -> T:
        """Returns `compute(self)`, which is computed only once however many metric families need it."""
        if compute not in self._derived:
            self._derived[compute] = compute(self)
        derived: T = self._derived[compute]
        return derived

    def drop_derived(self) -> None:
        """Discards the derived values. One may refer to the Report, and that cycle would last until a full GC."""
        self._derived.clear()
