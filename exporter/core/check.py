"""How a check is declared, and the results that it gives."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from exporter.base.actions import ACTIONS, Action
from exporter.config import Config
from exporter.core.snapshot import Snapshot

Status = Literal["ok", "warn", "error", "unknown"]
STATUS_CODES: dict[Status, int] = {"ok": 0, "warn": 1, "error": 2, "unknown": 3}
WORST_FIRST: tuple[Status, ...] = ("error", "warn", "unknown", "ok")


class CheckResult(Struct, frozen=True):
    """What a check says about one target."""

    name: str
    target: str
    status: Status
    message: str
    suggestion: str = ""
    action: Action = "none"
    # True for an unknown result that is a permanent limit of the node. It does not affect the overall status.
    advisory: bool = False

    @classmethod
    def of(
        cls,
        status: Status,
        message: str,
        suggestion: str = "",
        target: str = "",
        action: Action = "none",
        *,
        advisory: bool = False,
    ) -> "CheckResult":
        """Returns a result with no name. `Check.run` fills in the name of the check."""
        return cls("", target, status, message, suggestion, action, advisory)


class Check(NamedTuple):
    """A pure function from a Snapshot to results, with its name and its entry in the docs."""

    name: str
    description: str
    evaluate: Callable[[Snapshot, Config], Iterable[CheckResult]]

    def run(self, snapshot: Snapshot, config: Config) -> list[CheckResult]:
        try:
            return [replace(result, name=self.name) for result in self.evaluate(snapshot, config)]
        except Exception as error:  # noqa: BLE001 - a broken check must not take the others with it
            return [
                CheckResult(self.name, "", "unknown", f"The check failed: {error!r}", "Please report this as a bug.")
            ]


def check(name: str) -> Callable[[Callable[[Snapshot, Config], Iterable[CheckResult]]], Check]:
    """Declares a check. The function's docstring is its entry in the docs."""
    return lambda evaluate: Check(name, " ".join((evaluate.__doc__ or "").split()), evaluate)


def overall(results: Iterable[CheckResult]) -> Status:
    return min((result.status for result in results if not result.advisory), key=WORST_FIRST.index, default="unknown")


def worst_first(results: Iterable[CheckResult]) -> list[CheckResult]:
    return sorted(results, key=lambda result: (WORST_FIRST.index(result.status), -ACTIONS.index(result.action)))
