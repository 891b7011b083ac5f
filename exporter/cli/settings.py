"""The settings in effect: the defaults, then the file, then the flags."""

from argparse import Namespace
from pathlib import Path

from msgspec.structs import replace

from exporter.config import Config, ConfigError, forms
from exporter.config.load import load, nearest


def read_settings(options: Namespace) -> Config:
    path: Path | None = options.config_file
    config = load(path, Config, forms.FORMS | DECLARED_NAMES) if path else Config()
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


def _finding_name(text: str, *, with_threshold: bool = False) -> str:
    from exporter.findings.catalogue import RULES

    names = [name for name, rule in RULES.items() if rule.threshold is not None or not with_threshold]
    if text not in names:
        raise ValueError(f"a finding{' with a threshold' * with_threshold}; the nearest is {nearest(text, names)}")
    return text


DECLARED_NAMES: forms.Parsers = {
    "metric name": _family_pattern,
    "finding": _finding_name,
    "finding with a threshold": lambda text: _finding_name(text, with_threshold=True),
}
