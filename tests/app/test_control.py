"""The control socket's requests, in process."""

import asyncio
import threading
from types import SimpleNamespace
from unittest.mock import AsyncMock

from exporter.app import control
from exporter.app.control_messages import History
from exporter.health.state import STATE_VERSION, State


def test_the_history_is_put_together_outside_the_thread_that_serves_scrapes(monkeypatch):
    monkeypatch.setattr(control, "history_document", lambda *_: {"thread": threading.current_thread()})
    health = SimpleNamespace(reported=SimpleNamespace(state=State(STATE_VERSION)))
    sampler = SimpleNamespace(first_snapshot=AsyncMock(), health=health)
    reply = asyncio.run(control._carry_out(sampler, History(None), uid=0))
    assert reply.document["thread"] is not threading.current_thread()
