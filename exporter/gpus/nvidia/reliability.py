"""ECC, memory repair, the driver's recovery action, and the state of the fabric."""

import math
import uuid
from collections.abc import Callable
from ctypes import byref
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import pynvml

from exporter.base import units
from exporter.base.records import SourceError
from exporter.core.gpu import FABRIC_HEALTH, RECOVERY_ACTIONS
from exporter.gpus.kept import KEEP_SECONDS, KeptAnswers
from exporter.gpus.nvidia.nvml import Fields, call, field_or_getter
from exporter.gpus.source import Parts, first_supported

SEVERITIES = {"corrected": 0, "uncorrected": 1}
BLOCKS = {"dram": 2, "sram": 7}
ECC_MODE_FIELDS = (1, 2)  # current and pending
ECC_TOTAL_FIELDS = {"corrected": 3, "uncorrected": 4}
ECC_LIFETIME_TOTAL_FIELDS = {"corrected": 5, "uncorrected": 6}
REMAPPING_FIELDS = (142, 143, 144, 145)  # in the order of nvmlDeviceGetRemappedRows
RETIRED_PAGE_FIELDS = {"corrected": 29, "uncorrected": 30}
RETIREMENT_PENDING_FIELD = 31
RECOVERY_ACTION_FIELD = 230
FIELDS = (
    *ECC_MODE_FIELDS,
    *ECC_TOTAL_FIELDS.values(),
    *ECC_LIFETIME_TOTAL_FIELDS.values(),
    *REMAPPING_FIELDS,
    *RETIRED_PAGE_FIELDS.values(),
    RETIREMENT_PENDING_FIELD,
    RECOVERY_ACTION_FIELD,
)
FABRIC_STATES = {1: "not_started", 2: "in_progress", 3: "completed"}
# In the health mask: degraded bandwidth, route recovery, an unhealthy route and an access timeout. Each has two bits,
# in which 1 is true, 2 is false and 0 is not known.
FABRIC_FAULT_SHIFTS = (0, 2, 4, 6)
FABRIC_CONFIGURATION_SHIFT = 8  # four bits, in which 1 is correct and anything higher names a mistake
EccErrors = dict[tuple[str, str], int]  # by block and severity


class Remapping(NamedTuple):
    """How many memory rows have been replaced by spares, and whether a remap is pending or has failed."""

    rows: dict[str, int]
    pending: dict[str, bool]
    failed: bool | None


class Fabric(NamedTuple):
    """A GPU's progress in joining the NVLink fabric, the fabric's health, and the domain that the GPU joined."""

    state: str | None = None
    health: str | None = None
    domain: str = ""


def read_ecc_mode(parts: Parts, handle: object, fields: Fields) -> dict[str, bool]:
    def read() -> list[bool]:
        modes = field_or_getter(
            lambda: [fields.get(field) for field in ECC_MODE_FIELDS], lambda: call("nvmlDeviceGetEccMode", handle)
        )
        return [units.flag(mode) for mode in modes]

    modes = parts.one("ecc_mode", read)
    return {"current": modes[0], "pending": modes[1]} if modes else {}


def read_ecc_errors(parts: Parts, handle: object, fields: Fields, kept: KeptAnswers) -> tuple[EccErrors, EccErrors]:
    """Returns the ECC counts since the driver loaded, and those over the card's life.

    The totals come with every batch of fields. The counts by block take four calls, which are made when the totals
    change. NVIDIA does not say that the totals include SRAM, so the volatile counts are also read once a minute.
    """

    def read(*, lifetime: bool, seconds: float, follows: object = None) -> EccErrors:
        part = "ecc_lifetime" if lifetime else "ecc"
        total_fields = ECC_LIFETIME_TOTAL_FIELDS if lifetime else ECC_TOTAL_FIELDS
        totals = Parts().each(part, total_fields, fields.get)
        ask = partial(_ask_ecc_errors, handle, lifetime=lifetime)

        def ask_if_moved() -> EccErrors:
            return kept.get(part, ask, stamp=(totals, follows), seconds=seconds, keep_if=partial(_add_up_to, totals))

        return parts.one(part, ask_if_moved if len(totals) == len(total_fields) else ask) or {}

    volatile = read(lifetime=False, seconds=KEEP_SECONDS)
    return volatile, read(lifetime=True, seconds=math.inf, follows=volatile)


def _add_up_to(totals: dict[str, float], errors: EccErrors) -> bool:
    """Returns True if the counts by block add up to the totals. If not, the totals may miss the next error too."""
    return all(
        total == sum(count for (_, of), count in errors.items() if of == severity) for severity, total in totals.items()
    )


