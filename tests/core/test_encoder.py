import math
from collections import Counter
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest

from exporter.config import Config
from exporter.core.encoder import Encoder
from exporter.core.family import Family, FamilyCollector, per_each, per_node

labels = st.sampled_from(["", "a", '"\\\n', "%s 100%"]) | st.text(max_size=5)
values = st.none() | st.booleans() | st.integers(0, 2**62) | st.floats(allow_nan=False).map(lambda value: value + 0.0)
pages = st.lists(st.dictionaries(st.tuples(labels, labels), values, max_size=5), min_size=1, max_size=4)


def lines_of(text):
    """Returns each comment as it is, and each series with its value as a number."""
    lines = []
    for line in text.split("\n")[:-1]:
        series, _, value = line.rpartition(" ")
        lines.append(line if line.startswith("#") else (series, float(value)))
    return lines


@given(st.sampled_from(["thing", "things_total"]), st.sampled_from(["", "gauge"]), st.text(max_size=10), pages)
def test_page_after_page_it_has_prometheus_clients_lines_and_values(name, given_type, help_text, pages):
    class Things(FamilyCollector):
        families = (
            Family(name, help_text, ("zone", "area"), lambda report: report.rows.items(), given_type=given_type),
        )

    encoder = Encoder()
    for rows in pages:
        report = SimpleNamespace(config=Config(), rows=rows)
        ours = encoder.encode(Things.families[0], rows.items())
        assert lines_of(ours) == lines_of(generate_latest(Things(report)).decode())


def test_values_that_are_not_finite_are_spelt_as_prometheus_spells_them():
    rows = [(("a",), math.inf), (("b",), -math.inf), (("c",), math.nan), (("d",), True)]
    text = Encoder().encode(Family("thing", "", ("zone",), lambda _: rows), rows)
    assert [line.split()[1] for line in text.splitlines()[2:]] == ["+Inf", "-Inf", "NaN", "1.0"]


def test_a_mapping_that_is_changed_in_place_gives_its_new_values():
    counts, encoder = {}, Encoder()
    family = per_node("things_total", "", lambda _: counts, by=("kind",))
    report = SimpleNamespace(derive=lambda compute: compute(report))
    assert encoder.encode(family, family.rows(report)) == ""
    for count in (1, 1, 2):
        counts["a"] = count
        assert lines_of(encoder.encode(family, family.rows(report)))[2:] == [('gpunode_things_total{kind="a"}', count)]


def test_a_series_at_zero_comes_and_goes_although_counters_compare_equal_without_it():
    counts, encoder = Counter(a=1), Encoder()
    family = per_node("things_total", "", lambda _: counts, by=("kind",))
    report = SimpleNamespace(derive=lambda compute: compute(report))
    encoder.encode(family, family.rows(report))
    counts["b"] = 0
    assert 'kind="b"' in encoder.encode(family, family.rows(report))
    del counts["b"]
    assert 'kind="b"' not in encoder.encode(family, family.rows(report))


def test_a_change_of_only_the_labels_or_only_the_values_is_written():
    encoder = Encoder()
    family = per_each(lambda report: report.things, "zone")("thing", "", lambda value: value)
    report = SimpleNamespace(derive=lambda compute: compute(report))
    for values in ({"a": 1}, {"b": 1}, {"b": 2}, {}, {"b": 2}):
        report.things = [((zone,), value) for zone, value in values.items()]
        expected = [(f'gpunode_thing{{zone="{zone}"}}', value) for zone, value in values.items()]
        assert lines_of(encoder.encode(family, family.rows(report)))[2:] == expected
