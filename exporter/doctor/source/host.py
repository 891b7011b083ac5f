"""The operating system and the CPU. Nothing here can hang, so it runs in the server."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil

from exporter.base import units
from exporter.base.meminfo import total_memory_bytes
from exporter.base.sysfs import optional_text
from exporter.doctor.readings import Host

# The first processor's block has all that is needed, and reading every core's is slow on a large host.
CPUINFO_BYTES = 8192
EXTENSIONS = {
    "flags": {"avx": "avx", "avx2": "avx2", "avx512": "avx512f", "fma": "fma"},
    "Features": {"neon": "asimd", "sve": "sve"},
}
# Arm processors give a part number and no name.
ARM_PARTS = {"0xd0c": "Neoverse N1", "0xd40": "Neoverse V1", "0xd49": "Neoverse N2", "0xd4f": "Neoverse V2"}


def read_host(procfs: str, sysfs: str) -> Host:
    cpu: dict[str, str] = {}
    with suppress(OSError), Path(procfs, "cpuinfo").open(errors="replace") as file:
        cpu = dict(reversed(re.findall(r"(?m)^([\w ]+?)\s*: (.*)$", file.read(CPUINFO_BYTES))))
    system = "Linux"
    with suppress(OSError, ValueError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    part = cpu.get("CPU part", "")
    return Host(
        os=units.text(system),
        kernel=os.uname().release,
        machine=os.uname().machine,
        cpu_model=units.text(cpu.get("model name") or ARM_PARTS.get(part, f"Arm part {part}" if part else "")),
        physical_cores=psutil.cpu_count(logical=False),
        logical_cores=psutil.cpu_count(),
        memory_bytes=total_memory_bytes(procfs) or psutil.virtual_memory().total,
        cpu_extensions={
            name: flag in cpu[key].split() for key in EXTENSIONS if key in cpu for name, flag in EXTENSIONS[key].items()
        },
        product_name=units.text(optional_text(f"{sysfs}/class/dmi/id/product_name")),
    )
