"""Builds one NVIDIA GPU's reading. `nvmlDeviceGetPcieThroughput` is never called, because it sleeps for 20 ms."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from exporter.base import units
from exporter.base.records import Failure, SourceError
from exporter.base.sysfs import sees_host_processes
from exporter.config import Config
from exporter.core.gpu import Gpu, Identity, Memory, Partition, XidsSeen
from exporter.gpus.nvidia import damage, dcgm_extras, reliability, throttle
from exporter.gpus.nvidia.gpm import Activity, Gpm
from exporter.gpus.nvidia.kept import Getters
from exporter.gpus.nvidia.link_quality import LinkQuality
from exporter.gpus.nvidia.nvlink import FIRST_WITH_NVLINK_5, LINK_COUNT_FIELD, LINK_SPEED_FIELD, NvLinks
from exporter.gpus.nvidia.nvml import CORRUPTED_INFOROM, Fields, call, field_or_getter, statuses_seen
from exporter.gpus.nvidia.occupancy import (
    ProcessList,
    is_mig_enabled,
    read_card_memory,
    read_mig_instances,
    read_processes,
)
from exporter.gpus.nvidia.process_use import divide_utilization
from exporter.gpus.nvidia.slot import read_module_id, slot_of
from exporter.gpus.nvidia.unified_memory import UNIFIED_CHIPS, read_unified_memory
from exporter.gpus.nvidia.xid_listener import XidListener
from exporter.gpus.source import Parts, first_supported, require_signs_of_life

T = TypeVar("T")
ARCHITECTURES = {
    2: "kepler",
    3: "maxwell",
    4: "pascal",
    5: "volta",
    6: "turing",
    7: "ampere",
    8: "ada",
    9: "hopper",
    10: "blackwell",
    13: "rubin",
}
CLOCKS = {"graphics": 0, "sm": 1, "memory": 2, "video": 3}
CODECS = {"encoder": "nvmlDeviceGetEncoderUtilization", "decoder": "nvmlDeviceGetDecoderUtilization"}
TEMPERATURE_LIMITS = {
    ("core", "shutdown"): 0,
    ("core", "slowdown"): 1,
    ("memory", "max_operating"): 2,
    ("core", "max_operating"): 3,
}
MEMORY_TEMPERATURE_FIELD = 82
ENERGY_FIELD = 83
AVERAGE_POWER_FIELD = 185
INSTANT_POWER_FIELD = 186
POWER_LIMIT_FIELD = 190
MARGIN_LIMIT_FIELDS = {"shutdown": 193, "slowdown": 194, "memory_max_operating": 195, "max_operating": 196}
PCIE_ERROR_FIELDS = {"replay": 94, "replay_rollover": 95, "recovery": 169}
HYPERVISOR_MODES = (3, 4)  # vGPU and vSGA


class DeviceHistory:
    """The state of one GPU that lasts as long as the worker. Its Device is discarded after each failed reading."""

    def __init__(self, xids: XidListener, clock: Callable[[], float]) -> None:
        self.xids = xids
        self.link_peers: dict[int, str] = {}
        self.inforom = damage.Inforom(clock)


class Device:
    """Reads one NVIDIA GPU through its NVML handle, with as few calls as fresh values allow.

    The identity is read once. Every other cached answer is discarded at a reset, a MIG change or an Xid.
    """

    def __init__(
        self, handle: object, driver_version: str, config: Config, history: DeviceHistory, clock: Callable[[], float]
    ) -> None:
        self._handle = handle
        self._driver_version = driver_version
        self._get = Getters(handle, clock)
        self._complete_identity: Identity | None = None
        self._circumstances: object = None
        self._energy_joules = 0.0
        self.must_forget = False
        self._gpm = Gpm(handle, with_nvlink=config.compat.has_dcgm_names) if config.nvidia.gpm else None
        self._dcgm_extras = dcgm_extras.DcgmExtras(handle, clock) if config.compat.has_dcgm_names else None
        self._wants_processes = config.owners.processes
        self._procfs = config.sampling.procfs
        self._sees_host_processes = sees_host_processes(config.sampling.procfs)
        self._history = history
        self._links = NvLinks(handle, history.link_peers)
        self._link_quality = LinkQuality(handle)
        self._throttle_fields = throttle.time_fields(driver_version)
        field_ids = (
            MEMORY_TEMPERATURE_FIELD,
            ENERGY_FIELD,
            POWER_LIMIT_FIELD,
            LINK_COUNT_FIELD,
            LINK_SPEED_FIELD,
            *MARGIN_LIMIT_FIELDS.values(),
            *PCIE_ERROR_FIELDS.values(),
            *self._throttle_fields.values(),
            *reliability.FIELDS,
            *(dcgm_extras.FIELDS if config.compat.has_dcgm_names else ()),
        )
        self._requests = tuple((field, 0) for field in dict.fromkeys(field_ids))

    def read(self) -> Gpu:
        parts, handle, get, history = Parts(), self._handle, self._get, self._history
        # Xids are read first, so that none is lost if a later call fails or hangs.
        xids_seen = parts.one("xid_events", lambda: history.xids.read(handle))
        identity = self._complete_identity or self._identity(parts)
        power_field = _power_field(identity.compute_capability)
        fields = Fields(handle, (*self._requests, (power_field, 0), *self._links.requests))
        batched = partial(self._batched, fields)
        energy = parts.one("energy", lambda: units.count(batched(ENERGY_FIELD, "TotalEnergyConsumption")) / 1000)
        mig_enabled = is_mig_enabled(parts, handle)
        instances = read_mig_instances(parts, handle) if mig_enabled else ()
        self._forget_if_changed(energy, xids_seen, mig_enabled, instances)
        activity = self._gpm.read(parts, instances) if self._gpm else Activity()
        remapping = reliability.read_remapping(parts, handle, fields)
        # This value has no metric, so a failure to read it is not recorded as a gap.
        hosts_vgpus = Parts().one("virtualization", self._hosts_vgpus)
        fabric = reliability.read_fabric(parts, handle, self._hosts_vgpus)
        ecc_errors, ecc_lifetime_errors = reliability.read_ecc_errors(parts, handle, fields, get.kept)

        def memory_flag(ask: Callable[[object], T]) -> T:
            """Returns a cached flag, which is read again when the ECC or remapping counts change, or after an Xid."""
            return get.kept.get(ask, lambda: ask(handle), stamp=(ecc_errors, remapping))

        repairs = reliability.read_pending_repairs(parts, fields, lambda: memory_flag(damage.ask_unit_repairs))
        memory = parts.one("memory", lambda: read_card_memory(handle, mig=bool(mig_enabled)))
        listed = self._processes(parts, memory, mig=bool(mig_enabled))
        # A vGPU host's list lacks the processes of its guests.
        has_hidden_users = mig_enabled or hosts_vgpus is not False or self._may_hide_processes(parts)
        lists_every_process = listed is not None and not has_hidden_users
        host_memory = None
        if identity.compute_capability in UNIFIED_CHIPS:
            all_processes = listed.processes if listed and lists_every_process else None
            host_memory = parts.one("host_memory", lambda: read_unified_memory(self._procfs, all_processes))
        utilization = self._utilization(parts)
        throttle_mask = parts.one("throttle", lambda: throttle.read_mask(handle))
        sensors = {"core": self._core_temperature, "memory": lambda: fields.get(MEMORY_TEMPERATURE_FIELD)}
        links = self._links.read(parts, fields, identity.compute_capability)
        has_nvlink_5 = (identity.compute_capability or (0, 0)) >= FIRST_WITH_NVLINK_5
        bit_error_ratio, c2c_errors = self._link_quality.read(parts, links if has_nvlink_5 else ())
        gpu = Gpu(
            replace(identity, nvlink_domain=fabric.domain),
            gaps=parts.gaps,
            persistence_mode=parts.one("persistence_mode", lambda: units.flag(get.setting("PersistenceMode"))),
            hosts_vgpus=hosts_vgpus,
            memory=memory,
            host_memory=host_memory,
            mig_enabled=mig_enabled,
            partitions=instances,
            processes=listed.processes if listed else (),
            lists_every_process=lists_every_process,
            utilization_ratio=utilization,
            process_utilization_ratio=self._process_utilization(
                parts, listed, utilization.get("compute"), is_complete=lists_every_process
            ),
            activity_ratio=activity.ratios,
            partition_activity_ratio=activity.instance_ratios,
            temperature_celsius=parts.each("temperature", sensors, lambda read: units.celsius(read())),
            temperature_limit_celsius=parts.each(
                "temperature_limit",
                TEMPERATURE_LIMITS,
                lambda kind: _limit(get.setting("TemperatureThreshold", kind)),
            ),
            temperature_margin_celsius=parts.one("temperature_margin", lambda: _margin(get.fresh("MarginTemperature"))),
            temperature_margin_limit_celsius=parts.each(
                "temperature_margin", MARGIN_LIMIT_FIELDS, lambda field: _margin(fields.get(field))
            ),
            # The fan's figure is what was commanded, and may pass 100.
            fan_speed_ratio=parts.one("fan", lambda: units.within(get.fresh_if_supported("FanSpeed"), 0, 200) / 100),
            power_watts=parts.one("power", lambda: units.watts(batched(power_field, "PowerUsage") / 1000)),
            power_limit_watts=parts.one(
                "power_limit", lambda: units.watts(batched(POWER_LIMIT_FIELD, "EnforcedPowerLimit") / 1000)
            ),
            energy_joules_total=energy,
            clock_hertz=parts.each("clock", CLOCKS, lambda clock: units.hertz(get.fresh("ClockInfo", clock))),
            clock_max_hertz=parts.each(
                "clock_max", CLOCKS, lambda clock: units.hertz(get.fixed("MaxClockInfo", clock))
            ),
            throttle_active=throttle.active_reasons(throttle_mask),
            throttle_mask=throttle_mask,
            throttle_seconds_total=parts.each(
                "throttle_time", self._throttle_fields, lambda field: units.count(fields.get(field)) / 1e9
            ),
            ecc_enabled=reliability.read_ecc_mode(parts, handle, fields),
            ecc_errors_total=ecc_errors,
            ecc_lifetime_errors_total=ecc_lifetime_errors,
            remapped_rows=remapping.rows,
            row_remap_failed=remapping.failed,
            bad_pages=reliability.read_retired_pages(parts, fields),
            repair_pending=remapping.pending | repairs,
            sram_threshold_exceeded=parts.one("sram_threshold", lambda: memory_flag(damage.ask_sram_threshold)),
            memory_unrepairable=parts.one("memory_unrepairable", lambda: memory_flag(damage.ask_unrepairable)),
            recovery_action=parts.one("recovery_action", lambda: reliability.recovery_action(fields)),
            xids_seen=xids_seen,
            pcie_generation=parts.one("pcie_link", lambda: units.within(get.fresh("CurrPcieLinkGeneration"), 1, 9)),
            pcie_width_lanes=parts.one("pcie_link", lambda: units.lanes(get.fresh("CurrPcieLinkWidth"))),
            pcie_max_generation=parts.one("pcie_max", lambda: units.within(get.fixed("MaxPcieLinkGeneration"), 1, 9)),
            pcie_max_width_lanes=parts.one("pcie_max", lambda: units.lanes(get.fixed("MaxPcieLinkWidth"))),
            pcie_errors_total=parts.each(
                "pcie_errors", list(PCIE_ERROR_FIELDS), lambda e: self._pcie_errors(fields, e)
            ),
            pcie_receive_bytes_per_second=activity.pcie_bytes_per_second.get("receive"),
            pcie_transmit_bytes_per_second=activity.pcie_bytes_per_second.get("transmit"),
            nvlink_bytes_per_second=activity.nvlink_bytes_per_second,
            links=links,
            worst_link_bit_error_ratio=bit_error_ratio,
            c2c_errors_total=c2c_errors,
            fabric_state=fabric.state,
            fabric_health=fabric.health,
            inforom_corrupt=history.inforom.read(parts, handle),
        )
        if self._dcgm_extras:
            gpu = self._dcgm_extras.add_to(gpu, parts, fields)
        # A GPU that reports a corrupt InfoROM in place of its values is still answering.
        return gpu if CORRUPTED_INFOROM in statuses_seen() else require_signs_of_life(gpu)

    def release(self) -> None:
        if self._gpm:
            self._gpm.release()

    def _forget_if_changed(
        self, energy_joules: float | None, xids: XidsSeen | None, mig: bool | None, instances: tuple[Partition, ...]
    ) -> None:
        circumstances = xids, mig, [instance.uuid for instance in instances]
        was_reset = energy_joules is not None and energy_joules < self._energy_joules
        if self.must_forget or was_reset or circumstances != self._circumstances:
            self.must_forget = False
            self._get.kept.forget()
            self._link_quality = LinkQuality(self._handle)
        self._circumstances = circumstances
        if energy_joules is not None:
            self._energy_joules = energy_joules

    def _batched(self, fields: Fields, field: int, getter: str) -> float:
        return field_or_getter(lambda: fields.get(field), lambda: self._get.fresh(getter))

    def _identity(self, parts: Parts) -> Identity:
        known = parts.each(
            "identity", ("Index", "Name", "UUID", "Serial", "Architecture", "MinorNumber"), self._get.identifying
        )
        # Many cards lack these values, so a failure to read them is not recorded as a gap.
        extras = Parts()
        known |= extras.each("identity", ("VbiosVersion", "BoardPartNumber"), self._get.identifying)
        module_id = extras.one("slot", lambda: self._get.lasting("ModuleId", lambda: read_module_id(self._handle)))
        capability = parts.one("compute_capability", self._compute_capability)
        identity = Identity(
            index=known.get("Index"),
            model=units.text(known.get("Name", "")),
            uuid=units.text(known.get("UUID", "")),
            serial=units.text(known.get("Serial", "")),
            architecture=ARCHITECTURES.get(known.get("Architecture", 0), ""),
            driver_version=self._driver_version,
            compute_capability=capability,
            minor=known.get("MinorNumber"),
            vbios_version=units.text(known.get("VbiosVersion", "")),
            part_number=units.text(known.get("BoardPartNumber", "")),
            slot=slot_of(module_id, known.get("Name", "")),
        )
        must_ask_again = any(gap.reason != "unsupported" for gap in extras.gaps.values())
        if capability and not must_ask_again and "identity" not in parts.gaps:
            self._complete_identity = identity
        return identity

    def _compute_capability(self) -> tuple[int, int]:
        major, minor = self._get.identifying("CudaComputeCapability")
        return units.within(major, 1, 99), units.within(minor, 0, 9)

    def _processes(self, parts: Parts, memory: Memory | None, *, mig: bool) -> ProcessList | None:
        if not self._wants_processes:
            return None
        try:
            return read_processes(self._handle, self._get.kept, memory, mig=mig)
        except SourceError as error:
            # Under MIG this call needs privilege, so a refusal does not count as a failed reading.
            parts.gaps["processes"] = (
                Failure("unsupported") if error.failure.reason == "no_permission" else error.failure
            )
            return None

    def _process_utilization(
        self, parts: Parts, listed: ProcessList | None, card_ratio: float | None, *, is_complete: bool
    ) -> dict[int, float]:
        if listed is None or card_ratio is None:
            return {}
        ratios = parts.one(
            "process_utilization", lambda: divide_utilization(self._handle, listed, card_ratio, is_complete=is_complete)
        )
        return ratios or {}

    def _may_hide_processes(self, parts: Parts) -> bool:
        """Returns True in a container, whose list lacks the host's processes, and if MIG may be on."""
        mig_gap = parts.gaps.get("partitions")
        return not self._sees_host_processes or (mig_gap is not None and mig_gap.reason != "unsupported")

    def _hosts_vgpus(self) -> bool:
        return first_supported(lambda: self._get.fixed("VirtualizationMode"), lambda: 0) in HYPERVISOR_MODES

    def _core_temperature(self) -> float:
        ask = self._get.fresh
        degrees: float = first_supported(lambda: ask("TemperatureV", 0), lambda: ask("Temperature", 0))
        return degrees

    def _utilization(self, parts: Parts) -> dict[str, float]:
        rates = parts.one("utilization", lambda: self._get.fresh("UtilizationRates"))
        engines = {"compute": rates.gpu, "memory": rates.memory} if rates else {}
        return parts.each("utilization", engines, units.ratio) | parts.each(
            "codec_utilization", CODECS, lambda getter: units.ratio(call(getter, self._handle)[0])
        )

    def _pcie_errors(self, fields: Fields, error: str) -> int:
        reads = [lambda: fields.get(PCIE_ERROR_FIELDS[error])]
        if error == "replay":
            reads.append(lambda: self._get.fresh("PcieReplayCounter"))
        return units.count(first_supported(*reads))


def _power_field(compute_capability: tuple[int, int] | None) -> int:
    """Returns the field that matches nvmlDeviceGetPowerUsage: a one-second average, or instant power up to the A100."""
    return INSTANT_POWER_FIELD if compute_capability and compute_capability <= (8, 0) else AVERAGE_POWER_FIELD


def _limit(degrees: float) -> float:
    # A limit below 40 is really a margin, and would make every GPU look too hot.
    return units.within(units.celsius(degrees), 40, 200)


def _margin(degrees: float) -> float:
    return units.within(degrees, -100, 200)
