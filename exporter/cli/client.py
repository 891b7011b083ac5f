"""Asks a running daemon over its control socket."""

import socket
import sys
from argparse import Namespace
from contextlib import closing
from typing import Any

from msgspec import DecodeError, json

from exporter.app.control_messages import HealthQuery, Reply, Request
from exporter.cli.asking import NoAnswer
from exporter.cli.terminal import inert, say
from exporter.config.constants import DEFAULT_CONTROL_SOCKET


class ControlConnection:
    """A connection to the daemon's control socket. Opening it and asking both raise NoAnswer."""

    @classmethod
    def from_flags(cls, options: Namespace) -> "ControlConnection":
        # Imported here, since a Prolog runs before each Slurm job, and needs no YAML parser.
        from exporter.cli.settings import read_settings

        config = read_settings(options)
        return cls(config.health.control_socket or DEFAULT_CONTROL_SOCKET, config.sampling.kill_after + 120)

    def __init__(self, path: str, timeout_seconds: float) -> None:
        self._path = path
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(timeout_seconds)
        try:
            self._socket.connect(self._path)
        except OSError as error:
            self.close()
            raise self._no_answer(error) from None

    def ask(self, request: Request) -> Reply:
        try:
            self._socket.sendall(json.encode(request) + b"\n")
            with self._socket.makefile("rb") as replies:
                return json.decode(replies.readline(), type=Reply)
        except OSError as error:
            raise self._no_answer(error) from None
        except DecodeError:
            raise NoAnswer(f"no answer on {self._path}") from None

    def close(self) -> None:
        self._socket.close()

    def _no_answer(self, error: OSError) -> NoAnswer:
        message = f"no answer on {self._path}: {error.strerror or error}"
        if isinstance(error, PermissionError):
            message += ". Only root and the daemon's user may use it"
        elif isinstance(error, FileNotFoundError | ConnectionRefusedError):
            message += ". Is the daemon running?"
        return NoAnswer(message)


def send(options: Namespace, request: Request) -> int:
    """Sends one request, prints the reply, and returns the command's exit code."""
    if (reply := ask(options, request)) is None:
        return 1
    for line in reply.message.split("\n"):
        say(inert(line))
    return 0


def ask(options: Namespace, request: Request) -> Reply | None:
    """Sends one request and returns the reply. If the daemon did not do it, prints why and returns None."""
    try:
        with closing(ControlConnection.from_flags(options)) as daemon:
            reply = daemon.ask(request)
    except NoAnswer as error:
        reply = Reply(False, str(error))
    if not reply.done:
        complain(reply.message)
        return None
    return reply


def complain(message: str) -> None:
    """Prints each line of an error message on stderr."""
    for line in message.split("\n"):
        print(f"gpunode-exporter: {inert(line)}", file=sys.stderr)


def fetch_health_over_socket(path: str, timeout_seconds: float) -> dict[str, Any]:
    """Returns the daemon's /health, from its control socket. Raises NoAnswer."""
    with closing(ControlConnection(path, timeout_seconds)) as daemon:
        reply = daemon.ask(HealthQuery(timeout_seconds * 0.75))
    if not reply.done:
        raise NoAnswer(reply.message)
    return reply.document
