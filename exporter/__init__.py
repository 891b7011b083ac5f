"""Prometheus exporter for AMD and NVIDIA GPU nodes. Every module is internal: the command is the interface."""

__version__ = "0.1.0"
