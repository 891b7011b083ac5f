"""Asks a running daemon. `http.client` is quick to import, and ignores the proxy variables."""

import http.client
from base64 import b64encode
from collections.abc import Mapping
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from msgspec import DecodeError, json

T = TypeVar("T")
MAX_ANSWER_BYTES = 16 << 20


class NoAnswer(Exception):
    pass


def fetch_health(url: str, result: type[T], timeout_seconds: float, headers: Mapping[str, str] = {}) -> T:
    try:
        place = urlsplit(url if "://" in url else f"http://{url}")
        connect = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[place.scheme]
        connection = connect(place.hostname or "localhost", place.port, timeout=timeout_seconds)
    except (ValueError, KeyError, http.client.HTTPException):
        raise NoAnswer("--url must be an address such as http://localhost:19835") from None
    credentials = b64encode(unquote(f"{place.username}:{place.password or ''}").encode()).decode()
    path = place.path.rstrip("/").removesuffix("/health").removesuffix("/metrics") + "/health"
    where = place.netloc.rpartition("@")[2]
    try:
        connection.request(
            "GET", path, headers={**headers, **({"Authorization": f"Basic {credentials}"} if place.username else {})}
        )
        response = connection.getresponse()
        if response.status != 200:
            raise NoAnswer(f"the daemon at {where} answered HTTP {response.status}")
        return json.decode(response.read(MAX_ANSWER_BYTES), type=result)
    except (DecodeError, UnicodeError, http.client.HTTPException):
        raise NoAnswer(f"what answers at {where} is not gpunode-exporter") from None
    except OSError as error:
        raise NoAnswer(f"no answer from the daemon at {where}: {error.strerror or error}") from None
    finally:
        connection.close()