def _ask_ecc_errors(handle: object, *, lifetime: bool) -> EccErrors:
    """Reads ECC counts by block where the card tells DRAM from SRAM (Turing on), and otherwise as one block.

    That way no two counts overlap.
    """

    def by_block() -> EccErrors:
        return {
            (block, severity): units.count(
                call("nvmlDeviceGetMemoryErrorCounter", handle, SEVERITIES[severity], int(lifetime), BLOCKS[block])
            )
            for block, severity in product(BLOCKS, SEVERITIES)
        }

    def as_a_whole() -> EccErrors:
        return {
            ("all", severity): units.count(call("nvmlDeviceGetTotalEccErrors", handle, kind, int(lifetime)))
            for severity, kind in SEVERITIES.items()
        }

    return first_supported(by_block, as_a_whole)


def read_remapping(parts: Parts, handle: object, fields: Fields) -> Remapping:
    def read() -> Remapping:
        values = field_or_getter(
            lambda: [fields.get(field) for field in REMAPPING_FIELDS], lambda: call("nvmlDeviceGetRemappedRows", handle)
        )
        corrected, uncorrected, pending, failed = map(units.count, values)
        rows = {"corrected": corrected, "uncorrected": uncorrected}
        return Remapping(rows, {"row_remap": bool(pending)}, bool(failed))

    return parts.one("remapped_rows", read) or Remapping({}, {}, None)


def read_retired_pages(parts: Parts, fields: Fields) -> dict[str, int]:
    retired = parts.one(
        "bad_pages", lambda: sum(units.count(fields.get(field)) for field in RETIRED_PAGE_FIELDS.values())
    )
    return {} if retired is None else {"retired": retired}


def read_pending_repairs(
    parts: Parts, fields: Fields, read_unit_repairs: Callable[[], dict[str, bool]]
) -> dict[str, bool]:
    # A card retires pages (before Ampere) or repairs channels, and never both.
    repairs = {
        "page": lambda: {"page_retirement": units.flag(fields.get(RETIREMENT_PENDING_FIELD))},
        "unit": read_unit_repairs,
    }
    found = parts.each("repair_pending", repairs, lambda read: read())
    return {repair: pending for group in found.values() for repair, pending in group.items()}


def recovery_action(fields: Fields) -> str:
    return RECOVERY_ACTIONS[min(units.count(fields.get(RECOVERY_ACTION_FIELD)), len(RECOVERY_ACTIONS) - 1)]


def read_fabric(parts: Parts, handle: object, hosts_vgpus: Callable[[], bool]) -> Fabric:
    def ask(getter: str, info: Any) -> Any:
        call(getter, handle, byref(info))
        return info

    def read() -> Fabric:
        info = first_supported(
            lambda: ask("nvmlDeviceGetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v3_t()),
            lambda: ask("nvmlDeviceGetGpuFabricInfoV", pynvml.c_nvmlGpuFabricInfo_v2_t()),
            lambda: ask("nvmlDeviceGetGpuFabricInfo", pynvml.c_nvmlGpuFabricInfo_t()),
        )
        if info.state not in FABRIC_STATES:
            raise SourceError("unsupported")
        # A vGPU host's driver never tries to join, and answers as a degraded GPU does anywhere else.
        if info.status == pynvml.NVML_ERROR_NOT_SUPPORTED and hosts_vgpus():
            raise SourceError("unsupported")
        # `status` has a meaning only once registration has ended.
        state = "failed" if info.state == 3 and info.status else FABRIC_STATES[info.state]
        # From 580 on, the driver summarises the mask itself, including bits that are newer than this code.
        summary = dict(enumerate(FABRIC_HEALTH, 1)).get(getattr(info, "healthSummary", 0))
        health = summary or _health_in(getattr(info, "healthMask", 0) if info.state == 3 else 0)
        return Fabric(state, health, _domain_in(info) if state == "completed" else "")

    return parts.one("fabric", read) or Fabric()


def _domain_in(info: Any) -> str:
    """Returns UUID.CLIQUE, as Kubernetes spells it, or an empty string if the fabric ends at the node's baseboard."""
    cluster = bytes(info.clusterUuid)
    return f"{uuid.UUID(bytes=cluster)}.{info.cliqueId}" if any(cluster) else ""


def _health_in(mask: int) -> str | None:
    """Returns the fabric's health from its mask, as DCGM does, or None if the driver left the mask at 0."""
    if not mask:
        return None
    has_fault = any((mask >> shift) & 0b11 == 1 for shift in FABRIC_FAULT_SHIFTS)
    is_misconfigured = (mask >> FABRIC_CONFIGURATION_SHIFT) & 0b1111 > 1
    return "unhealthy" if has_fault or is_misconfigured else "healthy"
