"""Makes requests to the Kubernetes API server with the pod's service account, and explains each failure."""

import asyncio
import re
import ssl
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

import aiohttp
from msgspec import MsgspecError, Struct, json

from exporter import __version__
from exporter.base.units import printable
from exporter.base.waiting import in_thread
from exporter.kubernetes.readings import Problem

T = TypeVar("T")
TIMEOUT_SECONDS = 8
LONGEST_DETAIL = 400
# A JSON merge patch would replace the whole list of conditions. This kind merges it by type.
CONTENT_TYPES = {"PATCH": "application/strategic-merge-patch+json", "POST": "application/json"}
FIX_ENVIRONMENT = "Run the daemon in a pod of the Helm chart, or switch kubernetes.node_conditions off."
FIX_ACCOUNT = "Mount the service account's token in the pod, and check kubernetes.service_account_dir."
FIX_NETWORK = "Check the API server, and any network policy between it and this pod. The daemon keeps trying."
FIX_RIGHTS = "Check the service account's role and the admission policy. The chart's nodeConditions.enabled sets both."
FIXES_BY_STATUS: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "The token has expired, or its pod or account was deleted. If this lasts, delete the pod.",
    HTTPStatus.FORBIDDEN: FIX_RIGHTS,
    HTTPStatus.NOT_FOUND: "Check that NODE_NAME is the name that kubectl get nodes shows.",
    HTTPStatus.UNPROCESSABLE_ENTITY: FIX_RIGHTS,
    HTTPStatus.TOO_MANY_REQUESTS: "The API server is overloaded. The daemon keeps trying.",
}


class ApiError(Exception):
    """A request that failed. `status` is the HTTP status, or None if there was no usable answer."""

    def __init__(self, message: str, suggestion: str, status: int | None = None) -> None:
        super().__init__(message)
        self.problem = Problem(printable(message[:LONGEST_DETAIL]), suggestion)
        self.status = status


class _Refusal(Struct):
    """The body with which the API server explains an error."""

    message: str


class ApiServer:
    """A client of the API server, whose address and node name come from the pod's environment. It uses no proxy.

    Each request opens its own connection and reads the token and the CA again, because Kubernetes rotates both.
    """

    def __init__(self, environment: Mapping[str, str], account_folder: Path) -> None:
        self.node_name = environment.get("NODE_NAME", "")
        self._environment = environment
        self._account_folder = account_folder

    async def request(self, method: str, path: str, reply_type: type[T], body: object = None) -> T:
        """Returns the decoded reply, or raises ApiError. It takes no longer than TIMEOUT_SECONDS."""
        address = self._address()
        try:
            status, reply = await asyncio.wait_for(
                self._send(method, f"https://{address}{path}", body), TIMEOUT_SECONDS
            )
        except asyncio.TimeoutError:
            raise ApiError(f"{address} did not answer within {TIMEOUT_SECONDS:g} s", FIX_NETWORK) from None
        except aiohttp.ClientConnectorCertificateError as error:
            message = f"the certificate of {address} is not trusted: {error.certificate_error}"
            raise ApiError(message, f"Check that {self._account_folder}/ca.crt is this cluster's CA.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ApiError(f"{address} cannot be reached: {error}", FIX_NETWORK) from None
        if status not in (HTTPStatus.OK, HTTPStatus.CREATED):
            message = f"{address} answered {status}: {_explanation(reply)}"
            raise ApiError(message, FIXES_BY_STATUS.get(status, FIX_NETWORK), status)
        try:
            return json.decode(reply, type=reply_type)
        except (MsgspecError, ValueError) as error:
            raise ApiError(f"the answer of {address} cannot be read: {error}", FIX_NETWORK) from None

    def _address(self) -> str:
        for name in ("NODE_NAME", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
            if not self._environment.get(name):
                raise ApiError(f"{name} is not set", FIX_ENVIRONMENT)
        host = self._environment["KUBERNETES_SERVICE_HOST"].strip("[]")
        if ":" in host:
            host = f"[{host}]"
        return f"{host}:{self._environment['KUBERNETES_SERVICE_PORT']}"

    async def _send(self, method: str, url: str, body: object) -> tuple[int, bytes]:
        token, tls = await in_thread(self._read_account)
        headers = {"Authorization": f"Bearer {token}", "User-Agent": f"gpunode-exporter/{__version__}"}
        data = None
        if body is not None:
            headers["Content-Type"] = CONTENT_TYPES[method]
            data = json.encode(body)
        async with (
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls, force_close=True)) as session,
            session.request(method, url, headers=headers, data=data, allow_redirects=False) as response,
        ):
            return response.status, await response.read()

    def _read_account(self) -> tuple[str, ssl.SSLContext]:
        """Returns the token, and a TLS context that trusts only the cluster's CA."""
        token_file, ca_file = self._account_folder / "token", self._account_folder / "ca.crt"
        try:
            token = token_file.read_text(errors="replace").strip()
        except OSError as error:
            raise ApiError(f"{token_file} cannot be read: {error.strerror}", FIX_ACCOUNT) from None
        if not re.fullmatch("[!-~]+", token):
            raise ApiError(f"{token_file} does not hold a token", FIX_ACCOUNT)
        # Since Python 3.13, create_default_context refuses the CAs of older clusters, which lack a key identifier.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            tls.load_verify_locations(ca_file)
        except OSError as error:
            raise ApiError(f"{ca_file} cannot be read: {error.strerror}", FIX_ACCOUNT) from None
        return token, tls


def _explanation(reply: bytes) -> str:
    try:
        return json.decode(reply, type=_Refusal).message
    except (MsgspecError, ValueError):
        return reply[:LONGEST_DETAIL].decode(errors="replace").strip()
