"""What nvidia-smi and amd-smi say, under the exporter's names and in its units."""

import re
import subprocess
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

from msgspec import json

from exporter.config.forms import pci_address

TOOL_SECONDS = 40
MIB = 1 << 20


class Field(NamedTuple):
    """`series` is a family and the values of its labels after `gpu`. `paths` are alternatives, as releases differ."""

    series: str
    paths: str
    scale: float = 1
    tolerance: float = 0


def _nvidia_ecc() -> Iterator[Field]:
    for family, period in (("ecc_errors_total", "volatile"), ("ecc_lifetime_errors_total", "aggregate")):
        yield Field(f"{family} dram corrected", f"ecc_errors/{period}/dram_correctable")
        yield Field(f"{family} dram uncorrected", f"ecc_errors/{period}/dram_uncorrectable")
        yield Field(f"{family} sram corrected", f"ecc_errors/{period}/sram_correctable")


NVIDIA_FIELDS = (
    *(
        Field(f"gpu_memory_{it}_bytes", f"fb_memory_usage/{it}", MIB, 2 * MIB)
        for it in ("total", "used", "free", "reserved")
    ),
    Field("gpu_utilization_ratio compute", "utilization/gpu_util", 0.01, 0.1),
    Field("gpu_utilization_ratio memory", "utilization/memory_util", 0.01, 0.1),
    Field("gpu_temperature_celsius core", "temperature/gpu_temp", 1, 2),
    Field("gpu_temperature_celsius memory", "temperature/memory_temp", 1, 2),
    Field("gpu_temperature_margin_celsius", "temperature/gpu_temp_tlimit", 1, 2),
    Field("gpu_temperature_limit_celsius core slowdown", "temperature/gpu_temp_slow_threshold"),
    Field(
        "gpu_power_watts",
        "gpu_power_readings/average_power_draw gpu_power_readings/power_draw power_readings/power_draw",
        1,
        15,
    ),
    Field(
        "gpu_power_limit_watts", "gpu_power_readings/current_power_limit power_readings/enforced_power_limit", 1, 0.01
    ),
    Field("gpu_clock_hertz sm", "clocks/sm_clock", 1e6, 3e7),
    Field("gpu_clock_hertz memory", "clocks/mem_clock", 1e6),
    Field("gpu_clock_max_hertz sm", "max_clocks/sm_clock", 1e6),
    *(
        Field(
            f"gpu_throttle_seconds_total {reason}",
            f"clocks_event_reasons_counters/clocks_event_reasons_counters_{tag}",
            1e-6,
            0.1,
        )
        for reason, tag in (
            ("power_cap", "sw_power_cap"),
            ("software_thermal", "sw_therm_slowdown"),
            ("hardware_thermal", "hw_therm_slowdown"),
        )
    ),
    *_nvidia_ecc(),
    Field("gpu_remapped_rows corrected", "remapped_rows/remapped_row_corr"),
    Field("gpu_remapped_rows uncorrected", "remapped_rows/remapped_row_unc"),
    Field("gpu_pcie_generation", "pci/pci_gpu_link_info/pcie_gen/current_link_gen"),
    Field("gpu_pcie_width_lanes", "pci/pci_gpu_link_info/link_widths/current_link_width"),
    Field("gpu_pcie_errors_total replay", "pci/replay_counter"),
)
AMD_FIELDS = (
    *(Field(f"gpu_memory_{it}_bytes", f"mem_usage/{it}_vram", MIB, 2 * MIB) for it in ("total", "used", "free")),
    Field("gpu_utilization_ratio compute", "usage/gfx_activity", 0.01, 0.1),
    Field("gpu_utilization_ratio memory", "usage/umc_activity", 0.01, 0.1),
    Field("gpu_temperature_celsius core", "temperature/edge", 1, 2),
    Field("gpu_temperature_celsius hotspot", "temperature/hotspot", 1, 2),
    Field("gpu_temperature_celsius memory", "temperature/mem", 1, 2),
    Field("gpu_power_watts", "power/socket_power", 1, 15),
    # amd-smi rounds the unit of 2^-16 J to 15.3 microjoules.
    Field("gpu_energy_joules_total", "energy/total_energy_consumption", 2**-16 / 15.3e-6, 50),
    Field("gpu_clock_hertz graphics", "clock/gfx_0/clk", 1e6, 3e7),
    Field("gpu_clock_hertz memory", "clock/mem_0/clk", 1e6),
    Field("gpu_pcie_width_lanes", "pcie/width"),
    Field("gpu_pcie_errors_total replay", "pcie/replay_count"),
    Field("gpu_pcie_errors_total recovery", "pcie/l0_to_recovery_count"),
    Field("gpu_pcie_errors_total nak_sent", "pcie/nak_sent_count"),
    *(
        Field(f"ecc_errors_total {block} {severity}ed", f"ecc_blocks/{block.upper()}/{severity}able_count")
        for block in ("umc", "sdma", "gfx", "mmhub", "xgmi_wafl")
        for severity in ("correct", "uncorrect")
    ),
)
Values = dict[str, dict[Field, float | None]]  # by PCI address


def ask_nvidia_smi() -> Values:
    gpus = ElementTree.fromstring(_run("nvidia-smi", "--query", "--xml-format")).findall("gpu")
    return {
        pci_address(gpu.attrib["id"]): {
            field: _first_number(field, map(gpu.findtext, field.paths.split())) for field in NVIDIA_FIELDS
        }
        for gpu in gpus
    }


def ask_amd_smi() -> Values:
    addresses = {gpu["gpu"]: gpu["bdf"] for gpu in json.decode(_run("amd-smi", "list", "--json"))}
    parts = ("usage", "power", "temperature", "mem-usage", "ecc-blocks", "pcie", "energy", "clock")
    answer = json.decode(_run("amd-smi", "metric", "--json", *(f"--{part}" for part in parts)))
    return {
        addresses[gpu["gpu"]]: {field: _first_number(field, iter([_at(gpu, field.paths)])) for field in AMD_FIELDS}
        for gpu in (answer["gpu_data"] if isinstance(answer, dict) else answer)
    }


def _run(*command: str) -> bytes:
    return subprocess.run(command, capture_output=True, timeout=TOOL_SECONDS, check=True).stdout


def _at(document: Any, path: str) -> object:
    for key in (*path.split("/"), "value"):
        if isinstance(document, dict):
            document = document.get(key)
    return document


def _first_number(field: Field, texts: Iterator[object]) -> float | None:
    numbers = (re.match(r"-?[0-9]+(\.[0-9]+)?", str(text)) for text in texts)
    return next((float(number[0]) * field.scale for number in numbers if number), None)
