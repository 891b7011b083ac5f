"""Prints the results of checks for a person."""

from collections.abc import Iterable
from textwrap import indent

from exporter.cli.terminal import aligned, inert, say, styled
from exporter.core.check import CheckResult, worst_first


def print_problems(results: Iterable[CheckResult]) -> None:
    for result in worst_first(result for result in results if result.status != "ok"):
        title = f"{inert(result.name)}  {inert(result.target)}".rstrip()
        if result.action != "none":
            title += f"  {styled(inert(result.action), 'heading')}"
        say(f"{styled(result.status.upper().ljust(7), result.status)}  {title}")
        say(indent(inert(result.message), " " * 9))
        say(indent("\n".join(map(inert, result.suggestion.split("\n"))), " " * 9) + "\n")


def print_passed(results: Iterable[CheckResult]) -> None:
    """Prints the checks that passed. Targets that have the same message share one line."""
    targets: dict[tuple[str, str], list[str]] = {}
    for result in results:
        if result.status == "ok":
            targets.setdefault((result.name, result.message), []).append(result.target)
    rows = (
        [name, f"{len(them)} targets" if len(them) > 1 else them[0], text] for (name, text), them in targets.items()
    )
    for line in aligned(rows):
        say(f"{styled('OK', 'ok')}  {line}")
