"""Keeps false jumps out of counters. It runs in the server, so it survives a worker and a change of backend."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, TypeVar

from msgspec.structs import replace

from exporter.base.records import Failure
from exporter.core.gpu import Die, Gpu, Link

R = TypeVar("R", Gpu, Link, Die)
COUNTER_FIELDS = {
    kind: [name for name in kind.__struct_fields__ if name.endswith("_total")] for kind in (Gpu, Link, Die)
}
# AMD's firmware counts ticks in 32 bits, which at one a millisecond wrap after 50 days.
WRAPPING_FIELDS = ("firmware_ticks_total", "throttle_ticks_total")
WRAP = 1 << 32
# A larger rise between two readings is suspect. It equals hours of ticks or joules, or minutes of a saturated link.
LARGEST_STEP = 1 << 24
LARGEST_STEP_BYTES = 1 << 44
# A failing driver tends to report zero, so a fall to zero needs more readings to confirm it.
READINGS_TO_BELIEVE_ZERO = 4


class ThrottleTimes:
    """Adds up the seconds for which a card or a die was throttled, by reason, from the firmware's ticks.

    A tick has no stated length, so only shares of ticks are used.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._before: tuple[float, int, dict[str, int]] | None = None

    def update(self, now: float, all_ticks: int, throttled_ticks: dict[str, int]) -> dict[str, float]:
        """Adds the time since the previous reading, and returns each reason's share of that time."""
        before, self._before = self._before, (now, all_ticks, throttled_ticks)
        if before is None:
            return {}
        then, all_ticks_then, throttled_then = before
        elapsed_ticks = all_ticks - all_ticks_then
        shares = {}
        for reason, ticks in throttled_ticks.items():
            if elapsed_ticks > 0 and reason in throttled_then and ticks >= throttled_then[reason]:
                shares[reason] = min((ticks - throttled_then[reason]) / elapsed_ticks, 1)
                self.seconds[reason] = round(self.seconds.get(reason, 0) + shares[reason] * (now - then), 6)
        return shares


