"""Prints results for a person, or as JSON."""

import os
import re
import sys
from collections.abc import Iterable, Sequence

from msgspec import json

COLOURS = {"ok": "32", "warn": "33", "error": "1;31", "unknown": "36", "heading": "1", "faint": "2"}
LATER_CONTROLS = re.compile("[\x7f-\x9f]")


def styled(text: str, style: str) -> str:
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\033[{COLOURS[style]}m{text}\033[0m" if in_colour else text


def inert(text: str) -> str:
    """Returns the text with unprintable characters escaped, so that it cannot control a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(line: str = "") -> None:
    encoding = sys.stdout.encoding
    print(line.encode(encoding, "backslashreplace").decode(encoding))


def print_json(document: object) -> None:
    """Prints a document as JSON. It also escapes DEL and the C1 controls, which JSON allows and terminals obey."""
    text = json.format(json.encode(document)).decode()
    sys.stdout.buffer.write(LATER_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text).encode() + b"\n")


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [[inert(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
