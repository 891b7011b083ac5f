"""What the hook needs from the daemon's `/health`, and the id by which a Slurm reason names a drain."""

import re
import zlib
from typing import Any, Literal, NamedTuple

from exporter.app.health_line import STYLES, status_of
from exporter.slurm import old_marks

MARK = re.compile(r"\[([0-9a-f]{6})([0-9a-f]{4})([0-9a-f]{2})\]")
# These details are left out to keep a reason short. `sinfo -R` shows the time, and `health` shows the serial.
DETAILS = re.compile(r" \(serial [^)]*\)|, since [-0-9: ]+ UTC")
UNKNOWN = "unknown: "
# Stands in for a drain to which the daemon has given no id. Only a person can resume such a node.
UNNUMBERED: dict[str, Any] = {"id": "000000", "is_settled_by_reboot": False}
# The GPUs that need a test. Each is "acknowledged" if an `ack` ended its fault, and otherwise "silenced".
Untested = dict[str, str]


class Mark(NamedTuple):
    """The id at the end of a drain's reason, such as [3a7eb0b72702].

    It lets the hook tell a repaired node from one whose daemon has only lost its state file.
    """

    drain: str  # the daemon's id of the drain
    boot: str  # four digits of the boot's checksum
    gpu_count: int  # how many GPUs a later boot must have if the daemon forgets the drain; 0 if a reboot is not enough

    def __str__(self) -> str:
        return f"[{self.drain}{self.boot}{self.gpu_count:02x}]"

    @classmethod
    def find(cls, text: str) -> "Mark | None":
        found = MARK.findall(text)
        return cls(found[-1][0], found[-1][1], int(found[-1][2], 16)) if found else None


class Verdict(NamedTuple):
    """The daemon's answer. `document` is its `/health`, and is empty if it gave none."""

    health: Literal["good", "sick", "unknown"]
    line: str
    document: dict[str, Any]

    @classmethod
    def of(cls, document: dict[str, Any]) -> "Verdict":
        status, action, reason = status_of(document, acts_on_it=True)
        line = STYLES["slurm"].line(status, action, DETAILS.sub("", reason))
        if document["simulated"]:
            return cls("unknown", line, {})
        if status == "unknown":
            return cls("unknown", line, document)
        return cls("sick" if status == "error" else "good", line, document)

    @classmethod
    def unanswered(cls, why: str) -> "Verdict":
        return cls("unknown", STYLES["slurm"].line("unknown", "none", why), {})

    @property
    def drains(self) -> list[dict[str, Any]]:
        """Returns the daemon's latest drains, oldest first."""
        drains: list[dict[str, Any]] = self.document.get("drains", [])
        return drains

    @property
    def boot_id(self) -> str:
        return str(self.document.get("boot_id", ""))

    @property
    def boot_checksum(self) -> str:
        return f"{zlib.crc32(self.boot_id.encode()):08x}" if self.boot_id else ""

    @property
    def unconfirmed(self) -> str:
        """Returns a line that describes the first fault that is seen but not yet confirmed, or an empty string."""
        for fault in self.document.get("pending", []):
            subject = f"GPU {fault['gpu']}" if fault["gpu"] else "The node"
            reason = f"not yet confirmed: {fault['name']}: {subject}: {fault['evidence']}"
            return STYLES["slurm"].line("unknown", "none", reason)
        return ""

    @property
    def healthy_since(self) -> str:
        """Returns a token that changes with each boot and each drain. A passed check counts only until it changes."""
        return f"[{self.boot_checksum}@{self.drains[-1]['id'] if self.drains else 0}]"

    def accounts_for(self, drained_for: str) -> bool:
        """Returns True if the daemon still knows the drain that this Slurm reason names, or a reboot has ended it.

        A healthy verdict alone proves no repair, since the daemon may have lost its state file. A reboot counts only if
        all the GPUs are present after it.
        """
        if drained_for.startswith(UNKNOWN) or not drained_for:
            return True
        if (mark := Mark.find(drained_for)) is None:
            return old_marks.is_accounted_for(drained_for, self.document, self.boot_checksum)
        if any(drain["id"] == mark.drain for drain in self.drains):
            return True
        has_rebooted = self.boot_checksum[:4] not in ("", mark.boot)
        return has_rebooted and 0 < mark.gpu_count <= len(self.document["node"]["gpus"])

    def mark(self, drained_for: str) -> Mark:
        """Returns the id for the reason of a faulty node. It keeps naming an earlier drain that the daemon has lost."""
        drain = self.drains[-1] if self.drains else UNNUMBERED
        gpu_count = min(len(self.document["node"]["gpus"]), 255) if drain["is_settled_by_reboot"] else 0
        boot = self.boot_checksum[:4] or "0000"
        if self.accounts_for(drained_for):
            return Mark(drain["id"], boot, gpu_count)
        earlier = Mark.find(drained_for) or Mark(UNNUMBERED["id"], boot, 0)
        return Mark(earlier.drain, boot, max(earlier.gpu_count, gpu_count) if earlier.gpu_count and gpu_count else 0)
