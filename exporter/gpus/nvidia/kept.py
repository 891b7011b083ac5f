"""Calls NVML's getters for one GPU, and keeps the answers that seldom change."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from exporter.gpus.kept import KeptAnswers
from exporter.gpus.nvidia.nvml import call

T = TypeVar("T")


class Getters:
    """Calls one GPU's nvmlDeviceGet functions. The method that is chosen says for how long the answer is kept."""

    def __init__(self, handle: object, clock: Callable[[], float]) -> None:
        self._handle = handle
        self._identity = KeptAnswers(clock)
        self.kept = KeptAnswers(clock)

    def fresh(self, getter: str, *arguments: object) -> Any:
        return call(f"nvmlDeviceGet{getter}", self._handle, *arguments)

    def fresh_if_supported(self, getter: str) -> Any:
        """Reads a moving value that many cards or drivers lack, and keeps only the answer that it is unsupported."""
        return self.kept.get(getter, lambda: self.fresh(getter), seconds=0)

    def setting(self, getter: str, *arguments: object) -> Any:
        """Reads what an administrator may change, and keeps it for up to a minute."""
        return self.kept.get((getter, *arguments), lambda: self.fresh(getter, *arguments))

    def fixed(self, getter: str, *arguments: object) -> Any:
        """Reads what the hardware sets, and keeps it until `kept` is emptied."""
        return self.kept.get((getter, *arguments), lambda: self.fresh(getter, *arguments), seconds=math.inf)

    def identifying(self, getter: str) -> Any:
        """Reads what lasts as long as the handle, and keeps it."""
        return self.lasting(getter, lambda: self.fresh(getter))

    def lasting(self, name: str, ask: Callable[[], T]) -> T:
        """Returns the answer of `ask`, and keeps it for as long as the handle lasts."""
        return self._identity.get(name, ask, seconds=math.inf)
