"""Stores the evidence for an RMA: one file for each card, with captures of its first and its last four incidents."""

import asyncio
import errno
import hashlib
import logging
import shutil
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import DecodeError, Struct, json

from exporter.base.files import replace_file
from exporter.base.waiting import in_thread
from exporter.core.gpu import Identity
from exporter.health.history import MAX_GPUS, card_key

LAST_CAPTURES = 4
# Leave this much disk space free for the state file, which matters more.
SPARE_BYTES = 1 << 20
RETRY_SECONDS = 30
READ_WAIT_SECONDS = 20
CLOSE_WAIT_SECONDS = 1


class Capture(Struct):
    """What a GPU showed when an incident began."""

    at_seconds: float
    finding: str
    kernel_lines: list[str]
    metrics: str


class CardFile(Struct):
    """One card's captures, by incident and oldest first."""

    address: str
    identity: Identity
    captures: dict[int, Capture] = {}
    format: int = 1

    @property
    def key(self) -> str:
        return card_key(self.address, self.identity.uuid, self.identity.serial)


class NewCapture(NamedTuple):
    """A capture, with the card and the incident that it belongs to."""

    address: str
    identity: Identity
    incident: int
    capture: Capture


class EvidenceFiles:
    """Saves captures on a thread, so that a full or hung disk delays no verdict. Unsaved ones are kept in memory."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._queue: deque[NewCapture] = deque(maxlen=MAX_GPUS * LAST_CAPTURES)
        self._writer: asyncio.Task[None] | None = None
        self._problem = ""
        # The lock lets one thread at a time use the disk and the fields below it.
        self._lock = asyncio.Lock()
        self._unsaved: dict[str, CardFile] = {}
        self._captured_in_this_run: deque[tuple[str, int]] = deque(maxlen=MAX_GPUS * LAST_CAPTURES)

    def add(self, new: NewCapture) -> None:
        """Starts to save a capture, in place of an earlier one that this run made of the same incident."""
        self._queue.append(new)
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._save_until_done())

    async def cards(self) -> list[CardFile]:
        """Returns every card's captures, the last written last. Raises OSError, or asyncio's TimeoutError."""

        async def save_and_read() -> list[CardFile]:
            await self._try_to_save()
            async with self._lock:
                return await in_thread(self._read_cards)

        return await asyncio.wait_for(asyncio.shield(save_and_read()), READ_WAIT_SECONDS)

    async def close(self) -> None:
        if self._writer:
            await asyncio.wait([asyncio.create_task(self._try_to_save())], timeout=CLOSE_WAIT_SECONDS)
            self._writer.cancel()

    async def _save_until_done(self) -> None:
        while self._queue or self._problem:
            await self._try_to_save()
            if self._problem:
                await asyncio.sleep(RETRY_SECONDS)

    async def _try_to_save(self) -> None:
        problem = ""
        try:
            async with self._lock:
                await in_thread(self._save)
        except (OSError, RuntimeError) as error:
            problem = str(error)
        if problem and problem != self._problem:
            logging.getLogger(__name__).warning("evidence is not saved", extra={"error": problem})
        self._problem = problem

    def _save(self) -> None:
        while self._queue:
            self._merge(self._queue.popleft())
        if self._folder is None or not self._unsaved:
            return
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for left_by_a_crash in self._folder.glob(".*.tmp"):
            left_by_a_crash.unlink()
        for key, card in list(self._unsaved.items()):
            content = json.encode(card)
            if shutil.disk_usage(self._folder).free < len(content) + SPARE_BYTES:
                raise OSError(errno.ENOSPC, "its disk is nearly full")
            replace_file(self._folder / _name(key), content, mode=0o600)
            del self._unsaved[key]
        for oldest in self._paths()[:-MAX_GPUS]:
            oldest.unlink()

    def _merge(self, new: NewCapture) -> None:
        """Adds a capture to its card's file. A capture from an earlier run is kept, because that run saw the fault."""
        card = CardFile(new.address, new.identity)
        old = self._unsaved.get(card.key)
        if old is None and self._folder:
            old = _read(self._folder / _name(card.key))
        captures = old.captures if old else {}
        if (card.key, new.incident) not in self._captured_in_this_run:
            if new.incident in captures:
                return
            self._captured_in_this_run.append((card.key, new.incident))
        elif captures and new.incident not in captures:
            return  # four newer incidents have pushed it out
        first, *later = (captures | {new.incident: new.capture}).items()
        card.captures = dict([first, *later[-LAST_CAPTURES:]])
        self._unsaved[card.key] = card
        if len(self._unsaved) > MAX_GPUS:
            del self._unsaved[next(iter(self._unsaved))]

    def _read_cards(self) -> list[CardFile]:
        cards = []
        for path in self._paths():
            card = _read(path)
            if card and card.key not in self._unsaved:
                cards.append(card)
        return [*cards, *self._unsaved.values()]

    def _paths(self) -> list[Path]:
        return sorted(self._folder.glob("*.json"), key=lambda path: path.stat().st_mtime) if self._folder else []


def _name(key: str) -> str:
    """Returns the name of a card's file. It is a hash, since a serial can hold any text."""
    return f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _read(path: Path) -> CardFile | None:
    """Returns a card's file, or None if it is missing or damaged. A damaged file is renamed."""
    try:
        return json.decode(path.read_bytes(), type=CardFile)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (DecodeError, UnicodeError):
        with suppress(OSError):
            path.rename(path.with_suffix(".damaged"))
        return None
