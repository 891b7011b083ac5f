"""The check that the node's conditions and events reach the API server."""

from collections.abc import Iterator

from exporter.config import Config
from exporter.core.check import CheckResult, check
from exporter.core.snapshot import Snapshot
from exporter.kubernetes.readings import PublishingStatus


@check("kubernetes_api")
def kubernetes_api(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The API server accepts the daemon's [node conditions and events](node-conditions.md), if it publishes them."""
    status = snapshot.find(PublishingStatus)
    if status is None:
        return
    if problem := status.conditions_problem:
        message = f"The node's conditions cannot be updated: {problem.message}"
        yield CheckResult.of("warn", message, problem.suggestion, "conditions")
    elif status.has_published:
        yield CheckResult.of("ok", f"The conditions of node {status.node} are published", target="conditions")
    if problem := status.events_problem:
        yield CheckResult.of("warn", f"An event cannot be created: {problem.message}", problem.suggestion, "events")


CHECKS = (kubernetes_api,)
