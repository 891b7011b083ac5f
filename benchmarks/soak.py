"""soak.py [READINGS] [SEED]: random faults on the NVIDIA rig, with every page checked against the rig's truth."""

import http.client
import random
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.rigs.nvidia.node import NvidiaNode

DEADLINE = 1.0
# Energy grows by a joule each millisecond, so its value says when it was read.
ENERGY = "1000+1000000"
SERIES = re.compile(r'(?m)^gpunode_(gpu_up|gpu_power_watts|gpu_energy_joules_total)\{gpu="([^"]+)"\} (\S+)')
FINDING = re.compile(
    r'(?m)^gpunode_finding_start_timestamp_seconds\{action="(?!watch)\w+",finding="(\w+)",gpu="([^"]*)"'
)
USAGE = re.compile(r"(?m)^gpunode_(process_open_fds|process_threads|processes|process_resident_memory_bytes) (\S+)")
FAULTS = {"hang": "hang", "crash": "crash", "lost": "error 15"}
JUNK = (b"", b"GET /metrics HTTP/1.1\r\nHo", b"\x16\x03\xff junk", b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")


class Soak:
    def __init__(self, folder, seed):
        self.chance, self.readings, self.happened = random.Random(seed), 0, Counter()
        self.node = NvidiaNode(folder, count=3)
        for number, gpu in enumerate(self.node.gpus.values(), 1):
            gpu |= {"TotalEnergyConsumption": ENERGY, "PowerUsage": number * 100_000}
        self.node.write()
        self.settings = {"deadline": DEADLINE, "terminate_after": 1, "kill_after": 1, "startup_deadline": 10}
        self.daemon = self.node.serve(sampling=self.settings)
        self.address = ("127.0.0.1", int(self.daemon.url.rpartition(":")[2]))
        self.client = http.client.HTTPConnection(*self.address, timeout=DEADLINE + 4)

    def scrape(self, bad=()):
        """Checks one page. Only the GPUs in `bad` may be down, or be drained."""
        asked_at = time.time()
        self.client.request("GET", "/metrics")
        response = self.client.getresponse()
        text, answered_at = response.read().decode(), time.time()
        assert response.status == 200
        self.readings += 1
        values = {(name, gpu): float(value) for name, gpu, value in SERIES.findall(text)}
        for number, gpu in enumerate(self.node.addresses, 1):
            if not values.get(("gpu_up", gpu)):
                assert gpu in bad, f"{gpu} is healthy, and was down in reading {self.readings}"
                assert ("gpu_power_watts", gpu) not in values
                continue
            assert values["gpu_power_watts", gpu] == number * 100
            read_at = self.node.system["epoch"] + (values["gpu_energy_joules_total", gpu] - 1) / 1000
            # A scrape may join a reading that a bad client has just begun.
            assert asked_at - DEADLINE <= read_at <= answered_at + 0.001, f"stale in reading {self.readings}"
        assert {gpu for _, gpu in FINDING.findall(text)} <= set(bad), f"a false drain in reading {self.readings}"
        return text

    def settle(self, bad):
        """Until every GPU is back, on one worker, with no finding."""
        deadline = time.monotonic() + 30
        while (
            "gpunode_gpus_usable 3" not in (text := self.scrape(bad))
            or "gpunode_processes 2" not in text
            or FINDING.search(text)
        ):
            assert time.monotonic() < deadline, "it did not recover"

    def disturb(self):
        what, gpu = self.chance.choice([*FAULTS, "reload", "pause", "clients"]), self.chance.choice(self.node.addresses)
        self.happened[what] += 1
        if what in FAULTS:
            self.node.fault(FAULTS[what], gpu)
            # A crash takes the others' worker with it, and their new ones may not start within this short deadline.
            bad = self.node.addresses if what == "crash" else [gpu]
            for _ in range(self.chance.randint(2, 40)):
                assert f'gpunode_gpu_up{{gpu="{gpu}"}} 0' in self.scrape(bad)
            self.node.heal()
            self.settle(bad)
        elif what == "reload":
            self.node.configure(
                sampling=self.settings, web={"disabled_families": ["gpunode_gpu_clock*"][: self.chance.randint(0, 1)]}
            )
            self.daemon.reload()
        elif what == "pause":
            assert self.node.run("pause", "--socket", self.node.control_socket).returncode == 0
            assert "gpunode_gpu_up" not in self.scrape(self.node.addresses)
            assert self.node.run("resume", "--socket", self.node.control_socket).returncode == 0
        else:
            clients = [socket.create_connection(self.address) for _ in range(15)]
            for client in clients:
                client.sendall(self.chance.choice(JUNK))
            self.scrape()
            for client in clients:
                client.close()

    def usage(self):
        time.sleep(0.3)
        return {name: float(value) for name, value in USAGE.findall(self.scrape())}

    def run(self, readings, between=400):
        """The usage after the first tenth, and at the end."""
        early = None
        while self.readings < readings:
            for _ in range(self.chance.randint(1, between)):
                self.scrape()
            early = early or (self.usage() if self.readings >= readings // 10 else None)
            self.disturb()
        late = self.usage()
        for name in early:
            assert late[name] <= early[name] + ((6 << 20) if "memory" in name else 0), (name, early, late)
        return early, late


def soak(folder, readings, seed, between=400):
    trial = Soak(folder, seed)
    try:
        return trial.run(readings, between), trial.readings, dict(trial.happened)
    finally:
        trial.node.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(
            *soak(Path(scratch), *map(int, [*sys.argv[1:], *["100000", "1"][len(sys.argv) - 1 :]]), between=1200),
            sep="\n",
        )
