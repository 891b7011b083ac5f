"""Wires the jobs' totals into the exporter."""

from exporter.core.feature import Feature
from exporter.jobs.collector import JobCollector

FEATURE = Feature(collectors=(JobCollector,))
