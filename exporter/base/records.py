"""The base of all readings, and the ways in which a reading can fail.

A field's name carries its unit. Unknown is None, or a missing key.
"""

import errno
from typing import Literal

from msgspec import Struct

Reason = Literal[
    "unsupported",
    "no_permission",
    "garbage",
    "saturated",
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
ERRNO_REASONS: dict[int | None, Reason] = {
    errno.ENOENT: "unsupported",
    errno.EOPNOTSUPP: "unsupported",
    errno.EACCES: "no_permission",
    errno.ENODEV: "lost",
}

# Where a failure arose, which decides whether it can drain a node.
Origin = Literal[
    "target",  # the driver answered, or failed to answer, for this one GPU
    "library",  # the vendor's library would not start
    "exporter",  # its own installation, limits or processes
    "slowness",  # the driver is late, and making progress
]


class Record(Struct, frozen=True, omit_defaults=True):
    """The base class of immutable readings that a worker can send to the server."""


class Failure(Record, frozen=True):
    """The reason why there is no reading. After a timeout, it also names the driver call that hangs."""

    reason: Reason
    detail: str = ""
    stuck_call: str = ""
    stuck_seconds: float | None = None
    origin: Origin = "target"


def explain(failure: Failure) -> str:
    """Returns the failure as text for a person, such as "timeout (no answer from nvmlInit)"."""
    if failure.reason in ("error", "garbage", "not_found") and failure.detail:
        return failure.detail
    reason = failure.reason.replace("_", " ")
    return f"{reason} ({failure.detail})" if failure.detail else reason


class SourceError(Exception):
    """Raised by a source that cannot give a reading. The server receives its `failure`."""

    def __init__(self, reason: Reason, detail: str = "", origin: Origin = "target") -> None:
        super().__init__(detail or reason)
        self.failure = Failure(reason, detail, origin=origin)

    @classmethod
    def from_os_error(cls, error: OSError, path: object) -> "SourceError":
        origin: Origin = "exporter" if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM) else "target"
        return cls(ERRNO_REASONS.get(error.errno, "error"), f"{path}: {error.strerror}", origin)
