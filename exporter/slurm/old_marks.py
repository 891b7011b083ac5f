"""Reads the drain reasons that the hook of release b7aeaa6 wrote, so that this hook can take over those drains.

Such a reason ends with a mark, [BOOT@TIME:CHECKSUMS]. It has a checksum of the boot id, the time at which the last
finding began, and a checksum of each finding.
"""

import re
import zlib
from itertools import chain
from typing import Any

from exporter.base.actions import takes_out_of_service

MARK = re.compile(r"\[(\w*)@(\d{1,12}):([0-9a-f,]*)\]")
# That release also kept drains whose reason has no mark. Such a reason begins with the name of one finding.
LEADING_FINDING = re.compile(r"(\w+): (?:GPU ([0-9a-f:.]+[0-7])|The node)")


def is_accounted_for(reason: str, document: dict[str, Any], boot_checksum: str) -> bool:
    """Returns True if the daemon lists each finding of the reason as open or ended, or a reboot has cleared it."""
    boot, checksums, findings = _findings_of(reason, document)
    left = checksums - {_checksum(finding["name"], finding["gpu"]) for finding in findings}
    if left and boot and boot_checksum not in ("", boot):
        # They are imported only here, to keep a Prolog quick.
        from exporter.health.drains import is_settled_by_reboot
        from exporter.health.rules import RULES

        for address in ("", *(gpu["address"] for gpu in document["node"]["gpus"])):
            left -= {_checksum(name, address) for name in RULES if is_settled_by_reboot(name)}
    return not left


def was_acknowledged(reason: str, document: dict[str, Any]) -> bool:
    """Returns True if a person's `ack` was what last ended each finding of the reason."""
    _, checksums, findings = _findings_of(reason, document)
    endings = {_checksum(finding["name"], finding["gpu"]): finding.get("ended_by") for finding in findings}
    return all(endings.get(checksum) in ("ack", "false_alarm") for checksum in checksums)


def healthy_since(document: dict[str, Any], boot_checksum: str) -> str:
    """Returns `Verdict.healthy_since` in the form that release b7aeaa6 saved with a running RETURN_CHECK."""
    history = chain.from_iterable(document["history"].values())
    ends = [past["ended_seconds"] for past in history if _drains(past)]
    return f"[{boot_checksum}@{max(ends, default=0):.3f}]"


def _findings_of(reason: str, document: dict[str, Any]) -> tuple[str, set[str], list[dict[str, Any]]]:
    """Returns the boot and the checksums in a reason's mark, and the daemon's findings that they may refer to."""
    if marks := MARK.findall(reason):
        boot, since, checksums = marks[-1]
    elif leading := LEADING_FINDING.search(reason):
        boot, since, checksums = "", 0, _checksum(leading[1], leading[2] or "")
    else:
        return "", {"no finding"}, []
    history = list(chain.from_iterable(document["history"].values()))
    draining = [finding for finding in document["findings"] if _drains(finding)]
    # If the daemon still has the finding that the mark names, its state was not lost, so all of its history counts.
    # That is true even if the clock was set back. Otherwise, only findings that ended after the mark's time count.
    if not any(int(finding["since_seconds"]) == int(since) for finding in (*history, *draining)):
        history = [past for past in history if past["ended_seconds"] >= int(since) and _drains(past)]
    return boot, set(filter(None, checksums.split(","))), [*history, *draining]


def _drains(finding: dict[str, Any]) -> bool:
    return takes_out_of_service(finding["action"])


def _checksum(name: str, gpu: str) -> str:
    return f"{zlib.crc32(f'{name} {gpu}'.encode()):08x}"[:5]
