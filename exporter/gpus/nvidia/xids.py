"""The default action for each Xid. docs/reference/events.md is generated from this table."""

from collections.abc import Mapping
from typing import NamedTuple

from exporter.base.actions import Action

CATALOGUE = "NVIDIA's Xid catalogue, October 2025"
# The catalogue gives these no action, or is older than they are.
FATAL_BY_NAME = "nverror.h of driver 615.71"
AS_GSP_TIMEOUT = "kernel_gsp.c of driver 615.71, which logs it for a GSP timeout in place of 119"
MARKED_FOR_RESET = "kernel_bif_gr100.c of the driver, which then marks the GPU for a reset"


class Xid(NamedTuple):
    """An Xid's default action, its meaning, and the source of both.

    Where sources disagree, the action is the milder.
    """

    action: Action
    meaning: str = ""
    source: str = CATALOGUE


XIDS: dict[int, Xid] = {
    # Faults of an application, and the clean-up after them. `nvrm_messages` judges Xid 154 by its text.
    **dict.fromkeys((8, 11, 13, 25, 31, 32, 37, 38, 39, 40, 41, 43, 44, 45, 60, 66, 67, 68, 69), Xid("none")),
    **dict.fromkeys((121, 137, 141, 154), Xid("none")),
    # The text of these Xids says whether the error is fatal, so `nvrm_messages` judges them too.
    **dict.fromkeys(range(144, 151), Xid("watch", "NVLink 5 error")),
    46: Xid("reset", "the GPU stopped processing"),
    48: Xid("reset", "double-bit ECC error"),
    54: Xid("drain", "auxiliary power is not connected"),
    62: Xid("reset", "microcontroller halt"),
    63: Xid("watch", "row remapped"),
    64: Xid("reset", "row remapping failed"),
    74: Xid("drain", "NVLink error"),
    79: Xid("reboot", "fallen off the bus"),
    92: Xid("watch", "many single-bit ECC errors"),
    94: Xid("watch", "contained memory error"),
    95: Xid("reset", "uncontained memory error"),
    109: Xid("watch", "context-switch timeout", f"{CATALOGUE}, says reset; but an application can cause it"),
    110: Xid("reset", "security fault"),
    119: Xid("reset", "GSP timeout"),
    120: Xid("reset", "GSP error"),
    136: Xid("reset", "link training failed"),
    140: Xid("reset", "unrecovered ECC error"),
    143: Xid("reset", "GPU initialisation error"),
    151: Xid("reboot", "key rotation error"),
    155: Xid("reset", "software-defined NVLink error"),
    156: Xid("reset", "a resource is to be retired"),
    158: Xid("reset", "fatal timeout"),
    167: Xid("reset", "fatal PCIe timeout", FATAL_BY_NAME),
    169: Xid("reset", "SEC2 halt", FATAL_BY_NAME),
    171: Xid("watch", "the error of Xid 48 was in DRAM"),
    172: Xid("watch", "the error of Xid 48 was in SRAM"),
    173: Xid("reset", "fatal C2C link failure", FATAL_BY_NAME),
    175: Xid("reset", "memory subsystem error", AS_GSP_TIMEOUT),
    179: Xid("reset", "GPU containment error", AS_GSP_TIMEOUT),
    182: Xid("reset", "a PCIe reset failed", MARKED_FOR_RESET),
}
UNLISTED = Xid("watch")
# These start at 0 in `/metrics`, because `increase()` misses a counter whose first sample is 1.
COUNTED_FROM_ZERO = (48, 62, 64, 74, 79, 95, 119, 120, 140)


def action_for(code: int, overrides: Mapping[int, Action]) -> Action:
    return overrides.get(code) or XIDS.get(code, UNLISTED).action
