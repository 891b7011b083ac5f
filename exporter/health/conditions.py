"""Asks the condition rules about a reading, and passes their answers to the debouncer."""

from collections.abc import Iterable

from msgspec.structs import replace

from exporter.base.actions import takes_out_of_service
from exporter.base.clock import Moment
from exporter.base.records import explain
from exporter.health.debounce import Debouncer
from exporter.health.findings import Findings
from exporter.health.rule import UNKNOWN, Answer, ConditionRule, GpuInput, NodeInput, ask
from exporter.health.rules import RULES
from exporter.health.state import Unread

# These reasons mean that the driver has no such value. They do not mean that a reading failed.
NOT_OFFERED = ("unsupported", "unknown_table", "asleep")


def judge_conditions(
    rules: Iterable[ConditionRule], shared: NodeInput, findings: Findings, debouncer: Debouncer, now: Moment
) -> list[Unread]:
    """Runs the rules for one GPU, or for the node, and returns the failures that make the verdict unknown.

    These are the failed readings that a rule which can drain the node needs, and the rules that raised an error.
    """
    config, address, unread = shared.config, shared.address, []
    for rule in rules:
        if not rule.is_enabled(config):
            debouncer.switch_off(rule, address, now)
            continue
        inputs = shared
        if finding := findings.get(rule.name, address):
            # The action follows the config in effect, even while the GPU cannot be read.
            action = rule.action_for(finding.tracking.own_action or finding.action, config)
            finding = replace(finding, action=action, suspended=False)
            findings.store(finding, now)
            inputs = replace(inputs, finding=finding)
        threshold_rule = RULES[rule.threshold_of or rule.name]
        if threshold_rule.threshold is not None:
            threshold = config.health.thresholds.get(threshold_rule.name, threshold_rule.threshold)
            inputs = replace(inputs, threshold=threshold)
        answer = ask(rule, inputs)
        if answer is UNKNOWN and isinstance(inputs, GpuInput):
            answer = _why_unknown(rule, inputs)
        if isinstance(answer, Unread) and (answer.broken_rule or takes_out_of_service(rule.action_for(None, config))):
            unread.append(answer._replace(gpu=address))
        debouncer.apply(rule, inputs, answer, now)
    return unread


def _why_unknown(rule: ConditionRule, inputs: GpuInput) -> Answer:
    """Returns the failure of a part of the reading that the rule needs, or UNKNOWN if none has failed."""
    gaps = inputs.gpu.reading.gaps if inputs.gpu.reading else {}
    for part in rule.needs:
        if part in gaps and gaps[part].reason not in NOT_OFFERED:
            return Unread(f"GPU {inputs.address} cannot be checked for {rule.name}: {explain(gaps[part])}")
    return UNKNOWN