class CounterFilter:
    """Filters one GPU's counters. A value that falls or jumps is left out until later readings confirm it.

    It also unwraps AMD's 32-bit tick counters, and computes throttle times from them.
    """

    def __init__(self) -> None:
        self._last: dict[Hashable, float] = {}
        self._passed: dict[Hashable, object] = {}  # each field's last value, if it was not changed
        self._sound_links: dict[int, Link] = {}  # by port: the last reading, if it was not changed
        self._wrapped: dict[Hashable, int] = {}
        self._doubted: dict[Hashable, tuple[float, int]] = {}  # the value, and how many readings in a row agree
        self._was_unreachable = self._withheld = False
        self._card_times = ThrottleTimes()
        self._die_times: defaultdict[int, ThrottleTimes] = defaultdict(ThrottleTimes)

    def record_failure(self, failure: Failure) -> None:
        """Lets counters fall in the next reading, unless the failure was only a timeout."""
        # A reset or a driver reload makes a GPU briefly unreachable. A slow answer is no sign of either.
        self._was_unreachable |= failure.reason != "timeout"

    def apply(self, gpu: Gpu, now: float) -> Gpu:
        """Returns the reading without its unconfirmed counters, and with AMD's throttle times added."""
        self._withheld = False
        gpu = self._filtered(gpu, ())
        gpu = replace(gpu, links=tuple(map(self._filtered_link, gpu.links)))
        if gpu.dies:
            gpu = replace(gpu, dies=tuple(self._filtered(die, (die.index,)) for die in gpu.dies))
        self._was_unreachable = False
        if self._withheld:
            doubt = Failure("garbage", "a counter fell or jumped, and is left out until later readings confirm it")
            gpu = replace(gpu, gaps=gpu.gaps | {"counters": doubt})
        return self._with_throttle_times(gpu, now)

    def _filtered_link(self, link: Link) -> Link:
        """Returns the link without its unconfirmed counters. Links have most counters, so this has a fast path."""
        before = self._sound_links.pop(link.port, None)
        if before and _has_only_carried_traffic(before, link):
            filtered = link
        else:
            if before:
                self._record_traffic(before)
            filtered = self._filtered(link, (link.port,))
        if filtered is link:
            self._sound_links[link.port] = link
        return filtered

    def _record_traffic(self, link: Link) -> None:
        """Records the link's traffic as the values that `_filtered` compares the next reading with."""
        for name in ("receive_bytes_total", "transmit_bytes_total"):
            if (value := getattr(link, name)) is not None:
                self._last[name, (link.port,), None] = self._passed[name, (link.port,)] = value

    def _filtered(self, record: R, prefix: tuple[int, ...]) -> R:
        changes: dict[str, Any] = {}
        for name in COUNTER_FIELDS[type(record)]:
            value = getattr(record, name)
            # Most counters count errors, and rarely change.
            if value is None or value == self._passed.get((name, prefix)):
                continue
            if isinstance(value, dict):
                counts = ((key, self._counter((name, prefix, key), count)) for key, count in value.items())
                checked: object = {key: count for key, count in counts if count is not None}
            else:
                checked = self._counter((name, prefix, None), value)
            self._passed[name, prefix] = value if checked == value else None
            if checked != value:
                changes[name] = checked
        return replace(record, **changes) if changes else record

    def _counter(self, key: tuple[str, object, object], raw: float) -> float | None:
        """Returns the value to publish, or None while a fall or a jump is unconfirmed.

        Prometheus treats any fall as a counter reset, and then counts all of the next value as an increase.
        """
        last = self._last.get(key, raw)
        largest_step = LARGEST_STEP_BYTES if "bytes" in key[0] else LARGEST_STEP
        if key[0] in WRAPPING_FIELDS and raw < last and 0 < raw + WRAP - last < largest_step:
            self._wrapped[key] = self._wrapped.get(key, 0) + WRAP
        elif not 0 <= raw - last < largest_step:
            if not (self._was_unreachable and raw < last) and not self._is_confirmed(key, raw, last):
                self._withheld = True
                return None
            if raw < last:
                self._wrapped.pop(key, None)
        if self._doubted:
            self._doubted.pop(key, None)
        self._last[key] = raw
        return raw + self._wrapped.get(key, 0)

    def _is_confirmed(self, key: Hashable, raw: float, last: float) -> bool:
        """Counts this reading, and returns True once enough readings in a row agree with the suspect value."""
        doubted, readings = self._doubted.get(key, (raw, 0))
        continues = raw >= doubted and (raw < last) == (doubted < last)
        readings = readings + 1 if continues else 1
        self._doubted[key] = raw, readings
        return readings >= (READINGS_TO_BELIEVE_ZERO if raw == 0 else 2)

    def _with_throttle_times(self, gpu: Gpu, now: float) -> Gpu:
        """Returns the reading with the throttle times of an AMD card and of its dies."""
        if gpu.firmware_ticks_total is None:
            return gpu
        shares = self._card_times.update(now, gpu.firmware_ticks_total, gpu.throttle_ticks_total)
        dies = []
        for die in gpu.dies:
            times = self._die_times[die.index]
            die_shares = times.update(now, gpu.firmware_ticks_total, die.throttle_ticks_total)
            dies.append(replace(die, throttle_ratio=die_shares, throttle_seconds_total=dict(times.seconds)))
        return replace(
            gpu,
            throttle_active={reason: share > 0 for reason, share in shares.items()},
            throttle_ratio=shares,
            throttle_seconds_total=dict(self._card_times.seconds),
            dies=tuple(dies),
        )


def _has_only_carried_traffic(before: Link, link: Link) -> bool:
    """Returns True if the link's error counts are unchanged, and its traffic has neither fallen nor jumped."""
    return (
        link.errors_total == before.errors_total
        and _is_ordinary_step(before.receive_bytes_total, link.receive_bytes_total)
        and _is_ordinary_step(before.transmit_bytes_total, link.transmit_bytes_total)
    )


def _is_ordinary_step(bytes_before: int | None, bytes_now: int | None) -> bool:
    if bytes_before is None or bytes_now is None:
        return bytes_before is bytes_now
    return 0 <= bytes_now - bytes_before < LARGEST_STEP_BYTES
