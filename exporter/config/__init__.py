"""The settings (`schema`), and how a YAML file becomes them (`load`). Workers import only the first."""

from typing import TYPE_CHECKING

__all__ = ["Config", "ConfigError"]


class ConfigError(ValueError):
    """A mistake in the config file or the flags, worded for the person who made it."""


if TYPE_CHECKING:
    from exporter.config.schema import Config
else:

    def __getattr__(name: str) -> object:
        """Imports the schema only when `Config` is asked for, since `health` and the Slurm hook do without it."""
        if name != "Config":
            raise AttributeError(f"module 'exporter.config' has no attribute {name!r}")
        from exporter.config.schema import Config

        return Config
