"""Measures how much the counters of a GPU, or of the data path, have grown within `health.window`."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from exporter.core.gpu import Gpu, Link

# NVIDIA's software slowdown only keeps a GPU at its maximum operating temperature. Older drivers call it "thermal".
SLOWDOWN_SIGNALS = {
    **dict.fromkeys(("thermal", "software_thermal"), "mild_thermal"),
    **dict.fromkeys(("hardware_thermal", "socket_thermal", "regulator_thermal", "memory_thermal"), "thermal"),
    **dict.fromkeys(("power_brake", "prochot"), "brake"),
}
# Symbol and effective errors are left out: at these speeds a healthy link has some.
LINK_SIGNALS = {
    **dict.fromkeys(("recovery", "failed_recovery"), "link_recoveries"),
    **dict.fromkeys(("replay", "crc", "receive", "integrity"), "link_errors"),
}
BUCKETS = 60
# Older drivers report only whether a slowdown is active now. One such reading counts for at most this long.
LONGEST_SAMPLE_SECONDS = 30
Part = tuple[str, str]  # a signal, such as "link_errors", and the block, link or port that it is about
Key = tuple[str, str, str]  # a signal, a part, and the name of one of that part's counters


class SmoothedCounter(NamedTuple):
    """A counter smoothed to the median of its last three readings, so that a single spike or dip is not growth."""

    older: float
    old: float
    value: float
    highest: float

    def after(self, reading: float) -> tuple["SmoothedCounter", float]:
        """Returns the counter after one more reading, and its growth. Recovering from a dip is not growth."""
        value = sorted((self.older, self.old, reading))[1]
        if self.older < self.old < reading:
            # A counter that keeps rising counts at once, but by no more than its previous step.
            value = min(reading, 2 * self.old - self.older)
        growth = value - self.highest if value >= self.highest else max(value - self.value, 0)
        return SmoothedCounter(self.old, reading, value, max(value, self.highest)), growth


class Trend(NamedTuple):
    """The growth of error counters and slowdown times, over a sliding window."""

    counters: dict[Key, SmoothedCounter] = {}  # noqa: RUF012
    buckets: tuple[tuple[float, dict[Part, float]], ...] = ()  # when each began, on the boot clock, and its growth
    last_at: float | None = None
    link_errors: tuple[dict[int, dict[str, int]], ...] = ()  # by port, in each of the last two readings

    def is_due(self, now: float, spacing_seconds: float) -> bool:
        """Returns True if enough time has passed to count another reading.

        If every scrape counted, two scrapes close together could confirm a spike.
        """
        return self.last_at is None or now - self.last_at >= spacing_seconds

    def after_reading(self, gpu: Gpu, now: float, window_seconds: float) -> "Trend":
        """Returns the trend with one more reading of a GPU's counters and slowdowns."""
        slowdowns = [
            (SLOWDOWN_SIGNALS[reason], reason)
            for reason, active in gpu.throttle_active.items()
            if active and reason in SLOWDOWN_SIGNALS and reason not in gpu.throttle_seconds_total
        ]
        counters = _counters(gpu)
        link_errors = {link.port: link.errors_total for link in gpu.links}
        # Links have most of the counters. A third equal reading would change none of them.
        if self.link_errors != (link_errors, link_errors) or self._gap(now, window_seconds) is None:
            counters = _link_counters(gpu.links) | counters
        trend = self.counted(counters.items(), now, window_seconds, slowdowns)
        return trend._replace(link_errors=(*self.link_errors[-1:], link_errors))

    def _gap(self, now: float, window_seconds: float) -> float | None:
        """Returns the seconds since the last reading, or None if there was none within the window."""
        return None if self.last_at is None or now - self.last_at > window_seconds else now - self.last_at

    def counted(
        self, readings: Iterable[tuple[Key, float]], now: float, window_seconds: float, conditions: Iterable[Part] = ()
    ) -> "Trend":
        """Returns the trend with one more reading of these counters.

        After a gap longer than the window, the counters start again, because it is not known when they grew. Each of
        `conditions` is active now, and grows by the seconds since the last reading.
        """
        gap = self._gap(now, window_seconds)
        counters = {} if gap is None else dict(self.counters)
        growth: dict[Part, float] = {}
        for key, reading in readings:
            if (counter := counters.get(key)) is None:
                counters[key] = SmoothedCounter(reading, reading, reading, reading)
            elif not counter.older == counter.old == counter.value == reading:
                counters[key], amount = counter.after(reading)
                growth[key[:2]] = growth.get(key[:2], 0) + amount
        if gap:
            growth |= dict.fromkeys(conditions, min(gap, LONGEST_SAMPLE_SECONDS))
        buckets = [bucket for bucket in self.buckets if now - bucket[0] <= window_seconds]
        if growth and buckets and now - buckets[-1][0] <= window_seconds / BUCKETS:
            began, before = buckets[-1]
            buckets[-1] = began, before | {part: before.get(part, 0) + amount for part, amount in growth.items()}
        elif growth:
            buckets.append((now, growth))
        return Trend(counters, tuple(buckets), now)

    def largest(self, signal: str) -> tuple[str, float]:
        """Returns the part for which the signal has grown most within the window, and by how much."""
        totals = self.growth(signal) if self.buckets else None
        return max(totals.items(), key=lambda item: item[1]) if totals else ("", 0)

    def growth(self, signal: str) -> dict[str, float]:
        """Returns how much each part's counter has grown within the window."""
        totals: dict[str, float] = {}
        for _, growth in self.buckets:
            for (name, part), amount in growth.items():
                if name == signal:
                    totals[part] = totals.get(part, 0) + amount
        return totals

    def keeping(self, keys: Container[Key]) -> "Trend":
        """Returns the trend with only these counters. Any other starts again when it is next read."""
        return self._replace(counters={key: counter for key, counter in self.counters.items() if key in keys})

    def without(self, signals: tuple[str, ...]) -> "Trend":
        """Returns the trend without the recorded growth of these signals."""
        buckets = (
            (began, {part: amount for part, amount in growth.items() if part[0] not in signals})
            for began, growth in self.buckets
        )
        return self._replace(buckets=tuple(buckets))


def _link_counters(links: Iterable[Link]) -> dict[Key, float]:
    counters: dict[Key, float] = {}
    for link in links:
        for error, count in link.errors_total.items():
            if error in LINK_SIGNALS:
                counters[LINK_SIGNALS[error], str(link.port), error] = count
    return counters


def _counters(gpu: Gpu) -> dict[Key, float]:
    """Returns the GPU's counters, apart from those of its links."""
    counters: dict[Key, float] = {}
    for (block, severity), count in gpu.ecc_errors_total.items():
        if severity == "corrected":
            counters["xgmi_corrected" if block == "xgmi_wafl" else "ecc_corrected", block, ""] = count
        elif severity == "deferred":
            counters["ecc_deferred", block, ""] = count
    for error, count in gpu.c2c_errors_total.items():
        counters["c2c_errors", error, ""] = count
    if "replay" in gpu.pcie_errors_total:
        counters["pcie_replays", "", ""] = gpu.pcie_errors_total["replay"]
    for reason, seconds in gpu.throttle_seconds_total.items():
        if reason in SLOWDOWN_SIGNALS:
            counters[SLOWDOWN_SIGNALS[reason], reason, ""] = seconds
    return counters
