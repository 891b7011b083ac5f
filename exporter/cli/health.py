"""The `health` command, which prints the verdict in one line. Schedulers run it often, so it imports little."""

from argparse import Namespace
from typing import Any, NamedTuple

from exporter.app.health_line import STYLES, status_of
from exporter.cli.asking import TIMEOUT_SECONDS, NoAnswer, ask_until
from exporter.cli.http_client import fetch_health
from exporter.cli.terminal import print_json, say
from exporter.slurm.node import PREFIX
from exporter.slurm.verdict import Verdict

# Without --wait, the daemon gives a fresh reading if it comes this quickly, and otherwise the last.
QUICK_SECONDS = 0.16


class Answer(NamedTuple):
    """The result of one request to the daemon. `mark` is the suffix that identifies the fault in a Slurm reason."""

    document: dict[str, Any]
    status: str
    action: str
    reason: str
    mark: str = ""


def run(options: Namespace) -> int:
    if options.drained_for is not None and (options.caller != "slurm" or options.json):
        options.parser.error("--drained-for needs --for slurm, and cannot be combined with --json")
    if options.wait_seconds is None:
        answer = _ask(options, TIMEOUT_SECONDS, QUICK_SECONDS)
    else:
        answer = ask_until(
            lambda seconds: _ask(options, seconds, seconds), lambda got: got.status != "unknown", options.wait_seconds
        )
    if answer.status == "unproved":
        say(f"unproved: {answer.reason}")
        return 3
    style = STYLES[options.caller]
    if options.json:
        print_json(answer.document | {"status": answer.status, "action": answer.action, "reason": answer.reason})
    else:
        say(style.line(answer.status, answer.action, answer.reason, answer.mark))
    return style.exit_code(answer.status)


def _ask(options: Namespace, timeout_seconds: float, patience_seconds: float) -> Answer:
    try:
        document = fetch_health(options, dict[str, Any], timeout_seconds, patience_seconds)
        answer = Answer(document, *status_of(document, acts_on_it=options.caller in ("slurm", "npd")))
        return answer if options.drained_for is None else _for_drain(answer, options.drained_for)
    except (NoAnswer, LookupError, TypeError, ValueError) as error:
        reason = str(error) if isinstance(error, NoAnswer) else "what answers there is not gpunode-exporter"
        return Answer({"checks": []}, "unknown", "none", reason)


def _for_drain(answer: Answer, drained_for: str) -> Answer:
    verdict, drained_for = Verdict.of(answer.document), drained_for.removeprefix(PREFIX)
    if answer.status == "error":
        return answer._replace(mark=str(verdict.mark(drained_for)))
    if answer.status == "unknown" or not drained_for:
        return answer
    if not verdict.accounts_for(drained_for):
        reason = "the daemon has no finding now, but did not see the end of the fault that drained the node"
        return answer._replace(status="unproved", reason=reason)
    return answer._replace(mark=verdict.healthy_since)
