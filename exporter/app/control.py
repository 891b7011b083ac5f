"""The daemon's Unix socket, for the commands that change or show its state. Each message is one line of JSON."""

import asyncio
import os
import pwd
import socket
import struct
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

from msgspec import DecodeError, json, to_builtins
from msgspec.structs import replace

from exporter.app.control_messages import (
    RESET_PAUSE_SECONDS,
    Acknowledge,
    BeginReset,
    Evidence,
    FinishReset,
    HealthQuery,
    History,
    JobEnded,
    Jobs,
    JobStarted,
    Pause,
    Removed,
    Reply,
    Request,
    Resume,
)
from exporter.app.daemon import Daemon
from exporter.app.documents import UnknownName, evidence_document, history_document, jobs_document
from exporter.app.job_requests import record_job
from exporter.app.logs import log
from exporter.app.reset import begin_reset, finish_reset
from exporter.app.sampler import Sampler
from exporter.app.summary import summarize
from exporter.base.clock import current_moment, time_in_words
from exporter.base.records import explain
from exporter.base.waiting import in_thread
from exporter.health.state import AckedBy
from exporter.health.verdict import describe

CREDENTIALS = struct.Struct("iII")
REQUEST_SECONDS = 5
# `jobs` waits this long for a fresh reading, and then gives the totals of the last one.
JOBS_PATIENCE_SECONDS = 2
CONNECTION_ERRORS = (OSError, ValueError, DecodeError, asyncio.TimeoutError)


class Client:
    """One connection to the control socket. Its methods do not raise if the other end has gone."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        raw = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
        self.uid: int = CREDENTIALS.unpack(raw)[1]

    async def receive(self, seconds: float) -> Request | None:
        """Returns the next request, or None if no valid one comes within this time."""
        try:
            request: Request = json.decode(await asyncio.wait_for(self._reader.readline(), seconds), type=Request)
        except CONNECTION_ERRORS:
            return None
        return request

    async def answer(self, request: Request, reply: Reply) -> None:
        if not isinstance(request, JobStarted | JobEnded | HealthQuery):
            log.info("control request", request=repr(request), uid=self.uid, done=reply.done)
        with suppress(*CONNECTION_ERRORS):
            self._writer.write(json.encode(reply) + b"\n")
            await self._writer.drain()


class Controller:
    """Carries out the clients' requests. While one client resets GPUs, no other can pause, resume or reset."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._sampler = daemon.sampler
        self._resetting = asyncio.Lock()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            client = Client(reader, writer)
            request = await client.receive(REQUEST_SECONDS)
            if request is None:
                return
            if client.uid not in (0, os.geteuid()):
                await client.answer(request, Reply(False, "only root and the daemon's user may do this"))
            elif isinstance(request, HealthQuery):
                rendered = await self._daemon.current_report(request.patience_seconds, may_be_partial=False)
                await client.answer(request, Reply(True, "", to_builtins(summarize(rendered.report))))
            elif isinstance(request, Jobs):
                await self._daemon.current_report(JOBS_PATIENCE_SECONDS, may_be_partial=False)
                await client.answer(
                    request, Reply(True, "", jobs_document(self._sampler.jobs.records(), request.job_id))
                )
            elif isinstance(request, JobStarted | JobEnded):
                await client.answer(request, await record_job(self._sampler, request))
            elif self._resetting.locked() and isinstance(request, Pause | Resume | BeginReset | FinishReset):
                await client.answer(request, Reply(False, "a reset is in progress; try again when it has ended"))
            elif isinstance(request, BeginReset):
                async with self._resetting:
                    await self._serve_reset(client, request)
            else:
                await client.answer(request, await _carry_out(self._sampler, request, client.uid))

    async def _serve_reset(self, client: Client, request: BeginReset) -> None:
        """Keeps the daemon paused until the client reports the reset's end, goes away, or runs out of time."""
        reply, finish = await begin_reset(self._sampler, request)
        await client.answer(request, reply)
        if finish is None:
            return
        reported = await client.receive(RESET_PAUSE_SECONDS)
        if isinstance(reported, FinishReset):
            finish = reported
        else:
            log.warning("the reset command did not report back, so no reset is recorded")
        await client.answer(finish, await _carry_out(self._sampler, finish, client.uid))


@asynccontextmanager
async def controlled(daemon: Daemon, path: Path | None) -> AsyncIterator[None]:
    """Serves the control socket at `path`. The daemon is useful without the socket, so a failure is only logged."""
    server = None
    try:
        if path:
            server = await asyncio.start_unix_server(Controller(daemon).serve, sock=_listen(path))
    except OSError as error:
        log.warning(
            "cannot open the control socket, so the Slurm hook and commands such as ack and reset will not work",
            socket=str(path),
            error=error.strerror or str(error),
        )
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
    # Setting the mode before `bind` means that the file is never open to other users.
    os.fchmod(listener.fileno(), 0o600)
    listener.bind(str(path))
    return listener


