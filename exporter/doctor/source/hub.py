"""Finds the Hugging Face token and cache, and contacts the Hub, as huggingface_hub does.

That library is not used, because it may rewrite the token's file.
"""

import http.client
import os
import re
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from msgspec.structs import replace

from exporter import __version__
from exporter.base.files import read_small
from exporter.base.records import SourceError
from exporter.base.units import printable
from exporter.config import Config
from exporter.doctor.readings import Hub, ModelStore, TokenOutcome
from exporter.jit_cache.readings import CacheUser
from exporter.jit_cache.source.folder import FolderInspection
from exporter.jit_cache.source.identity import act_as

REQUEST_SECONDS = 4
MAX_REDIRECTS = 3
TOKEN_OUTCOMES: dict[int, TokenOutcome] = {200: "accepted", 401: "rejected", 403: "no_licence", 429: "rate_limited"}


def _setting(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


def _is_true(*names: str) -> bool:
    return _setting(*names).upper() in ("1", "ON", "YES", "TRUE")


def _expanded(path: str) -> Path:
    return Path(os.path.expandvars(os.path.expanduser(path))).absolute()  # noqa: PTH111 - it raises without a home


def _home() -> Path:
    return _expanded(_setting("HF_HOME") or f"{_setting('XDG_CACHE_HOME') or '~/.cache'}/huggingface")


def cache_path() -> Path:
    return _expanded(_setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or str(_home() / "hub"))


class StoreSource:
    """Checks the Hugging Face cache's folder in a worker, as the caller or as the folder's owner."""

    def __init__(self, config: Config) -> None:
        self._config = config

    def as_caller(self) -> ModelStore:
        return self._examine(CacheUser("self"))

    def as_owner(self) -> ModelStore:
        """Checks the cache as the folder's owner, since the daemon's own permissions say nothing about its users'."""
        return self._examine(CacheUser("path", path=self._config.doctor.hf_cache or ""))

    def _examine(self, cache_user: CacheUser) -> ModelStore:
        path, procfs = Path(self._config.doctor.hf_cache or cache_path()), self._config.sampling.procfs
        inspection = FolderInspection(act_as(cache_user, procfs))
        inspection.examine(path, is_file=False, has_index=False)
        obstacles = [
            inspection.details[name]
            for name in ("unresponsive", "unwritable", "no_space")
            if inspection.problems.get(name)
        ]
        is_known = obstacles or "unwritable" in inspection.problems
        return ModelStore(
            printable(str(path)),
            writable=not obstacles if is_known else None,
            why_not=printable("; ".join(obstacles)),
            volume=printable(inspection.mount.point) if inspection.mount else "",
            free_bytes=inspection.free_bytes,
        )


class Reply(NamedTuple):
    """The Hub's HTTP status, with its X-Error-Code header."""

    status: int
    error_code: str


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Stops urllib from following redirects, which would carry the token to whatever host they name."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


class HubSource:
    """Asks the Hub, in a worker, whether it can be reached and whether the token opens a gated model."""

    def __init__(self, config: Config) -> None:
        self._model = config.doctor.hub_model

    def ask(self) -> Hub:
        endpoint = (_setting("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        is_valid = re.fullmatch("https?://[^@]+", endpoint)
        # What is not a plain address may hold a password.
        shown = printable(endpoint) if is_valid else "HF_ENDPOINT"
        if _is_true("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
            return Hub(shown, "offline")
        if not is_valid:
            return Hub(shown, "unreachable", detail="it must be an http or https address with no password")
        # `/api/models/<name>` itself answers 200 with no token, even for a gated model.
        url = f"{endpoint}/api/models/{quote(self._model)}/auth-check"
        try:
            started = time.monotonic()
            anonymous = _get(url, "")
            hub = Hub(shown, "reachable", time.monotonic() - started)
            if anonymous.status == 429:
                return replace(hub, state="rate_limited", token="rate_limited")
            # These answers come from a firewall or a login page, and not from the Hub.
            if anonymous.status // 100 in (3, 5) or anonymous in (Reply(403, ""), Reply(407, "")):
                return Hub(shown, "unreachable", detail=f"it answered HTTP {anonymous.status}")
            token, detail = self._try_token(url, anonymous)
            return replace(hub, token=token, detail=detail)
        except (OSError, ValueError, http.client.HTTPException) as error:
            # Only the system's own words are passed on. The text of other errors can hold the token or a password.
            cause = getattr(error, "reason", error) if isinstance(error, urllib.error.URLError) else error
            return Hub(shown, "unreachable", detail=printable(getattr(cause, "strerror", "") or type(cause).__name__))

    def _try_token(self, url: str, anonymous: Reply) -> tuple[TokenOutcome, str]:
        token, place = _read_token(), urlsplit(url)
        if not token:
            return "missing", ""
        if not re.fullmatch("[!-~]+", token):
            return "malformed", ""
        if anonymous.status not in (401, 403):
            return "untested", f"with no token the answer is already HTTP {anonymous.status}"
        proxied = place.scheme in urllib.request.getproxies() and not urllib.request.proxy_bypass(place.netloc)
        if proxied and place.scheme == "http":
            return "untested", "over plain HTTP the proxy would see it"
        reply = _get(url, token)
        outcome = TOKEN_OUTCOMES.get(reply.status, "untested")
        if outcome == "no_licence" and reply.error_code not in ("GatedRepo", ""):
            outcome = "rejected"
        return outcome, f"the answer was HTTP {reply.status}"


def _read_token() -> str:
    if _is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return ""
    token = _setting("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN").strip()
    with suppress(SourceError):
        file = _expanded(_setting("HF_TOKEN_PATH") or str(_home() / "token"))
        token = token or read_small(file).decode("utf-8-sig", "replace").strip()
    return token


def _get(url: str, token: str) -> Reply:
    headers = {"User-Agent": f"gpunode-exporter/{__version__}"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    opener = urllib.request.build_opener(_NoRedirects)
    for _ in range(MAX_REDIRECTS):
        try:
            response = opener.open(urllib.request.Request(url, headers=headers), timeout=REQUEST_SECONDS)
        except urllib.error.HTTPError as refusal:
            response = refusal
        response.close()
        following = urljoin(url, response.headers.get("Location", ""))
        if response.status // 100 != 3 or urlsplit(following)[:2] != urlsplit(url)[:2]:
            break
        url = following
    return Reply(response.status, response.headers.get("X-Error-Code", ""))
