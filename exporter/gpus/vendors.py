"""The vendor table: all that the rest of the exporter knows about a vendor."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, get_args

from exporter.base.records import Reason
from exporter.config import Config
from exporter.core.gpu import Vendor
from exporter.core.kernel_event import KernelEvent
from exporter.core.snapshot import GpuStatus
from exporter.gpus.amd import amdgpu_messages, amdsmi_source, sysfs_source
from exporter.gpus.amd import reset as amd_reset
from exporter.gpus.amd import smi as amd_smi
from exporter.gpus.nvidia import nvml_source, nvrm_messages
from exporter.gpus.nvidia import reset as nvidia_reset
from exporter.gpus.nvidia import smi as nvidia_smi
from exporter.gpus.reset import NodeFacts, ResetGroup, ResetOutcome
from exporter.gpus.reset_tool import ToolRunner
from exporter.gpus.source import BackendSpec
from exporter.gpus.vendor_tool import Values

NVML = BackendSpec("nvml", nvml_source, queues_xids=True, keeps_answers=True)
# AMD SMI is not thread-safe before ROCm 7.2.
AMDSMI = BackendSpec("amdsmi", amdsmi_source, one_thread=True, keeps_answers=True)
AMD_SYSFS = BackendSpec("sysfs", sysfs_source, keeps_answers=True)
AMD_BACKENDS = {"auto": (AMDSMI, AMD_SYSFS), "amdsmi": (AMDSMI,), "sysfs": (AMD_SYSFS,)}


class VendorRow(NamedTuple):
    """Everything that differs between the vendors, for one vendor."""

    pci_id: int
    non_gpu_device_ids: tuple[int, ...]  # devices of a display class that are not GPUs
    is_enabled: Callable[[Config], bool]
    backends: Callable[[Config], Sequence[BackendSpec]]  # best first
    finds_gpus_off_the_bus: bool  # as NVML does under WSL
    compute_platform: str
    device_file_prefix: str  # before `Identity.minor`
    kernel_driver: str
    kernel_events: Sequence[KernelEvent]
    logs_resets: bool
    error_counts_survive_reset: bool
    ask_tool: Callable[[Sequence[GpuStatus]], Awaitable[Values]]  # for `hardware-report`
    reset_tool: str
    plan_reset: Callable[[Sequence[str], NodeFacts], list[ResetGroup]]  # runs in the daemon
    reset: Callable[[ResetGroup, ToolRunner], ResetOutcome]  # runs in the `reset` command
    suggestions: Mapping[Reason, str]  # for a GPU that cannot be read

    @property
    def logged_events(self) -> list[str]:
        return [event.name for event in self.kernel_events if event.is_counted]


def _row(vendor: Vendor) -> VendorRow:
    """Returns the vendor's row. It uses `match` instead of a dict, so that mypy reports a vendor with no row."""
    match vendor:
        case "amd":
            return VendorRow(
                pci_id=0x1002,
                non_gpu_device_ids=(0x4752, 0x515E),  # Rage XL and ES1000, the BMC displays of older servers
                is_enabled=lambda config: config.amd.enabled,
                backends=lambda config: AMD_BACKENDS[config.amd.backend],
                finds_gpus_off_the_bus=False,
                compute_platform="ROCm",
                device_file_prefix="renderD",
                kernel_driver="amdgpu",
                kernel_events=amdgpu_messages.EVENTS,
                logs_resets=True,
                error_counts_survive_reset=True,
                ask_tool=amd_smi.ask,
                reset_tool=amd_reset.TOOL,
                plan_reset=amd_reset.plan,
                reset=amd_reset.reset,
                suggestions={
                    "no_library": "Install AMD SMI, set amd.rocm_path, or set amd.backend to auto to use sysfs.",
                    "no_driver": "Load the driver: sudo modprobe amdgpu",
                    "version_mismatch": "Set amd.rocm_path to one complete ROCm installation, or amd.backend to sysfs.",
                    "no_permission": "Add the exporter's user to the render and video groups.",
                },
            )
        case "nvidia":
            return VendorRow(
                pci_id=0x10DE,
                non_gpu_device_ids=(),
                is_enabled=lambda config: config.nvidia.enabled,
                backends=lambda config: (NVML,),
                finds_gpus_off_the_bus=True,
                compute_platform="CUDA",
                device_file_prefix="nvidia",
                kernel_driver="nvidia",
                kernel_events=nvrm_messages.EVENTS,
                logs_resets=False,
                error_counts_survive_reset=False,
                ask_tool=nvidia_smi.ask,
                reset_tool=nvidia_reset.TOOL,
                plan_reset=nvidia_reset.plan,
                reset=nvidia_reset.reset,
                suggestions={
                    "no_library": "Install the NVIDIA driver's libnvidia-ml.so.1. In a container, set "
                    "NVIDIA_DRIVER_CAPABILITIES=utility and use the NVIDIA runtime.",
                    "no_driver": "Load the driver: sudo modprobe nvidia",
                    "version_mismatch": "After a driver upgrade, reload the kernel module or reboot. If the message "
                    "names pynvml: pip uninstall pynvml nvidia-ml-py3 && pip install --force-reinstall nvidia-ml-py",
                    "no_permission": "Give the exporter's user, or its container, access to /dev/nvidia*.",
                },
            )


VENDORS: dict[Vendor, VendorRow] = {vendor: _row(vendor) for vendor in get_args(Vendor)}
