"""The `pause` command, which makes the daemon release the GPUs."""

from argparse import Namespace

from exporter.app.control_messages import Pause
from exporter.cli.client import send
from exporter.config.constants import LONGEST_PAUSE_SECONDS


def run(options: Namespace) -> int:
    if options.seconds > LONGEST_PAUSE_SECONDS:
        options.parser.error("--for must be 24h at most")
    return send(options, Pause(options.seconds))
