"""Tells the daemon that a Slurm job starts or ends. Nothing here fails the hook, and only an Epilog waits.

If the daemon is down during the Prolog, it later finds the job from its processes only, and without its account.
"""

import socket
from contextlib import suppress

from msgspec import DecodeError, json

from exporter.app.control_messages import JobEnded, JobStarted, Reply

REPLY_SECONDS = 0.5
MAX_REPLY_BYTES = 1 << 16


class JobReport:
    """One request, which is sent before the hook asks for the verdict so that both share one reading."""

    def __init__(self, path: str, request: JobStarted | JobEnded | None) -> None:
        self._path = path
        self._request = request
        self._connection: socket.socket | None = None

    def send(self) -> None:
        """Sends the request without waiting, unless there is none or it has been sent."""
        if self._request is None or self._connection:
            return
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            connection.connect(self._path)
            connection.sendall(json.encode(self._request) + b"\n")
        except OSError:
            connection.close()
        else:
            self._connection = connection

    def reply(self, *, may_wait: bool) -> str:
        """Returns the daemon's message, or an empty string if none comes in time."""
        if self._connection:
            self._connection.settimeout(REPLY_SECONDS if may_wait else 0)
            with suppress(OSError, DecodeError, UnicodeError):
                # The daemon writes its short reply at once, so one read has all of it.
                reply = json.decode(self._connection.recv(MAX_REPLY_BYTES), type=Reply)
                return reply.message if reply.done else ""
        return ""

    def close(self) -> None:
        if self._connection:
            self._connection.close()
