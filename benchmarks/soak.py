"""Causes faults at random on a rig, and checks every page against the rig's truth."""

import argparse
import http.client
import random
import re
import socket
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.soak_rigs import RIGS

DEADLINE = 1.0
SERIES = re.compile(r'(?m)^gpunode_(gpu_up|gpu_power_watts|gpu_energy_joules_total)\{gpu="([^"]+)"\} (\S+)')
FINDING = re.compile(
    r'(?m)^gpunode_finding_start_timestamp_seconds\{action="(?!watch)\w+",finding="(\w+)",gpu="([^"]*)"'
)
USAGE = re.compile(r"(?m)^gpunode_(process_open_fds|process_threads|processes|process_resident_memory_bytes) (\S+)")
FAULTS = ("hang", "crash", "lost")
JUNK = (b"", b"GET /metrics HTTP/1.1\r\nHo", b"\x16\x03\xff junk", b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")


class Soak:
    def __init__(self, rig, seed):
        self.chance, self.readings, self.happened = random.Random(seed), 0, Counter()
        self.rig, self.node = rig, rig.node
        self.settings = {"deadline": DEADLINE, "terminate_after": 1, "kill_after": 1, "startup_deadline": 10}
        self.daemon = self.node.serve(sampling=self.settings)
        self.address = ("127.0.0.1", int(self.daemon.url.rpartition(":")[2]))
        self.client = http.client.HTTPConnection(*self.address, timeout=DEADLINE + 4)
        self.disturbed_at = time.time()

    def scrape(self, bad=()):
        """Checks one page. Only the GPUs in `bad` may be down, or be drained."""
        self.rig.advance()
        asked_at = time.time()
        self.client.request("GET", "/metrics")
        response = self.client.getresponse()
        text, answered_at = response.read().decode(), time.time()
        assert response.status == 200
        self.readings += 1
        values = {(name, gpu): float(value) for name, gpu, value in SERIES.findall(text)}
        joules = {gpu: values["gpu_energy_joules_total", gpu] for gpu in self.rig.watts if values.get(("gpu_up", gpu))}
        # Just after a disturbance, a scrape may join a reading that a bad client or the daemon itself has begun.
        oldest = asked_at - DEADLINE * (asked_at < self.disturbed_at + DEADLINE)
        for gpu, watts in self.rig.watts.items():
            if gpu not in joules:
                assert gpu in bad, f"{gpu} is healthy, and was down in reading {self.readings}"
                assert ("gpu_power_watts", gpu) not in values
                continue
            assert values["gpu_power_watts", gpu] == watts
            since, until = self.rig.when_true(joules[gpu])
            assert max(since, oldest) <= min(until, answered_at), f"stale in reading {self.readings}"
        self.rig.check_more(text, joules)
        assert {gpu for _, gpu in FINDING.findall(text)} <= set(bad), f"a false drain in reading {self.readings}"
        return text

    def settle(self, bad):
        """Until every GPU is back, on the usual workers, with no finding."""
        deadline = time.monotonic() + 30
        while FINDING.search(text := self.scrape(bad)) or not self.rig.is_at_rest(text):
            assert time.monotonic() < deadline, "it did not recover"

    def disturb(self):
        what, gpu = self.chance.choice([*FAULTS, "reload", "pause", "clients"]), self.chance.choice(self.node.addresses)
        self.happened[what] += 1
        if what in FAULTS:
            with self.rig.fault(what, gpu) as (down, bad):
                for _ in range(self.chance.randint(2, 40)):
                    text = self.scrape(bad)
                    assert all(f'gpunode_gpu_up{{gpu="{it}"}} 0' in text for it in down)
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
            self.disturbed_at = time.time()
            self.scrape()
            for client in clients:
                client.close()
        self.disturbed_at = time.time()

    def usage(self):
        time.sleep(0.3)
        return {name: float(value) for name, value in USAGE.findall(self.scrape())}

    def run(self, readings, between):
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


def soak(vendor, folder, readings, seed, between):
    trial = Soak(RIGS[vendor](folder), seed)
    try:
        return trial.run(readings, between), trial.readings, dict(trial.happened)
    finally:
        trial.node.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="benchmarks/run soak", description=__doc__)
    parser.add_argument("vendor", choices=RIGS)
    parser.add_argument("--readings", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (early, late), readings, happened = soak(options.vendor, Path(scratch), options.readings, options.seed, 1200)
    print(f"{readings} readings were right, through {happened}")
    for name in early:
        print(f"{name}: {early[name]:.0f} after the first tenth, and {late[name]:.0f} at the end")
