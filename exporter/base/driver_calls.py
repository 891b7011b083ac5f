"""Tracks which driver call each thread is in, so that a hang can be located and each call can be timed."""

import threading
import time
from collections import defaultdict

IN_PROGRESS: dict[int, "DriverCall"] = {}  # by thread
# By thread: the start of the first call of its job that was slow and then failed. Such a call is no progress.
FAILING_SINCE: dict[int, float] = {}
SLOW_SECONDS = 0.1
_durations: defaultdict[str, list[float]] | None = None


class DriverCall:
    """Marks a `with` block as one call of a vendor function, or one read of a sysfs file."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.started = time.monotonic()

    def __enter__(self) -> None:
        IN_PROGRESS[threading.get_ident()] = self

    def __exit__(self, *_: object) -> None:
        IN_PROGRESS.pop(threading.get_ident(), None)
        if _durations is not None:
            _durations[self.name].append(time.monotonic() - self.started)

    def record_error(self) -> None:
        """Records that this call failed. If it was also slow, the job's later calls do not count as progress."""
        if time.monotonic() - self.started >= SLOW_SECONDS:
            FAILING_SINCE.setdefault(threading.get_ident(), self.started)


def record_durations() -> dict[str, list[float]]:
    """Starts to time every driver call in this process, and returns the dict that collects the seconds by name."""
    global _durations
    _durations = defaultdict(list)
    return _durations
