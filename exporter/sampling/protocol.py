"""What the server and a worker say to each other: MessagePack, each message behind its length, on a socket pair."""

import struct

from msgspec import Raw, Struct, msgpack

from exporter.config import Config
from exporter.readings.base import Failure

LENGTH = struct.Struct("!I")
MAX_MESSAGE_BYTES = 1 << 24


class Start(Struct):
    """The first message to a worker. The source is built from the config and, if there is one, the encoded brief."""

    source_class: str
    config: Config
    one_thread: bool = False
    brief: bytes = b""


class Call(Struct, frozen=True):
    """A method of the source, with its argument if it has one. One of each can be outstanding."""

    method: str
    argument: str = ""


OPEN = Call("open")


class Answer(Struct, tag=True):
    call: Call
    seconds: float
    value: Raw
    failure: Failure | None = None


class Waiting(Struct, tag=True):
    """Says where a slow call is, so that a hang has a location."""

    call: Call
    place: str


class Started(Struct, tag=True):
    """Python is up and the source's module is imported. What takes time after this is the source's own doing."""


def frame(message: Struct) -> bytes:
    body = msgpack.encode(message)
    return LENGTH.pack(len(body)) + body


def take_frames(buffer: bytearray) -> list[bytes]:
    """Removes the complete messages from the front of the buffer."""
    bodies = []
    while len(buffer) >= LENGTH.size:
        end = LENGTH.size + LENGTH.unpack_from(buffer)[0]
        if end > MAX_MESSAGE_BYTES:
            raise ValueError("message too long")
        if len(buffer) < end:
            break
        bodies.append(bytes(buffer[LENGTH.size : end]))
        del buffer[:end]
    return bodies
