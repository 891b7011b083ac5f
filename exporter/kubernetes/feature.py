"""Registers the `kubernetes_api` check. The daemon starts the publisher separately."""

from exporter.core.feature import Feature
from exporter.kubernetes.checks import CHECKS

FEATURE = Feature(collectors=(), checks=CHECKS)
