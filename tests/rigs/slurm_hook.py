"""Runs the real Slurm hook beside an `scontrol` that keeps one node in two files. tests/deploy has the real Slurm."""

import json
import os
import re
import shlex
import subprocess
import threading
from argparse import Namespace
from contextlib import redirect_stdout
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import StringIO
from unittest.mock import patch

from exporter.cli import slurm_check
from tests.rigs.exporter import COMMAND, PATIENCE_SECONDS, eventually
from tests.rigs.files import put
from tests.rigs.simulated_node import SimulatedNode
from tests.rigs.simulated_slurm import health_document
from tests.rigs.tools import ROOT

HOOK = ROOT / "deploy/slurm/gpunode-health-check"
# It prints and changes a node as Slurm 22.05 does.
SCONTROL = r"""#!/bin/sh
cd "${0%/*}"
printf '%s\n' "$1" >>calls
[ ! -e "$1-fails" ] || { echo "Socket timed out on send/recv operation" >&2; exit 1; }
read -r state <state
if [ "$1" = show ]; then
    printf 'NodeName=n1 Arch=x86_64\n   State=%s ThreadsPerCore=2\n   NextState=RESUME\n' "$state"
    sed -e '1s/.*/   Reason=& [root@2026-03-02T09:14:07]/' -e '1!s/^/          /' reason
    printf '   Comment=rack 4\n\n'
elif [ "$3" = State=DRAIN ]; then
    case $state in *DRAIN*) ;; *) echo "$state+DRAIN" >state ;; esac
    printf '%s\n' "${4#Reason=}" >reason
elif [ "$3" = Reason=none ]; then
    echo none >reason
elif [ "$3" = State=DOWN ]; then
    printf '%s\n' "${4#Reason=}" >reason
else
    echo "${state%+DRAIN*}${state#*+DRAIN}" >state
    case $state in DOWN*) ;; *) : >reason ;; esac
fi
"""
FAULT = "reset: xid_serious: GPU 0000:10:00.0: Xid 119 (GSP timeout) [ID]"
OURS = f"gpunode: {FAULT}"
IN_SERVICE = ("IDLE", "")


class SimulatedDaemon(HTTPServer):
    """Serves the /health of a simulated node of two GPUs, whose clock moves only when a test moves it."""

    def __init__(self):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(self.server.document()).encode())

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"127.0.0.1:{self.server_port}"
        self.use(SimulatedNode(gpus=2))
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def use(self, node):
        self.node = node
        node.start()

    def document(self):
        return health_document(self.node.snapshot, self.node.settings, self.node.now, self.node.verdict())

    def stop(self):
        self.shutdown()
        self.server_close()

    def fault(self, gpu=0):
        self.node.kernel(f"NVRM: Xid (PCI:<slot{gpu}>): 119, text")
        self.node.read()

    def reset(self):
        self.node.reset_command(self.node.gpus)

    def lose_state(self):
        """The kernel log has wrapped too, so nothing is left of a logged fault."""
        self.node.stop()
        self.node.lose_state()
        self.node._log.clear()
        self.node.start()


class Hook:
    """One node as the hook sees it. `call` runs the command in this process, and `run` starts the shim."""

    def __init__(self, folder, url):
        self.folder, self.state_dir, self.said = folder, folder / "hook-state", ""
        self.install("scontrol", SCONTROL)
        self.settings = {"DRY_RUN": 0, "LOGGER": "true", "WAIT": 0, "STATE_DIR": self.state_dir, "URL": url}
        self.settings |= {"EXPORTER": COMMAND, "SCONTROL": folder / "scontrol", "PATH": f"{folder}:/usr/bin:/bin"}
        self.settings["SOCKET"] = folder / "no-daemon.sock"
        self.more_settings, self.wrapper = "", []
        self.environment = {"GPUNODE_SETTINGS": str(folder / "settings"), "SLURMD_NODENAME": "n1"}
        self.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        self.set_node("IDLE")

    def install(self, name, script):
        put(self.folder / name, script)
        (self.folder / name).chmod(0o755)

    def use(self, url):
        """Asks a real daemon."""
        self.settings |= {"URL": url, "WAIT": PATIENCE_SECONDS // 2}

    def set_node(self, state, reason=""):
        put(self.folder / "state", state)
        put(self.folder / "reason", reason or b"")

    @property
    def state(self):
        return (self.folder / "state").read_text().strip()

    @property
    def reason(self):
        return (self.folder / "reason").read_text().removesuffix("\n")

    @property
    def node(self):
        """The state, and the reason with [ID] in place of its id."""
        return self.state, without_id(self.reason)

    @property
    def calls(self):
        """What the last run asked of scontrol."""
        return (self.folder / "calls").read_text().split()

    def write_settings(self):
        lines = [f"{name}={shlex.quote(str(value))}" for name, value in self.settings.items()]
        put(self.folder / "settings", "\n".join([*lines, self.more_settings]))
        put(self.folder / "calls", b"")

    def start(self, context=None):
        """As Slurm does: with no PATH, in a process group of its own."""
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*self.wrapper, HOOK], env=self._environment(context), start_new_session=True, **output)

    def run(self, context=None):
        """Returns the exit code. The context is `prolog`, `epilog`, or none for the timer."""
        self.write_settings()
        with self.start(context) as process:
            self.said = process.communicate(timeout=PATIENCE_SECONDS)[0]
        return process.returncode

    def call(self, context=None):
        """As `run`, but quicker. It must not start a return check, which would fork the test."""
        self.write_settings()
        with patch.dict(os.environ, self._environment(context), clear=True), redirect_stdout(StringIO()) as output:
            code = slurm_check.run(Namespace(nhc=False, shim=False))
        self.said = output.getvalue()
        return code

    def after(self, context=None):
        """Returns the node after one more run."""
        may_start_a_check = self.settings.get("RETURN_CHECK") != "true"
        (self.run if may_start_a_check else self.call)(context)
        return self.node

    def _environment(self, context):
        return self.environment | ({"SLURM_SCRIPT_CONTEXT": f"{context}_slurmd"} if context else {})

    def wait_for_check(self):
        """Until nothing holds the lock of the return check."""
        lock = self.state_dir / "check.lock"
        eventually(lambda: subprocess.run([*self.wrapper, "flock", "-n", lock, "true"], check=False).returncode == 0)


def without_id(text):
    return re.sub(r"\[[0-9a-f]{12}\]", "[ID]", text)
