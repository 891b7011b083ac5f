"""Compares the exporter with the vendor's tool on this machine, and writes one file for a bug report."""

import asyncio
import signal
import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path

from msgspec import json
from msgspec.structs import replace

from exporter.app.sampler import Sampler
from exporter.base.files import replace_file
from exporter.cli.settings import read_settings
from exporter.cli.terminal import say
from exporter.config import Config, ConfigError
from exporter.cufft.plan_run import visible_gpus
from exporter.hardware_report.cache_experiments import add_experiments
from exporter.hardware_report.document import Document, add_call_times, add_comparison

# Together these keep it under five minutes.
WORK_SECONDS = 270
GRACE_SECONDS = 20
MOST_ROWS_SHOWN = 30
INTERRUPTED = 130


def run(options: Namespace) -> int:
    config, document = read_settings(options), Document()
    config = replace(config, sampling=replace(config.sampling, share_window=0))
    was_interrupted = asyncio.run(_fill_in_time(document, config, options))
    _write(document, options.output)
    code = _summarize(document)
    say(f"Wrote {options.output}")
    return INTERRUPTED if was_interrupted else code


async def _fill_in_time(document: Document, config: Config, options: Namespace) -> bool:
    """Fills in the report within the time limit. Returns True if a signal interrupted it."""
    sampler = Sampler(config, for_a_person=True)
    work = asyncio.create_task(_fill(document, sampler, options))
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, work.cancel)
    try:
        await asyncio.wait_for(work, WORK_SECONDS)
    except asyncio.TimeoutError:
        document.notes.append("The report is incomplete, because it ran out of time.")
    except asyncio.CancelledError:
        document.notes.append("The report is incomplete, because it was interrupted.")
        return True
    finally:
        await sampler.close(GRACE_SECONDS)
    return False


async def _fill(document: Document, sampler: Sampler, options: Namespace) -> None:
    snapshot = await sampler.first_snapshot()
    if snapshot.paused_until_seconds:
        document.notes.append("The exporter is paused for maintenance, so no GPU was touched.")
        return
    if not snapshot.gpus:
        document.notes.append("No GPU was found.")
    await add_comparison(document, sampler, snapshot)
    # A file that cannot be written is found out now, and not after the long part.
    _write(document, options.output)
    await add_call_times(document, sampler, snapshot)
    if options.cufft and (gpus := visible_gpus(snapshot)):
        print("Timing cuFFT plans if a GPU is idle. This takes up to four minutes.", file=sys.stderr)
        await add_experiments(document, sampler, gpus)


def _write(document: Document, path: Path) -> None:
    try:
        replace_file(path, json.format(json.encode(document)) + b"\n", mode=0o644)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _summarize(document: Document) -> int:
    rows = [(number, row) for number, gpu in enumerate(document.gpus) for row in gpu.comparison]
    wrong = [(number, row) for number, row in rows if row.outcome in ("differs", "only_theirs")]
    for number, row in wrong[:MOST_ROWS_SHOWN]:
        ours = " to ".join(map(str, sorted(set(row.ours)))) if row.ours else "is missing"
        say(f"GPU {number}: {row.series}: ours {ours}, theirs {row.theirs}")
    for line in (*document.disagreements, *document.notes):
        say(line)
    counts = Counter(row.outcome for _, row in rows)
    say(
        f"{counts['agrees']} values agree, {counts['differs']} differ and {counts['only_theirs']} are missing. "
        f"The vendor's tool has none for {counts['only_ours']} more."
    )
    if wrong or document.disagreements:
        return 1
    return 0 if counts["agrees"] else 3
