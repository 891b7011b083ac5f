"""What the cuFFT probe found."""

from typing import Literal

from exporter.base.records import Record
from exporter.jit_cache.readings import Problem


class Probe(Record, frozen=True):
    """The state of the cuFFT probe for one model of GPU."""

    gpu: str
    outcome: Literal["ok", "skipped", "failed"]
    reason: str = ""
    stage: str = ""
    detail: str = ""
    warm_seconds: float | None = None
    disabled_seconds: float | None = None
    succeeded_at_seconds: float | None = None
    failures: int = 0
    # The CUDA cache that `warm_seconds` was timed with, in words.
    cache: str = ""
    # What was wrong with that cache at the time, or None if it could not be checked.
    cache_problems: tuple[Problem, ...] | None = None


class Stopped(Exception):
    """Ends a run of the probe early. Its `probe` says whether the run was skipped or failed, and why."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe


class Probes(tuple[Probe, ...]):
    """The probe of each model of GPU."""
