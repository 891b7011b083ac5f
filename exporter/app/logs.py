"""Sets up logging, and logs what changes from one reading to the next."""

import logging
import os
import select
from contextlib import suppress

import structlog
from structlog.typing import EventDict

from exporter.config.schema import Log
from exporter.core.check import CheckResult, Status

LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING, "error": logging.ERROR}
STATUS_LEVELS: dict[Status, int] = {
    "ok": logging.INFO,
    "unknown": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
}
log = structlog.get_logger()


class _Stderr:
    """Writes to stderr with no buffer. A closed or full pipe, or a full disk, loses the line and stops nothing."""

    def write(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        with suppress(OSError):
            # A pipe that is ready takes this much without blocking. O_NONBLOCK would change it for others too.
            while data and select.select([], [2], [], 0)[1]:
                data = data[os.write(2, data[: select.PIPE_BUF]) :]


def configure_logging(settings: Log) -> None:
    """Gives our own messages, and the warnings of aiohttp and asyncio, one format."""
    level = LEVELS[settings.level]
    console = structlog.dev.ConsoleRenderer(colors=False, pad_event_to=0, sort_keys=False, repr_native_str=True)
    formatter = structlog.stdlib.ProcessorFormatter(
        foreign_pre_chain=[structlog.stdlib.ExtraAdder(), _on_one_line],
        processors=[
            structlog.stdlib.ProcessorFormatter.remove_processors_meta,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer() if settings.format == "json" else console,
        ],
    )
    handler = logging.StreamHandler(_Stderr())
    handler.setFormatter(formatter)
    handler.addFilter(lambda record: _demote_client_error(record).levelno >= level)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("exporter").setLevel(level)
    structlog.configure(
        processors=[structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.stdlib.BoundLogger,
        logger_factory=lambda: logging.getLogger("exporter"),
    )


def _demote_client_error(record: logging.LogRecord) -> logging.LogRecord:
    """Returns the record, at debug level if it is a client's error, so that bad requests cannot fill the log."""
    error = record.exc_info[1] if record.exc_info else None
    if type(error).__module__.startswith("aiohttp.http") or isinstance(error, ConnectionError):
        record.levelno, record.levelname = logging.DEBUG, "DEBUG"
    return record


def _on_one_line(logger: object, method: str, event: EventDict) -> EventDict:
    return {**event, "event": " ".join(event["event"].split())}


class ChangeLog:
    """Logs each check whose status differs from the last reading's."""

    def __init__(self) -> None:
        self._statuses: dict[tuple[str, str], Status] = {}

    def update(self, results: list[CheckResult]) -> None:
        before, self._statuses = self._statuses, {(result.name, result.target): result.status for result in results}
        for name, target in sorted(before.keys() - self._statuses.keys()):
            if before[name, target] in ("warn", "error"):
                log.info("check ended", check=name, target=target)
        for result in results:
            if result.status != before.get((result.name, result.target), "ok"):
                details = {"target": result.target, "message": result.message, "suggestion": result.suggestion}
                log.log(
                    STATUS_LEVELS[result.status],
                    "check changed",
                    check=result.name,
                    status=result.status,
                    **{key: text for key, text in details.items() if text},
                )
