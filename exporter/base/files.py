"""Writes a file atomically, and reads files that users control: only regular ones, and only up to a limit."""

import errno
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from exporter.base.records import SourceError
from exporter.base.units import printable

MAX_TEXT_BYTES = 32 << 20


def replace_file(path: Path, content: bytes, mode: int) -> None:
    """Writes the file atomically, by renaming a temporary file over it. It follows a symlink."""
    import tempfile  # It loads three compression libraries, which a worker that only reads files does not need.

    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        # Renaming over /dev/null or a pipe would destroy it.
        raise OSError(errno.EINVAL, "it is not a regular file")
    descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(descriptor, mode)
            os.fsync(descriptor)
        Path(temporary).replace(target)
    finally:
        Path(temporary).unlink(missing_ok=True)


def problem(path: Path, what: str) -> SourceError:
    return SourceError("garbage", printable(f"{path.name} {what}"))


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise problem(path, "is not a regular file")
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        what = "is a broken symlink" if os.path.lexists(path) else "is missing"
        raise SourceError("not_found", printable(f"{path.name} {what}")) from None
    except OSError as error:
        raise SourceError.from_os_error(error, printable(path.name)) from None


def read_small(path: Path) -> bytes:
    with opened(path) as file:
        if len(content := file.read(MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
            raise problem(path, f"is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        return content


def parse_json(path: Path, content: bytes, expected: type = dict) -> Any:
    """Returns the parsed JSON, or raises SourceError. It uses Python's parser, since the files may contain Infinity."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise problem(path, f"holds malformed JSON: {str(error)[:100]}") from None
    if not isinstance(document, expected):
        raise problem(path, f"does not hold a JSON {'object' if expected is dict else 'list'}")
    return document


def require_folder(path: Path) -> None:
    try:
        if not stat.S_ISDIR(path.stat().st_mode):
            raise SourceError("not_found", "it is not a folder")
    except FileNotFoundError:
        raise SourceError(
            "not_found", "it is a broken symlink" if os.path.lexists(path) else "it does not exist"
        ) from None
    except OSError as error:
        raise SourceError.from_os_error(error, "it cannot be opened") from None


def require_listable(*folders: Path) -> None:
    """Raises SourceError if a folder may not be listed. `glob` and `exists` would treat it as an empty folder."""
    for folder in folders:
        with suppress(FileNotFoundError, NotADirectoryError):
            try:
                os.scandir(folder).close()
            except PermissionError as error:
                raise SourceError.from_os_error(error, printable(str(folder))) from None
