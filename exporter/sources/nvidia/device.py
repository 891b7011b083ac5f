"""Builds one NVIDIA GPU's reading. `nvmlDeviceGetPcieThroughput` is never called, because it sleeps for 20 ms."""

from typing import Any

from exporter.config import Config
from exporter.readings.base import Failure
from exporter.readings.gpu import Gpu, GpuProcess, Identity
from exporter.sources import units
from exporter.sources.base import Parts, SourceError, first_supported, require_signs_of_life
from exporter.sources.nvidia import mig, reliability, throttle
from exporter.sources.nvidia.events import XidListener
from exporter.sources.nvidia.gpm import Activity, GpmSampler
from exporter.sources.nvidia.nvlink import LINK_COUNT_FIELD, LINK_SPEED_FIELD, NvLinks
from exporter.sources.nvidia.nvml import Fields, call
from exporter.sources.nvidia.occupancy import read_memory, read_processes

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
MARGIN_LIMIT_FIELDS = {"shutdown": 193, "slowdown": 194, "memory_max_operating": 195, "max_operating": 196}
PCIE_ERROR_FIELDS = {"replay": 94, "replay_rollover": 95, "recovery": 169}


class Device:
    def __init__(self, handle: object, driver_version: str, config: Config) -> None:
        self._handle = handle
        self._driver_version = driver_version
        self._constants: dict[tuple[object, ...], Any] = {}
        self._gpm = GpmSampler(handle) if config.nvidia.gpm else None
        self._wants_processes = config.owners.processes
        self._xids = XidListener(handle)
        self._links = NvLinks(handle)
        self._throttle_fields = throttle.time_fields(driver_version)
        field_ids = (
            MEMORY_TEMPERATURE_FIELD,
            LINK_COUNT_FIELD,
            LINK_SPEED_FIELD,
            *MARGIN_LIMIT_FIELDS.values(),
            *PCIE_ERROR_FIELDS.values(),
            *self._throttle_fields.values(),
            *reliability.FIELDS,
        )
        self._requests = tuple((field, 0) for field in field_ids)

    def read(self) -> Gpu:
        parts, ask, constant = Parts(), self._ask, self._constant
        identity = self._identity(parts)
        fields = Fields(self._handle, self._requests)
        activity = self._gpm.read(parts) if self._gpm else Activity()
        mig_enabled = mig.is_enabled(parts, self._handle)
        remapping = reliability.read_remapping(parts, self._handle)
        fabric_state, fabric_health = reliability.read_fabric(parts, self._handle)
        sensors = {"core": self._core_temperature, "memory": lambda: fields.get(MEMORY_TEMPERATURE_FIELD)}
        gpu = Gpu(
            identity,
            gaps=parts.gaps,
            memory=parts.one("memory", lambda: read_memory(self._handle)),
            mig_enabled=mig_enabled,
            partitions=mig.read_instances(parts, self._handle) if mig_enabled else (),
            processes=self._processes(parts, mig=bool(mig_enabled)),
            utilization_ratio=self._utilization(parts),
            activity_ratio=activity.ratios,
            temperature_celsius=parts.each("temperature", sensors, lambda read: units.celsius(read())),
            temperature_limit_celsius=parts.each(
                "temperature_limit", TEMPERATURE_LIMITS, lambda kind: _limit(constant("TemperatureThreshold", kind))
            ),
            temperature_margin_celsius=parts.one("temperature_margin", lambda: _margin(ask("MarginTemperature"))),
            temperature_margin_limit_celsius=parts.each(
                "temperature_margin", MARGIN_LIMIT_FIELDS, lambda field: _margin(fields.get(field))
            ),
            # The fan's figure is what was commanded, and may pass 100.
            fan_speed_ratio=parts.one("fan", lambda: units.within(ask("FanSpeed"), 0, 200) / 100),
            power_watts=parts.one("power", lambda: units.watts(ask("PowerUsage") / 1000)),
            power_limit_watts=parts.one("power_limit", lambda: units.watts(ask("EnforcedPowerLimit") / 1000)),
            energy_joules_total=parts.one("energy", lambda: units.count(ask("TotalEnergyConsumption")) / 1000),
            clock_hertz=parts.each("clock", CLOCKS, lambda clock: units.hertz(ask("ClockInfo", clock))),
            clock_max_hertz=parts.each("clock_max", CLOCKS, lambda clock: units.hertz(constant("MaxClockInfo", clock))),
            throttle_active=parts.one("throttle", lambda: throttle.active_reasons(self._handle)) or {},
            throttle_seconds_total=parts.each(
                "throttle_time", self._throttle_fields, lambda field: units.count(fields.get(field)) / 1e9
            ),
            ecc_enabled=reliability.read_ecc_mode(parts, self._handle),
            ecc_errors_total=reliability.read_ecc_errors(parts, self._handle, lifetime=False),
            ecc_lifetime_errors_total=reliability.read_ecc_errors(parts, self._handle, lifetime=True),
            remapped_rows=remapping.rows,
            row_remap_failed=remapping.failed,
            bad_pages=reliability.read_retired_pages(parts, fields),
            repair_pending=remapping.pending | reliability.read_pending_repairs(parts, self._handle, fields),
            recovery_action=parts.one("recovery_action", lambda: reliability.recovery_action(fields)),
            xids_seen=parts.one("xid_events", self._xids.read),
            pcie_generation=parts.one("pcie_link", lambda: units.within(ask("CurrPcieLinkGeneration"), 1, 9)),
            pcie_width_lanes=parts.one("pcie_link", lambda: units.lanes(ask("CurrPcieLinkWidth"))),
            pcie_max_generation=parts.one("pcie_max", lambda: units.within(constant("MaxPcieLinkGeneration"), 1, 9)),
            pcie_max_width_lanes=parts.one("pcie_max", lambda: units.lanes(constant("MaxPcieLinkWidth"))),
            pcie_errors_total=parts.each(
                "pcie_errors", list(PCIE_ERROR_FIELDS), lambda e: self._pcie_errors(fields, e)
            ),
            pcie_receive_bytes_per_second=activity.pcie_receive_bytes_per_second,
            pcie_transmit_bytes_per_second=activity.pcie_transmit_bytes_per_second,
            links=self._links.read(parts, fields, identity.compute_capability),
            fabric_state=fabric_state,
            fabric_health=fabric_health,
        )
        return require_signs_of_life(gpu)

    def release(self) -> None:
        self._xids.release()
        if self._gpm:
            self._gpm.release()

    def _ask(self, getter: str, *arguments: object) -> Any:
        return call(f"nvmlDeviceGet{getter}", self._handle, *arguments)

    def _constant(self, getter: str, *arguments: object) -> Any:
        """Asks once for what cannot change. A failure is not remembered."""
        key = (getter, *arguments)
        if key not in self._constants:
            self._constants[key] = self._ask(getter, *arguments)
        return self._constants[key]

    def _identity(self, parts: Parts) -> Identity:
        known = parts.each(
            "identity", ("Index", "Name", "UUID", "Serial", "Architecture", "MinorNumber"), self._constant
        )
        capability = parts.one("compute_capability", self._compute_capability)
        return Identity(
            index=known.get("Index"),
            model=units.text(known.get("Name", "")),
            uuid=units.text(known.get("UUID", "")),
            serial=units.text(known.get("Serial", "")),
            architecture=ARCHITECTURES.get(known.get("Architecture", 0), ""),
            driver_version=self._driver_version,
            compute_capability=capability,
            minor=known.get("MinorNumber"),
        )

    def _compute_capability(self) -> tuple[int, int]:
        major, minor = self._constant("CudaComputeCapability")
        return units.within(major, 1, 99), units.within(minor, 0, 9)

    def _processes(self, parts: Parts, *, mig: bool) -> tuple[GpuProcess, ...]:
        if not self._wants_processes:
            return ()
        try:
            return read_processes(self._handle, mig=mig)
        except SourceError as error:
            # Under MIG this takes privilege, and that is no fault of the GPU's reading.
            parts.gaps["processes"] = (
                Failure("unsupported") if error.failure.reason == "no_permission" else error.failure
            )
            return ()

    def _core_temperature(self) -> float:
        degrees: float = first_supported(lambda: self._ask("TemperatureV", 0), lambda: self._ask("Temperature", 0))
        return degrees

    def _utilization(self, parts: Parts) -> dict[str, float]:
        rates = parts.one("utilization", lambda: self._ask("UtilizationRates"))
        engines = {"compute": rates.gpu, "memory": rates.memory} if rates else {}
        return parts.each("utilization", engines, units.ratio) | parts.each(
            "codec_utilization", CODECS, lambda getter: units.ratio(call(getter, self._handle)[0])
        )

    def _pcie_errors(self, fields: Fields, error: str) -> int:
        reads = [lambda: fields.get(PCIE_ERROR_FIELDS[error])]
        if error == "replay":
            reads.append(lambda: self._ask("PcieReplayCounter"))
        return units.count(first_supported(*reads))


def _limit(degrees: float) -> float:
    # A limit this low is on the margin's scale, and would make every GPU look too hot.
    return units.within(units.celsius(degrees), 40, 200)


def _margin(degrees: float) -> float:
    return units.within(degrees, -100, 200)
