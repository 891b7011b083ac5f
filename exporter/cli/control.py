"""The daemon's Unix socket, for `pause`, `resume` and `ack`: one line of JSON each way."""

import asyncio
import os
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec import DecodeError, json

from exporter.checks.verdict import describe
from exporter.cli.control_client import Acknowledge, Pause, Removed, Reply, Request, Resume
from exporter.cli.logs import log
from exporter.sampling.sampler import Sampler

CREDENTIALS = struct.Struct("iII")
REQUEST_SECONDS = 5


@asynccontextmanager
async def controlled(sampler: Sampler, path: Path | None) -> AsyncIterator[None]:
    """The daemon is still of use without the socket, so failing to make it is only logged."""

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        raw = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
        _, uid, _ = CREDENTIALS.unpack(raw)
        with suppress(OSError, ValueError, DecodeError, asyncio.TimeoutError):
            request = json.decode(await asyncio.wait_for(reader.readline(), REQUEST_SECONDS), type=Request)
            allowed = uid in (0, os.geteuid())
            reply = (
                await _obey(sampler, request)
                if allowed
                else Reply(False, "only root and the daemon's user may do this")
            )
            log.info("control request", request=repr(request), uid=uid, done=reply.done)
            writer.write(json.encode(reply) + b"\n")
            await writer.drain()
        writer.close()

    server = None
    try:
        server = await asyncio.start_unix_server(converse, sock=_listen(path)) if path else None
    except OSError as error:
        log.warning("pause, resume and ack will not work", socket=str(path), error=error.strerror or str(error))
    try:
        yield
    finally:
        if server and path:
            server.close()
            path.unlink(missing_ok=True)


def _listen(path: Path) -> socket.socket:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)) == 0:
                raise OSError("another daemon is listening on it")
        path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    # The file takes this mode from its first moment.
    os.fchmod(listener.fileno(), 0o600)
    listener.bind(str(path))
    return listener


async def _obey(sampler: Sampler, request: Request) -> Reply:
    match request:
        case Pause(seconds):
            if stuck := await sampler.pause(seconds):
                return Reply(False, f"paused, but these processes are stuck in the driver and may hold a GPU: {stuck}")
            return Reply(True, f"Paused for {seconds:g} s. No process of the exporter holds a GPU.")
        case Resume():
            snapshot = await sampler.resume()
            return Reply(
                True, f"Resumed: {sum(bool(gpu.reading) for gpu in snapshot.gpus)} of {len(snapshot.gpus)} GPUs read."
            )
        case Removed(gpu):
            if await sampler.forget_gpu(gpu):
                return Reply(True, f"GPU {gpu} is no longer expected.")
            return Reply(
                False, f"{gpu} is not a missing GPU. For one that is still on the bus, use sampling.ignore_gpus"
            )
        case Acknowledge(gpu, finding):
            if ended := await sampler.acknowledge(gpu, finding):
                return Reply(True, "\n".join(f"Acknowledged {it.name}: {describe(it)}" for it in ended))
            return Reply(False, "no open finding matches")
