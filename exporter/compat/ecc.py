"""Adds up a GPU's ECC errors, for the exporters that give one total for all blocks."""

from collections.abc import Mapping

from exporter.core.gpu import Gpu


def ecc_sum(gpu: Gpu, part: str, counts: Mapping[tuple[str, str], int], severity: str) -> int | None:
    """Returns the sum of `counts` for one severity, or None if `part`, which they come from, was not fully read."""
    # A sum that lacks one block's count would fall, and Prometheus would take that for a reset.
    if part in gpu.gaps or "counters" in gpu.gaps:
        return None
    blocks = [count for (_, its_severity), count in counts.items() if its_severity == severity]
    return sum(blocks) if blocks else None
