"""What an exporter asks of the driver, which is what a job feels of it. All of it is counted beneath the exporter."""

import ctypes
import os
import struct
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks.cpu import sleep_until
from benchmarks.servers import give_each_gpu_a_job, nvitop, ours
from benchmarks.table import Row
from benchmarks.work import work
from tests.rigs.amd.node import AmdNode
from tests.rigs.nvidia.node import NvidiaNode

SCRAPES_A_MINUTE = 4
MINUTES = 2
CALL_MILLISECONDS = 0.5
# It is also made between readings, because the rig's kernel log is a file and not /dev/kmsg.
EVENT_WAIT = "nvmlEventSetWait_v2"
# Beside gpu_metrics, the files whose handlers in amdgpu can send the firmware a message.
FIRMWARE_FILES = ("*_err_count", "aca_*", "*_input", "*_average", "power*_cap", "pwm*", "*_busy_percent", "pp_*")
IN_CLOSE_NOWRITE, IN_OPEN, IN_ISDIR = 0x10, 0x20, 0x40000000
INOTIFY_EVENT = struct.Struct("iIII")


def nvidia(folder, versions):
    """Each exporter has a node of its own, whose driver has one lock and takes its time over every call."""
    nodes = NvidiaNode(folder / "ours"), NvidiaNode(folder / "nvitop")
    with ExitStack() as stack:
        for node in nodes:
            give_each_gpu_a_job(stack, node)
            node.slow_calls(CALL_MILLISECONDS, one_lock=True)
        servers = ours(stack, nodes[0], versions.current), nvitop(stack, nodes[1])
        # An answer is kept only once it has been given twice. And the count must start with a reading, or the daemon
        # would make one of its own before the first scrape.
        for _ in range(3):
            time.sleep(1.1)
            servers[0].scrape_ms()
        for node in nodes:
            node.lock_file.write_text("")
        started, in_readings = time.monotonic(), []
        for scrape in range(1, SCRAPES_A_MINUTE * MINUTES + 1):
            for node in nodes:
                work(node)
            sleep_until(started + scrape * 60 / SCRAPES_A_MINUTE)
            before = len(nodes[0].lock_holds())
            servers[0].scrape_ms()
            others = sum(name != EVENT_WAIT for name, _ in nodes[0].lock_holds()[before:])
            in_readings.append(others / len(nodes[0].addresses) + 1)
            servers[1].scrape_ms()
        holds = [node.lock_holds() for node in nodes]
    yield Row("NVML calls for each H100 in a reading, on average", sum(in_readings) / len(in_readings))
    yield Row("NVML calls for each H100 in a reading, at the least", min(in_readings))
    for title, is_counted in (
        ("all but looks for Xids", lambda name: name != EVENT_WAIT),
        ("looks for Xids", lambda name: name == EVENT_WAIT),
        ("process lists", lambda name: "RunningProcesses" in name),
    ):
        counted = [[seconds for name, seconds in of_one if is_counted(name)] for of_one in holds]
        yield Row(f"Calls a minute: {title}", *(len(seconds) / MINUTES for seconds in counted), "nvitop-exporter")
        yield Row(
            f"Lock held, ms a minute: {title}",
            *(sum(seconds) * 1000 / MINUTES for seconds in counted),
            "nvitop-exporter",
        )


def amd(folder, versions, readings=10):
    node = AmdNode(folder, library=True)
    for backend in ("auto", "amdsmi", "sysfs"):
        with ExitStack() as stack:
            server = ours(stack, node, versions.current, sampling={"share_window": 0}, amd={"backend": backend})
            time.sleep(3)
            opened = Counter()
            watch = OpenedFiles(stack, node.device(node.addresses[1]))
            for _ in range(readings):
                work(node)
                watch.take()
                server.scrape_ms()
                opened += watch.take()
        others = sum(count for name, count in opened.items() if any(map(Path(name).match, FIRMWARE_FILES)))
        yield Row(f"{backend}: reads of gpu_metrics for each MI300X and reading", opened["gpu_metrics"] / readings)
        yield Row(f"{backend}: reads of other files that can ask the firmware", others / readings)
        yield Row(f"{backend}: reads of all of the card's files", opened.total() / readings)


class OpenedFiles:
    """Counts, through inotify, how often each file under a folder is opened, whether by Python or by a library."""

    def __init__(self, stack, folder):
        libc = ctypes.CDLL(None)
        self._descriptor = libc.inotify_init1(os.O_NONBLOCK)
        stack.callback(os.close, self._descriptor)
        for path, _, _ in os.walk(folder):
            # With the closes between them, two opens of one file are not merged into one event.
            assert libc.inotify_add_watch(self._descriptor, path.encode(), IN_OPEN | IN_CLOSE_NOWRITE) >= 0

    def take(self):
        opened = Counter()
        with suppress(BlockingIOError):
            while events := os.read(self._descriptor, 1 << 20):
                while events:
                    _, mask, _, length = INOTIFY_EVENT.unpack_from(events)
                    end = INOTIFY_EVENT.size + length
                    if mask & IN_OPEN and not mask & IN_ISDIR:
                        opened[events[INOTIFY_EVENT.size : end].rstrip(b"\0").decode()] += 1
                    events = events[end:]
        return opened
