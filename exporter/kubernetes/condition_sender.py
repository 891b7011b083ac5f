"""Writes the conditions to the node when they change, and otherwise renews them every five to six minutes."""

import math
import random
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import quote

from msgspec import Struct, field

from exporter.base.clock import Moment
from exporter.core.report import Report
from exporter.health.state import Health
from exporter.kubernetes.api import ApiError, ApiServer
from exporter.kubernetes.conditions import Condition, VerdictLine, wanted_conditions
from exporter.kubernetes.retry import Retry

RENEWAL_SECONDS = (300, 360)
# After one of these answers, the node is unchanged. After any other failure, the write may have gone through.
REFUSALS = (
    HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.TOO_MANY_REQUESTS
)  # fmt: skip


class Metadata(Struct):
    """The part of a Kubernetes object's metadata that the exporter reads."""

    uid: str


class NodeStatus(Struct):
    """The part of a node's status that the exporter reads."""

    conditions: list[Condition] = []


class Node(Struct):
    """The part of a Node object that the exporter reads."""

    metadata: Metadata
    status: NodeStatus = field(default_factory=NodeStatus)

    @property
    def conditions(self) -> dict[str, Condition]:
        return {condition.type: condition for condition in self.status.conditions}


class ConditionSender:
    """Keeps the node's conditions up to date. It reads the node once, and then relies on the answer to each write.

    It does not watch the node. If someone edits or deletes one of the conditions, the next write restores it.
    """

    def __init__(self, api: ApiServer, clock: Callable[[], Moment], line: VerdictLine) -> None:
        self.retry = Retry()
        self._node: Node | None = None  # as it was last seen
        self.conditions_at_start: dict[str, Condition] | None = None
        self._api = api
        self._clock = clock
        self._line = line
        self._path = f"/api/v1/nodes/{quote(api.node_name, safe='')}/status"
        self._must_read = True
        self._is_writing = False
        self._published: object = None
        self._renew_at = -math.inf

    @property
    def has_published(self) -> bool:
        return self._published is not None

    @property
    def node_uid(self) -> str | None:
        """Returns the node's uid, or None if it may be out of date. A node that is recreated gets a new uid."""
        if self._node is None or self._must_read or self._is_writing:
            return None
        return self._node.metadata.uid

    async def send_if_due(self, latest_report: Callable[[], Report]) -> None:
        """Writes the conditions if they have changed or need renewing. A failure is recorded in `retry`, not raised."""
        if self._clock().boot_seconds < self.retry.due_at:
            return
        try:
            await self._send(latest_report)
        except Exception as error:  # noqa: BLE001 - no fault in publishing may stop the daemon
            self.retry.record_failure(error, self._clock().boot_seconds)
            if not (isinstance(error, ApiError) and error.status in REFUSALS):
                self._must_read = True
        finally:
            self._is_writing = False

    async def _send(self, latest_report: Callable[[], Report]) -> None:
        if self._must_read or self._node is None:
            self._node = await self._api.request("GET", self._path, Node)
            self._must_read = False
        if self.conditions_at_start is None:
            self.conditions_at_start = self._node.conditions
        report, now = latest_report(), self._clock()
        wanted = wanted_conditions(report, self._node.conditions, now, self._line)
        summary = _summary(wanted, report)
        if summary == self._published and now.boot_seconds < self._renew_at and not self.retry.problem:
            return
        self._is_writing = True
        # Every field of every condition is sent, which also restores one that somebody has deleted.
        self._node = await self._api.request("PATCH", self._path, Node, {"status": {"conditions": wanted}})
        self._published = summary
        self._renew_at = self._clock().boot_seconds + random.uniform(*RENEWAL_SECONDS)
        self.retry.reset()


def _summary(conditions: list[Condition], report: Report) -> object:
    """Returns the values whose change causes an immediate write: each status and reason, and the open findings.

    A change in a message alone, such as a rising count, waits for the next renewal.
    """
    health = report.snapshot.find(Health)
    # Findings that are only watched cause a write too. After a restart, the daemon assumes that each incident older
    # than the last write has already had its events.
    open_findings = health.state.open_findings if health else []
    findings = {(finding.name, finding.gpu, finding.action) for finding in open_findings}
    return [(condition.type, condition.status, condition.reason) for condition in conditions], findings
