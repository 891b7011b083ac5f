"""Ends findings by hand."""

from argparse import Namespace

from exporter.cli.control_client import Acknowledge, Removed, send


def run(options: Namespace) -> int:
    if options.removed:
        if not options.gpu or options.finding:
            options.parser.error("--removed takes a GPU's address, and no --finding")
        return send(options, Removed(options.gpu))
    if bool(options.gpu or options.finding) == options.all:
        options.parser.error("name a GPU or a --finding, or else give --all")
    return send(options, Acknowledge(options.gpu, options.finding))
