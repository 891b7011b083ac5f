"""The messages between the server and a worker.

Calls are sent to the worker's stdin as pickles. A worker reads files that users control, so nothing from it is ever
unpickled: it answers on a socket, in lines of JSON, and each value is decoded as the type that its method declares.
"""

from collections.abc import Hashable
from typing import NamedTuple

from msgspec import Struct

from exporter.base.records import Failure

MAX_LINE_BYTES = 1 << 24


class Call(NamedTuple):
    """A method of the worker's source, with its arguments. Only one of several equal calls runs at a time."""

    method: str
    arguments: tuple[Hashable, ...] = ()


class Started(Struct, tag=True):
    """Says that Python is up and the source's module is imported. Any delay after this is the source's own."""


class Waiting(Struct, tag=True):
    """Names the driver call that a slow job is in."""

    job: int
    driver_call: str
    # When that call began, on the monotonic clock, and how long the worker has watched it last.
    began: float = 0
    seconds: float = 0


class Answer(Struct, tag=True):
    """The end of a job. The value is MessagePack, which unlike JSON allows tuples as keys."""

    job: int
    seconds: float
    value: bytes = b""
    failure: Failure | None = None


Message = Started | Waiting | Answer
