"""Reads values from amd-smi for `hardware-report`, and converts them to the exporter's names and units."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import json

from exporter.core.snapshot import GpuStatus
from exporter.gpus.vendor_tool import MIB, Field, Theirs, ToolError, ToolExitError, Values, output_of

FIELDS = (
    *(Field(f"gpu_memory_{kind}_bytes", f"mem_usage/{kind}_vram", MIB, 2 * MIB) for kind in ("total", "used", "free")),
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
PARTS = ("--usage", "--power", "--temperature", "--mem-usage", "--ecc-blocks", "--pcie", "--clock")
# The generation for each speed in GT/s. This repeats the table in card.py on purpose, so as to check it.
PCIE_GENERATIONS: dict[object, int] = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}
LINK_STATES = {"U": 1, "D": 0}
PAGE_STATES = {"retired": "retired", "pending": "pending", "un_res": "failed"}


async def ask(ours: Sequence[GpuStatus]) -> Values:
    """Runs amd-smi and returns its values for each GPU. `ours` are the exporter's own readings of those GPUs."""
    if any(gpu.reading and gpu.reading.suspended for gpu in ours):
        raise ToolError("amd-smi was not run, as it would wake a suspended card")
    # Partitions can repeat their card's address, and only the first has the card's values.
    numbers = {gpu["bdf"]: gpu["gpu"] for gpu in reversed(await _answer("list"))}
    try:
        metrics = await _answer("metric", *PARTS, "--energy")
    except ToolExitError:
        # On a virtual function it has no --energy.
        metrics = await _answer("metric", *PARTS)
    values = {gpu["gpu"]: dict(_metrics(gpu)) for gpu in _gpu_list(metrics)}
    # Bad pages and links are not compared if this release of amd-smi lacks them, or prints them differently.
    with suppress(ToolExitError, LookupError, TypeError):
        for gpu in _gpu_list(await _answer("bad-pages")):
            values[gpu["gpu"]] |= dict(_bad_pages(gpu))
    with suppress(ToolExitError, LookupError, TypeError):
        cards = [str(numbers[gpu.address]) for gpu in ours if gpu.address in numbers]
        for number, series, theirs in _links(await _answer("xgmi", "--gpu", *cards), ours):
            values[number][series] = theirs
    return {address: values[number] for address, number in numbers.items()}


async def _answer(command: str, *flags: str) -> Any:
    return json.decode(await output_of("amd-smi", command, "--json", *flags))


def _gpu_list(answer: Any) -> Any:
    return answer["gpu_data"] if isinstance(answer, dict) else answer


def _at(document: Any, path: str) -> object:
    for key in (*path.split("/"), "value"):
        if isinstance(document, dict):
            document = document.get(key)
    return document


def _metrics(gpu: Any) -> Iterator[tuple[str, Theirs]]:
    yield from ((field.series, field.read(partial(_at, gpu))) for field in FIELDS)
    yield "gpu_pcie_generation", Theirs(PCIE_GENERATIONS.get(_at(gpu, "pcie/speed")))


def _bad_pages(gpu: Any) -> Iterator[tuple[str, Theirs]]:
    for key, state in PAGE_STATES.items():
        # amd-smi prints a single page without a list around it, and a sentence if there are no pages.
        pages = [] if gpu[key] == "No bad pages found." else gpu[key]
        if isinstance(pages, dict):
            pages = [pages]
        yield f"gpu_bad_pages {state}", Theirs(len(pages) if isinstance(pages, list) else None)


def _links(answer: Any, ours: Sequence[GpuStatus]) -> Iterator[tuple[int, str, Theirs]]:
    """Yields the GPU number, the series and amd-smi's value for the state and the traffic of each link.

    amd-smi reports traffic by peer, so traffic is compared only where the exporter knows the peer.
    """
    ports = {(gpu.address, link.peer): link.port for gpu in ours if gpu.reading for link in gpu.reading.links}
    for gpu in answer["xgmi_metric"][0]:
        for link in gpu["link_metrics"]["links"]:
            if (port := ports.get((gpu["bdf"], link["bdf"]))) is not None:
                for direction, key in (("receive", "read"), ("transmit", "write")):
                    field = Field(f"link_{direction}_bytes_total xgmi {port}", key, 1024)
                    yield gpu["gpu"], field.series, field.read(partial(_at, link))
    for gpu in answer["link_port_status"]:
        for port, state in enumerate(gpu["link_status"]):
            if state in LINK_STATES:
                yield gpu["gpu"], f"link_up xgmi {port}", Theirs(LINK_STATES[state])
