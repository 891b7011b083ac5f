"""The one list of features. Their metrics and checks appear in this order."""

from exporter.app import checks
from exporter.app.collector import ExporterCollector, SourceCollector
from exporter.base.clock import current_moment
from exporter.compat import feature as compat
from exporter.config import Config
from exporter.core.feature import Feature
from exporter.core.report import Report
from exporter.core.snapshot import Snapshot
from exporter.cufft import feature as cufft
from exporter.data_path import feature as data_path
from exporter.doctor import feature as doctor
from exporter.gpus import feature as gpus
from exporter.health import feature as health
from exporter.jit_cache import feature as jit_cache
from exporter.jobs import feature as jobs
from exporter.kubernetes import feature as kubernetes
from exporter.owners import feature as owners

FEATURES = (
    gpus.FEATURE,
    data_path.FEATURE,
    jit_cache.FEATURE,
    cufft.FEATURE,
    doctor.FEATURE,
    owners.FEATURE,
    jobs.FEATURE,
    compat.FEATURE,
    health.FEATURE,
    kubernetes.FEATURE,
    Feature((SourceCollector, ExporterCollector), checks.CHECKS),
)
COLLECTORS = tuple(collector for feature in FEATURES for collector in feature.collectors)
CHECKS = tuple(check for feature in FEATURES for check in feature.checks)
SURVEYS = tuple(survey for feature in FEATURES for survey in feature.surveys)


def make_report(snapshot: Snapshot, config: Config) -> Report:
    return Report(snapshot, config, CHECKS, current_moment())
