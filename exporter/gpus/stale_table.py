"""Notices a metrics table that the firmware has stopped refreshing.

While amdgpu has no access to the hardware it skips the firmware, and hands out its old table with no error
(`no_hw_access` in `pm/swsmu/smu_cmn.c`).
"""

from exporter.base.records import Failure
from exporter.core.gpu import Gpu

# The firmware refreshes its table every few milliseconds.
STALE_AFTER_SECONDS = 1
STALE = Failure("error", "the firmware has stopped refreshing gpu_metrics")
NOT_YET_REFRESHED = Failure("error", "gpu_metrics has not yet been seen to change", origin="slowness")


class StaleTableDetector:
    """Detects that one GPU's firmware timestamp has stopped. It runs in the server, so it outlives any worker.

    A timestamp that has never been seen to change may be a constant. It then counts as stale only if the energy counter
    is unchanged too. That is how a restarted daemon detects a table that froze before the restart.
    """

    def __init__(self) -> None:
        self._last: tuple[int, float | None] | None = None
        self._unchanged_since = 0.0
        self._has_moved = False

    def failure_of(self, gpu: Gpu, now: float) -> Failure | None:
        """Returns a Failure if the reading's table is stale, or None if it is fresh or that cannot be decided."""
        if gpu.firmware_timestamp is None:
            return None
        current = gpu.firmware_timestamp, gpu.energy_joules_total
        if current != self._last:
            self._has_moved |= self._last is not None and self._last[0] != gpu.firmware_timestamp
            self._last, self._unchanged_since = current, now
            return None
        if not self._has_moved and gpu.energy_joules_total is None:
            return None
        if now - self._unchanged_since >= STALE_AFTER_SECONDS:
            return STALE
        # Two quick readings of a frozen table must not count as the healthy readings that clear a finding.
        return None if self._has_moved else NOT_YET_REFRESHED
