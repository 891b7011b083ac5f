"""The outcome of the latest requests to the API server, which the `kubernetes_api` check reports."""

from typing import NamedTuple

from exporter.base.records import Record


class Problem(NamedTuple):
    """Why a request failed, and what to do about it."""

    message: str
    suggestion: str


class PublishingStatus(Record, frozen=True):
    """The outcome of the latest attempts to publish. Only a daemon that publishes has this record."""

    node: str
    has_published: bool = False
    conditions_problem: Problem | None = None
    events_problem: Problem | None = None
