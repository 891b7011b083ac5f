"""The Hugging Face checks, against servers on loopback."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.rigs.exporter import doctor
from tests.rigs.files import put
from tests.rigs.prometheus import free_address

pytestmark = pytest.mark.usefixtures("without_nvml")

TOKEN = "hf_GoodSecretToken"
ROUTE = "/api/models/meta-llama/Llama-3.2-1B/auth-check"


def gated(path, token):
    return {TOKEN: (200, {}), "hf_NoLicence": (403, {"X-Error-Code": "GatedRepo"})}.get(token, (401, {}))


@pytest.fixture
def serve():
    servers = []

    def start(answer=gated):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                token = self.headers.get("Authorization", "").removeprefix("Bearer ")
                self.server.requests.append((self.path, token))
                status, headers = answer(self.path, token)
                self.send_response_only(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def online(node, server, **variables):
    node.environment |= {"HF_ENDPOINT": server.url + "/", "HF_TOKEN": TOKEN, **variables}
    report = doctor(node, "--online")
    assert "Secret" not in report.text
    return tuple(check["status"] for check in report.checks if check["name"] in ("hf_reachable", "hf_token")), report


@pytest.mark.parametrize(
    ("token", "status", "words"),
    [
        (TOKEN, "ok", "The token gives access to meta-llama/Llama-3.2-1B"),
        (TOKEN + "\n", "ok", "gives access"),
        ("", "warn", "no token"),
        ("hf_WrongSecret", "warn", "refused"),
        ("hf_NoLicence", "warn", "has no access"),
        ("hf_Secret\nmore", "warn", "characters"),
    ],
)
def test_whether_the_token_opens_a_gated_model(bare, serve, token, status, words):
    hub = serve()
    _, report = online(bare, hub, HF_TOKEN=token)
    assert report.check("hf_reachable")["status"] == "ok"
    assert (report.check("hf_token")["status"], words in report.check("hf_token")["message"]) == (status, True)
    assert {path for path, _ in hub.requests} == {ROUTE}


def test_the_token_comes_from_its_file_unless_withheld(bare, serve):
    put(bare.folder / "home/.cache/huggingface/token", TOKEN)
    hub = serve()
    assert online(bare, hub, HF_TOKEN="")[0] == ("ok", "ok")
    assert online(bare, hub, HF_HUB_DISABLE_IMPLICIT_TOKEN="1")[0] == ("warn", "ok")


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (429, ("unknown", "unknown")),
        (503, ("warn", "unknown")),
        (403, ("warn", "unknown")),
        (200, ("unknown", "ok")),
        (404, ("unknown", "ok")),
    ],
)
def test_a_rate_limit_an_outage_and_a_mirror_prove_nothing_about_the_token(bare, serve, status, expected):
    hub = serve(lambda path, token: (status, {}))
    assert online(bare, hub)[0] == expected
    assert hub.requests == [(ROUTE, "")]


def test_nothing_is_asked_by_default_or_offline(bare, serve):
    hub = serve()
    bare.environment["HF_ENDPOINT"] = hub.url
    assert "hf_reachable" not in doctor(bare).names()
    assert online(bare, hub, HF_HUB_OFFLINE="yes")[0] == ("ok",)
    assert hub.requests == []


def test_an_unreachable_hub_is_a_warning(bare, serve):
    _, report = online(bare, serve(), HF_ENDPOINT=f"http://{free_address()}")
    assert "Connection refused" in report.check("hf_reachable")["message"]
    assert online(bare, serve(), HF_ENDPOINT="user:Secret@127.0.0.1:9")[0] == ("warn", "unknown")


def test_the_token_follows_a_redirect_only_on_the_same_host(bare, serve):
    renamed = serve(lambda path, token: (307, {"Location": "/new"}) if path == ROUTE else gated(path, token))
    assert online(bare, renamed)[0] == ("ok", "ok")
    other = serve()
    leading_away = serve(lambda path, token: (302, {"Location": other.url}) if token else (401, {}))
    assert (online(bare, leading_away)[0], other.requests) == (("unknown", "ok"), [])


def test_a_proxy_is_used_and_never_sees_the_token(bare, serve):
    hub, proxy = serve(), serve()
    assert online(bare, hub, HTTP_PROXY=proxy.url)[0] == ("unknown", "ok")
    assert (proxy.requests, hub.requests) == ([(hub.url + ROUTE, "")], [])
    assert online(bare, hub, NO_PROXY="127.0.0.1")[0] == ("ok", "ok")


def test_the_daemon_asks_on_its_own_timer_and_not_for_each_scrape(bare, serve):
    hub = serve()
    bare.environment |= {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN}
    started = time.monotonic()
    daemon = bare.serve("--log.level=debug", doctor={"hub": True, "hub_interval": 25})
    daemon.scrape_until(lambda page: page.value("hf_latency_seconds"))
    pages = [daemon.scrape().text for _ in range(5)]
    # It asks twice each time, with and without the token, and the interval may be a fifth shorter than is set.
    assert 2 <= len(hub.requests) <= 2 * (1 + (time.monotonic() - started) // 20)
    assert TOKEN not in "".join(pages) + daemon.log_file.read_text()
