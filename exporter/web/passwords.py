"""Checks basic-auth passwords. bcrypt is slow on purpose, so wrong guesses get one thread and a short queue."""

import asyncio
import hashlib
from base64 import b64decode
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

MAX_WAITING = 8
MAX_WAITING_PER_PEER = 4
MAX_REMEMBERED = 256
BCRYPT_BYTES = 72


class TooManyGuesses(Exception):
    """The queue of password checks is full. The client gets HTTP 429."""


class Passwords:
    """Checks Authorization headers against bcrypt hashes, and caches the correct passwords."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._waiting: Counter[str] = Counter()
        # Only correct passwords are cached, so a flood of guesses cannot push a scraper's password out.
        self._right: set[bytes] = set()

    async def are_right(self, header: str, users: Mapping[str, str], peer: str) -> bool:
        """Returns True if an Authorization header has the name and password of one of `users`."""
        scheme, _, encoded = header.partition(" ")
        try:
            name, _, password = b64decode(encoded.strip(), validate=True).partition(b":")
            user = name.decode()
        except ValueError:
            return False
        if scheme.lower() != "basic":
            return False
        # An unknown user takes as long as a known one, so that timing does not give names away.
        hashed = users.get(user, next(iter(users.values()))).encode()
        digest = hashlib.sha256(hashed + password).digest()
        if user in users and digest in self._right:
            return True
        is_right = await self._check(password[:BCRYPT_BYTES], hashed, peer) and user in users
        if is_right:
            self._right = {digest, *list(self._right)[:MAX_REMEMBERED]}
        return is_right

    async def _check(self, password: bytes, hashed: bytes, peer: str) -> bool:
        import bcrypt

        # Each address may always queue one check, so that guesses from elsewhere cannot keep a scraper from logging in.
        if self._waiting[peer] >= (1 if self._waiting.total() >= MAX_WAITING else MAX_WAITING_PER_PEER):
            raise TooManyGuesses
        self._waiting[peer] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, bcrypt.checkpw, password, hashed)
        except ValueError:
            return False
        finally:
            self._waiting -= Counter([peer])
