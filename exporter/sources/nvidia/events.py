"""Xids from NVML's events, which the driver queues between readings. Some codes come only through the kernel log."""

import os
from collections import Counter
from contextlib import suppress

from exporter.readings.gpu import XidsSeen
from exporter.sources.base import SourceError
from exporter.sources.nvidia.nvml import call

XID_EVENT = 0x8
MAX_EVENTS_PER_READING = 256
UNKNOWN_XID = 999


class XidListener:
    """It gives running totals, so that nothing is lost with an answer that comes too late."""

    def __init__(self, handle: object) -> None:
        self._handle = handle
        self._name = os.urandom(8).hex()
        self._event_set: object = None
        self._counts: Counter[int] = Counter()

    def read(self) -> XidsSeen:
        try:
            if self._event_set is None:
                self._event_set = call("nvmlEventSetCreate")
                call("nvmlDeviceRegisterEvents", self._handle, XID_EVENT, self._event_set)
            for _ in range(MAX_EVENTS_PER_READING):
                self._counts[min(call("nvmlEventSetWait_v2", self._event_set, 0).eventData, UNKNOWN_XID)] += 1
        except SourceError as error:
            # A timeout means that the queue is empty.
            if error.failure.reason != "timeout":
                self.release()
                raise
        return XidsSeen(self._name, dict(self._counts))

    def release(self) -> None:
        if self._event_set is not None:
            with suppress(SourceError):
                call("nvmlEventSetFree", self._event_set)
        self._event_set = None
