"""Keeps OpenSSL out of the commands that start a job. Loading it would be a twentieth of their time."""

import importlib
import sys


def import_without_ssl(name: str) -> None:
    """Imports `asyncio` or `http.client` as on a Python that has no `ssl`, unless `ssl` is loaded already.

    The module then has no TLS for the rest of the process, so only a command that needs none may call this.
    """
    if "ssl" in sys.modules:
        return
    sys.modules["ssl"] = None  # type: ignore[assignment]
    try:
        importlib.import_module(name)
    finally:
        del sys.modules["ssl"]
