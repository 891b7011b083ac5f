"""Creates Kubernetes events, and queues those that the API server cannot accept yet."""

from collections import deque
from collections.abc import Callable, Mapping
from http import HTTPStatus
from urllib.parse import quote

from msgspec import Struct

from exporter.base.clock import Moment
from exporter.kubernetes.api import ApiError, ApiServer
from exporter.kubernetes.condition_sender import Metadata
from exporter.kubernetes.conditions import Condition
from exporter.kubernetes.events import Event, event_body, was_announced
from exporter.kubernetes.retry import Retry

MOST_WAITING = 256
# The API server deletes an event after this long by default, so an older one is not worth sending.
EXPIRY_SECONDS = 3600
NODE_EVENT_NAMESPACE = "default"


class PodSpec(Struct, rename="camel"):
    """The part of a pod's spec that the exporter reads."""

    node_name: str = ""


class PodObject(Struct):
    """The part of a Pod object that the exporter reads."""

    metadata: Metadata
    spec: PodSpec


class EventSender:
    """Sends the waiting events in order. One that fails goes to the back of the queue, so it blocks no others."""

    def __init__(self, api: ApiServer, clock: Callable[[], Moment]) -> None:
        self.retry = Retry()
        self.waiting: deque[Event] = deque(maxlen=MOST_WAITING)
        self._api = api
        self._clock = clock

    async def send_if_due(self, node_uid: str, conditions_at_start: Mapping[str, Condition]) -> None:
        """Sends the waiting events, unless it is too soon to retry. A failure is recorded in `retry`, not raised."""
        if self._clock().boot_seconds < self.retry.due_at:
            return
        while self.waiting:
            event = self.waiting.popleft()
            age = self._clock().boot_seconds - event.at.boot_seconds
            if age > EXPIRY_SECONDS or was_announced(event.opening, conditions_at_start):
                continue
            try:
                await self._create(event, node_uid)
            except Exception as error:  # noqa: BLE001 - no fault in publishing may stop the daemon
                if not _is_needless(error):
                    self.waiting.append(event)
                    self.retry.record_failure(error, self._clock().boot_seconds)
                    return
        self.retry.reset()

    async def _create(self, event: Event, node_uid: str) -> None:
        namespace = quote(event.pod.namespace, safe="") if event.pod else NODE_EVENT_NAMESPACE
        folder, uid = f"/api/v1/namespaces/{namespace}", node_uid
        if event.pod:
            pod = await self._api.request("GET", f"{folder}/pods/{quote(event.pod.name, safe='')}", PodObject)
            if pod.spec.node_name != self._api.node_name:
                return  # A pod on another node has taken the name, as happens in a StatefulSet.
            uid = pod.metadata.uid
        await self._api.request("POST", f"{folder}/events", dict, event_body(event, self._api.node_name, uid))


def _is_needless(error: Exception) -> bool:
    """Returns True if the event exists already, or if its pod or namespace is gone or is being deleted."""
    if not isinstance(error, ApiError):
        return False
    if error.status == HTTPStatus.FORBIDDEN:
        return "because it is being terminated" in error.problem.message
    return error.status in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND)
