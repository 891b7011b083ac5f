"""One card's changing values, through AMD SMI.

Calls that are avoided: `get_gpu_total_ecc_count` gives 0 when it fails, `gpu_xgmi_error_status` clears what it reads,
`get_violation_status` sleeps, and `get_link_metrics` is absent from 6.x and ignores the order of the slots.
"""

from collections import Counter
from types import ModuleType
from typing import Any

from exporter.base.driver_calls import DriverCall
from exporter.base.records import Reason, SourceError
from exporter.gpus.amd.dies import DIE_FIELDS
from exporter.gpus.amd.files import CardFiles
from exporter.gpus.amd.table import Table
from exporter.gpus.amd.xgmi import TRAFFIC_FIELDS, has_totals

STATUS_REASONS: dict[object, Reason] = {2: "unsupported", 10: "no_permission", 34: "no_driver", 43: "unknown_table"}
SENSORS = {"core": "EDGE", "hotspot": "HOTSPOT", "memory": "VRAM"}
LIMITS = {"slowdown": "CRITICAL", "shutdown": "EMERGENCY"}
READABLE_BLOCKS = ("umc", "sdma", "gfx", "mmhub", "pcie_bif", "hdp", "xgmi_wafl")
PAGE_STATES = {0: "retired", 1: "pending", 2: "failed"}
# The field that each table version added. A binding that lacks it would drop series and report no error.
NEWEST_FIELDS = {(1, 6): "accumulation_counter", (1, 7): "xgmi_link_status"}
# The library rescales the timestamp, which would look like a change when sysfs takes over. It also reduces the throttle
# status to a bool.
FIELDS_FROM_THE_FILE = ("firmware_timestamp", "indep_throttle_status")


def call(amdsmi: ModuleType, name: str, *arguments: object) -> Any:
    """Calls a function of the AMD SMI binding, and turns its errors into SourceError."""
    try:
        with DriverCall(name):
            return getattr(amdsmi, name)(*arguments)
    except AttributeError as error:
        raise SourceError("version_mismatch", f"{name} is missing: {error}", "exporter") from None
    except amdsmi.AmdSmiException as error:
        reason = STATUS_REASONS.get(getattr(error, "err_code", None), "error")
        raise SourceError(reason, f"{name}: {' '.join(str(error).split())}") from None


class CardFilesAndLibrary(CardFiles):
    """Reads one card's values from sysfs, and asks AMD SMI only for what the exporter cannot take from there.

    The library reads the same files, at several times the cost.
    """

    def __init__(self, device: str, amdsmi: ModuleType, handle: object) -> None:
        super().__init__(device)
        self._amdsmi = amdsmi
        self._handle = handle

    def _call(self, name: str, *arguments: object) -> Any:
        return call(self._amdsmi, name, self._handle, *arguments)

    def table(self) -> Table:
        """Returns the metrics table from its file, or from the library if the exporter does not know its version."""
        return self._file_table() or self._library_table()

    def vram_bytes(self, *, is_apu: bool) -> tuple[int, int]:
        # The library derives an APU's VRAM from the KFD topology where the driver's files have none.
        if not is_apu:
            total, used = super().vram_bytes(is_apu=False)
            if total:
                return total, used
        return self._library_vram_bytes()

    def _file_table(self) -> Table | None:
        """Returns the table from its file, or None if the exporter does not know its version.

        The file is always read, since the library's statuses do not tell a failed card from one that it cannot read.
        """
        try:
            return super().table()
        except SourceError as error:
            if error.failure.reason != "unknown_table":
                raise
            return None

    def _library_table(self) -> Table:
        try:
            version, fields = self._library_fields()
        except SourceError as error:
            reason = "error" if error.failure.reason == "unsupported" else error.failure.reason
            raise SourceError(reason, error.failure.detail, "exporter") from None
        return Table(version, {name: _numbers(fields[name]) for name in fields if name not in FIELDS_FROM_THE_FILE})

    def _library_fields(self) -> tuple[tuple[int, int], dict[str, object]]:
        """Returns the table's version and its fields, as the binding gives them."""
        fields = self._call("amdsmi_get_gpu_metrics_info")
        header = {key.removeprefix("common_header."): value for key, value in fields.items()}
        if "format_revision" not in header:
            header = self._call("amdsmi_get_gpu_metrics_header_info")
        version = (header["format_revision"], header["content_revision"])
        if version[0] != 1:
            # Other formats may use other units under the same names, as those of APUs do.
            raise SourceError("unknown_table", f"gpu_metrics {version[0]}.{version[1]} has an unknown format")
        for since, field in NEWEST_FIELDS.items():
            if version >= since and field not in fields:
                raise SourceError("unknown_table", f"the binding predates gpu_metrics {since[0]}.{since[1]}")
        return version, fields

    def _library_vram_bytes(self) -> tuple[int, int]:
        vram = self._amdsmi.AmdSmiMemoryType.VRAM
        return self._call("amdsmi_get_gpu_memory_total", vram), self._call("amdsmi_get_gpu_memory_usage", vram)


