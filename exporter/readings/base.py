"""What every record shares."""

from typing import Literal

from msgspec import Struct

Vendor = Literal["amd", "nvidia"]
Reason = Literal[
    "unsupported",
    "no_permission",
    "garbage",
    "error",
    "unknown_table",
    "asleep",
    "lost",
    "not_found",
    "reset_required",
    "no_library",
    "no_driver",
    "version_mismatch",
    "timeout",
    "crashed",
]


class Record(Struct, frozen=True, omit_defaults=True):
    pass


class Failure(Record, frozen=True):
    reason: Reason
    detail: str = ""
    stuck_call: str = ""
    stuck_seconds: float | None = None
