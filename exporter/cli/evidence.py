"""The `evidence` command, which writes a GPU's fault record to a file for an RMA."""

import sys
from argparse import Namespace

from msgspec import json

from exporter.app.control_messages import Evidence
from exporter.base.files import replace_file
from exporter.cli.client import ask
from exporter.cli.terminal import inert, say


def run(options: Namespace) -> int:
    if (reply := ask(options, Evidence(options.name))) is None:
        return 1
    try:
        replace_file(options.output, json.format(json.encode(reply.document)) + b"\n", mode=0o600)
    except OSError as error:
        print(inert(f"gpunode-exporter: cannot write {options.output}: {error.strerror}"), file=sys.stderr)
        return 1
    gpu, captures = reply.document["gpu"], len(reply.document["captures"])
    card = f"GPU {gpu['address']} (serial {gpu['serial'] or 'unknown'})"
    say(inert(f"Wrote {options.output} for {card}. Incidents captured: {captures}."))
    return 0
