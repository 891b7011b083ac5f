"""The `jit-cache` command, which checks the caller's own JIT caches."""

import os
import shlex
import sys
from argparse import Namespace

from exporter.cli.cache_moves import move_caches
from exporter.cli.settings import read_settings
from exporter.config import Config
from exporter.core.check import STATUS_CODES


def run(options: Namespace) -> int:
    if options.env and (options.json or options.probe):
        options.parser.error("--env cannot be combined with --json or --probe")
    config = read_settings(options)
    if options.env:
        return _print_exports(config)
    # Imported here, because the report loads every feature, and a job is waiting for --env.
    from exporter.cli.cache_report import print_report

    return print_report(options, config)


def _print_exports(config: Config) -> int:
    moved = move_caches(config, os.environ, chosen_too=True)
    for name, value in moved.exports.items():
        # As bytes, since a path need not be text in any encoding.
        sys.stdout.buffer.write(os.fsencode(f"export {name}={shlex.quote(value)}\n"))
    return STATUS_CODES[moved.status]
