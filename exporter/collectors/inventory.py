from collections.abc import Iterator

from exporter.checks.report import Report
from exporter.collectors.family import Family, Row, Subject, per_gpu, per_node, per_partition
from exporter.readings.gpu import Gpu


def _identities(report: Report) -> Iterator[Row]:
    for gpu in report.snapshot.gpus:
        who = gpu.identity
        index = "" if who.index is None else str(who.index)
        yield (gpu.address, gpu.vendor, index, who.model, who.uuid, who.serial, who.architecture, who.driver_version), 1


def _on_bus(report: Report) -> dict[str, int]:
    if report.snapshot.bus is None:
        return {}
    vendors = [device.vendor for device in report.snapshot.bus.values() if not device.passed_through]
    return {vendor: vendors.count(vendor) for vendor in ("amd", "nvidia")}


def _compute_capability(gpu: Gpu) -> float | None:
    capability = gpu.identity.compute_capability
    return float("{}.{}".format(*capability)) if capability else None


class InventoryCollector(Subject):
    """Which GPUs there are, and which of them answered."""

    title = "Inventory"
    families = (
        Family(
            "gpu_info",
            "A GPU's identity, as last read: it stays while the GPU is down. What was never read is empty.",
            ("gpu", "vendor", "index", "model", "uuid", "serial", "architecture", "driver_version"),
            _identities,
        ),
        per_node(
            "gpu_up",
            "1 if this reading reached the GPU.",
            lambda report: {
                gpu.address: gpu.reading is not None for gpu in report.snapshot.gpus if gpu.reading or gpu.failure
            },
            by=("gpu",),
        ),
        per_node(
            "gpu_failure_info",
            "Why this reading did not reach the GPU.",
            lambda report: {(gpu.address, gpu.failure.reason): 1 for gpu in report.snapshot.gpus if gpu.failure},
            by=("gpu", "reason"),
        ),
        per_gpu(
            "gpu_missing_info",
            "A part of the GPU's reading that is left off the page, and why.",
            lambda gpu: {(part, gap.reason): 1 for part, gap in gpu.gaps.items()},
            by=("part", "reason"),
        ),
        per_node(
            "gpu_source_info",
            "The source that gave this reading of the GPU: nvml, amdsmi, sysfs or demo.",
            lambda report: {(gpu.address, gpu.source): 1 for gpu in report.snapshot.gpus if gpu.source},
            by=("gpu", "source"),
        ),
        per_gpu(
            "gpu_suspended",
            "1 if the card is in runtime suspend. It is then left asleep, and has no values (AMD).",
            lambda gpu: gpu.suspended,
        ),
        per_node(
            "gpus_expected",
            "GPUs that are on the PCI bus, are listed by a library, or are remembered; or "
            "health.expected_gpus if that is more.",
            lambda report: max(len(report.snapshot.gpus), report.config.health.expected_gpus or 0),
        ),
        per_node(
            "gpus_usable",
            "GPUs that this reading reached.",
            lambda report: (
                None
                if report.snapshot.paused_until_seconds
                else sum(gpu.reading is not None for gpu in report.snapshot.gpus)
            ),
        ),
        per_node(
            "gpus_on_bus", "GPUs on the PCI bus, less those set aside for virtual machines.", _on_bus, ("vendor",)
        ),
        per_gpu("gpu_compute_capability", "CUDA compute capability, such as 9.0 (NVIDIA).", _compute_capability),
        per_gpu("gpu_mig_enabled", "1 if MIG is on (NVIDIA).", lambda gpu: gpu.mig_enabled),
        per_partition(
            "gpu_partition_info",
            "A MIG GPU instance, or an AMD compute partition. A card in one piece has none.",
            lambda partition: {(partition.profile, partition.uuid): 1},
            by=("profile", "uuid"),
        ),
    )
