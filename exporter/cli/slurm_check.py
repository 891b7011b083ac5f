"""The Slurm hook: HealthCheckProgram, Prolog and Epilog, and the check for NHC. docs/guides/slurm.md describes it."""

import os
import sys
from argparse import Namespace
from contextlib import closing

from exporter.cli.asking import NoAnswer, ask_until
from exporter.cli.client import fetch_health_over_socket
from exporter.cli.http_client import fetch_health
from exporter.cli.job_report import JobReport
from exporter.slurm.decision import Context
from exporter.slurm.hook import Hook, log_line
from exporter.slurm.job import job_ended, job_started
from exporter.slurm.settings import Settings, load_settings
from exporter.slurm.verdict import Verdict

CONTEXTS: dict[str, Context] = {"prolog_slurmd": "prolog", "epilog_slurmd": "epilog"}
LONGEST_WAIT_AROUND_A_JOB = 5
# NHC has 30 s for all of its checks.
LONGEST_WAIT_IN_NHC = 15
# With --shim this is added to the exit code, so that the scripts in deploy/slurm can tell a decision from a crash.
SHIM_OFFSET = 10


def run(options: Namespace) -> int:
    settings = load_settings(os.environ)
    # The client's TLS reads SSL_CERT_FILE from here.
    os.environ.update(settings.environment)
    context = "timer" if options.nhc else CONTEXTS.get(os.environ.get("SLURM_SCRIPT_CONTEXT", ""), "timer")
    if options.nhc:
        is_ok, message = Hook(settings, context, _verdict(settings, context, LONGEST_WAIT_IN_NHC)).run_for_nhc()
        print(message)
    elif context == "timer":
        is_ok = Hook(settings, context, _verdict(settings, context, settings.wait_seconds)).run()
    else:
        is_ok = _run_around_a_job(settings, context)
    if options.shim:
        # Python would spend a tenth of a Prolog's time on freeing its memory.
        sys.stdout.flush()
        os._exit(SHIM_OFFSET + (0 if is_ok else 1))
    return 0 if is_ok else 1


def _run_around_a_job(settings: Settings, context: Context) -> bool:
    """Runs the hook as a Prolog or an Epilog, and tells the daemon of the job. Returns False if it must exit with 1."""
    ended = job_ended(os.environ)
    request = job_started(os.environ, settings.node) if context == "prolog" else ended
    with closing(JobReport(settings.socket, request)) as report:
        report.send()
        verdict = _verdict(settings, context, LONGEST_WAIT_AROUND_A_JOB)
        report.send()  # The daemon may have started meanwhile.
        is_ok = Hook(settings, context, verdict).run()
        # A daemon that did not answer for the verdict has had its time, and is not waited for again.
        if context == "epilog" and (totals := report.reply(may_wait=bool(verdict.document))):
            log_line(totals, settings)
    if context == "prolog" and request and not is_ok:
        # No Epilog may come for a job that is turned away.
        with closing(JobReport(settings.socket, ended)) as report:
            report.send()
    return is_ok


def _verdict(settings: Settings, context: Context, longest_wait_seconds: int) -> Verdict:
    """Asks the daemon until it has a verdict, or until WAIT or this limit has passed."""

    def is_settled(verdict: Verdict) -> bool:
        may_pass = context == "prolog" and verdict.health == "good" and verdict.unconfirmed
        return verdict.health != "unknown" and not may_pass

    seconds = min(settings.wait_seconds, longest_wait_seconds)
    return ask_until(lambda timeout: _ask(settings, timeout), is_settled, seconds)


def _ask(settings: Settings, seconds: float) -> Verdict:
    """Asks the daemon once: on its control socket unless URL is set, because any user can open a port that is free."""
    try:
        if not settings.url:
            return Verdict.of(fetch_health_over_socket(settings.socket, seconds))
        place = Namespace(url=settings.url, client_cert=settings.client_cert)
        return Verdict.of(fetch_health(place, dict, seconds, seconds))
    except NoAnswer as error:
        advice = "" if settings.url else " (the hook's SOCKET or URL setting says where to ask)"
        return Verdict.unanswered(f"{error}{advice}")
    except (LookupError, TypeError, ValueError):
        return Verdict.unanswered("what answers there is not gpunode-exporter")
