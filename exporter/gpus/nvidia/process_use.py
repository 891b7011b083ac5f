"""Divides a GPU's utilisation among its processes."""

import time

from exporter.base import units
from exporter.base.records import SourceError
from exporter.gpus.nvidia.nvml import call
from exporter.gpus.nvidia.occupancy import ProcessList

# The card's utilisation covers up to a second, and the driver samples processes as seldom. Without a limit, it averages
# its whole buffer, and a process looks busy long after it has stopped.
WINDOW_SECONDS = 2


def divide_utilization(
    handle: object, listed: ProcessList, card_ratio: float, *, is_complete: bool
) -> dict[int, float]:
    """Returns each listed pid's part of `card_ratio`. The driver is asked only if a busy card has several processes.

    `is_complete` says that `listed` has every process that uses the card.
    """
    pids = {process.pid for process in listed.processes}
    if card_ratio == 0:
        return dict.fromkeys(pids, 0)
    if len(pids) < 2:
        return dict.fromkeys(pids, card_ratio) if is_complete else {}
    if listed.has_mps_clients:
        raise SourceError("unsupported", "the driver charges the work of MPS clients to their server")
    percents = _busy_percents(handle)
    if pids.isdisjoint(percents):
        # Some drivers sample nothing, and in a container the two calls can give pids of different namespaces.
        raise SourceError("unsupported", "the card is busy, and the driver has sampled none of its processes")
    # The share of a process that is not listed, because it has exited or is hidden, is charged to nobody.
    total = sum(percents.values())
    return {pid: card_ratio * percents.get(pid, 0) / total for pid in pids}


def _busy_percents(handle: object) -> dict[int, int]:
    since_microseconds = int((time.time() - WINDOW_SECONDS) * 1e6)
    try:
        samples = call("nvmlDeviceGetProcessUtilization", handle, since_microseconds)
    except SourceError as error:
        if error.failure.reason == "not_found":
            return {}
        raise
    # A driver can count the whole buffer as written, with entries that it has not touched.
    fresh = sorted(
        (sample for sample in samples if sample.timeStamp > since_microseconds), key=lambda sample: sample.timeStamp
    )
    latest = {sample.pid: units.within(sample.smUtil, 0, 100) for sample in fresh}
    return {pid: percent for pid, percent in latest.items() if percent}
