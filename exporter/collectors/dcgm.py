"""dcgm-exporter's default metrics, under the names, units and labels that it had up to 4.8."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from exporter.checks.report import Report
from exporter.collectors.family import Family, Row, Subject
from exporter.readings.gpu import Gpu, Partition
from exporter.readings.owners import Owner
from exporter.readings.snapshot import GpuStatus

MIB = 1 << 20
NOBODY = Owner("process")
LABELS = (
    "gpu",
    "UUID",
    "pci_bus_id",
    "device",
    "modelName",
    "Hostname",
    "hostname",
    "DCGM_FI_DRIVER_VERSION",
    "GPU_I_ID",
    "GPU_I_PROFILE",
    "namespace",
    "pod",
    "container",
    "hpc_job",
)


class Field(NamedTuple):
    name: str
    help: str
    read: Callable[[Gpu], float | None]
    scale: float = 1
    type: str = "gauge"
    of_instance: Callable[[Partition], float | None] | None = None


def _free(part: Partition) -> int | None:
    total, used = part.memory_total_bytes, part.memory_used_bytes
    return None if total is None or used is None else total - used


def _busy(name: str, engine: str) -> Field:
    return Field(
        f"DEV_{name}_UTIL", f"Utilisation of {engine}, in percent.", lambda gpu: gpu.utilization_ratio.get(engine), 100
    )


def _active(name: str, unit: str) -> Field:
    return Field(f"PROF_{name}", f"Activity of {unit}, as a ratio.", lambda gpu: gpu.activity_ratio.get(unit))


def _memory(name: str, part: str, of_instance: Callable[[Partition], float | None] | None = None) -> Field:
    return Field(
        f"DEV_FB_{name}",
        f"Memory {part}, in MiB.",
        lambda gpu: getattr(gpu.memory, f"{part}_bytes", None),
        1 / MIB,
        of_instance=of_instance,
    )


FIELDS = (
    Field(
        "DEV_SM_CLOCK",
        "SM clock, or AMD's graphics clock, in MHz.",
        lambda gpu: gpu.clock_hertz.get("sm", gpu.clock_hertz.get("graphics")),
        1e-6,
    ),
    Field("DEV_MEM_CLOCK", "Memory clock, in MHz.", lambda gpu: gpu.clock_hertz.get("memory"), 1e-6),
    Field(
        "DEV_GPU_TEMP",
        "Core temperature, or else the hotspot's, in Celsius.",
        lambda gpu: gpu.temperature_celsius.get("core", gpu.temperature_celsius.get("hotspot")),
    ),
    Field("DEV_MEMORY_TEMP", "Memory temperature, in Celsius.", lambda gpu: gpu.temperature_celsius.get("memory")),
    Field("DEV_POWER_USAGE", "Power, in watts.", lambda gpu: gpu.power_watts),
    Field("DEV_TOTAL_ENERGY_CONSUMPTION", "Energy, in mJ.", lambda gpu: gpu.energy_joules_total, 1000, "counter"),
    Field("DEV_PCIE_REPLAY_COUNTER", "PCIe replays.", lambda gpu: gpu.pcie_errors_total.get("replay"), type="counter"),
    _busy("GPU", "compute"),
    _busy("MEM_COPY", "memory"),
    _busy("ENC", "encoder"),
    _busy("DEC", "decoder"),
    _memory("FREE", "free", _free),
    _memory("USED", "used", lambda part: part.memory_used_bytes),
    _memory("RESERVED", "reserved"),
    _memory("TOTAL", "total", lambda part: part.memory_total_bytes),
    Field(
        "DEV_CORRECTABLE_REMAPPED_ROWS",
        "Rows remapped for corrected errors.",
        lambda gpu: gpu.remapped_rows.get("corrected"),
        type="counter",
    ),
    Field(
        "DEV_UNCORRECTABLE_REMAPPED_ROWS",
        "Rows remapped for uncorrected errors.",
        lambda gpu: gpu.remapped_rows.get("uncorrected"),
        type="counter",
    ),
    Field("DEV_ROW_REMAP_FAILURE", "1 if a remap has failed.", lambda gpu: gpu.row_remap_failed),
    _active("GR_ENGINE_ACTIVE", "graphics"),
    _active("SM_ACTIVE", "sm"),
    _active("SM_OCCUPANCY", "sm_occupancy"),
    _active("PIPE_TENSOR_ACTIVE", "tensor"),
    _active("DRAM_ACTIVE", "dram"),
    Field("PROF_PCIE_TX_BYTES", "PCIe bytes sent each second.", lambda gpu: gpu.pcie_transmit_bytes_per_second),
    Field("PROF_PCIE_RX_BYTES", "PCIe bytes received each second.", lambda gpu: gpu.pcie_receive_bytes_per_second),
)


def _labels(report: Report, gpu: GpuStatus, part: Partition | None = None) -> tuple[str, ...]:
    who, host, place = gpu.identity, report.snapshot.hostname, (gpu.address, str(part.id) if part else "")
    held = [holding for holding in report.owners.memory_bytes if holding.gpu == gpu.address]
    # Totals are an owner's only if it has every piece to itself.
    pieces = {place[1]} if part or not gpu.partitions else {str(it.id) for it in gpu.partitions}

    def sole(name: Callable[[Owner], tuple[str, ...]]) -> tuple[str, ...]:
        claims = {(it.partition, name(it.owner)) for it in held if it.partition in pieces and name(it.owner)[0]}
        names = {claim for _, claim in claims}
        return names.pop() if len(names) == 1 and len(claims) == len(pieces) else name(NOBODY)

    domain, _, rest = gpu.address.upper().partition(":")
    return (
        "" if who.index is None else str(who.index),
        who.uuid,
        f"{domain:0>8}:{rest}",
        "" if who.minor is None else f"{'nvidia' if gpu.vendor == 'nvidia' else 'renderD'}{who.minor}",
        who.model,
        host,
        host,
        who.driver_version,
        place[1],
        part.profile if part else "",
        *sole(lambda owner: (owner.namespace, owner.pod, owner.container)),
        *sole(lambda owner: (owner.slurm_job,)),
    )


def _family(field: Field) -> Family:
    def scaled(value: float | None) -> float | None:
        return None if value is None else round(value * field.scale, 6)

    def rows(report: Report) -> Iterator[Row]:
        for gpu in report.snapshot.gpus if report.config.compat.dcgm else ():
            if gpu.reading and gpu.reading.mig_enabled and gpu.reading.partitions and field.of_instance:
                yield from ((_labels(report, gpu, it), scaled(field.of_instance(it))) for it in gpu.reading.partitions)
            elif gpu.reading:
                yield _labels(report, gpu), scaled(field.read(gpu.reading))

    return Family(field.name, field.help, LABELS, rows, "DCGM_FI_", field.type)


def _last_xids(report: Report) -> Iterator[Row]:
    tallies = report.snapshot.health.state.tallies if report.snapshot.health else ()
    latest = {
        it.gpu: int(it.event) for it in sorted(tallies, key=lambda it: it.last_at_seconds) if it.event.isdecimal()
    }
    for gpu in report.snapshot.gpus if report.config.compat.dcgm else ():
        if gpu.address in latest or (gpu.reading and gpu.reading.xids_seen):
            yield _labels(report, gpu), latest.get(gpu.address, 0)


class DcgmCollector(Subject):
    title = "DCGM"
    families = (
        *map(_family, FIELDS),
        Family("DEV_XID_ERRORS", "The code of the last Xid, or 0.", LABELS, _last_xids, "DCGM_FI_"),
    )
