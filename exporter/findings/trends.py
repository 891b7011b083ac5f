"""How much a GPU's counters have grown lately."""

from collections import Counter, deque

from exporter.readings.gpu import Gpu

THERMAL_REASONS = (
    "thermal",
    "software_thermal",
    "hardware_thermal",
    "socket_thermal",
    "regulator_thermal",
    "memory_thermal",
)
BRAKE_REASONS = ("power_brake", "prochot")
# Symbol and effective errors are left out: at these speeds a healthy link has some.
LINK_SIGNALS = {
    "recovery": "link_recoveries",
    "failed_recovery": "link_recoveries",
    **dict.fromkeys(("replay", "crc", "receive", "integrity"), "link_errors"),
}
BUCKETS = 60

# A signal, the part of the GPU that it is about, and which counter of that part.
Key = tuple[str, str, str]


class Trend:
    def __init__(self) -> None:
        self._last: dict[Key, float] = {}
        self._recent: dict[Key, tuple[float, float]] = {}
        self._raw: dict[Key, float] = {}
        self._readings_alike = 0
        self._began = 0.0
        self._last_at: float | None = None
        self._buckets: deque[tuple[float, Counter[tuple[str, str]]]] = deque()

    def follow(self, gpu: Gpu, now: float, window_seconds: float) -> None:
        growth: dict[tuple[str, str], float] = {}
        is_continuous = self._last_at is not None and now - self._last_at <= window_seconds
        if not is_continuous:
            self._recent.clear()
            self._began = now
        counters, raw = {}, _counters(gpu)
        self._readings_alike = self._readings_alike + 1 if is_continuous and raw == self._raw else 1
        self._raw = raw
        # Once three readings have been alike, another can change nothing.
        for key, value in raw.items() if self._readings_alike <= 3 else ():
            # The middle one of three readings, so that a single spike or dip is no growth.
            older, old = self._recent.get(key, (value, value))
            self._recent[key] = old, value
            counters[key] = value if older == old == value else sorted((older, old, value))[1]
        # After a long gap there is no saying when the growth happened.
        if is_continuous and self._last_at is not None:
            for key, value in counters.items():
                if value > self._last.get(key, value):
                    growth[key[:2]] = growth.get(key[:2], 0) + value - self._last[key]
            for reason, active in gpu.throttle_active.items():
                if active and reason not in gpu.throttle_seconds_total and reason in THERMAL_REASONS + BRAKE_REASONS:
                    # Older drivers say only whether it holds now.
                    growth[_slowdown(reason), reason] = min(now - self._last_at, 30)
        else:
            self._last.clear()
        self._last |= counters
        self._last_at = now
        if growth:
            if not self._buckets or now - self._buckets[-1][0] > window_seconds / BUCKETS:
                self._buckets.append((now, Counter()))
            self._buckets[-1][1].update(growth)
        while self._buckets and now - self._buckets[0][0] > window_seconds:
            self._buckets.popleft()

    @property
    def seconds_followed(self) -> float:
        return (self._last_at or 0) - self._began

    def largest(self, signal: str) -> tuple[str, float]:
        """The part for which the signal has grown most within the window, and by how much."""
        if not self._buckets:
            return "", 0
        totals: Counter[str] = Counter()
        for _, growth in self._buckets:
            totals.update({part: amount for (name, part), amount in growth.items() if name == signal})
        return next(iter(totals.most_common(1)), ("", 0))

    def forget(self) -> None:
        self._buckets.clear()


def _slowdown(reason: str) -> str:
    return "thermal" if reason in THERMAL_REASONS else "brake"


def _counters(gpu: Gpu) -> dict[Key, float]:
    counters: dict[Key, float] = {
        (LINK_SIGNALS[error], str(link.port), error): count
        for link in gpu.links
        for error, count in link.errors_total.items()
        if error in LINK_SIGNALS
    }
    for (block, severity), count in gpu.ecc_errors_total.items():
        if severity == "corrected":
            counters["xgmi_corrected" if block == "xgmi_wafl" else "ecc_corrected", block, ""] = count
    if "replay" in gpu.pcie_errors_total:
        counters["pcie_replays", "", ""] = gpu.pcie_errors_total["replay"]
    for reason, seconds in gpu.throttle_seconds_total.items():
        if reason in THERMAL_REASONS or reason in BRAKE_REASONS:
            counters[_slowdown(reason), reason, ""] = seconds
    return counters
