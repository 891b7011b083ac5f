"""Reads kernel attribute files, and turns their errors into SourceError."""

import os
import re

from exporter.sources.base import SourceError

MAX_FILE_BYTES = 1 << 22


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read(MAX_FILE_BYTES)
    except OSError as error:
        raise SourceError.from_os_error(error, path) from None


def read_text(path: str) -> str:
    return read_bytes(path).decode(errors="replace").strip()


def read_int(path: str) -> int:
    text = read_text(path)
    try:
        return int(text, 0)
    except ValueError:
        raise SourceError("garbage", f"{path} holds {text[:40]!r}") from None


def optional_text(path: str) -> str:
    try:
        return read_text(path)
    except SourceError:
        return ""


def link_name(path: str) -> str:
    """The last part of a symlink's target, or nothing if there is no such link."""
    try:
        return os.readlink(path).rpartition("/")[2]  # noqa: PTH115
    except OSError:
        return ""


def names_in(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))  # noqa: PTH208
    except OSError:
        return []


def loaded_libraries(name: str) -> list[str]:
    """The paths of this process's shared libraries whose names start so."""
    return sorted(set(re.findall(rf"/\S*/{re.escape(name)}[^/\s]*", optional_text("/proc/self/maps"))))
