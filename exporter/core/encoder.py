"""Writes the text format, with the same series and values as prometheus_client, and several times faster.

From one scrape to the next, most families do not change at all, and the rest change only in their values. So each
family's text is kept, with a template for its series. Series that come and go leave nothing behind.
"""

import math
from collections.abc import Iterable

from exporter.core.family import Columns, Family, Labels, Row

NOT_FINITE = {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}


class Encoder:
    """Writes metric families as text, and reuses the text that has not changed since the last scrape."""

    def __init__(self) -> None:
        self._writers: dict[str, FamilyWriter] = {}

    def encode(self, family: Family, rows: Iterable[Row]) -> str:
        writer = self._writers.get(family.name)
        # A reload can give a name to another family, with other labels.
        if writer is None or writer.family is not family:
            writer = self._writers[family.name] = FamilyWriter(family)
        return writer.write(rows)


class FamilyWriter:
    """Writes one metric family's text, and keeps it for the next scrape."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self._columns: object = None
        self._rows: list[Row] = []
        self._text = ""
        self._series: list[Labels] = []
        self._lines: dict[Labels, str] = {}  # each series' line of the template
        self._template = ""

    def write(self, rows: Iterable[Row]) -> str:
        if not isinstance(rows, Columns):
            self._update(list(rows))
            self._columns = None
        elif (rows.labels, rows.values) != self._columns:
            self._update(list(rows))
            values = rows.values
            if rows.by:
                # A collector may give a mapping that is later changed in place, or a Counter, whose == ignores zeros.
                values = [None if mapping is None else dict(mapping) for mapping in values]
            self._columns = rows.labels, values
        return self._text

    def _update(self, rows: list[Row]) -> None:
        if rows != self._rows:
            self._text = self._fill_template(rows)
            self._rows = rows

    def _fill_template(self, rows: list[Row]) -> str:
        # The dict also removes any repeated series, which would make Prometheus reject samples.
        values = {labels: value + 0.0 for labels, value in rows if value is not None}
        series = list(values)
        if series != self._series:
            self._make_template(series)
        if math.isfinite(sum(values.values())):
            return self._template % tuple(values.values())
        return self._template % tuple(NOT_FINITE.get(str(value), value) for value in values.values())

    def _make_template(self, series: list[Labels]) -> None:
        """Makes the family's text with `%s` in place of each value."""
        self._lines = {labels: self._lines.get(labels) or _line(self.family, labels) for labels in series}
        self._template = _header(self.family) + "".join(self._lines.values()) if series else ""
        self._series = series


def _header(family: Family) -> str:
    return f"# HELP {family.name} {_escaped(family.help)}\n# TYPE {family.name} {family.type}\n"


def _line(family: Family, labels: Labels) -> str:
    values = (_escaped(value).replace('"', r"\"") for value in labels)
    pairs = ",".join(f'{name}="{value}"' for name, value in sorted(zip(family.labels, values, strict=True)))
    return f"{family.name}{{{pairs}}} %s\n" if pairs else f"{family.name} %s\n"


def _escaped(text: str) -> str:
    """Escapes text for Prometheus's text format, and doubles each % because the result is used as a format string."""
    return text.replace("\\", r"\\").replace("\n", r"\n").replace("%", "%%")
