"""What this node cannot detect. Silence about these is not health."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from exporter.checks.model import Opinion, check
from exporter.config import Config
from exporter.readings.gpu import Gpu
from exporter.readings.snapshot import Snapshot


class BlindSpot(NamedTuple):
    applies: Callable[[Gpu], object]
    unseen: str
    fix: str


OF_A_GPU = {
    "ecc": BlindSpot(
        lambda gpu: not gpu.ecc_errors_total,
        "Memory errors",
        "Turn ECC on if the card has it: nvidia-smi -e 1, or amdgpu's RAS. In a virtual machine, watch the host.",
    ),
    "link_state": BlindSpot(
        lambda gpu: gpu.links and all(link.up is None for link in gpu.links),
        "A link going down",
        "On MI300 and later, upgrade amdgpu to ROCm 6.4's or later. In a virtual machine, watch the host.",
    ),
    "link_peers": BlindSpot(
        lambda gpu: any(link.protocol == "xgmi" and not link.peer for link in gpu.links),
        "The far end of an XGMI link",
        "Upgrade amdgpu to 6.16.6 or later, or set amd.slot_order.",
    ),
    "row_remaps": BlindSpot(
        lambda gpu: gpu.mig_enabled and not gpu.remapped_rows,
        "Remapped rows",
        "The driver hides them while MIG instances exist. Look between slicings.",
    ),
}


@check("blind_spot")
def blind_spot(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """Appears, as unknown, for each thing that this node cannot detect. It leaves the overall status alone."""
    awake = {gpu.address: gpu.reading for gpu in snapshot.gpus if gpu.reading and not gpu.reading.suspended}
    for name, spot in OF_A_GPU.items():
        if blind := [address for address, gpu in awake.items() if spot.applies(gpu)]:
            where = "any GPU" if len(blind) == len(awake) else ", ".join(blind)
            yield Opinion("unknown", f"{spot.unseen} cannot be seen on {where}", spot.fix, name, advisory=True)
    if snapshot.gpus and (health := snapshot.health):
        if health.kernel_log_failure or not config.health.read_kernel_log:
            why = health.kernel_log_failure.detail if health.kernel_log_failure else "it is switched off"
            message = f"Xids 79, 119 and 120, and amdgpu's resets, can be missed without the kernel log ({why})"
            fix = "Run as root, or grant CAP_SYSLOG as the systemd unit does. In a container, mount /dev/kmsg."
            yield Opinion("unknown", message, fix, "kernel_log", advisory=True)
        if health.lacks_state_dir:
            message = "Findings and the list of GPUs are lost with a restart"
            yield Opinion("unknown", message, "Set health.state_dir.", "state", advisory=True)
    if snapshot.gpus and snapshot.bus is None and not snapshot.simulated:
        message = "The PCI bus cannot be seen, so a GPU that the driver drops goes unnoticed after a restart"
        yield Opinion("unknown", message, "Mount the host's /sys, and set --path.sysfs.", "pci_bus", advisory=True)
    if snapshot.gpus and snapshot.surveys.caches is not None and snapshot.surveys.helper is None:
        fix = "Run gpunode-exporter cache-helper as root, and set jit_cache.workloads."
        yield Opinion("unknown", "The JIT caches of running jobs are not seen", fix, "workload_caches", advisory=True)


CHECKS = (blind_spot,)
