"""The `check-config` command, which validates a config file and prints the settings in effect as YAML."""

import sys
from argparse import Namespace
from fnmatch import fnmatchcase

import yaml
from msgspec import json

from exporter.app.alerts_by_family import ALERTS_BY_FAMILY
from exporter.cli.settings import read_settings
from exporter.config import Config


def run(options: Namespace) -> int:
    config = read_settings(options)
    settings = json.decode(json.encode(config))
    print("# The file is valid. These settings are in effect; durations are in seconds.")
    print(yaml.safe_dump(settings, sort_keys=False), end="")
    _warn_of_affected_alerts(config)
    return 0


def _warn_of_affected_alerts(config: Config) -> None:
    """Prints a warning on stderr for each disabled family that a shipped alert reads."""
    for family, alerts in ALERTS_BY_FAMILY.items():
        if any(fnmatchcase(family, pattern) for pattern in config.web.disabled_families):
            print(
                f"gpunode-exporter: warning: web.disabled_families drops {family}. "
                f"These alerts read it, and may fail to fire or fire wrongly: {', '.join(alerts)}",
                file=sys.stderr,
            )
