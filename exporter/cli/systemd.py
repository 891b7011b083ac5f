"""Tells systemd that the server is up, and goes on telling it."""

import asyncio
import os
import socket
from contextlib import suppress


async def keep_systemd_informed() -> None:
    """The watchdog follows the event loop and not the GPUs: restarting the exporter cures no hung GPU."""
    # Taken out of the environment, so that no worker inherits them.
    address, microseconds = os.environ.pop("NOTIFY_SOCKET", ""), os.environ.pop("WATCHDOG_USEC", "")
    if address:
        _notify(address, b"READY=1")
    while address and microseconds.isdecimal():
        _notify(address, b"WATCHDOG=1")
        await asyncio.sleep(int(microseconds) / 4e6)


def _notify(address: str, message: bytes) -> None:
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as manager:
        manager.sendto(message, "\0" + address[1:] if address.startswith("@") else address)
