"""ECC, memory repair, the driver's recovery action, and the state of the fabric."""

from ctypes import byref
from itertools import product
from typing import Any, NamedTuple

import pynvml

from exporter.readings.gpu import FABRIC_HEALTH, RECOVERY_ACTIONS
from exporter.sources import units
from exporter.sources.base import Parts, SourceError, first_supported
from exporter.sources.nvidia.nvml import Fields, call

SEVERITIES = {"corrected": 0, "uncorrected": 1}
BLOCKS = {"dram": 2, "sram": 7}
RETIRED_PAGE_FIELDS = (29, 30)  # for single-bit and for double-bit errors
RETIREMENT_PENDING_FIELD = 31
RECOVERY_ACTION_FIELD = 230
FIELDS = (*RETIRED_PAGE_FIELDS, RETIREMENT_PENDING_FIELD, RECOVERY_ACTION_FIELD)
FABRIC_STATES = {1: "not_started", 2: "in_progress", 3: "completed"}


class Remapping(NamedTuple):
    rows: dict[str, int]
    pending: dict[str, bool]
    failed: bool | None


def read_ecc_mode(parts: Parts, handle: object) -> dict[str, bool]:
    modes = parts.one("ecc_mode", lambda: [units.flag(mode) for mode in call("nvmlDeviceGetEccMode", handle)])
    return {"current": modes[0], "pending": modes[1]} if modes else {}


def read_ecc_errors(parts: Parts, handle: object, *, lifetime: bool) -> dict[tuple[str, str], int]:
    """By block where the card tells DRAM from SRAM (Turing on), and otherwise as one block, so none overlap."""

    def by_block() -> dict[tuple[str, str], int]:
        return {
            (block, severity): units.count(
                call("nvmlDeviceGetMemoryErrorCounter", handle, SEVERITIES[severity], int(lifetime), BLOCKS[block])
            )
            for block, severity in product(BLOCKS, SEVERITIES)
        }

    def as_a_whole() -> dict[tuple[str, str], int]:
        return {
            ("all", severity): units.count(call("nvmlDeviceGetTotalEccErrors", handle, kind, int(lifetime)))
            for severity, kind in SEVERITIES.items()
        }

    return parts.one("ecc_lifetime" if lifetime else "ecc", lambda: first_supported(by_block, as_a_whole)) or {}


def read_remapping(parts: Parts, handle: object) -> Remapping:
    def read() -> Remapping:
        corrected, uncorrected, pending, failed = map(units.count, call("nvmlDeviceGetRemappedRows", handle))
        rows = {"corrected": corrected, "uncorrected": uncorrected}
        return Remapping(rows, {"row_remap": bool(pending)}, bool(failed))

    return parts.one("remapped_rows", read) or Remapping({}, {}, None)


def read_retired_pages(parts: Parts, fields: Fields) -> dict[str, int]:
    retired = parts.one("bad_pages", lambda: sum(units.count(fields.get(field)) for field in RETIRED_PAGE_FIELDS))
    return {} if retired is None else {"retired": retired}


def read_pending_repairs(parts: Parts, handle: object, fields: Fields) -> dict[str, bool]:
    # A card retires pages (before Ampere) or repairs channels, and never both.
    repairs = {
        "page": lambda: {"page_retirement": units.flag(fields.get(RETIREMENT_PENDING_FIELD))},
        "unit": lambda: dict(
            zip(("channel", "tpc"), map(units.flag, call("nvmlDeviceGetRepairStatus", handle)), strict=True)
        ),
    }
    found = parts.each("repair_pending", repairs, lambda read: read())
    return {repair: pending for group in found.values() for repair, pending in group.items()}


def recovery_action(fields: Fields) -> str:
    return RECOVERY_ACTIONS[min(units.count(fields.get(RECOVERY_ACTION_FIELD)), len(RECOVERY_ACTIONS) - 1)]


def read_fabric(parts: Parts, handle: object) -> tuple[str | None, str | None]:
    def ask(info: Any) -> Any:
        call("nvmlDeviceGetGpuFabricInfoV", handle, byref(info))
        return info

    def read() -> tuple[str, str | None]:
        info = first_supported(
            lambda: ask(pynvml.c_nvmlGpuFabricInfo_v3_t()), lambda: ask(pynvml.c_nvmlGpuFabricInfo_v2_t())
        )
        if info.state not in FABRIC_STATES:
            raise SourceError("unsupported")
        # `status` has a meaning only once registration has ended.
        state = "failed" if info.state == 3 and info.status else FABRIC_STATES[info.state]
        return state, dict(enumerate(FABRIC_HEALTH, 1)).get(getattr(info, "healthSummary", 0))

    return parts.one("fabric", read) or (None, None)
