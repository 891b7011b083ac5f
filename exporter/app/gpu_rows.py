"""What each GPU is doing now, as /health gives it and `status` prints it."""

from exporter.app.gpu_row_record import GpuRow
from exporter.core.gpu import Gpu, HostMemory
from exporter.core.report import Report
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.health.state import Health
from exporter.health.verdict import action_for
from exporter.owners.ownership import owner_names, owner_of, ownership_in

MAX_OWNERS = 16


def gpu_rows(report: Report) -> list[GpuRow]:
    return [_row(gpu, report) for gpu in report.snapshot.gpus]


def _row(gpu: GpuStatus, report: Report) -> GpuRow:
    card = gpu.identity
    row = GpuRow(gpu.address, gpu.vendor, card.index, card.slot, card.model, action_for(gpu, report.snapshot))
    owners = owner_names(report.derive(ownership_in), gpu.address)
    row.owners = owners[:MAX_OWNERS]
    row.owner_count = len(owners)
    row.partitions = len(gpu.partitions or ())
    row.why_unread = _why_unread(gpu, report)
    if gpu.reading and not row.why_unread:
        _fill_values(row, gpu.reading)
        row.may_have_other_owners = _may_have_unnamed_owners(gpu.reading, report, has_owners=bool(owners))
    return row


def _why_unread(gpu: GpuStatus, report: Report) -> str:
    if report.snapshot.paused_until_seconds:
        return "paused"
    if _has_left_the_bus(gpu.address, report.snapshot):
        return "no longer on the PCI bus"
    if gpu.failure and gpu.failure.reason == "lost":
        return "lost by its driver"
    if gpu.failure:
        return f"cannot be read: {gpu.failure.reason.replace('_', ' ')}"
    if gpu.reading is None:
        return "not read yet"
    if gpu.reading.suspended:
        return "asleep"
    if gpu.reading.is_empty:
        return "cannot be read: unsupported"
    return ""


def _has_left_the_bus(address: str, snapshot: Snapshot) -> bool:
    """Returns True if the bus lacks a GPU that it once had. Some virtual machines never show their GPUs there."""
    health = snapshot.find(Health)
    if health is None or snapshot.bus is None or address in snapshot.bus:
        return False
    remembered = health.state.gpus.get(address)
    return bool(remembered and remembered.was_on_bus)


def _fill_values(row: GpuRow, reading: Gpu) -> None:
    row.utilization_ratio = reading.utilization_ratio.get("compute")
    if memory := reading.primary_memory:
        row.memory_used_bytes = memory.used_bytes
        row.memory_total_bytes = memory.total_bytes
        row.is_host_memory = isinstance(memory, HostMemory)
    row.temperature_celsius = max(reading.temperature_celsius.values(), default=None)
    row.power_watts = reading.power_watts
    row.clock_hertz = reading.clock_hertz.get("graphics")
    row.mig_enabled = bool(reading.mig_enabled)
    states = [link.up for link in reading.links]
    if states or not _failed_to_read(reading, "links", "table"):
        row.links = len(states)
        if None not in states:
            row.links_up = states.count(True)


def _failed_to_read(reading: Gpu, *parts: str) -> bool:
    return any(reading.gaps[part].reason != "unsupported" for part in parts if part in reading.gaps)


def _may_have_unnamed_owners(reading: Gpu, report: Report, *, has_owners: bool) -> bool:
    """Returns True if a process has no known owner, or if a GPU with no owner cannot be shown to be free."""
    if any(owner_of(process.pid, report.snapshot, report.config) is None for process in reading.processes):
        return True
    if has_owners or reading.lists_every_process:
        return False
    are_processes_read = report.config.owners.processes and "processes" not in reading.gaps
    return not (are_processes_read and reading.utilization_ratio.get("compute") == 0)
