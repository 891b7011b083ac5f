"""Follows the quick start with the demo, a real Prometheus, and the shipped rules with their real waits."""

import json
import os
import re
import subprocess

from exporter.gpus.demo import XGMI_ERRORS_ON
from tests.rigs.exporter import eventually
from tests.rigs.prometheus import Prometheus, free_address
from tests.rigs.tools import ROOT, prometheus_program

GUIDE = (ROOT / "docs/guides/quick-start.md").read_text()


def code_block(containing):
    (block,) = (block for block in re.findall(r"(?ms)^```\w+\n(.*?)^```", GUIDE) if containing in block)
    return block


def test_the_demo_raises_the_xgmi_alert_that_the_guide_shows(bare, tmp_path):
    exporter, address = bare.serve("--demo").url.removeprefix("http://"), free_address()
    path = f"{prometheus_program('prometheus').parent}:{os.environ['PATH']}"
    in_the_clone = {"cwd": ROOT, "env": {"PATH": path, "HOME": str(tmp_path)}}

    def command(containing):
        script = code_block(containing).replace("localhost:19835", exporter).replace("localhost:9090", address)
        # `exec` lets the test stop Prometheus by the shell's process id.
        return ["bash", "-ec", re.sub(r"(?m)^prometheus ", "exec prometheus ", script)]

    with subprocess.Popen(command("--config.file"), stderr=subprocess.DEVNULL, **in_the_clone) as prometheus:
        try:
            eventually(lambda: Prometheus(address).query('ALERTS{alertname=~"Xgmi.*"}'), seconds=300)
            answer = subprocess.check_output(command("query=ALERTS"), **in_the_clone)
        finally:
            prometheus.kill()

    (alert,) = json.loads(answer)["data"]["result"]
    (shown,) = json.loads(code_block("resultType"))["data"]["result"]
    assert alert["metric"] == shown["metric"] | {"instance": exporter}
    assert alert["metric"]["alertstate"] == "firing"
    assert alert["metric"]["gpu"] == XGMI_ERRORS_ON
