"""Version numbers as tuples, which compare properly."""

import re


def version_in(text: str) -> tuple[int, ...]:
    """Returns the first dotted number in the text as a tuple, or an empty tuple if there is none."""
    match = re.search(r"[0-9]{1,9}(\.[0-9]{1,9})+", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
