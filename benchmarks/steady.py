"""What a daemon costs over two minutes with a scrape every 15 s, and what it does between those scrapes."""

import statistics
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from benchmarks.cpu import medians_in_turns, sleep_until
from benchmarks.servers import give_each_gpu_a_job, make_kernel_log_a_pipe, nvitop, ours
from benchmarks.table import Row
from benchmarks.work import work
from exporter.config import Config
from tests.rigs.amd.node import AmdNode
from tests.rigs.nvidia.node import NvidiaNode

SCRAPE_INTERVAL_SECONDS = 15
SCRAPES = 8
WARM_UP_SCRAPES = 3
IDLE_SECONDS = 10
# A worker lives for several times as long, so none is missed.
LOOK_SECONDS = 0.01
STARTS = 5
PEER = "nvitop-exporter"


def warm_up(servers):
    """Lets the daemons finish what they do only at their start."""
    for _ in range(WARM_UP_SCRAPES):
        time.sleep(1.5)
        for server in servers:
            server.scrape_ms()


def two_minutes(folder, versions):
    """The time is one interval of the JIT-cache survey, and begins after the first, so it has exactly one survey."""
    assert Config().jit_cache.interval == SCRAPES * SCRAPE_INTERVAL_SECONDS, "the survey would not have its fair share"
    nodes = [NvidiaNode(folder / name) for name in ("current", "baseline", "peer")]
    with ExitStack() as stack:
        for node in nodes:
            give_each_gpu_a_job(stack, node)
            make_kernel_log_a_pipe(stack, node)
        servers = [ours(stack, nodes[0], versions.current), ours(stack, nodes[1], versions.baseline)]
        servers.append(nvitop(stack, nodes[2]))
        warm_up(servers)
        started = time.monotonic()
        cpu_before = [server.cpu_ms() for server in servers]
        wall_ms = [[] for _ in servers]
        for scrape in range(SCRAPES):
            for turn, server in enumerate(servers):
                work(nodes[turn])
                # The scrapes are spread out, so that none finds the machine warmed up by another.
                sleep_until(started + scrape * SCRAPE_INTERVAL_SECONDS + 2 * (turn + 1))
                wall_ms[turn].append(server.scrape_ms())
        sleep_until(started + SCRAPES * SCRAPE_INTERVAL_SECONDS)
        cpu_ms = [server.cpu_ms() - before for server, before in zip(servers, cpu_before, strict=True)]
        figures = {
            "Two minutes on 8 H100s with a scrape every 15 s, CPU ms": cpu_ms,
            "    one of those scrapes, wall ms": list(map(statistics.median, wall_ms)),
            "    private memory, MiB": [server.memory_mib("uss") for server in servers],
            "    PSS, MiB": [server.memory_mib("pss") for server in servers],
            "    series": [server.series() for server in servers],
            "    a repeat scrape within a second, wall ms": medians_in_turns([one.scrape_ms for one in servers], 30),
        }
    for title, (current, baseline, peer) in figures.items():
        yield Row(title, current, baseline)
        yield Row("", current, peer, PEER)


def wake_ups_by_thread(server):
    """Returns each thread's voluntary context switches. The involuntary ones depend on the machine's other work."""
    counts = {}
    for pid in server.pids():
        with suppress(FileNotFoundError, ProcessLookupError):
            for status in Path(f"/proc/{pid}/task").glob("*/status"):
                counts[status] = int(status.read_text().partition("\nvoluntary_ctxt_switches:")[2].split()[0])
    return counts


def wake_ups_since(server, earlier):
    return sum(count - earlier.get(thread, 0) for thread, count in wake_ups_by_thread(server).items())


class ProcessWatch:
    """Records the processes that each server starts."""

    def __init__(self, servers):
        self._servers = servers
        self._first_pids = [set(server.pids()) for server in servers]
        self.new_pids = [set() for _ in servers]

    def watch_until(self, monotonic_seconds):
        while time.monotonic() < monotonic_seconds:
            for server, first, new in zip(self._servers, self._first_pids, self.new_pids, strict=True):
                new.update(set(server.pids()) - first)
            time.sleep(LOOK_SECONDS)


def idle_amd(folder, versions):
    with ExitStack() as stack:
        servers = []
        for name, version in versions._asdict().items():
            node = AmdNode(folder / name, library=True)
            make_kernel_log_a_pipe(stack, node)
            servers.append(ours(stack, node, version))
        warm_up(servers)
        started = time.monotonic()
        cpu_before = [server.cpu_ms() for server in servers]
        watch = ProcessWatch(servers)
        wake_ups = [[] for _ in servers]
        for scrape in range(SCRAPES):
            scraped = started + scrape * SCRAPE_INTERVAL_SECONDS
            for server in servers:
                server.scrape_ms()
                watch.watch_until(time.monotonic() + 1)
            earlier = [wake_ups_by_thread(server) for server in servers]
            watch.watch_until(time.monotonic() + IDLE_SECONDS)
            for server, counts, own_wake_ups in zip(servers, earlier, wake_ups, strict=True):
                own_wake_ups.append(wake_ups_since(server, counts))
            watch.watch_until(scraped + SCRAPE_INTERVAL_SECONDS)
        cpu_ms = [server.cpu_ms() - before for server, before in zip(servers, cpu_before, strict=True)]
    yield Row("Two minutes on 8 idle MI300X with a scrape every 15 s, CPU ms", *cpu_ms)
    yield Row("    processes started", *map(len, watch.new_pids))
    yield Row(f"    wake-ups in {IDLE_SECONDS} s between readings, median", *map(statistics.median, wake_ups))
    yield Row(f"    wake-ups in {IDLE_SECONDS} s between readings, most", *map(max, wake_ups))


def start(folder, versions):
    def wall_ms(name, start_server, *arguments):
        node = NvidiaNode(Path(tempfile.mkdtemp(name, dir=folder)))
        with ExitStack() as stack:
            return start_server(stack, node, *arguments).start_seconds * 1000

    folder.mkdir()
    starts = [partial(wall_ms, name, ours, version) for name, version in versions._asdict().items()]
    current, baseline, peer = medians_in_turns([*starts, partial(wall_ms, "peer", nvitop)], STARTS)
    yield Row("From the start until /metrics has every GPU, wall ms", current, baseline)
    yield Row("", current, peer, PEER)
