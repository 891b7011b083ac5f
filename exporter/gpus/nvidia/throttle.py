"""Reads the reasons why an NVIDIA GPU is throttled, and finds the fields that count its throttled time."""

from exporter.base import units
from exporter.base.versions import version_in
from exporter.gpus.nvidia.nvml import call
from exporter.gpus.source import first_supported

REASON_BITS = {
    "idle": 0x1,
    "application_clocks": 0x2,
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "sync_boost": 0x10,
    "software_thermal": 0x20,
    "hardware_thermal": 0x40,
    "power_brake": 0x80,
    "display_clock": 0x100,
}
TIME_FIELDS = {"power_cap": 74, "sync_boost": 76, "board_limit": 77, "reliability": 79}


def read_mask(handle: object) -> int:
    mask: int = first_supported(
        lambda: call("nvmlDeviceGetCurrentClocksEventReasons", handle),
        lambda: call("nvmlDeviceGetCurrentClocksThrottleReasons", handle),
    )
    return units.within(mask, 0, 0xFFFFFF)


def active_reasons(mask: int | None) -> dict[str, bool]:
    return {} if mask is None else {reason: bool(mask & bit) for reason, bit in REASON_BITS.items()}


def time_fields(driver_version: str) -> dict[str, int]:
    """Returns the NVML field that counts nanoseconds of throttling for each reason, in this version of the driver.

    Three of the fields were renumbered between drivers 580.65 and 580.82, and each set of numbers means power smoothing
    to the other driver. So the driver's version decides, and not the binding's constants. For versions whose numbers
    are not known, field 75 gives all thermal throttling together.
    """
    version = version_in(driver_version)[:2]
    if version >= (580, 82):
        first = 269
    elif (575,) <= version <= (580, 65):
        first = 251
    else:
        return TIME_FIELDS | {"thermal": 75}
    return TIME_FIELDS | {"software_thermal": first, "hardware_thermal": first + 1, "power_brake": first + 2}
