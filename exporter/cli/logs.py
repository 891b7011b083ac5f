"""Sets up logging, and logs what changes from one reading to the next."""

import logging
import os
from contextlib import suppress
from typing import Any

import structlog

from exporter.checks.model import Result, Status
from exporter.config.schema import Log

LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warn": logging.WARNING, "error": logging.ERROR}
STATUS_LEVELS: dict[Status, int] = {
    "ok": logging.INFO,
    "unknown": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
}
log = structlog.get_logger()


class _Stderr:
    """A closed pipe or a full disk loses the line, and must not stop the daemon."""

    def msg(self, line: str) -> None:
        with suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="backslashreplace"))

    debug = info = warning = error = critical = msg


class _ToStructlog(logging.Handler):
    """Gives the messages of aiohttp and asyncio the same format as ours."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        # Anyone can send a malformed request, and must not be able to fill the log with them.
        from_client = type(error).__module__.startswith("aiohttp.http") or isinstance(error, ConnectionError)
        log.log(logging.DEBUG if from_client else record.levelno, _one_line(record.getMessage()), exc_info=error)


def configure_logging(settings: Log) -> None:
    renderers: dict[str, Any] = {
        "json": structlog.processors.JSONRenderer(),
        "console": structlog.dev.ConsoleRenderer(colors=False, pad_event_to=0, sort_keys=False, repr_native_str=True),
    }
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderers[settings.format],
        ],
        wrapper_class=structlog.make_filtering_bound_logger(LEVELS[settings.level]),
        logger_factory=lambda: _Stderr(),
    )
    logging.basicConfig(handlers=[_ToStructlog()], level=logging.WARNING, force=True)


class ChangeLog:
    def __init__(self) -> None:
        self._statuses: dict[tuple[str, str], Status] = {}

    def note(self, results: list[Result]) -> None:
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


def _one_line(text: str) -> str:
    return " ".join(text.split())
