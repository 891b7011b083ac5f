"""The findings as checks, and the one verdict that they add up to."""

import time
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from exporter.checks.model import Check, Opinion, check
from exporter.checks.owners import owners_in_words, ownership
from exporter.checks.reach import explain
from exporter.config import Config
from exporter.findings.catalogue import RULES
from exporter.findings.rule import Rule
from exporter.readings.health import Action, Finding, takes_out_of_service, worst
from exporter.readings.snapshot import GpuStatus, Snapshot

STALE_INTERVALS = 3


class Verdict(Struct):
    """`blind` is a node with GPUs that the exporter cannot read, for no fault of theirs that it knows of."""

    state: Literal["current", "blind", "paused", "stale"]
    action: Action
    reason: str


def open_findings(snapshot: Snapshot) -> list[Finding]:
    """Worst first. There are none while paused, so that maintenance wakes nobody."""
    return snapshot.health.state.open_findings if snapshot.health and not snapshot.paused_until_seconds else []


def action_for(gpu: GpuStatus, snapshot: Snapshot) -> Action | None:
    actions = [finding.action for finding in open_findings(snapshot) if finding.gpu == gpu.address]
    return worst(*actions) if gpu.reading or takes_out_of_service(worst(*actions)) else None


def describe(finding: Finding) -> str:
    who = f"GPU {finding.gpu}{finding.serial and f' (serial {finding.serial})'}" if finding.gpu else "The node"
    return f"{who}: {finding.evidence}, since {_moment(finding.since_seconds)}"


def _with_owners(finding: Finding, snapshot: Snapshot, config: Config) -> str:
    owners = owners_in_words(ownership(snapshot, config), finding.gpu)
    return describe(finding) + f". On it: {owners}" * bool(owners)


def verdict_of(snapshot: Snapshot, config: Config) -> Verdict:
    findings, age = open_findings(snapshot), time.time() - snapshot.taken_at_seconds
    action = worst(*(finding.action for finding in findings))
    if snapshot.paused_until_seconds:
        return Verdict("paused", "none", f"paused until {_moment(snapshot.paused_until_seconds)}")
    if age > STALE_INTERVALS * config.sampling.idle_interval + config.sampling.deadline + config.doctor.deadline:
        return Verdict("stale", "none", f"the last reading is {age:.0f} s old")
    unread = [gpu for gpu in snapshot.gpus if gpu.failure]
    if unread and unread[0].failure and not takes_out_of_service(action):
        return Verdict(
            "blind", action, f"{len(unread)} of {len(snapshot.gpus)} GPUs cannot be read: {explain(unread[0].failure)}"
        )
    if not findings:
        return Verdict("current", "none", f"{len(snapshot.gpus)} GPUs, and no finding")
    more = f" (and {len(findings) - 1} more)" * (len(findings) > 1)
    return Verdict("current", action, f"{findings[0].name}: {_with_owners(findings[0], snapshot, config)}{more}")


def finding_check(rule: Rule) -> Check:
    def judge(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
        for finding in open_findings(snapshot):
            if finding.name == rule.name:
                is_error = takes_out_of_service(finding.action)
                yield Opinion(
                    "error" if is_error else "warn",
                    _with_owners(finding, snapshot, config),
                    rule.next_step,
                    finding.gpu,
                    finding.action,
                )

    return Check(rule.name, rule.meaning, judge)


@check("gpu_health")
def gpu_health(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The GPU has no [finding](findings.md). Each one that it has appears in its place, as a check of that name."""
    for gpu in snapshot.gpus:
        if snapshot.health and action_for(gpu, snapshot) == "none":
            yield Opinion("ok", "No finding", target=gpu.address)


@check("paused")
def paused(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """Appears, as unknown, only while the GPUs are released for maintenance."""
    if until := snapshot.paused_until_seconds:
        yield Opinion("unknown", f"Paused until {_moment(until)}: no GPU is being read", "gpunode-exporter resume")


@check("state_file")
def state_file(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The daemon's state file was read whole and can be written."""
    if snapshot.health and snapshot.health.state_problem:
        suggestion = "Fix the file or its disk. Unless it is a failed write, restart the daemon to clear this."
        yield Opinion("warn", f"Findings may not outlast a restart: {snapshot.health.state_problem}", suggestion)


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


CHECKS = (gpu_health, paused, state_file)
FINDING_CHECKS = tuple(map(finding_check, RULES.values()))