async def _carry_out(
    sampler: Sampler, request: Pause | Resume | Removed | Acknowledge | FinishReset | History | Evidence, uid: int
) -> Reply:
    match request:
        case Pause(seconds):
            return await _fail_unless_saved(sampler, await _pause(sampler, seconds))
        case Resume():
            return await _fail_unless_saved(sampler, await _resume(sampler))
        case FinishReset():
            return await _fail_unless_saved(sampler, await finish_reset(sampler, request))
        case Removed() | Acknowledge():
            reply = await _acknowledge(sampler, request, AckedBy(_user_name(uid, request.sudo_user), request.note))
            if not reply.done:
                return reply
            return await _fail_unless_saved(sampler, reply)
        case History() | Evidence():
            try:
                return Reply(True, "", await _document(sampler, request))
            except UnknownName as error:
                return Reply(False, str(error))
            except (OSError, RuntimeError, asyncio.TimeoutError) as error:
                subject = "history" if isinstance(request, History) else "evidence"
                return Reply(False, f"the {subject} cannot be read: {str(error) or 'the disk is not responding'}")


async def _fail_unless_saved(sampler: Sampler, reply: Reply) -> Reply:
    """Returns the reply to a change, or a failure if the change could not be saved to the state file."""
    problem = await sampler.health.why_unsaved()
    if not problem:
        return reply
    warning = f"the change is in effect, but a restart of the daemon would undo it: {problem}"
    return replace(reply, done=False, message=f"{reply.message}\n{warning}".lstrip())


async def _pause(sampler: Sampler, seconds: float) -> Reply:
    if stuck := await sampler.pause(seconds):
        return Reply(False, f"paused, but these processes are stuck in the driver and may hold a GPU: {stuck}")
    seconds_left = max(seconds, round(sampler.paused_until - time.time()))
    until = time_in_words(sampler.paused_until or time.time())
    return Reply(True, f"Paused for {seconds_left:g} s, until {until}. No process of the exporter holds a GPU.")


async def _resume(sampler: Sampler) -> Reply:
    gpus = (await sampler.resume()).gpus
    resumed = f"Resumed: {sum(bool(gpu.reading) for gpu in gpus)} of {len(gpus)} GPUs read."
    lost = []
    for gpu in gpus:
        if gpu.failure and gpu.address in sampler.gpus_read_before:
            lost.append(f"GPU {gpu.address} cannot be read: {explain(gpu.failure)}.")
    return Reply(not lost, " ".join([resumed, *lost]))


async def _acknowledge(sampler: Sampler, request: Acknowledge | Removed, acked_by: AckedBy) -> Reply:
    if isinstance(request, Acknowledge):
        acked_by = replace(acked_by, is_false_alarm=request.is_false_alarm)
        how = " as a false alarm" if request.is_false_alarm else ""
        if ended := await sampler.acknowledge(request.gpu, request.finding, acked_by):
            lines = [f"Acknowledged {finding.name}{how}: {describe(finding)}" for finding in ended]
            return Reply(True, "\n".join(lines))
        return Reply(False, "no open finding matches")
    if await sampler.forget_gpu(request.gpu, acked_by):
        return Reply(True, f"GPU {request.gpu} is no longer expected.")
    if await sampler.forget_device(request.gpu, acked_by):
        return Reply(True, f"Device {request.gpu} is no longer expected. Its findings clear as after a repair.")
    unknown = f"{request.gpu} is not a missing GPU, an RDMA card or an NVSwitch"
    return Reply(False, f"{unknown}. For a GPU that is still on the bus, use sampling.ignore_gpus")


async def _document(sampler: Sampler, request: History | Evidence) -> dict[str, object]:
    await sampler.first_snapshot()
    if isinstance(request, History):
        # Grouping a full history into incidents takes long enough to hold up a scrape or a Prolog.
        return await in_thread(partial(history_document, sampler.health.reported.state, request.name))
    files = await sampler.health.evidence.cards() if sampler.health.evidence else []
    return evidence_document(sampler.health.reported.state, files, request.name, current_moment())


def _user_name(uid: int, sudo_user: str | None) -> str:
    """Returns the name to keep with an ack. The uid comes from the kernel, and `sudo_user` is not verified."""
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:
        name = f"uid {uid}"
    return f"{name} (sudo by {sudo_user})" if sudo_user else name
