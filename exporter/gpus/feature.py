"""Wires the GPUs into the exporter."""

from exporter.core.feature import Feature
from exporter.gpus.checks import CHECKS
from exporter.gpus.collector import (
    InventoryCollector,
    LinkCollector,
    LoadCollector,
    PcieCollector,
    ReliabilityCollector,
    ThermalCollector,
)
from exporter.gpus.die_collector import DieCollector

FEATURE = Feature(
    checks=CHECKS,
    collectors=(
        InventoryCollector,
        LoadCollector,
        ThermalCollector,
        DieCollector,
        ReliabilityCollector,
        LinkCollector,
        PcieCollector,
    ),
)
