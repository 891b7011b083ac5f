from exporter.collectors.family import Subject, one_of, per_gpu
from exporter.readings.gpu import RECOVERY_ACTIONS


class ReliabilityCollector(Subject):
    """Memory errors and their repair. A GPU's blocks never overlap, so they can be summed."""

    title = "ECC and repair"
    families = (
        per_gpu(
            "ecc_errors_total",
            "ECC errors since the driver loaded: corrected, uncorrected or deferred. Blocks are dram and sram on "
            "NVIDIA (all, where a card cannot tell them apart), and amdgpu's RAS blocks on AMD, where umc is the "
            "HBM and xgmi_wafl counts the errors of every XGMI link.",
            lambda gpu: gpu.ecc_errors_total,
            by=("block", "severity"),
        ),
        per_gpu(
            "ecc_lifetime_errors_total",
            "ECC errors over the card's life, repaired ones included (NVML aggregate counts).",
            lambda gpu: gpu.ecc_lifetime_errors_total,
            by=("block", "severity"),
        ),
        per_gpu(
            "ecc_enabled",
            "1 if ECC is on: current, or pending for after the next reset (NVIDIA).",
            lambda gpu: gpu.ecc_enabled,
            by=("mode",),
        ),
        per_gpu(
            "gpu_remapped_rows",
            "Memory rows replaced by spares, by the severity of the errors that caused it (NVIDIA, Ampere on).",
            lambda gpu: gpu.remapped_rows,
            by=("severity",),
        ),
        per_gpu(
            "gpu_row_remap_failed",
            "1 if a row has ever failed to be remapped (NVIDIA).",
            lambda gpu: gpu.row_remap_failed,
        ),
        per_gpu(
            "gpu_bad_pages",
            "Memory pages with errors: retired, and on AMD also pending and failed (could not be retired).",
            lambda gpu: gpu.bad_pages,
            by=("state",),
        ),
        per_gpu(
            "gpu_repair_pending",
            "1 if a repair waits for a GPU reset: row_remap, page_retirement, channel or tpc (NVIDIA).",
            lambda gpu: gpu.repair_pending,
            by=("repair",),
        ),
        per_gpu(
            "gpu_recovery_action",
            "1 for the action that NVIDIA's driver asks for, which is none on a healthy GPU.",
            lambda gpu: one_of(RECOVERY_ACTIONS, gpu.recovery_action),
            by=("action",),
        ),
    )
