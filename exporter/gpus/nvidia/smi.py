"""Reads values from nvidia-smi for `hardware-report`, and converts them to the exporter's names and units."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from exporter.config.forms import pci_address
from exporter.core.snapshot import GpuStatus
from exporter.gpus.vendor_tool import MIB, Field, Theirs, ToolExitError, Values, output_of

LINK_STATE = re.compile(r"Link (\d+): (?:([0-9.]+) GB/s|<inactive>)")
LINK_TRAFFIC = re.compile(r"Link (\d+): Data ([RT]x): (\d+) KiB")
DIRECTIONS = {"Rx": "receive", "Tx": "transmit"}


def _ecc() -> Iterator[Field]:
    for family, period in (("ecc_errors_total", "volatile"), ("ecc_lifetime_errors_total", "aggregate")):
        yield Field(f"{family} dram corrected", f"ecc_errors/{period}/dram_correctable")
        yield Field(f"{family} dram uncorrected", f"ecc_errors/{period}/dram_uncorrectable")
        yield Field(f"{family} sram corrected", f"ecc_errors/{period}/sram_correctable")
        sram = f"ecc_errors/{period}/sram_uncorrectable"
        yield Field(f"{family} sram uncorrected", f"{sram} {sram}_parity+{sram}_secded")


FIELDS = (
    *(
        Field(f"gpu_memory_{kind}_bytes", f"fb_memory_usage/{kind}", MIB, 2 * MIB)
        for kind in ("total", "used", "free", "reserved")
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
    *_ecc(),
    Field("gpu_remapped_rows corrected", "remapped_rows/remapped_row_corr"),
    Field("gpu_remapped_rows uncorrected", "remapped_rows/remapped_row_unc"),
    Field(
        "gpu_bad_pages retired",
        "retired_pages/multiple_single_bit_retirement/retired_count+retired_pages/double_bit_retirement/retired_count",
    ),
    Field("gpu_pcie_generation", "pci/pci_gpu_link_info/pcie_gen/current_link_gen"),
    Field("gpu_pcie_width_lanes", "pci/pci_gpu_link_info/link_widths/current_link_width"),
    Field("gpu_pcie_errors_total replay", "pci/replay_counter"),
)


async def ask(_: Sequence[GpuStatus]) -> Values:
    """Runs nvidia-smi and returns its values for each GPU."""
    # The daemon imports this module with the vendor table, and has no use for a parser of XML.
    from xml.etree import ElementTree

    gpus = ElementTree.fromstring(await output_of("nvidia-smi", "--query", "--xml-format")).findall("gpu")
    link_text = ""
    with suppress(ToolExitError):
        for flags in (["--status"], ["--getthroughput", "d"]):
            link_text += (await output_of("nvidia-smi", "nvlink", *flags)).decode(errors="replace")
    sections = re.split(r"(?m)^(?=GPU \d)", link_text)
    return {
        pci_address(gpu.attrib["id"]): {field.series: field.read(gpu.findtext) for field in FIELDS}
        | dict(_links("".join(section for section in sections if f"(UUID: {gpu.findtext('uuid')})" in section)))
        for gpu in gpus
    }


def _links(text: str) -> Iterator[tuple[str, Theirs]]:
    speeds = dict(LINK_STATE.findall(text))
    # A card that has no bridge fitted lists its links too.
    if not any(speeds.values()):
        return
    for port, speed in speeds.items():
        yield f"link_up nvlink {port}", Theirs(float(bool(speed)))
        if speed:
            yield f"link_capacity_bytes_per_second nvlink {port}", Theirs(float(speed) * 1e9, 1e6)
    for port, direction, kib in LINK_TRAFFIC.findall(text):
        if speeds.get(port):
            yield f"link_{DIRECTIONS[direction]}_bytes_total nvlink {port}", Theirs(int(kib) * 1024)
