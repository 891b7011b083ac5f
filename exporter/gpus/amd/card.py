"""Builds one card's reading, in the same way whichever backend supplies the values."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from exporter.base import units
from exporter.base.records import Failure, SourceError
from exporter.base.sysfs import ReadError, link_name, names_in, optional_text, read_attribute, read_int, read_text
from exporter.config import Config
from exporter.core.gpu import Gpu, GpuProcess, HostMemory, Memory, Partition
from exporter.gpus.amd import identity, xgmi
from exporter.gpus.amd.dies import partition_utilization, read_dies
from exporter.gpus.amd.files import HWMON_LIMITS, PAGE_STATES, CardFiles
from exporter.gpus.amd.gtt import read_gtt
from exporter.gpus.amd.table import ApuTableError, Table
from exporter.gpus.kept import KeptAnswers
from exporter.gpus.source import Parts, checked_memory, require_signs_of_life

TEMPERATURES = {"core": "temperature_edge", "hotspot": "temperature_hotspot", "memory": "temperature_mem"}
ACTIVITIES = {"compute": "average_gfx_activity", "memory": "average_umc_activity"}
CLOCKS = {"graphics": ("current_gfxclks", "current_gfxclk"), "memory": ("current_uclk",)}
RESIDENCIES = {
    "power_cap": "ppt_residency_acc",
    "prochot": "prochot_residency_acc",
    "socket_thermal": "socket_thm_residency_acc",
    "regulator_thermal": "vr_thm_residency_acc",
    "memory_thermal": "hbm_thm_residency_acc",
}
# The bits of `indep_throttle_status`, from `pm/swsmu/inc/amdgpu_smu.h`. Limits on current count as the power cap.
# It has bits for PROCHOT too, which the driver sets for neither MI100 nor MI200.
THROTTLE_BITS = {
    "power_cap": (*range(8), *range(16, 24)),
    "socket_thermal": (32, 33, 35, 36, 37, 42, 43),
    "regulator_thermal": (38, 39, 40, 41, 44, 45),
    "memory_thermal": (34,),
}
PCIE_ERRORS = {
    "replay": "pcie_replay_count_acc",
    "replay_rollover": "pcie_replay_rover_count_acc",
    "recovery": "pcie_l0_to_recov_count_acc",
    "nak_sent": "pcie_nak_sent_count_acc",
    "nak_received": "pcie_nak_rcvd_count_acc",
}
PCIE_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
NO_TABLE = Table((0, 0), {})


class Limits(NamedTuple):
    """The limits that a card's hardware and firmware set, with the reasons why any are missing."""

    temperature_celsius: dict[tuple[str, str], float]
    pcie_generation: int | None
    pcie_width_lanes: int | None
    gaps: dict[str, Failure]


def is_asleep(device: str) -> bool:
    return _runtime_status(device) in ("suspended", "suspending")


def _runtime_status(device: str) -> str:
    return optional_text(f"{device}/power/runtime_status")


def require_driver(device: str) -> tuple[int, int]:
    """Raises unless the card is bound to amdgpu. Returns a value that changes each time that it is bound again."""
    if (driver := link_name(f"{device}/driver")) == "amdgpu":
        with suppress(OSError):
            link = os.lstat(f"{device}/driver")
            return link.st_ino, link.st_ctime_ns
        driver = ""
    try:
        Path(device, "vendor").stat()
    except FileNotFoundError:
        raise SourceError("lost", "it is no longer on the PCI bus") from None
    except OSError as error:
        raise SourceError.from_os_error(error, device) from None
    raise SourceError("not_found", f"it is bound to {driver or 'no driver'}, not to amdgpu")


