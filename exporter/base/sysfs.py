"""Reads kernel attribute files, and turns their errors into SourceError."""

import os
import re

from exporter.base.driver_calls import DriverCall
from exporter.base.records import SourceError

MAX_FILE_BYTES = 1 << 22
PAGE_BYTES = 4096
INITIAL_PID_NAMESPACE = "pid:[4026531836]"


class ReadError(SourceError):
    """Raised if a file could be opened, but the driver returned an error when it was read."""


def read_bytes(path: str, *, one_page: bool = False) -> bytes:
    """Returns a file's content. Raises ReadError if the file opens and then cannot be read."""
    with DriverCall(path.rpartition("/")[2]):
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except PermissionError as error:
            raise SourceError("no_permission", f"{path}: {error.strerror}") from None
        except OSError as error:
            raise SourceError.from_os_error(error, path) from None
        try:
            content = os.read(descriptor, PAGE_BYTES)
            if one_page or not content:
                return content
            # A short read is not the end: procfs and binary attributes give only whole lines.
            while len(content) < MAX_FILE_BYTES and (more := os.read(descriptor, max(len(content), PAGE_BYTES))):
                content += more
            return content[:MAX_FILE_BYTES]
        except PermissionError as error:
            # Rights are checked by `open`. amdgpu gives EPERM during a reset, and EACCES after a fatal error.
            raise ReadError("error", f"{path}: {error.strerror}") from None
        except OSError as error:
            raise ReadError.from_os_error(error, path) from None
        finally:
            os.close(descriptor)


def read_attribute(path: str) -> bytes:
    """Returns a text attribute, which the kernel gives in a single read."""
    return read_bytes(path, one_page=True)


def read_text(path: str) -> str:
    return read_bytes(path).decode(errors="replace").strip()


def read_int(path: str) -> int:
    content = read_attribute(path)
    try:
        return int(content, 0)
    except ValueError:
        raise SourceError("garbage", f"{path} holds {content.decode(errors='replace').strip()[:40]!r}") from None


def optional_text(path: str) -> str:
    try:
        return read_text(path)
    except SourceError:
        return ""


def link_name(path: str) -> str:
    """Returns the last part of a symlink's target, or an empty string if there is no such link."""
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
    """Returns the paths of this process's shared libraries whose file names start with `name`."""
    return sorted(set(re.findall(rf"/\S*/{re.escape(name)}[^/\s]*", optional_text("/proc/self/maps"))))


def sees_host_processes(procfs: str) -> bool:
    """Returns True if this procfs shows the host's pids. A procfs outside /proc is assumed to be the host's."""
    return procfs != "/proc" or link_name("/proc/self/ns/pid") == INITIAL_PID_NAMESPACE
