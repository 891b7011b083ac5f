"""Reads the driver's records of permanent damage to SRAM, memory and the InfoROM. They are read infrequently."""

import math
from collections.abc import Callable
from ctypes import byref
from typing import Any

import pynvml

from exporter.base import units
from exporter.base.records import Failure, SourceError
from exporter.gpus.nvidia.nvml import CORRUPTED_INFOROM, call, statuses_seen
from exporter.gpus.source import Parts

# Validating the InfoROM reads the GPU's flash memory, so it is done only once an hour.
INFOROM_INTERVAL_SECONDS = 3600


class Inforom:
    """Tracks whether one GPU's InfoROM is corrupt. Any call can report corruption, and only a validation clears it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._due_at = -math.inf
        self._is_corrupt: bool | None = None
        self._failure = Failure("unsupported")

    def record_corruption(self) -> None:
        self._is_corrupt = True

    def read(self, parts: Parts, handle: object) -> bool | None:
        """Returns True if the InfoROM is corrupt, or None if that is unknown. It validates the InfoROM when due.

        Call it last in a reading, so that it sees the statuses of the other calls.
        """
        if self._clock() >= self._due_at:
            self._due_at = self._clock() + INFOROM_INTERVAL_SECONDS
            validation = Parts()
            validation.one("inforom", lambda: call("nvmlDeviceValidateInforom", handle))
            if failure := validation.gaps.get("inforom"):
                self._failure, self._is_corrupt = _without_privilege(failure), self._is_corrupt or None
            else:
                self._is_corrupt = False
        if CORRUPTED_INFOROM in statuses_seen():
            self.record_corruption()
        if self._is_corrupt is None:
            parts.gaps["inforom"] = self._failure
        return self._is_corrupt


def ask_sram_threshold(handle: object) -> bool:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    _call_that_may_need_root("nvmlDeviceGetSramEccErrorStatus", handle, byref(status))
    return units.flag(status.bThresholdExceeded)


def ask_unrepairable(handle: object) -> bool:
    return units.flag(_call_that_may_need_root("nvmlDeviceGetUnrepairableMemoryFlag_v1", handle))


def ask_unit_repairs(handle: object) -> dict[str, bool]:
    channel, tpc = call("nvmlDeviceGetRepairStatus", handle)
    return {"channel": units.flag(channel), "tpc": units.flag(tpc)}


def _call_that_may_need_root(name: str, *arguments: object) -> Any:
    try:
        return call(name, *arguments)
    except SourceError as error:
        failure = _without_privilege(error.failure)
        raise SourceError(failure.reason, failure.detail, failure.origin) from None


def _without_privilege(failure: Failure) -> Failure:
    """Returns the failure, with "no permission" changed to "unsupported".

    The exporter may run without root, so a call that needs root is listed as a blind spot and raises no warning.
    """
    return Failure("unsupported", failure.detail, origin="exporter") if failure.reason == "no_permission" else failure
