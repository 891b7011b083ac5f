"""Formats the JSON of /health as one line, for `health` and /health.txt.

A Slurm Prolog imports it, so keep it light.
"""

from typing import Any, NamedTuple

from exporter.base.actions import takes_out_of_service
from exporter.base.units import printable

STATUSES = ("ok", "warn", "error", "unknown")


class Style(NamedTuple):
    """The output that one kind of caller expects: each status's word and exit code, and the longest line."""

    words: tuple[str, ...]
    exit_codes: tuple[int, ...]
    longest: int

    def exit_code(self, status: str) -> int:
        return self.exit_codes[STATUSES.index(status)]

    def line(self, status: str, action: str, reason: str, mark: str = "") -> str:
        word = self.words[STATUSES.index(status)].format(action=action)
        line = printable(f"{word.upper() if self.words[0].isupper() else word}: {reason}".replace("|", "/"))
        mark = f" {mark}" if mark else ""
        room = self.longest - len(mark)
        if len(line) > room:
            line = f"{line[: room - 3].rpartition(' ')[0]} ..."
        return line + mark


PLAIN = Style(("OK", "WARN", "{action}", "UNKNOWN"), (0, 1, 2, 3), 1000)
STYLES: dict[str | None, Style] = {
    None: PLAIN,
    "slurm": Style(("ok", "warn", "{action}", "unknown"), (0, 1, 2, 3), 200),
    "nagios": Style(("GPU OK", "GPU WARNING", "GPU CRITICAL {action}", "GPU UNKNOWN"), (0, 1, 2, 3), 1000),
    "npd": Style(("ok", "warn", "{action}", "unknown"), (0, 0, 1, 2), 200),
}


def status_of(document: dict[str, Any], *, acts_on_it: bool) -> tuple[str, str, str]:
    """Returns the status, action and reason from the JSON of /health. With `acts_on_it`, a demo counts as unknown."""
    verdict = document["verdict"]
    action, reason = verdict["action"], str(verdict["reason"])
    if document["simulated"]:
        reason = f"(simulated) {reason}"
    if verdict["state"] != "current" or (document["simulated"] and acts_on_it):
        return "unknown", "none", reason
    if action != "none":
        return "error" if takes_out_of_service(action) else "warn", action, reason
    # Other failing checks give a warning, and never drain the node.
    problems = (check for check in document["checks"] if check["status"] in ("warn", "error"))
    # A problem in one user's JIT cache is not a problem of the node.
    others = [check["name"] for check in problems if not str(check["target"]).startswith(("user:", "workload:"))]
    return ("warn", action, f"{reason}; see {', '.join(dict.fromkeys(others))}") if others else ("ok", action, reason)
