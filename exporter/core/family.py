"""How a metric family is declared."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar

from exporter.config.schema import Compat
from exporter.core.gpu import Gpu, Link, Partition
from exporter.core.report import Report

if TYPE_CHECKING:
    from prometheus_client.metrics_core import Metric

PREFIX = "gpunode_"
Value = float | None
T = TypeVar("T")
Thing_co = TypeVar("Thing_co", covariant=True)
Labels = tuple[str, ...]
Row = tuple[Labels, Value]
# A single value, or values by a label, or by a tuple of labels.
Values = Value | Mapping[Any, Value]


class Family(NamedTuple):
    """Declares a metric family: its name, help and labels, and the function that gives its rows.

    A row whose value is None gives no series. A name that ends in `_total` makes a counter.
    """

    short_name: str
    help: str
    labels: Labels
    rows: Callable[[Report], Iterable[Row]]
    prefix: str = PREFIX
    given_type: str = ""

    @property
    def name(self) -> str:
        return self.prefix + self.short_name

    @property
    def type(self) -> str:
        return self.given_type or ("counter" if self.short_name.endswith("_total") else "gauge")


class Columns:
    """A family's rows as two lists: the labels of each item, and its value or its values `by` further labels.

    Two scrapes are quick to compare in this form, so the rows are built only for a family that has changed.
    """

    def __init__(self, labels: Sequence[Labels], values: list[Any], by: Labels) -> None:
        self.labels = labels
        self.values = values
        self.by = by

    def __iter__(self) -> Iterator[Row]:
        return self._grouped_rows() if self.by else zip(self.labels, self.values, strict=True)

    def _grouped_rows(self) -> Iterator[Row]:
        has_one_label = len(self.by) == 1
        for own, values in zip(self.labels, self.values, strict=True):
            for key, value in (values or {}).items():
                yield (*own, key) if has_one_label else own + key, value


class Declare(Protocol[Thing_co]):
    """Declares a family with series for each thing of one kind, as `per_gpu` and `per_link` do."""

    def __call__(self, name: str, help: str, read: Callable[[Thing_co], Values], by: Labels = ()) -> Family: ...


class FamilyCollector:
    """Collects a group of related families from a Report. A subclass's docstring introduces them in the docs."""

    title: ClassVar[str]
    families: ClassVar[Sequence[Family]]

    def __init__(self, report: Report, disabled: frozenset[str] = frozenset()) -> None:
        self._report = report
        self._disabled = disabled

    @classmethod
    def families_under(cls, compat: Compat) -> Sequence[Family]:
        """Returns the families to serve. Only those with another exporter's names depend on the `compat` keys."""
        return cls.families

    def rows(self) -> Iterator[tuple[Family, Iterable[Row]]]:
        for family in self.families_under(self._report.config.compat):
            if not self._disabled or family.name not in self._disabled:
                yield family, family.rows(self._report)

    @classmethod
    def name(cls) -> str:
        return cls.__name__.removesuffix("Collector").lower()

    def collect(self) -> Iterator["Metric"]:
        """Yields metrics for a prometheus_client registry. `/metrics` uses the Encoder, which gives the same values."""
        return (metric for family, rows in self.rows() if (metric := to_metric(family, rows)).samples)


def to_metric(family: Family, rows: Iterable[Row]) -> "Metric":
    # The daemon and the commands never call this, so they are spared the slow import of prometheus_client.
    from prometheus_client.metrics_core import Metric
    from prometheus_client.samples import Sample

    # prometheus_client adds `_total` to a counter's name, which some of DCGM's lack.
    kind = "unknown" if family.type == "counter" and not family.name.endswith("_total") else family.type
    name = family.name.removesuffix("_total") if kind == "counter" else family.name
    metric = Metric(name, family.help, kind)
    metric.samples = [
        Sample(family.name, dict(zip(family.labels, labels, strict=True)), float(value))
        for labels, value in rows
        if value is not None
    ]
    return metric


def per_each(things: Callable[[Report], list[tuple[Labels, T]]], *labels: str) -> Declare[T]:
    """Returns a function, such as `per_gpu`, that declares metric families with a series for each item.

    `things` returns the items of a Report, each with its values for `labels`.
    """

    def labels_and_things(report: Report) -> tuple[list[Labels], list[T]]:
        found = report.derive(things)
        return [own for own, _ in found], [thing for _, thing in found]

    def declare(name: str, help: str, read: Callable[[T], Values], by: Labels = ()) -> Family:
        def rows(report: Report) -> Iterable[Row]:
            own_labels, found = report.derive(labels_and_things)
            return Columns(own_labels, [read(thing) for thing in found], by) if found else ()

        return Family(name, help, labels + by, rows)

    return declare


def _gpus(report: Report) -> list[tuple[Labels, Gpu]]:
    return [((gpu.address,), gpu.reading) for gpu in report.snapshot.gpus if gpu.reading]


def _links(report: Report) -> list[tuple[Labels, Link]]:
    return [((address, link.protocol, str(link.port)), link) for (address,), gpu in _gpus(report) for link in gpu.links]


def _partitions(report: Report) -> list[tuple[Labels, Partition]]:
    return [
        ((address, str(partition.id)), partition) for (address,), gpu in _gpus(report) for partition in gpu.partitions
    ]


per_node = per_each(lambda report: [((), report)])
per_gpu = per_each(_gpus, "gpu")
per_link = per_each(_links, "gpu", "protocol", "port")
per_partition = per_each(_partitions, "gpu", "partition")


def one_of(states: Iterable[str], current: str | None) -> dict[str, bool]:
    """Returns True for the current state and False for each other one, or nothing if the state is unknown."""
    return {} if current is None else {state: state == current for state in states}
