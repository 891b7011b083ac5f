"""The log's format, for our own messages and for those of libraries. Logging is global, so each runs in a process."""

import json
import os
import subprocess
import sys

from tests.rigs.tools import ROOT

PROGRAM = """
import logging, sys
from exporter.app.logs import configure_logging, log
from exporter.config.schema import Log
configure_logging(Log(sys.argv[1], "json"))
log.info("ready", gpus=8)
logging.getLogger("exporter.app.rendering").error("collector failed", extra={"collector": "link"})
logging.getLogger("asyncio").warning("two\\nlines")
logging.getLogger("asyncio").info("chatter")
logging.getLogger("http").error("bad client", exc_info=ConnectionResetError())
"""


def run(level, stderr=subprocess.PIPE):
    return subprocess.run([sys.executable, "-c", PROGRAM, level], stderr=stderr, cwd=ROOT, check=True).stderr


def test_libraries_share_our_format_and_a_bad_client_is_only_debug():
    entries = [json.loads(line) for line in run("info").splitlines()]
    assert all(entry.pop("timestamp").endswith("Z") for entry in entries)
    assert entries == [
        {"event": "ready", "gpus": 8, "level": "info"},
        {"event": "collector failed", "collector": "link", "level": "error"},
        {"event": "two lines", "level": "warning"},
    ]
    last = json.loads(run("debug").splitlines()[-1])
    assert (last["event"], last["level"], last["exception"]) == ("bad client", "debug", "ConnectionResetError")


def test_a_closed_stderr_changes_no_exit_code():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as closed:
        run("info", closed)
