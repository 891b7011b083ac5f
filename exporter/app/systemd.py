"""Tells systemd that the server has its first verdict, and then that it is still alive."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from exporter.base.waiting import comes_true

# slurmd starts only after this service is ready, so a first reading that hangs must not delay it for long.
FIRST_READING_SECONDS = 30


async def keep_systemd_informed(has_read_gpus: Callable[[], bool]) -> None:
    """Sends systemd READY=1 after the first reading, and then its watchdog messages.

    The watchdog covers the event loop and not the GPUs, because restarting the exporter cannot fix a hung GPU.
    """
    # Taken out of the environment, so that no worker inherits them.
    address, microseconds = os.environ.pop("NOTIFY_SOCKET", ""), os.environ.pop("WATCHDOG_USEC", "")
    if address:
        await comes_true(has_read_gpus, FIRST_READING_SECONDS)
        _notify(address, b"READY=1")
    while address and microseconds.isdecimal():
        _notify(address, b"WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 3e6)


def _notify(address: str, message: bytes) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as manager:
        manager.sendto(message, "\0" + address[1:] if address.startswith("@") else address)
