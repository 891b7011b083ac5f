"""Reports each finding as a check, and checks the health monitoring itself."""

from collections.abc import Iterator

from exporter.base.actions import takes_out_of_service
from exporter.base.clock import time_in_words
from exporter.config import Config
from exporter.core.check import Check, CheckResult, check
from exporter.core.snapshot import Snapshot
from exporter.data_path.readings import DataPath
from exporter.health.blind_spots import blind_spot
from exporter.health.causes import causes_first
from exporter.health.next_steps import step_for
from exporter.health.rule import Rule
from exporter.health.rules import RULES
from exporter.health.rules.logged import fatal_error_on_node
from exporter.health.rules.rdma import rdma_port_down
from exporter.health.state import Health
from exporter.health.verdict import action_for, describe_with_owners, unordered_findings
from exporter.owners.ownership import owners_of_each_gpu, ownership


def finding_check(rule: Rule) -> Check:
    """Returns a check that has one result for each of the rule's open findings."""

    def judge(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
        findings = unordered_findings(snapshot)
        if rule.name not in [finding.name for finding in findings]:
            return
        resets_all = any(finding.name == fatal_error_on_node.name for finding in findings)
        owners = owners_of_each_gpu(ownership(snapshot, config))
        for finding in causes_first(findings):
            if finding.name == rule.name:
                yield CheckResult.of(
                    "error" if takes_out_of_service(finding.action) else "warn",
                    describe_with_owners(finding, owners.get(finding.gpu, "")),
                    step_for(finding, resets_all=resets_all),
                    finding.gpu,
                    finding.action,
                )

    return Check(rule.name, rule.meaning, judge)


@check("gpu_health")
def gpu_health(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The GPU has no [finding](findings.md).

    If it has any, each is listed instead, as a check with the finding's name.
    """
    for gpu in snapshot.gpus:
        if snapshot.find(Health) and action_for(gpu, snapshot) == "none":
            yield CheckResult.of("ok", "No finding", target=gpu.address)


@check("rdma_up")
def rdma_up(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """Warns that an RDMA port is down or has no subnet manager.

    It appears only in `doctor`, which takes one reading and so cannot tell how long the port has been down.
    """
    health, path = snapshot.find(Health), snapshot.find(DataPath)
    if not (snapshot.for_a_person and health and path):
        return
    down = [pending.evidence for pending in health.pending if pending.name == rdma_port_down.name]
    waiting = [port.device for port in path.ports if port.state == "init"]
    if down or waiting:
        message = down[0] if down else f"No subnet manager has set up {', '.join(waiting)}"
        yield CheckResult.of("warn", message, rdma_port_down.next_step)


@check("paused")
def paused(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """Appears, with the status unknown, only while the exporter is paused for maintenance."""
    if until := snapshot.paused_until_seconds:
        yield CheckResult.of(
            "unknown", f"Paused until {time_in_words(until)}: no GPU is being read", "gpunode-exporter resume"
        )


@check("state_file")
def state_file(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The daemon's state file was loaded completely and can be written."""
    if (health := snapshot.find(Health)) and health.state_problem:
        suggestion = (
            "Fix the file or its disk. A failed write is retried. For any other problem, restart the daemon afterwards."
        )
        yield CheckResult.of("warn", f"Findings may not survive a restart: {health.state_problem}", suggestion)


@check("health_rule")
def health_rule(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """Warns that a rule has failed with an internal error. That rule's findings can then neither open nor end."""
    health = snapshot.find(Health)
    errors = {unread.broken_rule: unread.why for unread in health.unread if unread.broken_rule} if health else {}
    for name, why in errors.items():
        yield CheckResult.of("warn", f"The verdict is incomplete: {why}", "Please report this as a bug.", name)


CHECKS = (*map(finding_check, RULES.values()), gpu_health, rdma_up, paused, state_file, health_rule, blind_spot)
