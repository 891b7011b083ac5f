"""Loads the config file, and checks the metrics and findings that it names against their declarations."""

from pathlib import Path

from exporter.config import Config, forms


def load_config(path: Path | None) -> Config:
    if path is None:
        return Config()
    # Imported here, so that a command with no config file does not load the YAML parser.
    from exporter.config.load import load

    return load(path, Config, forms.FORMS | DECLARED_NAMES, _family_parsers)


def _family_parsers(config: Config) -> forms.Parsers:
    """Returns the check of `web.disabled_families`, which needs to know the prefix of AMD's names."""
    if not config.web.disabled_families:
        return {}
    return {"metric name": lambda text: _family_pattern(text, config.compat.amd_prefix)}


def _family_pattern(text: str, amd_prefix: str) -> str:
    from exporter.app.rendering import families_matching, families_under
    from exporter.config.load import nearest
    from exporter.config.schema import Compat

    every_name = Compat(dcgm=True, dcgm_4_9=True, amd=True, amd_prefix=amd_prefix)
    # The exporter's own names are tried first, so that other exporters' tables are imported only if they are named.
    if len(text) > 200 or not (families_matching((text,), Compat()) or families_matching((text,), every_name)):
        names = [family.name for family in families_under(every_name)]
        raise ValueError(f"a metric family; the nearest is {nearest(text, names)}")
    return text


def _finding_name(text: str, *, with_threshold: bool = False) -> str:
    from exporter.config.load import nearest
    from exporter.health.rules import RULES

    names = [name for name, rule in RULES.items() if rule.threshold is not None or not with_threshold]
    if text not in names:
        raise ValueError(
            f"{'a finding with a threshold' if with_threshold else 'a finding'}; the nearest is {nearest(text, names)}"
        )
    return text


DECLARED_NAMES: forms.Parsers = {
    "finding": _finding_name,
    "finding with a threshold": lambda text: _finding_name(text, with_threshold=True),
}
