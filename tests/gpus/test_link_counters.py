"""Links are passed over while their counters behave. A change after such a stretch must still be noticed."""

import pytest

from exporter.core.gpu import Gpu, Identity, Link
from exporter.gpus.counter_filter import LARGEST_STEP_BYTES, CounterFilter
from exporter.health.trends import Trend

WINDOW_SECONDS = 600


def gpu_with(received=0, errors=0):
    return Gpu(Identity(), links=(Link("nvlink", 3, receive_bytes_total=received, errors_total={"crc": errors}),))


@pytest.mark.parametrize(
    ("readings", "published"),
    [
        ([10, 20, 30, 10, 40], [10, 20, 30, None, 40]),
        ([10, 20, 30, 25, 26, 27], [10, 20, 30, None, 26, 27]),
        ([10, 20, 30, None, None, 25], [10, 20, 30, None, None, None]),
        ([10, 20, 20 + LARGEST_STEP_BYTES, 30], [10, 20, None, 30]),
    ],
)
def test_a_fall_or_a_leap_after_steady_traffic_is_left_out(readings, published):
    counters = CounterFilter()
    links = [counters.apply(gpu_with(received), now=0).links[0] for received in readings]
    assert [link.receive_bytes_total for link in links] == published


def test_a_new_error_does_not_make_much_earlier_traffic_look_like_a_leap():
    counters, step = CounterFilter(), LARGEST_STEP_BYTES // 2
    for number in range(4):
        counters.apply(gpu_with(number * step), now=0)
    reading = gpu_with(4 * step, errors=1)
    assert counters.apply(reading, now=0) == reading


@pytest.mark.parametrize("silence_seconds", [0, 2 * WINDOW_SECONDS])
def test_errors_that_grow_after_standing_still_are_counted(silence_seconds):
    trend = Trend()
    for now in range(4):
        trend = trend.after_reading(gpu_with(errors=5), now, WINDOW_SECONDS)
    for now, errors in enumerate([5, 12, 12, 12, 12], start=4 + silence_seconds):
        trend = trend.after_reading(gpu_with(errors=errors), now, WINDOW_SECONDS)
    assert trend.largest("link_errors") == ("3", 7)
