"""The daemon's verdict in one line. Schedulers run this often, so it imports little."""

from argparse import Namespace
from typing import Any

from exporter.cli.client import NoAnswer, fetch_health
from exporter.cli.terminal import inert, print_json, say
from exporter.readings.health import takes_out_of_service

TIMEOUT_SECONDS = 2
# A fresh reading if it comes this quickly, and otherwise the last.
PATIENCE = {"X-Prometheus-Scrape-Timeout-Seconds": "0.16"}
STATUSES = ("ok", "warn", "error", "unknown")
# For each caller: the word and the exit code of each status, and the longest line that it keeps.
CALLERS: dict[str | None, tuple[tuple[str, ...], tuple[int, ...], int]] = {
    None: (("OK", "WARN", "{action}", "UNKNOWN"), (0, 1, 2, 3), 1000),
    "slurm": (("ok", "warn", "{action}", "unknown"), (0, 1, 2, 3), 200),
    "nagios": (("GPU OK", "GPU WARNING", "GPU CRITICAL {action}", "GPU UNKNOWN"), (0, 1, 2, 3), 1000),
    "npd": (("ok", "warn", "{action}", "unknown"), (0, 0, 1, 2), 200),
}


def run(options: Namespace) -> int:
    try:
        document = fetch_health(options, dict[str, Any], TIMEOUT_SECONDS, PATIENCE)
        status, action, reason = _judge(document, acts_on_it=options.caller in ("slurm", "npd"))
    except (NoAnswer, LookupError, TypeError, ValueError) as error:
        reason = str(error) if isinstance(error, NoAnswer) else "what answers there is not gpunode-exporter"
        document, status, action = {"checks": []}, "unknown", "none"
    words, codes, longest = CALLERS[options.caller]
    place = STATUSES.index(status)
    if options.json:
        print_json(document | {"status": status, "action": action, "reason": reason})
    else:
        word = words[place].format(action=action)
        say(inert(f"{word.upper() if words[0].isupper() else word}: {reason}".replace("|", "/"))[:longest])
    return codes[place]


def _judge(document: dict[str, Any], *, acts_on_it: bool) -> tuple[str, str, str]:
    verdict = document["verdict"]
    action, reason = verdict["action"], f"{'(simulated) ' * document['simulated']}{verdict['reason']}"
    if verdict["state"] != "current" or (document["simulated"] and acts_on_it):
        return "unknown", "none", reason
    if action != "none":
        return "error" if takes_out_of_service(action) else "warn", action, reason
    # Other checks are worth a word, and never a drain.
    others = [check["name"] for check in document["checks"] if check["status"] in ("warn", "error")]
    return ("warn", action, f"{reason}; see {', '.join(dict.fromkeys(others))}") if others else ("ok", action, reason)
