"""Combines the defaults, the config file and the flags. Each overrides the one before it."""

from argparse import Namespace

from msgspec.structs import replace

from exporter.app.settings import load_config
from exporter.config import Config, ConfigError, forms


def read_settings(options: Namespace) -> Config:
    config = load_config(options.config_file)
    for name, value in vars(options).items():
        if "." in name and value is not None:
            section, key = name.split(".")
            changed = replace(getattr(config, section), **{key: tuple(value) if isinstance(value, list) else value})
            config = replace(config, **{section: changed})
    for address in config.web.listen_address:
        try:
            forms.host_and_port(address)
        except ValueError as expected:
            raise ConfigError(f"--web.listen-address is {address!r}, but must be {expected}") from None
    return config
