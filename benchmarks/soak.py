"""Causes faults at random on a rig, checks every page against the rig's truth, and looks for leaks."""

import argparse
import http.client
import random
import re
import socket
import tempfile
import time
from collections import Counter, deque
from contextlib import closing
from itertools import count
from pathlib import Path

import psutil

from benchmarks.soak_rigs import RIGS, series
from exporter.app.control_messages import JobEnded, JobStarted
from exporter.cli.client import ControlConnection
from tests.rigs.exporter import PATIENCE_SECONDS, merged

DEADLINE = 1.0
RECOVERY_DEADLINES = 30
MOST_GROWTH = {"descriptors": 0, "threads": 0, "children": 0, "MiB": 4}
DISTURBANCES = ("hang", "crash", "lost", "reload", "pause", "clients", "job")
SETTINGS = {
    "sampling": {"terminate_after": 1, "kill_after": 1, "idle_interval": 15},
    "jit_cache": {"enabled": True, "interval": 5},
    "doctor": {"cuda_init": True, "cuda_init_interval": 20},
    # One GPU fails many times a minute here. A fault that returns is held for a window, a repeat offender for good.
    "health": {"window": 3, "actions": {"repeat_offender": "none"}},
}
# The rigs hold these still, and other tests check their values.
STEADY = re.compile(r'gpunode_(?:gpu_info|gpu_memory_total|gpu_power_limit|ecc|link_(?:info|up|cap|err)).*gpu="(.+?)"')
DRAIN = re.compile(r'(?m)^gpunode_(?:gpu|node)_action\{action="(?!none|watch)\w+"(?:,gpu="(.+?)")?\} 1')
JOB_TOTAL = re.compile(r'(?m)^gpunode_job_(\w+)_total\{.*slurm_job="(\d+)".*\} (\S+)')
JUNK = (b"", b"GET /metrics HTTP/1.1\r\nHo", b"\x16\x03\xff junk", b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n")


class Soak:
    def __init__(self, rig, seed, deadline):
        self.deadline, self.settings = deadline, merged(SETTINGS, {"sampling": {"deadline": deadline}})
        self.chance, self.readings, self.happened = random.Random(seed), 0, Counter()
        self.rig, self.node, self.gpus = rig, rig.node, set(rig.node.addresses)
        self.ticks = deque([(1, 0)], maxlen=1000)  # each with the time when it began, the latest first
        rig.move_to(1)
        self.daemon = self.node.serve(**self.settings)
        self.address = ("127.0.0.1", int(self.daemon.url.rpartition(":")[2]))
        self.client = http.client.HTTPConnection(*self.address, timeout=deadline * 5)
        self.steady = {gpu: {} for gpu in self.gpus}
        for name, value in self.fetch()[1].items():
            if found := STEADY.match(name):
                self.steady[found[1]][name] = value
        self.job_ids, self.jobs, self.job_totals = count(1), {}, {}
        for gpu in self.node.addresses:
            self.start_job(gpu)
        self.disturbed_at = time.monotonic()

    def ask(self, request):
        with closing(ControlConnection(str(self.node.control_socket), PATIENCE_SECONDS)) as daemon:
            reply = daemon.ask(request)
        assert reply.done, reply

    def start_job(self, gpu):
        """Reports a job on the GPU, as a Prolog does."""
        self.jobs[gpu] = str(next(self.job_ids))
        self.ask(JobStarted(self.jobs[gpu], (gpu,), may_have_no_cgroup=True))

    def replace_a_job(self):
        gpu = self.chance.choice(self.node.addresses)
        self.ask(JobEnded(self.jobs[gpu]))
        self.start_job(gpu)

    def check_jobs(self, text):
        totals = {(family, job): float(value) for family, job, value in JOB_TOTAL.findall(text)}
        for job in self.jobs.values():
            assert ("gpu_seconds", job) in totals, f"job {job} has no series in reading {self.readings}"
        for key, total in totals.items():
            assert total >= self.job_totals.get(key, 0), f"{key} fell in reading {self.readings}"
        self.job_totals = totals

    def fetch(self):
        self.client.request("GET", "/metrics")
        response = self.client.getresponse()
        text = response.read().decode()
        assert response.status == 200
        return text, dict(line.rsplit(" ", 1) for line in text.splitlines() if line[0] != "#")

    def advance(self):
        """Moves the rig on, and gives the ticks that the next page may show."""
        now, tick = time.monotonic(), self.ticks[0][0] + 1
        self.ticks.appendleft((tick, now))
        self.rig.move_to(tick)
        if now > self.disturbed_at + self.deadline:
            return [tick]
        # Just after a disturbance, a scrape may join a reading that a bad client or the daemon itself has begun.
        return [tick, *(later - 1 for later, began in self.ticks if began > now - self.deadline)]

    def scrape(self, broken=frozenset(), may_be_down=frozenset()):
        """Checks one page, and gives its values, the GPUs that are down, and whether anything is drained."""
        ticks = self.advance()
        text, values = self.fetch()
        self.readings += 1
        down = {gpu for gpu in self.gpus if values.get(series("gpu_up", gpu=gpu)) != "1.0"}
        assert down <= broken | may_be_down, f"a healthy GPU is down in reading {self.readings}"
        for gpu in self.gpus:
            truths = [self.rig.truth(gpu, tick) for tick in ticks]
            if gpu in down:
                assert values.keys().isdisjoint(truths[0]), f"{gpu} is down and has values in reading {self.readings}"
                continue
            for name in truths[0]:
                assert float(values[name]) in (it[name] for it in truths), f"{name} is wrong in reading {self.readings}"
            assert self.steady[gpu].items() <= values.items(), f"{gpu} changed a series in reading {self.readings}"
        self.check_jobs(text)
        drained = set(DRAIN.findall(text))
        assert drained <= (broken and broken | {""}), f"a false drain in reading {self.readings}"
        return values, down, bool(drained)

    def scrape_until(self, condition, *allowed):
        give_up_at = time.monotonic() + RECOVERY_DEADLINES * self.deadline
        while not condition(*self.scrape(*allowed)):
            assert time.monotonic() < give_up_at, f"it had not recovered by reading {self.readings}"

    def is_at_rest(self, values, down, is_drained):
        served = all(series("gpu_source_info", gpu=gpu, source=self.rig.source) in values for gpu in self.gpus)
        return served and not down and not is_drained and len(self.daemon.workers_of(self.rig.source)) == 1

    def break_gpu(self, what):
        with self.rig.fault(what, self.chance.choice(self.node.addresses)) as (broken, bystanders):
            self.scrape(broken, bystanders)
            self.scrape_until(lambda _, down, __: down == broken, broken, bystanders)
            for _ in range(self.chance.randint(2, 40)):
                assert self.scrape(broken)[1] == broken
        self.scrape_until(self.is_at_rest, broken)

    def reload(self):
        self.node.configure(
            **self.settings, web={"disabled_families": ["gpunode_gpu_clock*"][: self.chance.randint(0, 1)]}
        )
        self.daemon.reload()

    def pause(self):
        assert self.node.run("pause", "--socket", self.node.control_socket).returncode == 0
        assert self.scrape(may_be_down=self.gpus)[1] == self.gpus
        assert self.node.run("resume", "--socket", self.node.control_socket).returncode == 0

    def clients(self):
        clients = [socket.create_connection(self.address) for _ in range(15)]
        for client in clients:
            client.sendall(self.chance.choice(JUNK))
        self.disturbed_at = time.monotonic()
        self.scrape()
        for client in clients:
            client.close()

    def disturb(self, what):
        self.happened[what] += 1
        others = {"reload": self.reload, "pause": self.pause, "clients": self.clients, "job": self.replace_a_job}
        others.get(what, lambda: self.break_gpu(what))()
        self.disturbed_at = time.monotonic()

    def usage(self, process):
        """The least of many looks, as surveys come and go."""
        looks = []
        for _ in range(30):
            self.scrape()
            time.sleep(0.1)
            rss = process.memory_info().rss / 2**20
            looks.append((process.num_fds(), process.num_threads(), len(process.children()), round(rss, 1)))
        return dict(zip(MOST_GROWTH, map(min, zip(*looks, strict=True)), strict=True))

    def rounds_until(self, readings, longest_calm):
        """Each round has every disturbance once, in any order."""
        while True:
            for what in self.chance.sample(DISTURBANCES, len(DISTURBANCES)):
                for _ in range(self.chance.randint(1, longest_calm)):
                    self.scrape()
                self.disturb(what)
            if self.readings >= readings:
                return

    def run(self, readings):
        """The server's usage early and late. Faults replace the worker, so its usage is taken around a long calm."""
        server, longest_calm = psutil.Process(self.daemon.process.pid), readings // 100 + 1
        self.rounds_until(readings // 10, longest_calm)
        self.disturb("crash")  # AMD's sysfs worker starts when first needed, and then stays
        early = self.usage(server)
        self.rounds_until(readings * 8 // 10, longest_calm)
        (worker,) = self.daemon.workers_of(self.rig.source)
        before_calm = self.usage(worker)
        for _ in range(max(readings - self.readings, readings // 5)):
            self.scrape()
        usage = {"server": (early, self.usage(server)), "worker": (before_calm, self.usage(worker))}
        for before, after in usage.values():
            assert all(after[name] - before[name] <= most for name, most in MOST_GROWTH.items()), f"a leak: {usage}"
        return usage


def soak(vendor, folder, readings, seed, deadline=DEADLINE):
    rig = RIGS[vendor](folder)
    try:
        trial = Soak(rig, seed, deadline)
        return trial.run(readings), trial.readings, dict(trial.happened)
    finally:
        rig.node.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="benchmarks/run soak", description=__doc__)
    parser.add_argument("vendor", choices=RIGS)
    parser.add_argument("--readings", type=int, default=100_000, help="the least to take (default %(default)s)")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        usage, readings, happened = soak(options.vendor, Path(scratch), options.readings, options.seed)
    print(f"{readings} readings were right, through {happened}")
    for process, (before, after) in usage.items():
        print(f"The {process}:", ", ".join(f"{before[name]} to {after[name]} {name}" for name in before))
