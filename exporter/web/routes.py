"""The handlers of /metrics, /health, /health.txt, the status page and the two probes."""

import math
import re

from aiohttp import web
from msgspec import json, to_builtins

from exporter.app.daemon import Daemon
from exporter.app.health_line import PLAIN, status_of
from exporter.app.rendering import RenderedReport
from exporter.app.summary import summarize
from exporter.web.status_page import render_status_page

METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
TIMEOUT_HEADER = "X-Prometheus-Scrape-Timeout-Seconds"
TIME_TO_SEND_SECONDS = 0.5


def make_app(daemon: Daemon) -> web.Application:
    async def report_for(request: web.Request, *, may_be_partial: bool = False) -> RenderedReport:
        return await daemon.current_report(
            _patience_seconds(request.headers.get(TIMEOUT_HEADER, "")), may_be_partial=may_be_partial
        )

    async def metrics(request: web.Request) -> web.Response:
        rendered = await report_for(request, may_be_partial=True)
        headers = {"Content-Type": METRICS_CONTENT_TYPE, "Vary": "Accept-Encoding"}
        if _accepts_gzip(request.headers.get("Accept-Encoding", "")):
            return web.Response(body=rendered.metrics_gzipped, headers=headers | {"Content-Encoding": "gzip"})
        return web.Response(body=rendered.metrics, headers=headers)

    async def health(request: web.Request) -> web.Response:
        body = json.encode(summarize((await report_for(request)).report))
        return web.Response(body=body, content_type="application/json")

    async def health_text(request: web.Request) -> web.Response:
        document = to_builtins(summarize((await report_for(request)).report))
        return web.Response(text=PLAIN.line(*status_of(document, acts_on_it=False)) + "\n")

    async def status(request: web.Request) -> web.Response:
        return web.Response(text=render_status_page((await report_for(request)).report), content_type="text/html")

    async def healthy(request: web.Request) -> web.Response:
        return web.Response(text="Healthy.\n")

    async def ready(request: web.Request) -> web.Response:
        return web.Response(text="Ready.\n") if daemon.is_ready else web.Response(text="Starting.\n", status=503)

    routes = {
        "/": status,
        "/metrics": metrics,
        "/health": health,
        "/health.txt": health_text,
        "/-/healthy": healthy,
        "/-/ready": ready,
    }
    app = web.Application()
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    return app


def _patience_seconds(header: str) -> float:
    """Returns how long a request may wait for a fresh reading, given Prometheus's scrape timeout header."""
    try:
        timeout = float(header)
    except ValueError:
        return math.inf
    return max(timeout - TIME_TO_SEND_SECONDS, timeout / 2) if 0 < timeout < 86400 else math.inf


def _accepts_gzip(header: str) -> bool:
    codings = header.lower().replace(" ", "").split(",")
    return any(re.fullmatch(r"gzip(;q=(1.*|0\.0*[1-9].*))?", coding) for coding in codings)
