"""How a metric family is declared."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from exporter.checks.report import Report
from exporter.readings.gpu import Gpu, Link, Partition

PREFIX = "gpunode_"
Value = float | None
Row = tuple[tuple[str, ...], Value]
# A single value, or values by a label, or by a tuple of labels.
Values = Value | Mapping[Any, Value]


class Family(NamedTuple):
    """A row whose value is None gives no series. A name that ends in `_total` makes a counter."""

    short_name: str
    help: str
    labels: tuple[str, ...]
    rows: Callable[[Report], Iterable[Row]]
    prefix: str = PREFIX
    given_type: str = ""

    @property
    def name(self) -> str:
        return self.prefix + self.short_name

    @property
    def type(self) -> str:
        return self.given_type or ("counter" if self.short_name.endswith("_total") else "gauge")


class Subject(Collector):
    """The families of one subject. A subclass's docstring introduces them in the docs."""

    title: ClassVar[str]
    families: ClassVar[Sequence[Family]]

    def __init__(self, report: Report, disabled: frozenset[str] = frozenset()) -> None:
        self._report = report
        self._disabled = disabled

    def rows(self) -> Iterator[tuple[Family, Iterable[Row]]]:
        return ((family, family.rows(self._report)) for family in self.families if family.name not in self._disabled)

    def collect(self) -> Iterator[Metric]:
        """For a prometheus_client registry. The page takes `rows` to the Encoder, which is held equal to this."""
        return (metric for family, rows in self.rows() if (metric := to_metric(family, rows)).samples)


def to_metric(family: Family, rows: Iterable[Row]) -> Metric:
    metric = Metric(family.name.removesuffix("_total"), family.help, family.type)
    metric.samples = [
        Sample(family.name, dict(zip(family.labels, labels, strict=True)), value)
        for labels, value in rows
        if value is not None
    ]
    return metric


def per_node(name: str, help: str, read: Callable[[Report], Values], by: tuple[str, ...] = ()) -> Family:
    return Family(name, help, by, lambda report: rows_of((), read(report)))


def per_gpu(name: str, help: str, read: Callable[[Gpu], Values], by: tuple[str, ...] = ()) -> Family:
    def rows(report: Report) -> Iterator[Row]:
        for address, gpu in _readings(report):
            yield from rows_of((address,), read(gpu))

    return Family(name, help, ("gpu", *by), rows)


def per_link(name: str, help: str, read: Callable[[Link], Values], by: tuple[str, ...] = ()) -> Family:
    def rows(report: Report) -> Iterator[Row]:
        for address, gpu in _readings(report):
            for link in gpu.links:
                yield from rows_of((address, link.protocol, str(link.port)), read(link))

    return Family(name, help, ("gpu", "protocol", "port", *by), rows)


def per_partition(name: str, help: str, read: Callable[[Partition], Values], by: tuple[str, ...] = ()) -> Family:
    def rows(report: Report) -> Iterator[Row]:
        for address, gpu in _readings(report):
            for partition in gpu.partitions:
                yield from rows_of((address, str(partition.id)), read(partition))

    return Family(name, help, ("gpu", "partition", *by), rows)


def one_of(states: Iterable[str], current: str | None) -> dict[str, bool]:
    return {} if current is None else {state: state == current for state in states}


def _readings(report: Report) -> Iterator[tuple[str, Gpu]]:
    return ((gpu.address, gpu.reading) for gpu in report.snapshot.gpus if gpu.reading)


def rows_of(labels: tuple[str, ...], values: Values) -> Iterable[Row]:
    if isinstance(values, dict):
        return ((labels + (key if isinstance(key, tuple) else (key,)), value) for key, value in values.items())
    return ((labels, values),)  # type: ignore[return-value]
