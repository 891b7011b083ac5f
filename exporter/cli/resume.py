"""Ends a pause."""

from argparse import Namespace

from exporter.cli.control_client import Resume, send


def run(options: Namespace) -> int:
    return send(options, Resume())