class Card:
    """Reads one AMD card, and keeps what seldom changes: its identity, XGMI peers, partitions and limits."""

    def __init__(
        self, config: Config, address: str, values: CardFiles, driver_link: tuple[int, int], clock: Callable[[], float]
    ) -> None:
        self.driver_link = driver_link  # from `require_driver`
        self._sysfs = config.sampling.sysfs
        self._slot_order = config.amd.slot_order
        self._address = address
        self._values = values
        self._device = values.device
        self._identity = identity.read_identity(self._sysfs, address)
        self._module_version = identity.module_version(self._sysfs)
        self._virtual = identity.is_virtual_function(self._device)
        self._is_mi300a = identity.is_mi300a(self._device)
        self._wants_processes = config.owners.processes
        self._wants_partition_memory = config.compat.amd
        self._node_ids: list[str] = []
        self._peers: dict[int, str] = {}
        self._partitions: tuple[Partition, ...] = ()
        self._kept = KeptAnswers(clock)
        self._energy_accumulator = 0

    def read(self, times_told_to_forget: int) -> Gpu:
        """Returns a reading of the card. Cached limits are read again if `times_told_to_forget` has changed."""
        if is_asleep(self._device):
            return Gpu(self._identity, suspended=True)
        if not self._identity.architecture:
            # The driver registers a card's compute node a moment after it binds the card.
            self._identity = identity.read_identity(self._sysfs, self._address)
        if not (self._peers and all(self._peers.values())):
            self._peers = xgmi.read_peers(self._device)
        try:
            gpu = require_signs_of_life(self._read_awake(times_told_to_forget))
        except SourceError:
            # Linux 7.2 fails the reads of a card that was suspended after the check above, or is still resuming.
            if is_asleep(self._device) or _runtime_status(self._device) == "resuming":
                return Gpu(self._identity, suspended=True)
            raise
        if not (gpu.memory or gpu.temperature_celsius):
            # The kernel links a card to its driver first, and makes these files when the driver has set it up.
            raise SourceError("not_found", "amdgpu has not finished setting it up")
        return gpu

    def _read_table(self, parts: Parts) -> Table:
        """Returns the metrics table, or NO_TABLE if the card has none. Raises if the GPU does not answer.

        The memory files answer from the driver's own records, so the table is what shows that the GPU is alive.
        Reading it gives EPERM during a reset (EBUSY on Linux 7.2), ETIME or EREMOTEIO if the power firmware is hung,
        and EACCES after a fatal RAS error on MI300.
        """
        try:
            return self._values.table()
        except SourceError as error:
            failure = error.failure
            if isinstance(error, ApuTableError):
                self._identity = replace(self._identity, is_integrated=True)
            # EOPNOTSUPP comes from a chip that has no table, and from firmware that a reset left stopped. The same
            # flag then fails every sensor too (`dpm_enabled` in `pm/swsmu/amdgpu_smu.c`), so no history is needed.
            if isinstance(error, ReadError) and (failure.reason != "unsupported" or self._values.sensors_are_silent()):
                reason = "error" if failure.reason == "unsupported" else failure.reason
                raise SourceError(reason, f"the driver fails to read {failure.detail}", failure.origin) from None
            parts.record_gap("table", error)
            return NO_TABLE

    def _read_awake(self, times_told_to_forget: int) -> Gpu:
        parts, values = Parts(), self._values
        table = self._read_table(parts)
        order = xgmi.slot_order(self._slot_order, table, self._module_version)

        def from_table(*fields: str, otherwise: Callable[[], float] | None = None) -> float:
            for field in fields:
                if (value := table.get(field)) is not None:
                    return value
            if otherwise is None:
                raise SourceError("unsupported")
            return otherwise()

        def temperature(sensor: str) -> float:
            return units.celsius(from_table(TEMPERATURES[sensor], otherwise=lambda: values.temperature_celsius(sensor)))

        def utilization(engine: str) -> float:
            return units.ratio(from_table(ACTIVITIES[engine], otherwise=lambda: values.busy_percent(engine)))

        def power() -> float:
            return units.watts(from_table("current_socket_power", "average_socket_power", otherwise=values.power_watts))

        def pcie_errors(error: str) -> int:
            # Before table 1.4 there is a file for replays alone.
            has_file = error == "replay" and table.version == (1, 3)
            return units.count(from_table(PCIE_ERRORS[error], otherwise=values.pcie_replays if has_file else None))

        temperatures = parts.each("temperature", list(TEMPERATURES), temperature)
        ecc_errors = self._ecc_errors(parts)
        throttle_active = self._throttle_active(table)
        throttle_ticks, firmware_ticks = ({}, None) if throttle_active else _ticks(parts, table)
        power_limit = parts.one("power_limit", lambda: units.watts(values.power_limit_watts()))
        memory = parts.one("memory", self._memory)
        partitions = parts.one("partitions", self._read_partitions) or ()
        limits = self._current_limits(table, temperatures, (times_told_to_forget, partitions))
        parts.gaps |= limits.gaps
        sums_memory = self._wants_partition_memory and bool(partitions)
        processes = self._read_processes() if self._wants_processes or sums_memory else ()
        dies = read_dies(parts, table, partitions)
        return Gpu(
            self._identity,
            gaps=parts.gaps,
            suspended=False,
            memory=memory,
            host_memory=parts.one("host_memory", lambda: self._host_memory(memory)),
            partitions=partitions,
            processes=processes if self._wants_processes else (),
            partition_memory_used_bytes=_memory_by_partition(partitions, processes) if sums_memory else {},
            partition_utilization_ratio=partition_utilization(dies),
            dies=dies,
            utilization_ratio=parts.each("utilization", list(ACTIVITIES), utilization),
            temperature_celsius=temperatures,
            temperature_limit_celsius=limits.temperature_celsius,
            fan_speed_ratio=parts.one("fan", lambda: units.ratio(values.fan_percent())),
            power_watts=parts.one("power", power),
            power_limit_watts=power_limit,
            power_setting_watts={"requested": power_limit} if power_limit else {},
            energy_joules_total=parts.one("energy", lambda: self._energy(table)),
            clock_hertz=parts.each("clock", CLOCKS, lambda fields: units.hertz(from_table(*fields))),
            throttle_active=throttle_active,
            throttle_ticks_total=throttle_ticks,
            firmware_ticks_total=firmware_ticks,
            firmware_timestamp=table.get("firmware_timestamp") or None,
            ecc_errors_total=ecc_errors,
            bad_pages=parts.one("bad_pages", lambda: self._bad_pages(ecc_errors)) or {},
            fatal_errors=values.fatal_errors(),
            pcie_generation=parts.one("pcie_link", lambda: _generation(table.number("pcie_link_speed") / 10)),
            pcie_width_lanes=parts.one("pcie_link", lambda: units.lanes(table.number("pcie_link_width"))),
            pcie_max_generation=limits.pcie_generation,
            pcie_max_width_lanes=limits.pcie_width_lanes,
            pcie_errors_total=parts.each("pcie_errors", list(PCIE_ERRORS), pcie_errors),
            links=xgmi.read_links(parts, table, self._peers, order, virtual=self._virtual),
            xgmi_bytes_total=xgmi.read_totals(parts, table),
        )

    def _current_limits(self, table: Table, sensors: Iterable[str], circumstances: object) -> Limits:
        """Returns the limits, which are cached for a minute unless the card is reset or `circumstances` change."""
        energy = table.get("energy_accumulator") or 0
        if energy < self._energy_accumulator:
            self._kept.forget()
        self._energy_accumulator = energy
        return self._kept.get(
            "limits",
            lambda: self._read_limits(sensors),
            stamp=(circumstances, *sensors),
            keep_if=lambda limits: all(gap.reason == "unsupported" for gap in limits.gaps.values()),
        )

    def _read_limits(self, sensors: Iterable[str]) -> Limits:
        parts = Parts()
        temperatures = parts.each(
            "temperature_limit",
            product(sensors, HWMON_LIMITS),
            lambda which: units.celsius(self._values.temperature_limit_celsius(*which)),
        )
        generation = parts.one("pcie_max", self._pcie_max_generation)
        width = parts.one("pcie_max", lambda: units.lanes(read_int(f"{self._device}/max_link_width")))
        return Limits(temperatures, generation, width, parts.gaps)

    def _memory(self) -> Memory:
        total, used = self._values.vram_bytes(is_apu=self._is_mi300a or self._identity.is_integrated)
        return checked_memory(total, total - used, used)

    def _host_memory(self, vram: Memory | None) -> HostMemory:
        if self._is_mi300a:
            # It has no VRAM. What AMD SMI reports as its VRAM is a part of its GTT.
            return read_gtt(self._device, None, is_apu=True)
        return read_gtt(self._device, vram, is_apu=self._identity.is_integrated)

    def _read_partitions(self) -> tuple[Partition, ...]:
        mode = identity.partition_mode(self._device)
        if not self._partitions or self._partitions[0].profile != mode:
            self._partitions = identity.read_partitions(self._sysfs, self._address, mode)
        if mode and not self._partitions:
            raise SourceError("unsupported", "the KFD topology does not show them")
        return self._partitions

    def _read_processes(self) -> tuple[GpuProcess, ...]:
        """Returns the processes with memory on this card. KFD also lists each GPU that a process can merely see."""
        folder = f"{self._sysfs}/class/kfd/kfd/proc"
        pids = [name for name in names_in(folder) if name.isdecimal()]
        if not pids:
            return ()
        if len(self._node_ids) != max(len(self._partitions), 1):
            self._node_ids = identity.compute_node_ids(self._sysfs, self._address, partitioned=bool(self._partitions))
        processes = []
        for pid in pids:
            for number, node_id in enumerate(self._node_ids):
                try:
                    used = read_attribute(f"{folder}/{pid}/vram_{node_id}").strip()
                except SourceError:
                    continue
                if used.isdigit() and int(used):
                    processes.append(GpuProcess(int(pid), int(used), number if self._partitions else None))
        return tuple(processes)

    @property
    def _is_instinct(self) -> bool:
        """True for the gfx9 architectures. Among the cards that have a readable table, these are the Instinct cards."""
        return self._identity.architecture.startswith("gfx9")

    def _throttle_active(self, table: Table) -> dict[str, bool]:
        status = table.get("indep_throttle_status")
        # RDNA 3 sets the hotspot's bit when it is idle.
        if status is None or not self._is_instinct:
            return {}
        return {reason: any(status >> bit & 1 for bit in bits) for reason, bits in THROTTLE_BITS.items()}

    def _energy(self, table: Table) -> float:
        # In table 1.3 only Instinct cards count in the documented unit, and the second die of an MI250 reads 0.
        # MI100's counter has 32 bits, and so wraps after four minutes of load (`smu11_driver_if_arcturus.h`).
        documented = table.version >= (1, 4) or (self._is_instinct and self._identity.architecture != "gfx908")
        if not (documented and table.get("energy_accumulator")):
            raise SourceError("unsupported")
        return units.count(table.number("energy_accumulator")) / 2**16

    def _ecc_errors(self, parts: Parts) -> dict[tuple[str, str], int]:
        files = self._values.ecc_files()

        def counts(block: str) -> dict[str, int]:
            if block not in files:
                raise SourceError("unsupported")
            return {severity: units.count(n) for severity, n in self._values.ecc_counts(block, files[block]).items()}

        blocks = parts.each("ecc", list(files) or ["umc"], counts)
        errors = {}
        for block, severities in blocks.items():
            for severity, count in sorted(severities.items()):
                errors[block, severity] = count
        return errors

    def _bad_pages(self, ecc_errors: dict[tuple[str, str], int]) -> dict[str, int]:
        pages = self._values.bad_pages()
        # Linux 6.1 looks a page up by its number in place of its address, and so calls every page failed
        # (`amdgpu_ras_badpages_read`). A page in another state, or a deferred count, shows that the driver is fixed.
        if pages.keys() == {"failed"} and ("umc", "deferred") not in ecc_errors:
            return {"unknown": pages["failed"]}
        return {state: pages[state] for state in PAGE_STATES.values()}

    def _pcie_max_generation(self) -> int:
        speed = read_text(f"{self._device}/max_link_speed").partition(" ")[0]
        return _generation(float(speed) if speed.replace(".", "", 1).isdecimal() else 0)


def _memory_by_partition(partitions: tuple[Partition, ...], processes: tuple[GpuProcess, ...]) -> dict[int, int]:
    """Returns the memory that processes hold on each partition. Sysfs has a figure of its own only for the card."""
    used_bytes = {partition.id: 0 for partition in partitions}
    for process in processes:
        if process.partition in used_bytes:
            used_bytes[process.partition] += process.memory_bytes or 0
    return used_bytes


def _ticks(parts: Parts, table: Table) -> tuple[dict[str, int], int | None]:
    """Returns the firmware's throttled ticks by reason, and its total number of ticks."""
    throttled = parts.each("throttle", RESIDENCIES, lambda field: units.count(table.number(field)))
    return throttled, parts.one("throttle", lambda: units.count(table.number("accumulation_counter")))


def _generation(gigatransfers_per_second: float) -> int:
    if gigatransfers_per_second not in PCIE_GENERATIONS:
        raise SourceError("unsupported")
    return PCIE_GENERATIONS[gigatransfers_per_second]
