"""The HTTP server and its routes."""

import importlib
import os


def _import_aiohttp_without_trusted_roots() -> None:
    """Imports aiohttp without letting it load the system's root certificates.

    From version 3.10, aiohttp loads them for its default client, which the exporter does not use. That would cost 2 MiB
    and a tenth of the start-up time.
    """
    chosen = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    try:
        importlib.import_module("aiohttp")
    finally:
        if chosen is None:
            del os.environ["SSL_CERT_FILE"]
        else:
            os.environ["SSL_CERT_FILE"] = chosen


_import_aiohttp_without_trusted_roots()
