"""Runs the senders of conditions and of events in the background, so that no reading or scrape waits for them."""

import asyncio
from collections.abc import Awaitable, Callable

from exporter.base.clock import Moment
from exporter.core.report import Report
from exporter.kubernetes.api import ApiServer
from exporter.kubernetes.condition_sender import ConditionSender
from exporter.kubernetes.conditions import VerdictLine
from exporter.kubernetes.event_sender import EventSender
from exporter.kubernetes.events import IncidentWatch, Opening, events_for
from exporter.kubernetes.readings import PublishingStatus
from exporter.kubernetes.retry import Retry

# A verdict becomes stale if no new Report comes, so the conditions are recomputed this often. Only a change is sent.
LOOK_SECONDS = 4


class Publisher:
    """Publishes each Report that is passed to `update`, as node conditions and events.

    `ask_kubelet` must refresh the list of pods that have GPUs, and pass the resulting Report to `update`.
    """

    def __init__(
        self, api: ApiServer, clock: Callable[[], Moment], line: VerdictLine, ask_kubelet: Callable[[], Awaitable[None]]
    ) -> None:
        self._node_name = api.node_name
        self._clock = clock
        self._ask_kubelet = ask_kubelet
        self._conditions = ConditionSender(api, clock, line)
        self._events = EventSender(api, clock)
        self._incidents = IncidentWatch()
        self._openings: list[Opening] = []
        self._report: Report | None = None
        self._has_report, self._has_openings, self._may_send_events = (asyncio.Event() for _ in range(3))

    @property
    def status(self) -> PublishingStatus:
        conditions = self._conditions
        return PublishingStatus(
            self._node_name, conditions.has_published, conditions.retry.problem, self._events.retry.problem
        )

    def update(self, report: Report) -> None:
        """Stores the latest Report and wakes the senders, without waiting for them."""
        self._report = report
        self._has_report.set()
        try:
            self._openings += self._incidents.update(report)
        except Exception as error:  # noqa: BLE001 - this runs within a reading, which must not fail for an event
            self._events.retry.record_failure(error, self._clock().boot_seconds)
        if self._openings:
            self._has_openings.set()

    async def run(self) -> None:
        """Publishes until it is cancelled."""
        await asyncio.gather(
            self._repeat(self.send_conditions, self._has_report, self._conditions.retry),
            self._repeat(self.queue_events, self._has_openings),
            self._repeat(self.send_events, self._may_send_events, self._events.retry),
        )

    async def send_conditions(self) -> None:
        if report := self._report:
            # A newer Report can come while the node is being read.
            await self._conditions.send_if_due(lambda: self._report or report)
            if self._events.waiting:
                self._may_send_events.set()

    async def queue_events(self) -> None:
        """Asks the kubelet which pods the new incidents affect, and queues their events. It needs no API server."""
        openings, self._openings = self._openings, []
        if openings and self._report:
            await self._ask_kubelet()
            for opening in openings:
                self._events.waiting += events_for(opening, self._report, self._clock())
            self._may_send_events.set()

    async def send_events(self) -> None:
        """Sends the waiting events, once the node's uid is known."""
        node_uid, at_start = self._conditions.node_uid, self._conditions.conditions_at_start
        if node_uid and at_start is not None:
            await self._events.send_if_due(node_uid, at_start)

    async def _repeat(
        self, step: Callable[[], Awaitable[None]], wake: asyncio.Event, retry: Retry | None = None
    ) -> None:
        """Runs a step whenever `wake` is set or its retry is due, and at least every LOOK_SECONDS."""
        while True:
            wake.clear()
            await step()
            seconds: float = LOOK_SECONDS
            if retry and retry.problem:
                seconds = min(seconds, retry.due_at - self._clock().boot_seconds)
            timer = asyncio.get_running_loop().call_later(seconds, wake.set)
            await wake.wait()
            timer.cancel()
