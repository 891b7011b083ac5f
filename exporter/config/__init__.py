"""The settings (`schema`), and how a YAML file becomes them (`load`). Workers import only the first."""

from exporter.config.schema import Config, ConfigError

__all__ = ["Config", "ConfigError"]
