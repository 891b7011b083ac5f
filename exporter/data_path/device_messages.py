"""The kernel messages of NVSwitches and RDMA cards. A message is the first event that it matches.

docs/reference/events.md is generated from this table.
"""

import re
from typing import NamedTuple

from exporter.config.forms import pci_address
from exporter.core.kernel_event import KernelEvent, Wording

DEVICE = r"(?P<device>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7])"
SXID = rf"(?:nvidia-nvswitch\d+: )?SXid \(PCI:{DEVICE}\): (?P<code>\d{{1,5}}), "
FIRMWARE_STOPPED = "rdma_firmware_stopped"


def _sxid(pattern: str, example: str, source: str) -> tuple[Wording]:
    example = f"nvidia-nvswitch0: SXid (PCI:0000:83:00.0): {example}"
    return (Wording(SXID + pattern, example, source, "not established"),)


def _mlx5(function: str, words: str) -> Wording:
    pattern = rf"mlx5_core {DEVICE}[^:]*: (?:[\w.]+:\d+:\(pid \d+\): )?{words}"
    example = f"mlx5_core 0000:19:00.0: {function}:825:(pid 0): {words}"
    return Wording(pattern, example, "mlx5/core/health.c", "not established")


# An SXid is judged by the severity in its line and not by its code, because the driver picks the severity at run time.
EVENTS = (
    KernelEvent(
        "fatal", "fatal", _sxid("Fatal", "20034, Fatal, Link 30 LTSSM Fault Up", "intr_nvswitch.h"), "sxid_serious"
    ),
    KernelEvent(
        "nonfatal",
        "not fatal",
        _sxid("Non-fatal", "12028, Non-fatal, Link 32 egress non-posted PRIV error (First)", "intr_nvswitch.h"),
        "sxid_notable",
    ),
    KernelEvent(
        "corrected", "corrected", _sxid("Correctable", "11012, Correctable, Link 3 ECC error", "intr_nvswitch.h")
    ),
    KernelEvent(
        "shutdown",
        "shut down for heat",
        _sxid(".*Shutting Down", "10006, TSENSE OVERT Threshold reached. Shutting Down", "therm_lr10.c"),
        "sxid_serious",
    ),
    KernelEvent(
        "slowdown",
        "slowed for heat",
        _sxid("Thermal Slowdown Engaged", "10004, Thermal Slowdown Engaged", "therm_lr10.c"),
        "sxid_notable",
    ),
    KernelEvent(
        "cooled", "cooled", _sxid("Thermal slowdown Dis", "10005, Thermal slowdown Disengaged", "therm_lr10.c")
    ),
    KernelEvent(
        "unrated",
        "of no stated severity",
        # These lines add details to one that is counted.
        _sxid(r"(?!Severity |Data \{|NVSWITCH Temperature |SOE HALT data)", "10007, IO failure", "nvswitch.c"),
        "sxid_notable",
    ),
    KernelEvent(
        FIRMWARE_STOPPED,
        "that its firmware has stopped",
        (
            _mlx5("poll_health", "device's health compromised"),
            # After a fatal error the driver tries to recover. If it gives up, it stays bound with no RDMA device.
            _mlx5("mlx5_health_try_recover", "health recovery flow aborted"),
            _mlx5("mlx5_health_try_recover", "health recovery failed"),
            _mlx5("mlx5_fw_fatal_reporter_err_work", "Driver is in error state"),
        ),
        FIRMWARE_STOPPED,
        is_counted=False,
    ),
)
BY_NAME = {event.name: event for event in EVENTS}
PATTERNS = [(event.name, re.compile(wording.pattern)) for event in EVENTS for wording in event.wordings]


class DeviceEvent(NamedTuple):
    """An event of an NVSwitch or RDMA card. It is counted for the node, under a name made of these fields."""

    kind: str  # the name of one of EVENTS
    address: str
    sxid: str = ""

    @property
    def name(self) -> str:
        return " ".join(self)

    @classmethod
    def named(cls, name: str) -> "DeviceEvent | None":
        fields = name.split(" ")
        return cls(*fields) if len(fields) == len(cls._fields) and fields[0] in BY_NAME else None


def event_in(message: str) -> DeviceEvent | None:
    for kind, pattern in PATTERNS:
        if match := pattern.match(message):
            code = match.groupdict().get("code")
            return DeviceEvent(kind, pci_address(match["device"]), str(int(code)) if code else "")
    return None
