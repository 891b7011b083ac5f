"""Rules for memory errors and their repair. Lifetime counts and completed repairs open no finding."""

import re

from exporter.gpus.vendors import VENDORS
from exporter.health.rule import HEALTHY, UNKNOWN, Answer, Fault, GpuInput, condition
from exporter.health.rules.shared import RESET, RESET_AFTER_THE_JOB, failed_to_read, judge_growth

REPLACE = "Drain the node and have the GPU replaced. Keep the output of gpunode-exporter doctor --json for the vendor."
RELOAD_AMDGPU = (
    "Drain the node, then reboot it or reload amdgpu, because a GPU reset does not clear the error count. "
    "Alternatively, test the GPU and run gpunode-exporter ack ADDRESS. Replace the GPU if this comes back."
)
# `repair_failed` recognises its own saved findings by these two texts, so they must not change.
SRAM_EVIDENCE_START = "its SRAM errors have passed"
UNREPAIRABLE = "its memory cannot be repaired"
REPAIR_PARTS = ("remapped_rows", "bad_pages", "repair_pending")
# These share their memory with the CPU, whose page cache shows as GPU memory in use.
SHARED_MEMORY_MODELS = re.compile(r"\bG[HB]\d+")
LEAK_BYTES = 2 << 30
LEAK_SHARE = 0.1
# A busy GPU may have a process that the exporter cannot see, so more of its memory must be in use.
LEAK_SHARE_WHEN_BUSY = 0.5


def uncorrected(inputs: GpuInput, *, xgmi: bool) -> Answer:
    """Returns a fault if the GPU has uncorrectable errors: on XGMI if `xgmi` is True, or else in any other block."""
    if (gpu := inputs.reading()) is None:
        return UNKNOWN
    counts = {
        block: count
        for (block, severity), count in gpu.ecc_errors_total.items()
        if severity == "uncorrected" and (block == "xgmi_wafl") == xgmi
    }
    if total := sum(counts.values()):
        where = ", ".join(f"{count} in {block}" for block, count in counts.items() if count)
        return Fault(f"uncorrectable errors since the driver loaded: {where}", total)
    return UNKNOWN if failed_to_read(inputs, "ecc", "counters") else HEALTHY


@condition("reset", "clears after reset", RESET, needs=("ecc",))
def ecc_uncorrectable(inputs: GpuInput) -> Answer:
    """The GPU has had an uncorrectable ECC error since the driver loaded. On AMD, the action is `reboot`."""
    answer = uncorrected(inputs, xgmi=False)
    if isinstance(answer, Fault) and VENDORS[inputs.gpu.vendor].error_counts_survive_reset:
        return answer._replace(action="reboot", next_step=RELOAD_AMDGPU)
    return answer


@condition(
    "watch",
    "quiet",
    "Watch whether the errors continue. The driver retires the memory page before a job can use it.",
    1,
    signals=("ecc_deferred",),
    opens="at once",
)
def ecc_deferred(inputs: GpuInput) -> Answer:
    """An AMD GPU's count of deferred errors rose by at least the threshold within `health.window`.

    A deferred error is an uncorrectable error in data that no program has read.
    """
    return judge_growth(inputs, "ecc_deferred", "deferred errors in {part}", "ecc")


@condition(
    "watch",
    "quiet",
    "Watch whether the errors continue, and whether memory rows or pages are being retired.",
    1000,
    signals=("ecc_corrected",),
    opens="at once",
)
def ecc_corrected_rising(inputs: GpuInput) -> Answer:
    """The corrected ECC errors in one hardware block rose by at least the threshold within `health.window`."""
    return judge_growth(inputs, "ecc_corrected", "corrected errors in {part}", "ecc")


@condition(
    "drain",
    "quiet load",
    "Drain the node and run the vendor's memory test, because the errors show only under load. If it passes, run "
    "gpunode-exporter ack ADDRESS.",
    100_000,
    signals=("ecc_corrected",),
    opens="at once",
)
def ecc_corrected_storm(inputs: GpuInput) -> Answer:
    """The corrected ECC errors in one hardware block rose by at least the threshold within `health.window`.

    At the default threshold, errors are frequent enough to slow the GPU and its driver.
    """
    return judge_growth(inputs, "ecc_corrected", "corrected errors in {part}", "ecc")


@condition("reset", "clears", RESET_AFTER_THE_JOB, needs=REPAIR_PARTS)
def repair_pending(inputs: GpuInput) -> Answer:
    """A row remap, a page retirement or another memory repair needs a GPU reset to take effect.

    On AMD, the action is `watch`.
    """
    if (gpu := inputs.reading()) is None:
        return UNKNOWN
    if waiting := [name for name, pending in gpu.repair_pending.items() if pending]:
        return Fault(f"repairs are pending: {', '.join(waiting)}", len(waiting))
    if pages := gpu.bad_pages.get("pending"):
        next_step = "No action is needed. amdgpu retires a memory page when the buffer that contains it is freed."
        return Fault(f"repairs are pending: {pages} bad pages", pages, "watch", next_step)
    return _healthy_if_repairs_are_seen(inputs)


