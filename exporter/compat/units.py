"""Converts a reading's base units to those of other exporters."""

# Each is the factor by which a value in the base unit (hertz, bytes, joules, seconds or a ratio) is multiplied.
MEGAHERTZ = 1e-6
KIBIBYTES = 1 / 1024
MEBIBYTES = 1 / 1024**2
MILLIJOULES = 1e3
MICROJOULES = 1e6
NANOSECONDS = 1e9
PERCENT = 100
# DCGM divides KiB by 1,000, and calls the result MB.
NVLINK_MEGABYTES = 1 / (1024 * 1000)


def converted(value: float | None, scale: float) -> float | None:
    """Returns a value in another unit, rounded so that a ratio of 0.57 gives 57 percent and not 56.99999999999999."""
    if value is None:
        return None
    decimals = 0 if scale == NANOSECONDS else 6
    return round(value * scale, decimals)


def free_bytes(total: int | None, used: int | None) -> int | None:
    """Returns the memory that is not in use, or None if either size is not known."""
    if total is None or used is None:
        return None
    return max(total - used, 0)
