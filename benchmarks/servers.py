"""The exporter and nvitop-exporter, as servers to be measured."""

import gzip
import http.client
import os
import re
import subprocess
import time
from contextlib import suppress

import psutil
import yaml

from benchmarks.cpu import process_tree, tree_cpu_ms
from benchmarks.versions import PYTHON, WORKING_TREE
from tests.rigs.prometheus import free_address
from tests.rigs.tools import pypi_package

# Its own entry point first connects a UDP socket to a private address, to guess the host's.
PEER = "import sys; from nvitop_exporter import cli; cli.get_ip_address = lambda: '127.0.0.1'; sys.exit(cli.main())"
GPU_IS_UP = re.compile(rb"\ngpunode_gpu_up{[^}]*} 1")
# Longer than `sampling.share_window`, so that each request has a reading of its own.
SECONDS_BETWEEN_READINGS = 1.1
# For what a daemon does after it has answered.
SETTLE_SECONDS = 0.05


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

    def fetch(self, path="/metrics"):
        self.client.request("GET", path)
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

    def cpu_ms(self):
        return tree_cpu_ms(self.process.pid)

    def cpu_ms_for(self, action):
        """Returns the CPU time that the server and its workers spend while the action runs, and just after."""
        before = self.cpu_ms()
        action()
        time.sleep(SETTLE_SECONDS)
        return self.cpu_ms() - before

    def scrape_cpu_ms(self):
        return self.cpu_ms_for(self.scrape_ms)

    def pids(self):
        return process_tree(self.process.pid)

    def memory_mib(self, kind):
        """Returns the `uss` or the `pss` of the server and its workers."""
        return sum(getattr(psutil.Process(pid).memory_full_info(), kind) for pid in self.pids()) / 2**20


def write_config(node, **config):
    """Writes default settings, apart from where the rig is, and returns the flag that names the file."""
    base = node.base_config()
    config = {
        "health": base["health"] | config.pop("health", {}),
        "amd": base.get("amd", {}) | config.pop("amd", {}),
        **config,
    }
    config["sampling"] = {"sysfs": base["sampling"]["sysfs"]} | config.get("sampling", {})
    node.config_file.write_text(yaml.safe_dump(config))
    return f"--config.file={node.config_file}"


def ours(stack, node, version=WORKING_TREE, **config):
    command = [*node.wrapper, version.command, write_config(node, **config)]
    return Server(
        stack,
        lambda port: [*command, f"--web.listen-address=127.0.0.1:{port}"],
        node.environment,
        lambda page: len(GPU_IS_UP.findall(page)) == len(node.addresses),
    )


def nvitop(stack, node):
    path = ":".join(str(pypi_package(f"{name}==1.7.2")) for name in ("nvitop", "nvitop-exporter"))
    return Server(
        stack,
        lambda port: [PYTHON, "-c", PEER, "-B", "127.0.0.1", "-H", "bench", "-p", port],
        node.environment | {"PYTHONPATH": path},
        lambda page: page.count(b"\ngpu_power_usage") >= 8,
    )


def give_each_gpu_a_job(stack, node):
    for address in node.addresses:
        job = stack.enter_context(subprocess.Popen(["sleep", "86400"]))
        stack.callback(job.kill)
        node.set(address, {"ComputeRunningProcesses": (job.pid, 1 << 30)})


def make_kernel_log_a_pipe(stack, node):
    """Replaces the rig's file with a named pipe, on which a reader can wait as it can on /dev/kmsg."""
    node.kernel_log.unlink()
    os.mkfifo(node.kernel_log)
    stack.callback(os.close, os.open(node.kernel_log, os.O_RDWR))