@condition("replace", "clears", REPLACE, needs=REPAIR_PARTS)
def repair_failed(inputs: GpuInput) -> Answer:
    """The GPU's memory cannot be repaired.

    A row could not be remapped, a bad page could not be retired, SRAM errors have passed NVIDIA's RMA threshold, or
    NVIDIA's driver reports the memory as unrepairable.
    """
    if (gpu := inputs.reading()) is None:
        return UNKNOWN
    # Each further flag raises the level, which reopens an acknowledged finding.
    flags = sum(map(bool, (gpu.row_remap_failed, gpu.sram_threshold_exceeded, gpu.memory_unrepairable)))
    if gpu.row_remap_failed:
        return Fault("a row could not be remapped", flags)
    if gpu.sram_threshold_exceeded:
        return Fault(f"{SRAM_EVIDENCE_START} NVIDIA's RMA threshold", flags)
    if gpu.memory_unrepairable:
        return Fault(UNREPAIRABLE, flags)
    if pages := gpu.bad_pages.get("failed"):
        return Fault(f"{pages} bad pages could not be retired", pages)
    # A flag that can no longer be read, for example because the exporter no longer runs as root, has not cleared.
    raised_by = inputs.finding.evidence if inputs.finding else ""
    if raised_by.startswith(SRAM_EVIDENCE_START) and gpu.sram_threshold_exceeded is None:
        return UNKNOWN
    if raised_by == UNREPAIRABLE and gpu.memory_unrepairable is None:
        return UNKNOWN
    return _healthy_if_repairs_are_seen(inputs)


def _healthy_if_repairs_are_seen(inputs: GpuInput) -> Answer:
    gpu = inputs.gpu.reading
    is_hidden_by_mig = gpu and gpu.mig_enabled and not gpu.remapped_rows
    return UNKNOWN if is_hidden_by_mig or failed_to_read(inputs, *REPAIR_PARTS) else HEALTHY


@condition(
    "watch",
    "clears",
    "To turn ECC on, run nvidia-smi -e 1 and then gpunode-exporter reset ADDRESS. If it is off on purpose, set this "
    "finding's action to none.",
)
def ecc_disabled(inputs: GpuInput) -> Answer:
    """The card supports ECC, but ECC is off or will be off after the next reset."""
    if (gpu := inputs.reading("ecc_mode")) is None:
        return UNKNOWN
    if all(gpu.ecc_enabled.values()):
        return HEALTHY
    return Fault("ECC will be off after the next reset" if gpu.ecc_enabled["current"] else "ECC is off")


@condition("watch", "clears", "Jobs can still run, but errors may go unrecorded. Ask the vendor to flash the InfoROM.")
def inforom_corrupt(inputs: GpuInput) -> Answer:
    """NVIDIA's driver says that the card's InfoROM, which records its repairs, is corrupt."""
    if (gpu := inputs.reading()) is None or gpu.inforom_corrupt is None:
        return UNKNOWN
    return Fault("its InfoROM is corrupt") if gpu.inforom_corrupt else HEALTHY


@condition(
    "watch",
    "clears",
    "Find what has the GPU open with fuser -v /dev/nvidia*, and stop it. If there is nothing, run gpunode-exporter "
    "reset ADDRESS.",
    300,
    opens="sustained",
)
def memory_leaked(inputs: GpuInput) -> Answer:
    """GPU memory has been in use with no process for longer than the threshold, in seconds.

    At least 2 GiB and a tenth of the memory must be in use, or half of the memory if the GPU is busy.
    """
    gpu = inputs.reading()
    if gpu is None or gpu.memory is None or not gpu.lists_every_process:
        return UNKNOWN
    used = gpu.memory.used_bytes or 0
    share = LEAK_SHARE_WHEN_BUSY if gpu.utilization_ratio.get("compute") else LEAK_SHARE
    if gpu.processes or used < max(LEAK_BYTES, share * gpu.memory.total_bytes):
        return HEALTHY
    if SHARED_MEMORY_MODELS.search(gpu.identity.model):
        return HEALTHY
    return Fault(f"{used >> 20} MiB of its memory are in use, but it has no process", adds_up=False)


RULES = (
    ecc_uncorrectable,
    ecc_deferred,
    ecc_corrected_rising,
    ecc_corrected_storm,
    repair_pending,
    repair_failed,
    ecc_disabled,
    inforom_corrupt,
    memory_leaked,
)
