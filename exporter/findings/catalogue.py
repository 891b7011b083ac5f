"""Every rule. docs/findings.md is generated from them."""

from exporter.findings import interconnect, memory, presence
from exporter.findings.rule import Case, Evidence, rule


@rule("drain", "clears", "Compare lspci with the node's inventory, and reboot. Or correct health.expected_gpus.")
def gpus_too_few(case: Case) -> Evidence | None:
    """The node knows of fewer GPUs than `health.expected_gpus`. This finding is the node's, and has no GPU."""
    known, expected = len(case.snapshot.gpus), case.settings.expected_gpus or 0
    return Evidence(f"{known} of {expected} GPUs are there", expected - known) if known < expected else None


GPU_RULES = (*presence.RULES, *memory.RULES, *interconnect.RULES)
NODE_RULES = (gpus_too_few,)
RULES = {rule.name: rule for rule in (*NODE_RULES, *GPU_RULES)}
