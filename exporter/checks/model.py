"""What a check is, and what it says."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from exporter.config import Config
from exporter.readings.health import ACTIONS, Action
from exporter.readings.snapshot import GpuStatus, Snapshot

Status = Literal["ok", "warn", "error", "unknown"]
STATUS_CODES: dict[Status, int] = {"ok": 0, "warn": 1, "error": 2, "unknown": 3}
WORST_FIRST: tuple[Status, ...] = ("error", "warn", "unknown", "ok")


class Opinion(NamedTuple):
    status: Status
    message: str
    suggestion: str = ""
    target: str = ""
    action: Action = "none"
    # An unknown that is a standing limit of the node, and leaves the overall status alone.
    advisory: bool = False


class Check(NamedTuple):
    name: str
    description: str
    judge: Callable[[Snapshot, Config], Iterable[Opinion]]


class Result(Struct, frozen=True):
    name: str
    target: str
    status: Status
    message: str
    suggestion: str = ""
    action: Action = "none"
    advisory: bool = False


def check(name: str) -> Callable[[Callable[[Snapshot, Config], Iterable[Opinion]]], Check]:
    """Declares a check. The function's docstring is its entry in the docs."""
    return lambda judge: Check(name, " ".join((judge.__doc__ or "").split()), judge)


def overall(results: Iterable[Result]) -> Status:
    return min((result.status for result in results if not result.advisory), key=WORST_FIRST.index, default="unknown")


def worst_first(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: (WORST_FIRST.index(result.status), -ACTIONS.index(result.action)))


def size_in_words(size_bytes: float) -> str:
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def gpu_kinds(snapshot: Snapshot) -> list[GpuStatus]:
    """One GPU of each model, and a readable one where there is one."""
    known = sorted((gpu for gpu in snapshot.gpus if gpu.identity.model), key=lambda gpu: gpu.reading is not None)
    return list({gpu.identity.model: gpu for gpu in known}.values())
