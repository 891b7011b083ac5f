"""The settings in effect: the defaults, then the file, then the flags."""

from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from exporter.config import Config, ConfigError, forms
from exporter.config.load import load, nearest


def read_settings(options: Namespace) -> Config:
    path: Path | None = options.config_file
    config = load(path, Config, forms.FORMS | {"metric name": _family_pattern}) if path else Config()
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


def _family_pattern(text: str) -> str:
    from exporter.collectors.page import ALL_FAMILIES, families_matching

    if len(text) > 200 or not families_matching((text,)):
        raise ValueError(f"a metric family; the nearest is {nearest(text, (family.name for family in ALL_FAMILIES))}")
    return text
