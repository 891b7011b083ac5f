"""A real Alertmanager."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from tests.end_to_end.rules import RULES
from tests.rigs.prometheus import free_address
from tests.rigs.tools import debian_programs


@pytest.fixture
def alertmanager(tmp_path):
    """The shipped config, with a webhook for each receiver. It gives its address, and each receiver's messages."""
    delivered = {"pager": [], "tickets": []}

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            delivered[message["receiver"]].append(message)
            self.send_response_only(200)
            self.end_headers()

    webhook, address = HTTPServer(("127.0.0.1", 0), Webhook), free_address()
    threading.Thread(target=webhook.serve_forever, daemon=True).start()
    config = yaml.safe_load((RULES / "alertmanager.yml").read_text())
    config["route"] |= {"group_wait": "0s", "group_interval": "1s"}
    for receiver in config["receivers"]:
        receiver["webhook_configs"] = [{"url": f"http://127.0.0.1:{webhook.server_port}"}]
    (tmp_path / "am.yml").write_text(yaml.safe_dump(config))
    flags = [f"--config.file={tmp_path}/am.yml", f"--storage.path={tmp_path}", f"--web.listen-address={address}"]
    program = debian_programs("prometheus-alertmanager") / "bin/prometheus-alertmanager"
    # Debian's build wants its templates at a fixed path.
    templates = f"mount -t tmpfs none /usr/share; cp -r {program.parents[1]}/share/prometheus /usr/share"
    command = [
        "unshare",
        "-Urm",
        "sh",
        "-ec",
        f'{templates}; exec "$@"',
        "sh",
        program,
        *flags,
        "--cluster.listen-address=",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        yield address, delivered
        process.kill()
    webhook.shutdown()
    webhook.server_close()


@pytest.fixture
def fleet():
    """One target that shows the findings of many nodes. It gives its scrape config, the findings' start times, and
    further lines of its page."""
    findings, lines = {}, []

    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            text = 'gpunode_node_action{action="none"} 1\n'
            for (node, gpu, name, action), began_seconds in findings.copy().items():
                labels = f'instance="{node}",gpu="{gpu}",finding="{name}",action="{action}"'
                text += f"gpunode_finding_start_timestamp_seconds{{{labels}}} {began_seconds}\n"
            self.wfile.write((text + "".join(lines)).encode())

    server = HTTPServer(("127.0.0.1", 0), Page)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    targets = [{"targets": [f"127.0.0.1:{server.server_port}"]}]
    yield [{"job_name": "gpunode", "honor_labels": True, "static_configs": targets}], findings, lines
    server.shutdown()
    server.server_close()
