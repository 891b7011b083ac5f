"""The `ack` command, which clears findings."""

import os
from argparse import Namespace

from exporter.app.control_messages import Acknowledge, Removed
from exporter.cli.client import send
from exporter.cli.terminal import inert
from exporter.config.constants import LONGEST_NAME


def run(options: Namespace) -> int:
    sudo_user = inert(os.environ.get("SUDO_USER", ""))[:LONGEST_NAME] or None
    if options.removed:
        if not options.gpu or options.finding:
            options.parser.error("--removed needs an address, and cannot be combined with --finding")
        return send(options, Removed(options.gpu, options.note, sudo_user))
    if bool(options.gpu or options.finding) == options.all:
        options.parser.error("name a GPU or a --finding, or else give --all")
    return send(options, Acknowledge(options.gpu, options.finding, options.note, sudo_user, options.false_alarm))
