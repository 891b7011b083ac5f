"""A Prometheus exporter for AMD and NVIDIA GPU nodes. `GpuNodeCollector` is its only public name."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exporter.app.public_collector import GpuNodeCollector

__version__ = "0.2.0"
__all__ = ["GpuNodeCollector"]


def __getattr__(name: str) -> object:
    """Imports the collector only when it is asked for."""
    if name != "GpuNodeCollector":
        raise AttributeError(f"module 'exporter' has no attribute {name!r}")
    from exporter.app.public_collector import GpuNodeCollector

    return GpuNodeCollector
