"""Connects the Kubernetes publisher to the daemon. Only a daemon that publishes imports this."""

import os
from pathlib import Path

from exporter.app.health_line import PLAIN
from exporter.app.sampler import Sampler
from exporter.base.clock import current_moment
from exporter.health.verdict import Verdict
from exporter.kubernetes.api import ApiServer
from exporter.kubernetes.publisher import Publisher


def make_publisher(sampler: Sampler) -> Publisher:
    """Returns a publisher for this node, and makes the sampler add its status to each Snapshot."""
    api = ApiServer(os.environ, Path(sampler.config.kubernetes.service_account_dir))
    publisher = Publisher(api, current_moment, verdict_line, sampler.refresh_allocations)
    sampler.publisher_records = lambda: (publisher.status,)
    return publisher


def verdict_line(verdict: Verdict) -> str:
    """Returns the line that `health` prints for a verdict that drains the node or is unknown."""
    return PLAIN.line("error" if verdict.state == "current" else "unknown", verdict.action, verdict.reason)
