"""Reads a YAML file into nodes, which keep their line numbers and their text as written."""

from pathlib import Path

import yaml
from yaml.reader import Reader, ReaderError

from exporter.config import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
MAX_VALUES = 20_000
Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class LineError(Exception):
    """This error is a mistake on one line of a YAML file. The caller adds the file's name."""

    def __init__(self, line_index: int, message: str) -> None:
        super().__init__(f"{line_index + 1}: {message}")


def read_nodes(path: Path) -> yaml.Node | None:
    """PyYAML decodes the bytes. It reads UTF-8, and UTF-16 that starts with a byte-order mark."""
    data = _read(path)
    try:
        documents = _documents(data)
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position)
        # UTF-32, and UTF-16 with no mark, are full of NULs.
        if error.character and "characters are not allowed" in error.reason:
            raise LineError(line, "a control character is not allowed") from None
        raise LineError(line, "this is not UTF-8 or UTF-16 with a byte-order mark; save it as UTF-8") from None
    if len(documents) > 1:
        raise LineError(documents[1].start_mark.line, "a second YAML document starts here; keep to one")
    return documents[0] if documents else None


def is_empty(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the file: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: the file is larger than the limit of 1 MiB")
    return data


def _documents(data: bytes) -> list[yaml.Node]:
    try:
        _check_limits(data)
        return [node for node in yaml.compose_all(data, Loader) if not is_empty(node)]
    except yaml.MarkedYAMLError as error:
        text = data.decode(Reader(data).encoding or "utf-8").removeprefix("\ufeff")
        raise _syntax_error(error, text) from None


def _check_limits(data: bytes) -> None:
    """Measures the document with its aliases expanded, before anything recurses into it."""
    values = 0
    anchored_sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, Loader):
        line = event.start_mark.line if event.start_mark else 0
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored_sizes:
                raise LineError(line, f"the alias *{event.anchor} refers to nothing before it; quote it if it is text")
            values += anchored_sizes[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            anchored_sizes[event.anchor] = 1
            values += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = unclosed.pop()
            anchored_sizes[anchor] = values - values_before
        if len(unclosed) > MAX_DEPTH:
            raise LineError(line, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if values > MAX_VALUES:
            raise LineError(line, f"more than the limit of {MAX_VALUES} values, with aliases expanded")


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> LineError:
    lines = text.splitlines()
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    indent = lines[index].removesuffix(lines[index].lstrip())
    if "\t" in indent or "tab" in str(error.problem).split() or "\\t" in str(error.problem):
        return LineError(index, "a tab is not allowed here; use spaces")
    began = error.context_mark.line if error.context_mark else index
    context = f" ({error.context} that began on line {began + 1})" if began < index else ""
    return LineError(index, f"invalid YAML in {lines[index].strip()[:40]!r}: {error.problem}{context}")
