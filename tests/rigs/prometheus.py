"""A real Prometheus on loopback."""

import json
import socket
import subprocess
import urllib.parse
from contextlib import contextmanager

import yaml

from tests.rigs.exporter import DIRECT
from tests.rigs.tools import debian_programs, prometheus_program


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def prometheus_3():
    return debian_programs("prometheus", suite="sid") / "bin/prometheus"


class Prometheus:
    def __init__(self, address):
        self.url = f"http://{address}"
        self.time = ""  # that of every query, or empty for the present

    def query(self, expression):
        """Pairs of labels and value, or none while the server is starting."""
        parameters = urllib.parse.urlencode({"query": expression, "time": self.time})
        try:
            with DIRECT.open(f"{self.url}/api/v1/query?{parameters}") as response:
                return [(row["metric"], float(row["value"][1])) for row in json.load(response)["data"]["result"]]
        except OSError as error:
            if getattr(error, "code", 503) != 503:
                raise AssertionError(f"{expression}: {error.read()}") from None
            return []

    def value(self, expression):
        return next((value for _, value in self.query(expression)), None)


@contextmanager
def prometheus(folder, daemons, program=None, **config):
    targets = [daemon.url.removeprefix("http://") for daemon in daemons]
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "scrape_configs": [{"job_name": "gpunode", "static_configs": [{"targets": targets}]}],
        **config,
    }
    folder.mkdir(exist_ok=True)
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = free_address()
    flags = [
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}",
        f"--web.listen-address={address}",
        # An alert that fires before Alertmanager is ready is otherwise sent again only after a minute.
        "--rules.alert.resend-delay=15s",
    ]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([program or prometheus_program("prometheus"), *flags], stderr=log)
    try:
        yield Prometheus(address)
    finally:
        process.kill()
        process.wait()
