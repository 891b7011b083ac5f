"""Reads an AMD card's identity and its partitions.

Both backends take these from sysfs. AMD SMI's UUID and name for one card differ between releases, and would change a
GPU's labels whenever one backend took over from the other.
"""

import os
import re
from pathlib import Path

from exporter.base import units
from exporter.base.sysfs import names_in, optional_text
from exporter.core.gpu import Identity, Partition, Virtualization

MODEL_NAMES = "/usr/share/libdrm/amdgpu.ids"
# MI210, the MI300 family and the MI350 family, as a guest sees them.
VIRTUAL_FUNCTION_IDS = re.compile("0x(7410|74b.|75b.)")
# Raven and Picasso. Later APUs are recognised by the format of their metrics table, but these two have no table.
APUS_WITHOUT_A_TABLE = ("0x15dd", "0x15d8")
# Radeon Pro VII, MI50, MI100 and MI210. A bridge can join these PCIe cards, and numbers them from 0 in each hive.
BRIDGED_CARD_IDS = re.compile("0x(66a.|738.|740f)")
# The CPU flag `hypervisor`, by its number in the kernel's `cpufeatures.h`. amdgpu detects passthrough the same way.
X86_FEATURE_HYPERVISOR = "009F"


def bound_addresses(sysfs: str) -> list[str]:
    return [name for name in names_in(f"{sysfs}/bus/pci/drivers/amdgpu") if ":" in name]


def module_version(sysfs: str) -> str:
    """Returns amdgpu's version, or an empty string for the in-kernel driver. Only AMD's packaged driver has one."""
    return units.text(optional_text(f"{sysfs}/module/amdgpu/version"))


def driver_version(sysfs: str) -> str:
    return module_version(sysfs) or os.uname().release


def is_virtual_function(device: str) -> bool:
    return Path(device, "physfn").exists() or bool(VIRTUAL_FUNCTION_IDS.fullmatch(optional_text(f"{device}/device")))


def is_mi300a(device: str) -> bool:
    """Returns True for an MI300A. It is an APU, but has a discrete card's metrics table and counts as a card."""
    return optional_text(f"{device}/device") == "0x74a0"


def read_identity(sysfs: str, address: str) -> Identity:
    device = f"{sysfs}/bus/pci/devices/{address}"
    unique_id = units.text(optional_text(f"{device}/unique_id"))
    addresses = bound_addresses(sysfs)
    targets = (node.get("gfx_target_version", 0) for _, node in _compute_nodes(sysfs, address, partitioned=False))
    target = next(targets, 0)
    return Identity(
        index=addresses.index(address) if address in addresses else None,
        model=units.text(optional_text(f"{device}/product_name") or _model_by_id(device)),
        uuid=f"GPU-{unique_id}" if unique_id.strip("0") else "",
        serial=units.text(optional_text(f"{device}/serial_number")),
        architecture=f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else "",
        driver_version=driver_version(sysfs),
        minor=next((int(name[7:]) for name in names_in(f"{device}/drm") if re.fullmatch("renderD[0-9]+", name)), None),
        is_integrated=optional_text(f"{device}/device") in APUS_WITHOUT_A_TABLE,
        vbios_version=units.text(optional_text(f"{device}/vbios_version")),
        part_number=units.text(optional_text(f"{device}/product_number")),
        slot=_slot(device),
        memory_partition_mode=units.text(optional_text(f"{device}/current_memory_partition")),
        virtualization=_virtualization(sysfs, device),
    )


def _virtualization(sysfs: str, device: str) -> Virtualization:
    """Returns how a virtual machine was given the card, or an empty string on bare metal."""
    if is_virtual_function(device):
        return "virtual_function"
    cpu = optional_text(f"{sysfs}/devices/system/cpu/modalias")
    if cpu.startswith("cpu:type:x86") and X86_FEATURE_HYPERVISOR in cpu.split(","):
        return "passthrough"
    return ""


def _slot(device: str) -> str:
    """Returns the module's position on its baseboard, or an empty string if it has none or the driver does not say."""
    if BRIDGED_CARD_IDS.fullmatch(optional_text(f"{device}/device")):
        return ""
    position = optional_text(f"{device}/xgmi_physical_id")
    return position if re.fullmatch("[0-9]{1,2}", position) else ""


def partition_mode(device: str) -> str:
    """Returns the partition mode, such as CPX/NPS4, or an empty string if the card is not partitioned."""
    compute = optional_text(f"{device}/current_compute_partition")
    if compute in ("", "SPX", "UNKNOWN"):
        return ""
    return units.text(f"{compute}/{optional_text(f'{device}/current_memory_partition')}").rstrip("/")


def read_partitions(sysfs: str, address: str, mode: str) -> tuple[Partition, ...]:
    nodes = _compute_nodes(sysfs, address, partitioned=True) if mode else []
    return tuple(
        Partition(
            number,
            mode,
            memory_total_bytes=_properties(f"{folder}/mem_banks/0").get("size_in_bytes") or None,
            minor=node.get("drm_render_minor"),
        )
        for number, (folder, node) in enumerate(nodes)
    )


def compute_node_ids(sysfs: str, address: str, *, partitioned: bool) -> list[str]:
    """Returns the KFD `gpu_id` of the card, or of each of its partitions."""
    return [optional_text(f"{folder}/gpu_id") for folder, _ in _compute_nodes(sysfs, address, partitioned=partitioned)]


def _compute_nodes(sysfs: str, address: str, *, partitioned: bool) -> list[tuple[str, dict[str, int]]]:
    """Returns a card's nodes in the KFD topology. A partition's number takes the place of the PCI function."""
    domain, bus, slot, function = (int(part, 16) for part in re.split("[:.]", address))
    location = bus << 8 | slot << 3 | function
    mask = 0xFFF8 if partitioned and function == 0 else 0xFFFF
    topology = f"{sysfs}/class/kfd/kfd/topology/nodes"
    folders = [f"{topology}/{name}" for name in sorted(names_in(topology), key=lambda name: name.zfill(8))]
    nodes = []
    for folder in folders:
        node = _properties(folder)
        is_on_this_card = node.get("domain", 0) == domain and node.get("location_id", -1) & mask == location
        if node.get("simd_count") and is_on_this_card:
            nodes.append((folder, node))
    return nodes


def _properties(folder: str) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"(?m)^(\w+) (\d+)$", optional_text(f"{folder}/properties"))}


def _model_by_id(device: str) -> str:
    """Looks up the model in libdrm's list. Radeon cards and virtual functions have no product name of their own."""
    device_id, revision = (optional_text(f"{device}/{name}").removeprefix("0x") for name in ("device", "revision"))
    match = re.search(rf"(?mi)^{re.escape(device_id)},\s*{re.escape(revision)},\s*(.+)$", optional_text(MODEL_NAMES))
    return match[1] if match else f"AMD GPU 1002:{device_id}"
