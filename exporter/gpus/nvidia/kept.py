"""Calls NVML's getters for one GPU, and caches the answers that seldom change."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from exporter.gpus.kept import KeptAnswers
from exporter.gpus.nvidia.nvml import call

T = TypeVar("T")


class Getters:
    """Calls one GPU's nvmlDeviceGet functions. Each method caches the answer for a different length of time."""

    def __init__(self, handle: object, clock: Callable[[], float]) -> None:
        self._handle = handle
        self._identity = KeptAnswers(clock)
        self.kept = KeptAnswers(clock)

    def fresh(self, getter: str, *arguments: object) -> Any:
        return call(f"nvmlDeviceGet{getter}", self._handle, *arguments)

    def fresh_if_supported(self, getter: str) -> Any:
        """Reads a changing value that many cards or drivers lack. Only the answer "unsupported" is cached."""
        return self.kept.get(getter, lambda: self.fresh(getter), seconds=0)

    def setting(self, getter: str, *arguments: object) -> Any:
        """Reads a value that an administrator may change, and caches it for up to a minute."""
        return self.kept.get((getter, *arguments), lambda: self.fresh(getter, *arguments))

    def fixed(self, getter: str, *arguments: object) -> Any:
        """Reads a value that the hardware sets, and caches it until `kept.forget()` is called."""
        return self.kept.get((getter, *arguments), lambda: self.fresh(getter, *arguments), seconds=math.inf)

    def identifying(self, getter: str) -> Any:
        """Reads a value that identifies the GPU, and caches it for the life of the handle."""
        return self.lasting(getter, lambda: self.fresh(getter))

    def lasting(self, name: str, ask: Callable[[], T]) -> T:
        """Returns the result of `ask`, and caches it for the life of the handle."""
        return self._identity.get(name, ask, seconds=math.inf)
