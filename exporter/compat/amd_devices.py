"""Lists AMD's GPUs as device-metrics-exporter does, with its labels. It treats each partition as a GPU."""

from typing import NamedTuple

from exporter.compat.sole_owner import sole_owner_labels
from exporter.core.family import Labels
from exporter.core.gpu import Partition
from exporter.core.report import Report
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.owners.ownership import ownership_in

LABELS = (
    "gpu_id", "gpu_uuid", "hostname", "serial_number", "card_model", "card_series", "card_vendor", "driver_version",
    "vbios_version", "deployment_mode", "gpu_partition_id", "gpu_compute_partition_type", "gpu_memory_partition_type",
    "namespace", "pod", "container", "job_id", "job_user", "job_partition",
)  # fmt: skip
DEPLOYMENT_MODES = {"": "baremetal", "virtual_function": "vm_vf", "passthrough": "vm_pf"}


class Device(NamedTuple):
    """An unpartitioned card, or one partition of a card, with its values for LABELS."""

    gpu: GpuStatus
    partition: Partition | None
    labels: Labels

    @property
    def is_first(self) -> bool:
        """Returns True if this device carries the values that belong to the whole card, such as its power."""
        return self.partition is None or self.partition.id == 0


def devices_in(report: Report) -> list[Device]:
    """Returns every AMD device, including those of a card that cannot be read."""
    devices = []
    first_ids = _first_gpu_ids(report.snapshot)
    for gpu in report.snapshot.gpus:
        if gpu.vendor != "amd":
            continue
        partitions: tuple[Partition | None, ...] = gpu.partitions or (None,)
        for gpu_id, partition in enumerate(partitions, first_ids[gpu.address]):
            labels = (
                str(gpu_id),
                *_card_labels(gpu, partition, report.snapshot.hostname),
                *_partition_labels(gpu, partition),
                *sole_owner_labels(report, gpu, partition, lambda owner: (owner.namespace, owner.pod, owner.container)),
                *_job_labels(report, gpu, partition),
            )
            devices.append(Device(gpu, partition, labels))
    return devices


def driven_addresses(snapshot: Snapshot) -> set[str]:
    """Returns the address of each card that is on the bus and bound to amdgpu."""
    return {address for address, device in (snapshot.bus or {}).items() if device.kernel_driver == "amdgpu"}


def _first_gpu_ids(snapshot: Snapshot) -> dict[str, int]:
    """Returns the `gpu_id` of each card's first device. They count from 0 in the order of PCI addresses.

    A card that is ignored, or has never been read, is taken to be partitioned like the others, so that the cards after
    it keep their numbers.
    """
    cards = [gpu for gpu in snapshot.gpus if gpu.vendor == "amd"]
    counts = {gpu.address: len(gpu.partitions) or 1 for gpu in cards if gpu.partitions is not None}
    usual_count = max(counts.values(), default=1)
    first_ids, next_id = {}, 0
    for address in sorted(driven_addresses(snapshot) | {gpu.address for gpu in cards}):
        first_ids[address] = next_id
        next_id += counts.get(address, usual_count)
    return first_ids


def _card_labels(gpu: GpuStatus, partition: Partition | None, hostname: str) -> Labels:
    identity = gpu.identity
    # AMD's dashboards select and count devices by `gpu_uuid` alone, so no two in a cluster may share one.
    uuid = identity.uuid or f"{hostname}/{gpu.address}"
    if partition and partition.id:
        uuid += f"/{partition.id}"
    return (
        uuid,
        hostname,
        identity.serial,
        identity.part_number or identity.model,
        identity.model,
        "AMD",
        identity.driver_version,
        identity.vbios_version,
        DEPLOYMENT_MODES[identity.virtualization],
    )


def _partition_labels(gpu: GpuStatus, partition: Partition | None) -> Labels:
    if partition:
        compute_mode, _, memory_mode = partition.profile.lower().partition("/")
        return str(partition.id), compute_mode, memory_mode or "none"
    if gpu.identity.memory_partition_mode:
        return "0", "spx", gpu.identity.memory_partition_mode.lower()
    return "0", "none", "none"


def _job_labels(report: Report, gpu: GpuStatus, partition: Partition | None) -> Labels:
    (job_id,) = sole_owner_labels(report, gpu, partition, lambda owner: (owner.slurm_job,))
    user, slurm_partition = report.derive(_job_details).get(job_id, ("", ""))
    return job_id, user, slurm_partition


def _job_details(report: Report) -> dict[str, tuple[str, str]]:
    """Returns the user and the Slurm partition of each job. The Prolog's values win over those of a process."""
    details: dict[str, tuple[str, str]] = {}
    owners = {holding.owner for holding in report.derive(ownership_in).memory_bytes if holding.owner.slurm_job}
    for owner in sorted(owners, key=lambda owner: (owner.source == "process", owner)):
        user, slurm_partition = details.get(owner.slurm_job, ("", ""))
        details[owner.slurm_job] = user or owner.user, slurm_partition or owner.slurm_partition
    return details
