"""Lists every rule. docs/reference/findings.md is generated from the rules' docstrings and next steps."""

from exporter.health.rule import ConditionRule, EventRule
from exporter.health.rules import driver, links, logged, memory, nvswitch, pcie, presence, rdma, repeats, slowdown

NODE_RULES = (
    presence.gpus_too_few,
    driver.cuda_unusable,
    logged.fatal_error_on_node,
    *nvswitch.RULES,
    *pcie.RULES,
    *rdma.RULES,
)
GPU_RULES = (
    *presence.RULES,
    *logged.RULES,
    *driver.RULES,
    *memory.RULES,
    *links.RULES,
    pcie.pcie_fatal_error,
    *slowdown.RULES,
)
RULES = {rule.name: rule for rule in (*GPU_RULES, repeats.repeat_offender, *NODE_RULES)}
GPU_EVENT_RULES = [rule for rule in GPU_RULES if isinstance(rule, EventRule)]
NODE_EVENT_RULES = [rule for rule in NODE_RULES if isinstance(rule, EventRule)]
GPU_CONDITIONS = [rule for rule in GPU_RULES if isinstance(rule, ConditionRule)]
NODE_CONDITIONS = [rule for rule in NODE_RULES if isinstance(rule, ConditionRule)]
