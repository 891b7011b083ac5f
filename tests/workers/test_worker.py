"""One worker as the server sees it: deadlines, late answers, crashes and stopping."""

import asyncio
import signal
import time

import pytest
from msgspec import json, msgpack

from exporter.base.records import Failure
from exporter.workers.protocol import MAX_LINE_BYTES, Answer, Call, Waiting
from exporter.workers.worker import Worker, WorkerSpec
from tests.rigs.simulated_workers import Exit, Hang, after, simulated
from tests.workers.sources import Source


def start(*, one_thread=False):
    return Worker(WorkerSpec("source", Source, one_thread))


@simulated
async def test_a_call_gives_the_sources_value_or_its_failure(machine):
    worker = start()
    assert (await worker.call(after(2), Source.read, "a")).value == 42
    machine.answers["read"] = Failure("lost", "it is gone")
    assert (await worker.call(after(2), Source.read, "a")).failure == Failure("lost", "it is gone")
    assert worker.ended is None


@simulated
async def test_a_value_of_the_wrong_type_is_garbage_and_the_exporters_fault(machine):
    machine.answers["read"] = "not a number"
    outcome = await start().call(after(2), Source.read, "a")
    assert outcome.value is None
    assert (outcome.failure.reason, outcome.failure.origin) == ("garbage", "exporter")


@simulated
async def test_a_hung_call_ends_at_its_deadline_and_names_the_driver_function(machine):
    machine.answers["read"] = Hang("read_sensor")
    deadline = after(2)
    outcome = await start().call(deadline, Source.read, "a")
    assert time.monotonic() == deadline
    assert outcome.failure == Failure("timeout", "no answer from read_sensor", "read_sensor", 2, "target")


@simulated
async def test_an_overdue_call_is_neither_sent_nor_waited_for_again(machine):
    machine.answers["read"] = Hang()
    worker = start()
    await worker.call(after(2), Source.read, "a")
    outcome = await worker.call(after(2), Source.read, "a")
    assert outcome.failure.stuck_seconds == 2
    assert worker.process.calls == [Call("read", ("a",))]
    assert list(worker.stuck_calls()) == [Call("read", ("a",))]


@simulated
async def test_two_callers_share_a_call_that_is_under_way(machine):
    machine.answers["read"] = Hang()
    worker = start()
    asyncio.get_running_loop().call_later(1, worker.process.finish, 7)
    outcomes = await asyncio.gather(*(worker.call(after(2), Source.read, "a") for _ in range(2)))
    assert [outcome.value for outcome in outcomes] == [7, 7]
    assert len(worker.process.calls) == 1


@simulated
async def test_a_hung_call_does_not_hold_up_another_target(machine):
    machine.answers["read"] = Hang()
    worker = start()
    await worker.call(after(2), Source.read, "a")
    machine.answers["read"] = 7
    assert (await worker.call(after(2), Source.read, "b")).value == 7


@simulated
async def test_with_one_thread_every_call_fails_at_once_behind_a_hung_one(machine):
    machine.answers["read"] = Hang("read_sensor")
    worker = start(one_thread=True)
    await worker.call(after(2), Source.read, "a")
    asked_at = time.monotonic()
    outcome = await worker.call(after(2), Source.read, "b")
    assert outcome.failure.stuck_call == "read_sensor"
    assert time.monotonic() == asked_at


@simulated
async def test_a_late_answer_is_given_once_and_never_as_a_fresh_one(machine):
    machine.answers["read"] = Hang()
    worker = start()
    await worker.call(after(2), Source.read, "a")
    worker.process.finish(7)
    await asyncio.sleep(1)
    machine.answers["read"] = 8
    assert (await worker.call(after(2), Source.read, "a")).value == 8
    assert worker.late_answer(Source.read, "a").value == 7
    assert worker.late_answer(Source.read, "a") is None


@pytest.mark.parametrize(
    ("driver_call", "seconds", "origin"),
    [("read_sensor", 1.5, "target"), ("read_sensor", 0.2, "slowness"), ("", 0, "exporter")],
    ids=["long in one driver call", "briefly in a driver call", "outside the driver"],
)
@simulated
async def test_a_timeout_is_the_targets_fault_only_after_long_in_one_driver_call(machine, driver_call, seconds, origin):
    machine.answers["read"] = Hang()
    worker = start()
    report = Waiting(0, driver_call, began=after(1.9) - seconds, seconds=seconds)
    asyncio.get_running_loop().call_later(1.9, worker.process.send, report)
    assert (await worker.call(after(2), Source.read, "a")).failure.origin == origin


@simulated
async def test_a_call_that_has_moved_on_since_its_last_timeout_is_slow_and_not_stuck(machine):
    machine.answers["read"] = Hang()
    worker = start()
    await worker.call(after(2), Source.read, "a")
    await asyncio.sleep(5)
    worker.process.send(Waiting(0, "next_sensor", began=time.monotonic(), seconds=3))
    await asyncio.sleep(3)
    assert worker.stuck_calls()[Call("read", ("a",))].seconds_without_progress == 3
    assert (await worker.call(after(2), Source.read, "a")).failure.origin == "slowness"
    assert (await worker.call(after(2), Source.read, "a")).failure.origin == "target"


@pytest.mark.parametrize(
    ("status", "origin"),
    [(-signal.SIGSEGV, "target"), (-signal.SIGABRT, "target"), (-signal.SIGKILL, "exporter"), (1, "exporter")],
)
@simulated
async def test_a_crash_fails_calls_at_once_and_only_a_fault_signal_blames_the_library(machine, status, origin):
    machine.answers["read"] = Exit(status)
    worker, asked_at = start(), time.monotonic()
    failure = (await worker.call(after(2), Source.read, "a")).failure
    assert (failure.reason, failure.origin) == ("crashed", origin)
    assert (await worker.call(after(2), Source.read, "b")).failure == failure
    assert time.monotonic() == asked_at


@simulated
async def test_a_line_that_is_not_a_message_ends_the_worker(machine):
    worker = start()
    worker.process.send(b"not JSON\n")
    assert (await worker.call(after(2), Source.read, "a")).failure.reason == "crashed"


@simulated
async def test_an_answer_that_arrives_in_pieces_is_put_together(machine):
    machine.answers["read"] = Hang()
    worker, loop = start(), asyncio.get_running_loop()
    stream = b"".join(json.encode(message) + b"\n" for message in (Waiting(0, ""), Answer(0, 1, msgpack.encode(7))))
    for number, piece in enumerate((stream[:5], stream[5:-5], stream[-5:]), 1):
        loop.call_later(number / 100, worker.process.send, piece)
    assert (await worker.call(after(2), Source.read, "a")).value == 7


@simulated
async def test_an_endless_line_ends_the_worker_before_it_fills_the_servers_memory(machine):
    worker = start()
    chunk = b"x" * 65536
    for _ in range(MAX_LINE_BYTES // len(chunk) + 1):
        worker.process.send(chunk)
        await asyncio.sleep(0.01)
    assert worker.ended.reason == "crashed"


@simulated
async def test_stopping_a_worker_fails_the_call_under_way_without_blaming_the_target(machine):
    machine.answers["read"] = Hang()
    worker = start()
    asyncio.get_running_loop().call_later(1, worker.terminate)
    failure = (await worker.call(after(2), Source.read, "a")).failure
    assert (failure.reason, failure.origin) == ("error", "exporter")
