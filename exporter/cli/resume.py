"""The `resume` command, which ends a pause."""

from argparse import Namespace

from exporter.app.control_messages import Resume
from exporter.cli.client import send


def run(options: Namespace) -> int:
    return send(options, Resume())
