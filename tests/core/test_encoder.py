from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest

from exporter.config import Config
from exporter.core.encoder import Encoder
from exporter.core.family import Family, FamilyCollector

labels = st.sampled_from(["", "a", '"\\\n']) | st.text(max_size=5)
values = st.none() | st.booleans() | st.integers(0, 2**62) | st.floats(allow_nan=False).map(lambda value: value + 0.0)
pages = st.lists(st.dictionaries(st.tuples(labels, labels), values, max_size=5), min_size=1, max_size=4)


@given(st.sampled_from(["thing", "things_total"]), st.sampled_from(["", "gauge"]), st.text(max_size=10), pages)
def test_page_after_page_it_equals_prometheus_clients_output(name, given_type, help_text, pages):
    class Things(FamilyCollector):
        families = (
            Family(name, help_text, ("zone", "area"), lambda report: report.rows.items(), given_type=given_type),
        )

    encoder = Encoder()
    for rows in pages:
        report = SimpleNamespace(config=Config(), rows=rows)
        assert encoder.encode(Things.families[0], rows.items()).encode() == generate_latest(Things(report))
