"""Has the daemon release the GPUs."""

from argparse import Namespace

from exporter.cli.control_client import LONGEST_PAUSE_SECONDS, Pause, send


def run(options: Namespace) -> int:
    if options.seconds > LONGEST_PAUSE_SECONDS:
        options.parser.error("--for must be 24h at most")
    return send(options, Pause(options.seconds))
