"""Validates a config file, and prints the settings in effect as a file that gives the same ones."""

from argparse import Namespace

import yaml
from msgspec import json

from exporter.cli.settings import read_settings


def run(options: Namespace) -> int:
    settings = json.decode(json.encode(read_settings(options)))
    print("# The file is valid. These settings are in effect; durations are in seconds.")
    print(yaml.safe_dump(settings, sort_keys=False), end="")
    return 0
