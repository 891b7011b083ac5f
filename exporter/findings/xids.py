"""What each Xid calls for, by default.

It follows the immediate actions of NVIDIA's Xid catalogue (October 2025). Where fleets disagree, the milder action is
taken. A code that is not listed is watched.
"""

from collections.abc import Mapping

from exporter.readings.health import Action

XIDS_BY_ACTION: dict[Action, tuple[int, ...]] = {
    "reboot": (79, 151),
    "reset": (46, 48, 62, 64, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158),
    "drain": (54, 74),
    # An application's own faults, and the clean-up after them.
    "none": (8, 11, 13, 25, 31, 32, 37, 38, 39, 40, 41, 43, 44, 45, 60, 66, 67, 68, 69, 109, 121, 137, 141, 154),
}
DEFAULT_ACTIONS = {code: action for action, codes in XIDS_BY_ACTION.items() for code in codes}
MEANINGS = {
    48: "double-bit ECC error",
    54: "auxiliary power is not connected",
    62: "microcontroller halt",
    63: "row remapped",
    64: "row remapping failed",
    74: "NVLink error",
    79: "fallen off the bus",
    92: "many single-bit ECC errors",
    94: "contained memory error",
    95: "uncontained memory error",
    119: "GSP timeout",
    120: "GSP error",
    140: "unrecovered ECC error",
}
# These start at 0 on the page, because `increase()` does not see a counter that is born at 1.
COUNTED_FROM_ZERO = (48, 62, 64, 74, 79, 95, 119, 120, 140)


def action_for(code: int, overrides: Mapping[int, Action]) -> Action:
    return overrides.get(code) or DEFAULT_ACTIONS.get(code, "watch")
