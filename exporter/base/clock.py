"""The time, as a value that can be passed in."""

import time
from datetime import datetime, timezone
from typing import NamedTuple

LAST_SECONDS_OF_9999 = 253_402_300_799


class Moment(NamedTuple):
    """One instant on the wall clock and the boot clock. Durations use the boot clock, which NTP never steps."""

    wall_seconds: float
    boot_seconds: float  # CLOCK_MONOTONIC, which all processes and the kernel log share

    def wall_seconds_at(self, boot_seconds: float) -> float:
        return round(self.wall_seconds - (self.boot_seconds - boot_seconds), 3)

    def boot_seconds_at(self, wall_seconds: float) -> float:
        return self.boot_seconds - (self.wall_seconds - wall_seconds)

    def at(self, boot_seconds: float) -> "Moment":
        return Moment(self.wall_seconds_at(boot_seconds), boot_seconds)


def current_moment() -> Moment:
    return Moment(time.time(), time.monotonic())


def time_in_words(seconds: float) -> str:
    moment = datetime.fromtimestamp(min(max(seconds, 0), LAST_SECONDS_OF_9999), timezone.utc)
    return moment.strftime("%Y-%m-%d %H:%M:%S UTC")
