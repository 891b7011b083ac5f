"""The metrics of AMD's compute dies, and of the partitions that they make up."""

from exporter.core.family import FamilyCollector, Labels, per_each, per_gpu
from exporter.core.gpu import Die
from exporter.core.report import Report


def _dies(report: Report) -> list[tuple[Labels, Die]]:
    dies: list[tuple[Labels, Die]] = []
    for gpu in report.snapshot.gpus:
        if gpu.reading:
            dies += [((gpu.address, str(die.index)), die) for die in gpu.reading.dies]
    return dies


per_die = per_each(_dies, "gpu", "die")


class DieCollector(FamilyCollector):
    """The compute dies (XCDs) of an AMD MI300 or later, numbered from 0 across the card.

    A kernel runs on all the dies of its card or partition, so one slow die delays the rest. Partitions take the dies in
    order: in DPX mode, partition 1 of an MI300X has dies 4 to 7.
    """

    title = "AMD dies"
    families = (
        per_die(
            "gpu_die_utilization_ratio",
            "How busy a die is at the moment of the reading (amdgpu gfx_busy_inst).",
            lambda die: die.utilization_ratio,
        ),
        per_die(
            "gpu_die_clock_hertz",
            "A die's current clock frequency (amdgpu current_gfxclk).",
            lambda die: die.clock_hertz,
        ),
        per_die(
            "gpu_die_throttle_seconds_total",
            "Time for which a die has run below its clock limit: power_cap, thermal, low_utilization, or any, which "
            "overlaps the others. The exporter computes it from the firmware's ticks, starting with its second "
            "reading.",
            lambda die: die.throttle_seconds_total,
            by=("reason",),
        ),
        per_gpu(
            "gpu_partition_utilization_ratio",
            "The mean utilisation of an AMD partition's dies.",
            lambda gpu: {str(partition): ratio for partition, ratio in gpu.partition_utilization_ratio.items()},
            by=("partition",),
        ),
    )
