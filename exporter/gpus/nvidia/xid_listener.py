"""Xids from NVML's events, which the driver queues between readings. Some codes come only through the kernel log."""

import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref

import pynvml

from exporter.base.records import SourceError
from exporter.core.gpu import XidsSeen
from exporter.gpus.nvidia.nvml import call, call_library, status_error

XID_EVENT = 0x8
QUEUE_IS_EMPTY = 10  # NVML_ERROR_TIMEOUT
# This only ends the loop on a GPU that raises Xids faster than they can be read.
MAX_EVENTS_AT_A_TIME = 20_000
UNKNOWN_XID = 999


class XidListener:
    """Counts one GPU's Xid events for as long as its worker lives.

    It gives running totals, so that a late answer loses none. Where the kernel log cannot be read, the queue holds the
    only copy of an Xid, so an event set is kept through failures, and freed only once another has taken its place.
    Any thread may call it, and none waits for another: the other may be stuck in the driver.
    """

    def __init__(self, name: str, on_xid: Callable[[], None]) -> None:
        self._name = name
        self._on_xid = on_xid
        self._lock = threading.Lock()
        self._event_set: object = None
        self._must_register = True
        self._counts: dict[int, int] = {}
        self._event = pynvml.c_nvmlEventData_t()

    def read(self, handle: object) -> XidsSeen | None:
        """Registers for events if need be, and empties the queue."""
        if self._lock.acquire(blocking=False):
            try:
                if self._must_register:
                    self._register(handle)
                self._empty(self._event_set)
            finally:
                self._lock.release()
        return self.totals()

    def collect(self) -> None:
        """Empties the queue as far as the GPU allows, outside a reading."""
        if self._event_set is not None and self._lock.acquire(blocking=False):
            try:
                with suppress(SourceError):
                    self._empty(self._event_set)
            finally:
                self._lock.release()

    def totals(self) -> XidsSeen | None:
        """Returns the Xid counts so far, or None if it has never registered for events."""
        return None if self._event_set is None else XidsSeen(self._name, self._counts.copy())

    def register_again(self) -> None:
        """Makes the next reading register for events again, since a GPU that was unreachable may have dropped them."""
        self._must_register = True

    def _register(self, handle: object) -> None:
        new = call("nvmlEventSetCreate")
        try:
            call("nvmlDeviceRegisterEvents", handle, XID_EVENT, new)
        except SourceError:
            _free(new)
            raise
        old, self._event_set = self._event_set, new
        if old is not None:
            with suppress(SourceError):
                self._empty(old)
            _free(old)
        self._must_register = False

    def _empty(self, event_set: object) -> None:
        """Counts the queued events. It bypasses the binding, which raises a slow exception for an empty queue."""
        for _ in range(MAX_EVENTS_AT_A_TIME):
            status = call_library("nvmlEventSetWait_v2", event_set, byref(self._event), 0)
            if status == QUEUE_IS_EMPTY:
                return
            if status:
                self.register_again()
                raise status_error(status, "nvmlEventSetWait_v2")
            code = min(self._event.eventData, UNKNOWN_XID)
            self._counts[code] = self._counts.get(code, 0) + 1
            self._on_xid()


def _free(event_set: object) -> None:
    with suppress(SourceError):
        call("nvmlEventSetFree", event_set)
