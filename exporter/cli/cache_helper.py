"""The `cache-helper` command. It runs as root, so it opens no socket and takes no request: it only writes a report."""

import asyncio
import os
import signal
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from msgspec import json

from exporter.app.logs import configure_logging, log
from exporter.base.files import replace_file
from exporter.cli.settings import read_settings
from exporter.config import Config, ConfigError
from exporter.jit_cache.checker import CacheChecker
from exporter.jit_cache.workloads import survey_workloads
from exporter.workers.one_shot import OneShotWorkers


def run(options: Namespace) -> int:
    config = read_settings(options)
    configure_logging(config.log)
    if os.geteuid() != 0:
        raise ConfigError("cache-helper must run as root, to see each process's caches as that process does")
    # The daemon must be able to enter the folder of the report.
    os.umask(0o022)
    with suppress(asyncio.CancelledError):
        asyncio.run(_keep_reporting(config, once=options.once))
    return 0


async def _keep_reporting(config: Config, *, once: bool) -> None:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    path, workers = Path(config.jit_cache.helper_report), OneShotWorkers()
    checker = CacheChecker(workers)
    log.info("reporting", file=str(path))
    try:
        while True:
            report = await survey_workloads(workers, checker, config)
            try:
                path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
                replace_file(path, json.encode(report), mode=0o644)
            except OSError as error:
                raise ConfigError(f"cannot write {path}: {error.strerror}") from None
            if once:
                return
            await asyncio.sleep(config.jit_cache.interval)
    finally:
        await workers.pool.close()
