"""An NVIDIA GPU's position on its baseboard, which `nvidia-smi -q` prints as "Module ID"."""

import ctypes
import re

from exporter.gpus.nvidia.nvml import call_library, status_error

# "H100 NVL" and "H100 PCIe" are cards, and "H100 80GB HBM3" and "GB200 NVL" are modules.
MODULE_MODELS = re.compile(r"SXM|\bGB\d00\b|\b(PG5\d\d|G?[BH]\d00|H20)\b(?!.*\b(PCIE|NVL)\b)", re.IGNORECASE)
HIGHEST_MODULE_ID = 99


def read_module_id(handle: object) -> int:
    """Returns the GPU's module id. It bypasses the binding, whose wrapper shares one buffer among all threads."""
    module_id = ctypes.c_uint()
    if status := call_library("nvmlDeviceGetModuleId", handle, ctypes.byref(module_id)):
        raise status_error(status, "nvmlDeviceGetModuleId")
    return module_id.value


def slot_of(module_id: int | None, model: str) -> str:
    """Returns the slot, or an empty string for a card that is on no baseboard.

    Modules are numbered from 1. NVML's reference says that other cards answer 0, and drivers also answer 1 for them.
    """
    if not module_id or module_id > HIGHEST_MODULE_ID:
        return ""
    if module_id == 1 and not MODULE_MODELS.search(model):
        return ""
    return str(module_id)
