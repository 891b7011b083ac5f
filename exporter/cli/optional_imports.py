"""Keeps libraries from loading optional modules that a quick command never uses. Each costs 5% of its time or more."""

import importlib
import sys


def import_without(name: str, *, optional: str) -> None:
    """Imports a library as if its optional dependency were not installed, unless that is loaded already.

    The library then does without it for the rest of the process. For example, `http.client` without `ssl` has no TLS.
    """
    if optional in sys.modules:
        return
    sys.modules[optional] = None  # type: ignore[assignment]
    try:
        importlib.import_module(name)
    finally:
        del sys.modules[optional]
