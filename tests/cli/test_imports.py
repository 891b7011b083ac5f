"""The quick commands import only the heavy modules that they use, since imports are most of their time."""

import subprocess
import sys

import pytest

from tests.rigs.prometheus import free_address

HEAVY = {
    "aiohttp", "asyncio", "http.client", "msgspec", "prometheus_client", "psutil", "ssl", "structlog", "yaml",
    "exporter.app.sampler", "exporter.config.schema", "exporter.health.rules",
}  # fmt: skip
# The list is printed when the command exits, or when `exec` would start its program.
LIST_MODULES = """
import os, sys
from exporter.cli.main import main
os.execvpe = lambda *_: sys.exit()
try:
    main()
finally:
    print("\\nmodules:", *sys.modules)
"""
OVER_HTTP = {"msgspec", "http.client"}
OVER_THE_SOCKET = {"msgspec", "exporter.config.schema"}
WITH_WORKERS = {"msgspec", "exporter.config.schema", "asyncio", "ssl"}
EXPECTED = {
    "--help": set(),
    "--version": set(),
    "health --url={url}": OVER_HTTP,
    "status --url={url}": OVER_HTTP,
    "slurm-check": OVER_HTTP,
    "history --socket={socket}": OVER_THE_SOCKET,
    "jobs --socket={socket}": OVER_THE_SOCKET,
    "exec -- true": WITH_WORKERS,
    "jit-cache --env": WITH_WORKERS,
    "metrics --demo": HEAVY - {"aiohttp", "prometheus_client", "yaml"},
}


@pytest.mark.parametrize("command", EXPECTED)
def test_a_quick_command_imports_only_the_heavy_modules_that_it_uses(tmp_path, command):
    url, socket = free_address(), tmp_path / "no-daemon.sock"
    settings = tmp_path / "settings"
    settings.write_text(f"URL={url} SOCKET={socket} STATE_DIR={tmp_path} WAIT=0 LOGGER=true SCONTROL=true")
    environment = {
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "GPUNODE_SETTINGS": str(settings),
        "SLURM_CONF": str(tmp_path / "slurm.conf"),
        "SLURM_SCRIPT_CONTEXT": "prolog_slurmd",
    }
    arguments = command.format(url=url, socket=socket).split()
    done = subprocess.run(
        [sys.executable, "-c", LIST_MODULES, *arguments], env=environment, capture_output=True, text=True, check=True
    )
    assert HEAVY.intersection(done.stdout.rpartition("modules:")[2].split()) == EXPECTED[command]
    if command.startswith(("health", "slurm-check")):
        assert "typing_extensions" not in done.stdout
