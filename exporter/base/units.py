"""Converts to base units, refuses what no GPU could report (placeholders, NaN and junk), and makes text safe."""

from typing import TypeVar

from exporter.base.records import SourceError

N = TypeVar("N", int, float)
LARGEST_COUNT = 1 << 62
# A 32-bit placeholder is sometimes widened to 64 bits without being recognised.
PLACEHOLDER = 0xFFFFFFFF


def size_in_words(size_bytes: float) -> str:
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, 4)
    return f"{size_bytes / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def within(value: N, lowest: float, highest: float) -> N:
    if not lowest <= value <= highest:
        raise SourceError("garbage", f"the driver gave {value}, outside {lowest} to {highest}")
    return value


def count(value: float) -> int:
    if value == PLACEHOLDER:
        raise SourceError("unsupported")
    return int(within(value, 0, LARGEST_COUNT))


def flag(value: float) -> bool:
    return bool(within(value, 0, 1))


def celsius(degrees: float) -> float:
    # Absent sensors read 0 on both vendors.
    if degrees == 0:
        raise SourceError("unsupported")
    return within(degrees, -60, 200)


def ratio(percent: float) -> float:
    return within(percent, 0, 100) / 100


def watts(value: float) -> float:
    # The second die of an MI250 reads 0, and leaves the power of the package to the first.
    if value == 0:
        raise SourceError("unsupported")
    return within(value, 0, 10_000)


def hertz(megahertz: float) -> float:
    return within(megahertz, 0, 50_000) * 1e6


def lanes(width: float) -> int:
    return int(within(width, 1, 32))


def text(value: str) -> str:
    """Returns the text for use as a label: its first 128 characters, without the unprintable ones."""
    return "".join(filter(str.isprintable, value[:128])).strip()


def printable(value: str) -> str:
    """Returns the text for use in a message, with control characters and undecodable bytes escaped."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in value[:4096])
