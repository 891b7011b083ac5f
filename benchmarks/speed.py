"""Runs the exporter beside nvitop-exporter and a fixed page, on the same stand-in, and prints a table."""

import argparse
import gzip
import http.client
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path

import psutil
import yaml

from benchmarks.work import work
from tests.rigs.amd.node import AmdNode
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.prometheus import free_address
from tests.rigs.tools import ROOT, pypi_package

# Its own entry point first connects a UDP socket to a private address, to guess the host's.
PEER = "import sys; from nvitop_exporter import cli; cli.get_ip_address = lambda: '127.0.0.1'; sys.exit(cli.main())"
FLOOR = """import gzip, sys; from aiohttp import web
body = gzip.compress(open(sys.argv[1], "rb").read(), 1)
async def page(request): return web.Response(body=body, headers={"Content-Encoding": "gzip"})
app = web.Application(); app.router.add_get("/metrics", page)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), print=None, access_log=None)"""
# Both run with only the exporter's own requirements installed, as the development tools would slow their imports.
PYTHON, COMMAND = ROOT / ".venv/bin/python", ROOT / ".venv/bin/gpunode-exporter"
STARTS = 5


class Server:
    def __init__(self, stack, make_command, environment, is_full):
        self.is_full = is_full
        self.port = free_address().partition(":")[2]
        started = time.perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = stack.enter_context(psutil.Popen(make_command(self.port), env=environment, **quiet))
        stack.callback(self.process.terminate)
        page = b""
        while not is_full(page):
            assert time.perf_counter() - started < 60, "it did not start"
            time.sleep(0.01)
            with suppress(OSError):
                self.client = http.client.HTTPConnection("127.0.0.1", self.port)
                page = self.fetch()
        self.start_seconds = time.perf_counter() - started

    def fetch(self):
        self.client.request("GET", "/metrics")
        return self.client.getresponse().read()

    def series(self):
        return sum(not line.startswith(b"#") for line in self.fetch().splitlines())

    def scrape_ms(self):
        started = time.perf_counter()
        self.client.request("GET", "/metrics", headers={"Accept-Encoding": "gzip"})
        response = self.client.getresponse()
        body = response.read()
        milliseconds = (time.perf_counter() - started) * 1000
        assert self.is_full(gzip.decompress(body) if response.headers["Content-Encoding"] else body)
        return milliseconds

    def p50(self, scrapes=60, before_each=lambda: None):
        return statistics.median((before_each(), self.scrape_ms())[1] for _ in range(scrapes))

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:4]) for process in self.family())

    def pss_mib(self):
        return sum(process.memory_full_info().pss for process in self.family()) / 2**20


def ours(stack, node, **config):
    """Default settings, apart from where the rig is."""
    base = node.base_config()
    config = {"health": base["health"], "amd": base.get("amd", {}) | config.pop("amd", {}), **config}
    config["sampling"] = {"sysfs": base["sampling"]["sysfs"]} | config.get("sampling", {})
    node.config_file.write_text(yaml.safe_dump(config))
    command = [*node.wrapper, COMMAND, f"--config.file={node.config_file}"]
    full = f"gpunode_gpus_usable {len(node.addresses)}".encode()
    return Server(
        stack,
        lambda port: [*command, f"--web.listen-address=127.0.0.1:{port}"],
        node.environment,
        lambda page: full in page,
    )


def reading_p50(node, scrapes=40, **config):
    """Every scrape reads the GPUs. They are spaced out so that each has GPM's figures too."""
    with ExitStack() as stack:
        server = ours(stack, node, sampling={"share_window": 0}, **config)
        time.sleep(1)
        return server.p50(scrapes, lambda: (work(node), time.sleep(0.12))), server.series()


def nvitop(stack, node):
    path = ":".join(str(pypi_package(f"{name}==1.7.2")) for name in ("nvitop", "nvitop-exporter"))
    return Server(
        stack,
        lambda port: [PYTHON, "-c", PEER, "-B", "127.0.0.1", "-H", "bench", "-p", port],
        node.environment | {"PYTHONPATH": path},
        lambda page: page.count(b"\ngpu_power_usage") >= 8,
    )


def start_p50(start, node):
    seconds = []
    for _ in range(STARTS):
        with ExitStack() as stack:
            seconds.append(start(stack, node).start_seconds)
    return statistics.median(seconds)


def side_by_side(folder, minutes):
    node = NvidiaNode(folder)
    with ExitStack() as stack:
        for address in node.addresses:
            job = stack.enter_context(subprocess.Popen(["sleep", "86400"]))
            stack.callback(job.kill)
            node.set(address, {"ComputeRunningProcesses": (job.pid, 1 << 30)})
        yield "Start to a page with every GPU, p50 s", start_p50(ours, node), start_p50(nvitop, node)
        both = exporter, peer = ours(stack, node), nvitop(stack, node)
        time.sleep(2)
        before, scrapes = [server.cpu_seconds() for server in both], []
        for _ in range(max(round(minutes * 4), 1)):
            work(node)
            # In turns, so that neither finds the machine warmed up by the other.
            scrapes.append([(time.sleep(7.5), server.scrape_ms())[1] for server in both])
        yield (
            "CPU seconds a minute",
            *((server.cpu_seconds() - then) * 4 / len(scrapes) for server, then in zip(both, before, strict=True)),
        )
        yield "PSS, MiB", *(server.pss_mib() for server in both)
        yield "Series", *(server.series() for server in both)
        yield "Scrape that reads the GPUs, every 15 s, p50 ms", *map(statistics.median, zip(*scrapes, strict=True))
        yield "Repeat scrape, p50 ms", exporter.p50(), peer.p50()
        (folder / "page").write_bytes(exporter.fetch())
        floor = Server(stack, lambda port: [PYTHON, "-c", FLOOR, folder / "page", port], {}, bool)
        yield "A fixed page of our size, p50 ms", floor.p50()


def scaling(folder):
    for count in (1, 8):
        node = NvidiaNode(folder / f"slow{count}", count=count)
        node.fault("delay 2", *node.addresses)
        yield f"{count} GPUs with 2 ms on every call, p50 ms", reading_p50(node, 15)[0]
    for count in (8, 80):
        yield f"{count} GPUs, p50 ms", reading_p50(NvidiaNode(folder / str(count), count=count))[0]
    for partitions in (1, 8):
        node = AmdNode(folder / f"amd{partitions}", library=True, partitions=partitions)
        for backend in ("amdsmi", "sysfs"):
            milliseconds, series = reading_p50(node, 20, amd={"backend": backend})
            yield f"8 x MI300X in {8 * partitions} partitions, {backend}, {series} series, p50 ms", milliseconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="benchmarks/run speed", description=__doc__)
    parser.add_argument("--minutes", type=float, default=6, help="of scraping side by side (default %(default)s)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{'':62}{'ours':>9}{'nvitop':>9}{'ratio':>9}")
        for name, *figures in chain(side_by_side(Path(scratch, "both"), options.minutes), scaling(Path(scratch))):
            ratio = [figures[0] / figures[1]] if len(figures) == 2 else []
            print(f"{name:62}" + "".join(f"{figure:9.2f}" for figure in figures + ratio), flush=True)
