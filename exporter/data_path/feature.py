"""Registers the data path's metrics and checks. The sampler reads the data path together with the GPUs."""

from exporter.core.feature import Feature
from exporter.data_path.checks import CHECKS
from exporter.data_path.collector import AerCollector, RdmaCollector

FEATURE = Feature((RdmaCollector, AerCollector), CHECKS)
