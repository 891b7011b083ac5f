"""What `pause`, `resume` and `ack` say to the daemon, and how."""

import socket
import sys
from argparse import Namespace
from typing import Annotated

from msgspec import DecodeError, Meta, Struct, json

from exporter.cli.settings import read_settings
from exporter.cli.terminal import inert, say
from exporter.config.schema import DEFAULT_CONTROL_SOCKET

LONGEST_PAUSE_SECONDS = 86400


class Pause(Struct, tag=True):
    seconds: Annotated[float, Meta(gt=0, le=LONGEST_PAUSE_SECONDS)]


class Resume(Struct, tag=True):
    pass


class Acknowledge(Struct, tag=True):
    gpu: str | None
    finding: str | None


class Removed(Struct, tag=True):
    gpu: str


class Reply(Struct):
    done: bool
    message: str


Request = Pause | Resume | Acknowledge | Removed


def send(options: Namespace, request: Request) -> int:
    config = read_settings(options)
    path = config.health.control_socket or DEFAULT_CONTROL_SOCKET
    try:
        with socket.socket(socket.AF_UNIX) as daemon:
            daemon.settimeout(config.sampling.kill_after + 120)
            daemon.connect(path)
            daemon.sendall(json.encode(request) + b"\n")
            reply = json.decode(daemon.makefile("rb").readline(), type=Reply)
    except OSError as error:
        reply = Reply(False, f"no answer on {path}: {error.strerror or error}")
    except DecodeError:
        reply = Reply(False, f"no answer on {path}")
    if not reply.done:
        print(f"gpunode-exporter: {inert(reply.message)}", file=sys.stderr)
        return 1
    for line in reply.message.split("\n"):
        say(inert(line))
    return 0
