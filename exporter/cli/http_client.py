"""Asks a running daemon over HTTP. `http.client` is quicker to import than `urllib`, and ignores proxy variables."""

from argparse import Namespace
from base64 import b64encode
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from msgspec import DecodeError, json

from exporter.cli.asking import NoAnswer
from exporter.cli.optional_imports import import_without

if TYPE_CHECKING:
    import ssl

T = TypeVar("T")
MAX_ANSWER_BYTES = 16 << 20
BAD_URL = "--url must be an address such as http://localhost:19835"


def fetch_health(options: Namespace, result: type[T], timeout_seconds: float, patience_seconds: float = 0) -> T:
    """Returns the daemon's /health, from where the flags --url and --client-cert say. Raises NoAnswer.

    With `patience_seconds`, the daemon gives its last reading if a fresh one takes longer than that.
    """
    place = _parse_url(options.url)
    closed_errors: list[type[OSError]] = [ConnectionResetError, BrokenPipeError]
    if place.scheme == "https":
        import ssl

        closed_errors.append(ssl.SSLEOFError)
    else:
        import_without("http.client", optional="ssl")
    import http.client

    headers = {"X-Prometheus-Scrape-Timeout-Seconds": f"{patience_seconds:.2f}"} if patience_seconds else {}
    host = place.hostname or "localhost"
    connection: http.client.HTTPConnection
    try:
        if place.scheme == "https":
            context = _tls_context(options.client_cert)
            connection = http.client.HTTPSConnection(host, place.port, timeout=timeout_seconds, context=context)
        else:
            connection = http.client.HTTPConnection(host, place.port, timeout=timeout_seconds)
    except (ValueError, http.client.HTTPException):
        raise NoAnswer(BAD_URL) from None
    credentials = b64encode(unquote(f"{place.username}:{place.password or ''}").encode()).decode()
    path = place.path.rstrip("/").removesuffix("/health").removesuffix("/metrics") + "/health"
    where = place.netloc.rpartition("@")[2]
    if place.username:
        headers["Authorization"] = f"Basic {credentials}"
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        if response.status != 200:
            raise NoAnswer(f"the daemon at {where} answered HTTP {response.status}")
        return json.decode(response.read(MAX_ANSWER_BYTES), type=result)
    except tuple(closed_errors):
        need = "a --client-cert that it trusts" if place.scheme == "https" else "https:// in --url"
        raise NoAnswer(f"the server at {where} closed the connection; it may need {need}") from None
    except (DecodeError, UnicodeError, http.client.HTTPException):
        raise NoAnswer(f"what answers at {where} is not gpunode-exporter") from None
    except OSError as error:
        raise NoAnswer(f"no answer from the daemon at {where}: {error.strerror or error}") from None
    finally:
        connection.close()


def _parse_url(url: str) -> SplitResult:
    """Splits an http or https address, and takes one with no scheme for http. Raises NoAnswer."""
    try:
        place = urlsplit(url if "://" in url else f"http://{url}")
    except ValueError:
        raise NoAnswer(BAD_URL) from None
    if place.scheme not in ("http", "https"):
        raise NoAnswer(BAD_URL)
    return place


def _tls_context(client_cert: str | None) -> "ssl.SSLContext":
    import ssl

    context = ssl.create_default_context()
    try:
        if client_cert:
            context.load_cert_chain(client_cert, password="")
    except OSError as error:
        cause = "it must hold a certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
        raise NoAnswer(f"cannot use --client-cert {client_cert}: {cause}") from None
    return context