class CardLibrary(CardFilesAndLibrary):
    """Reads one card's values through AMD SMI, and from sysfs where the library has no reliable call."""

    def table(self) -> Table:
        """Returns the library's metrics table, with the file's values for the fields that the library gets wrong."""
        from_file = self._file_table()
        table = self._library_table()
        if from_file is None:
            return table
        # AMD SMI 27.1 misreads the dies of every partition but the first in table 1.8.
        names = [*FIELDS_FROM_THE_FILE, *DIE_FIELDS]
        if has_totals(from_file):
            names += TRAFFIC_FIELDS  # The library pads one XGMI total to eight ports.
        return Table(table.version, table.values | {name: from_file.values.get(name, ()) for name in names})

    def vram_bytes(self, *, is_apu: bool) -> tuple[int, int]:
        return self._library_vram_bytes()

    def temperature_limit_celsius(self, sensor: str, limit: str) -> float:
        which = self._amdsmi.AmdSmiTemperatureType[SENSORS[sensor]], self._amdsmi.AmdSmiTemperatureMetric[LIMITS[limit]]
        return _number(self._call("amdsmi_get_temp_metric", *which))

    def power_limit_watts(self) -> float:
        return _number(self._call("amdsmi_get_power_cap_info").get("power_cap")) / 1e6

    def ecc_counts(self, block: str, file: str) -> dict[str, int]:
        # Libraries up to 6.4 cannot read the `aca_` files. For UMC the library makes up a count of 0 deferred errors
        # where the driver has none, and that count is a sign of the driver's age.
        if block not in READABLE_BLOCKS or block == "umc" or file.startswith("aca_"):
            return super().ecc_counts(block, file)
        try:
            counts = self._call("amdsmi_get_gpu_ecc_count", self._amdsmi.AmdSmiGpuBlock[block.upper()])
        except SourceError as error:
            raise SourceError("error", error.failure.detail) from None
        return {"corrected": counts["correctable_count"], "uncorrected": counts["uncorrectable_count"]}

    def bad_pages(self) -> Counter[str]:
        pages = self._call("amdsmi_get_gpu_bad_page_info")
        if any(page["status"] not in PAGE_STATES for page in pages):
            raise SourceError("garbage", "AMD SMI lists a bad page with no known state")
        return Counter(PAGE_STATES[page["status"]] for page in pages)


def _numbers(value: object) -> tuple[int | None, ...]:
    """Returns a field as a tuple, with None where the binding has "N/A"."""
    items = value if isinstance(value, list) else [value]
    return tuple(item if isinstance(item, int) else None for item in items)


def _number(value: object) -> float:
    if not isinstance(value, int | float):
        raise SourceError("unsupported")
    return value
