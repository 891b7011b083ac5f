"""Converts a reading's base units to those of other exporters."""

# Each is the factor by which a value in the base unit (hertz, bytes, joules, seconds or a ratio) is multiplied.
MEGAHERTZ = 1e-6
KIBIBYTES = 1 / 1024
MEBIBYTES = 1 / 1024**2
MILLIJOULES = 1e3
MICROJOULES = 1e6
PERCENT = 100
# DCGM divides KiB by 1,000, and calls the result MB.
NVLINK_MEGABYTES = 1 / (1024 * 1000)


def converted(value: float | None, scale: float) -> float | None:
    """Returns a value in another unit, rounded so that a ratio of 0.57 gives 57 percent and not 56.99999999999999."""
    if value is None:
        return None
    return round(value * scale, 6)
