"""The commands of the JIT-cache guide fix the broken cache of its example."""

import os
import re
import subprocess
from pathlib import Path

from exporter.app.settings import load_config
from tests.rigs.exporter import COMMAND, PATIENCE_SECONDS
from tests.rigs.tools import ROOT

GUIDE = (ROOT / "docs/guides/jit-caches.md").read_text()


def test_the_eval_line_fixes_what_the_check_reports(bare, space):
    check, fix = re.findall(r"(?s)```sh\n(.*?)\n```", GUIDE)[:2]
    space.shell("mkdir -p /var/tmp/alice/.nv/ComputeCache; chmod 555 /var/tmp/alice/.nv/ComputeCache")
    environment = bare.environment | {"HOME": "/var/tmp/alice", "PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}"}
    check += f" {bare.configure()}"
    script = f"{check}; echo before=$?; {fix}; {check}; echo after=$?"
    command = [*bare.wrapper, "sh", "-c", script]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=True
    )
    assert re.findall(r"(?m)^\w+=\d+$", done.stdout) == ["before=2", "after=0"]
    assert re.search(r"(?m)^ERROR .*", GUIDE)[0] in done.stdout


def test_the_config_example_is_valid(tmp_path):
    (tmp_path / "config.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", GUIDE)[1])
    assert load_config(tmp_path / "config.yaml").jit_cache.workloads
