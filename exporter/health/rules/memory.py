"""Memory errors and their repair. Lifetime counts, and repairs that are done, are no finding."""

import re

from exporter.gpus.vendors import VENDORS
from exporter.health.rule import HEALTHY, UNKNOWN, Answer, Fault, GpuInput, condition
from exporter.health.rules.shared import RESET, RESET_AFTER_THE_JOB, failed_to_read, grown

REPLACE = "Drain the GPU and have it replaced. Keep the output of doctor --json for the vendor."
RELOAD_AMDGPU = (
    "Drain the node, and reboot it or reload amdgpu: a reset leaves the count as it is. Or test the GPU, and then run "
    "gpunode-exporter ack ADDRESS. Replace it if this comes back."
)
SRAM_WORN = "its SRAM errors have passed NVIDIA's limit for a return"
UNREPAIRABLE = "its memory cannot be repaired"
REPAIR_PARTS = ("remapped_rows", "bad_pages", "repair_pending")
# These share their memory with the CPU, whose page cache shows as GPU memory in use.
SHARED_MEMORY_MODELS = re.compile(r"\bG[HB]\d+")
LEAK_BYTES = 2 << 30
LEAK_SHARE = 0.1
# A GPU that is busy may have a process that we have missed.
LEAK_SHARE_WHEN_BUSY = 0.5


def uncorrected(inputs: GpuInput, *, xgmi: bool) -> Answer:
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
    """An uncorrectable ECC error since the driver loaded. On AMD it is `reboot`."""
    answer = uncorrected(inputs, xgmi=False)
    if isinstance(answer, Fault) and VENDORS[inputs.gpu.vendor].error_counts_survive_reset:
        return answer._replace(action="reboot", next_step=RELOAD_AMDGPU)
    return answer


@condition(
    "watch",
    "quiet",
    "See whether it goes on. The page is retired before a job can use it.",
    1,
    signals=("ecc_deferred",),
    opens="at once",
)
def ecc_deferred(inputs: GpuInput) -> Answer:
    """This many deferred errors within `health.window`: uncorrectable data that nothing has used (AMD)."""
    return grown(inputs, "ecc_deferred", "deferred errors in {part}", "ecc")


@condition(
    "watch",
    "quiet",
    "See whether it goes on, and whether rows or pages are being retired.",
    1000,
    signals=("ecc_corrected",),
    opens="at once",
)
def ecc_corrected_rising(inputs: GpuInput) -> Answer:
    """This many corrected errors in one block within `health.window`."""
    return grown(inputs, "ecc_corrected", "corrected errors in {part}", "ecc")


@condition(
    "drain",
    "quiet load",
    "Drain the GPU and run the vendor's memory test, since the errors stop whenever it is idle. If it passes, run "
    "gpunode-exporter ack ADDRESS.",
    100_000,
    signals=("ecc_corrected",),
    opens="at once",
)
def ecc_corrected_storm(inputs: GpuInput) -> Answer:
    """This many corrected errors in one block within `health.window`: a rate that slows the GPU and its driver."""
    return grown(inputs, "ecc_corrected", "corrected errors in {part}", "ecc")


@condition("reset", "clears", RESET_AFTER_THE_JOB, needs=REPAIR_PARTS)
def repair_pending(inputs: GpuInput) -> Answer:
    """A row remap, a page retirement or another repair waits for a reset. On AMD it is only watched."""
    if (gpu := inputs.reading()) is None:
        return UNKNOWN
    if waiting := [name for name, pending in gpu.repair_pending.items() if pending]:
        return Fault(f"repairs are pending: {', '.join(waiting)}", len(waiting))
    if pages := gpu.bad_pages.get("pending"):
        next_step = "Nothing is needed: amdgpu retires a page when the buffer that holds it is freed."
        return Fault(f"repairs are pending: {pages} bad pages", pages, "watch", next_step)
    return _healthy_if_repairs_are_seen(inputs)


@condition("replace", "clears", REPLACE, needs=REPAIR_PARTS)
def repair_failed(inputs: GpuInput) -> Answer:
    """A row could not be remapped, a bad page could not be retired, or NVIDIA's driver gives the memory up."""
    if (gpu := inputs.reading()) is None:
        return UNKNOWN
    # A further flag is worse, and so brings an acknowledged finding back.
    flags = sum(map(bool, (gpu.row_remap_failed, gpu.sram_threshold_exceeded, gpu.memory_unrepairable)))
    if gpu.row_remap_failed:
        return Fault("a row could not be remapped", flags)
    if gpu.sram_threshold_exceeded:
        return Fault(SRAM_WORN, flags)
    if gpu.memory_unrepairable:
        return Fault(UNREPAIRABLE, flags)
    if pages := gpu.bad_pages.get("failed"):
        return Fault(f"{pages} bad pages could not be retired", pages)
    # A flag that cannot be read any more, as after the exporter has lost root, has not cleared.
    raised_by = inputs.finding.evidence if inputs.finding else ""
    if (raised_by == SRAM_WORN and gpu.sram_threshold_exceeded is None) or (
        raised_by == UNREPAIRABLE and gpu.memory_unrepairable is None
    ):
        return UNKNOWN
    return _healthy_if_repairs_are_seen(inputs)


def _healthy_if_repairs_are_seen(inputs: GpuInput) -> Answer:
    gpu = inputs.gpu.reading
    is_hidden_by_mig = gpu and gpu.mig_enabled and not gpu.remapped_rows
    return UNKNOWN if is_hidden_by_mig or failed_to_read(inputs, *REPAIR_PARTS) else HEALTHY


@condition(
    "watch",
    "clears",
    "Turn it on with nvidia-smi -e 1 and gpunode-exporter reset ADDRESS, or set this finding's action to none.",
)
def ecc_disabled(inputs: GpuInput) -> Answer:
    """The card has ECC, and it is off or will be after the next reset."""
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
    "End what holds the device: see fuser -v /dev/nvidia*. If nothing does, run gpunode-exporter reset ADDRESS.",
    300,
    opens="sustained",
)
def memory_leaked(inputs: GpuInput) -> Answer:
    """Memory has been in use with no process for this many seconds: 2 GiB and a tenth of it, or half if it is busy."""
    gpu = inputs.reading()
    if gpu is None or gpu.memory is None or not gpu.lists_every_process:
        return UNKNOWN
    used = gpu.memory.used_bytes or 0
    share = LEAK_SHARE_WHEN_BUSY if gpu.utilization_ratio.get("compute") else LEAK_SHARE
    if gpu.processes or used < max(LEAK_BYTES, share * gpu.memory.total_bytes):
        return HEALTHY
    if SHARED_MEMORY_MODELS.search(gpu.identity.model):
        return HEALTHY
    return Fault(f"{used >> 20} MiB are in use, and it has no process", adds_up=False)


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
