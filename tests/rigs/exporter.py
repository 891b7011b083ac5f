"""Runs the real command, and reads its pages."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
import uuid
from contextlib import suppress
from functools import cache, cached_property
from itertools import count
from pathlib import Path

import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.rigs.files import put
from tests.rigs.in_process import call_main

COMMAND = str(Path(sys.executable).with_name("gpunode-exporter"))
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# How long anything that should succeed may take. Only a test that is about to fail waits this long.
PATIENCE_SECONDS = 120
# For a deadline that something hung must miss while its healthy neighbours, which need milliseconds, meet it.
HANG_SECONDS = 4
# All that is served of a GPU that cannot be read.
DOWN_GPU_FAMILIES = {"gpu_info", "gpu_up", "gpu_failure_info"}
DEFAULT_SETTINGS = {
    "sampling": {
        "deadline": PATIENCE_SECONDS / 2,
        "startup_deadline": PATIENCE_SECONDS / 2,
        "max_backoff": 0.3,
        # There is one reading for each request and no other, so a test can count them.
        "share_window": 0,
        "idle_interval": "10m",
    },
    # Tests of the GPUs count processes, so the slow sources are off unless a test turns them on.
    "jit_cache": {"enabled": False, "timeout": PATIENCE_SECONDS, "max_walk_time": PATIENCE_SECONDS},
    "doctor": {"cuda_init": False, "timeout": PATIENCE_SECONDS, "deadline": PATIENCE_SECONDS},
    "cufft": {"timeout": PATIENCE_SECONDS},
    "owners": {"timeout": PATIENCE_SECONDS},
}


def eventually(probe, seconds=PATIENCE_SECONDS):
    """What the probe returns once that is true. It is asked less and less often, to keep a long wait cheap."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (result := probe()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(pause)
        pause = min(pause * 1.3, 0.3)
    return result


def merged(*configs):
    result = {}
    for config in configs:
        for key, value in config.items():
            result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


@cache
def _parsed_series(series):
    """prometheus_client's parser is slow, and one page after another has the same series."""
    ((sample,),) = (family.samples for family in text_string_to_metric_families(f"{series} 0\n"))
    return sample


class Page:
    """A parsed /metrics page. Names are given without their prefix."""

    def __init__(self, text):
        self.text = text
        lines = (line.rpartition(" ") for line in text.split("\n") if line and not line.startswith("#"))
        self.samples = [_parsed_series(series)._replace(value=float(value)) for series, _, value in lines]
        keys = [(sample.name, tuple(sorted(sample.labels.items()))) for sample in self.samples]
        assert len(keys) == len(set(keys)), "a series is repeated"
        assert all(abs(sample.value) < 1e19 for sample in self.samples), "a value is NaN, infinite or a placeholder"

    def find(self, name=None, /, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return [
            sample
            for sample in self.samples
            if (name is None or sample.name == f"gpunode_{name}") and wanted <= sample.labels.items()
        ]

    def value(self, name, /, **labels):
        """The value of the one series that matches, or None."""
        found = self.find(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def by(self, label, name, /, **labels):
        def key(sample):
            return sample.labels[label] if isinstance(label, str) else tuple(sample.labels[one] for one in label)

        found = self.find(name, **labels)
        values = {key(sample): sample.value for sample in found}
        assert len(values) == len(found), f"{label} does not tell the series of {name} apart"
        return values

    def labels(self, name, /, **labels):
        (sample,) = self.find(name, **labels)
        return sample.labels

    def families_of(self, gpu):
        """Those that come from a reading of it, and not from its events or findings."""
        names = {sample.name.removeprefix("gpunode_") for sample in self.find(gpu=gpu)}
        others = "xid_", "gpu_event", "gpu_action", "finding_", "gpu_owner", "gpu_incidents", "gpu_last_incident"
        return {name for name in names if not name.startswith((*others, "first_fault_"))}

    def findings(self):
        found = self.by(("finding", "gpu", "action"), "finding_start_timestamp_seconds")
        return {(name, gpu): action for name, gpu, action in found}

    def down(self):
        return {gpu for gpu, up in self.by("gpu", "gpu_up").items() if not up}


class Node:
    """A machine to run the exporter on. This one has no GPU."""

    def __init__(self, folder):
        self.folder = folder
        self.sysfs = folder / "sys"
        (self.sysfs / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
        (folder / "home").mkdir(exist_ok=True)
        self.config_file = folder / "config.yaml"
        self.environment = {"PATH": os.environ["PATH"], "HOME": str(folder / "home")}
        self.environment |= {"TMPDIR": str(folder), "CUDA_MPS_PIPE_DIRECTORY": str(folder / "mps")}
        self.environment["HF_ENDPOINT"] = "http://127.0.0.1:9"
        self.kernel_log, self.control_socket, self.procfs = folder / "kmsg", folder / "c.sock", folder / "proc"
        put(self.procfs / "cpuinfo", "model name : Test CPU\nflags : avx avx2 fma")
        (self.procfs / "locks").symlink_to("/proc/locks")
        self.set_memory(total=2 << 40, available=1900 << 30)
        self.reboot()
        self.wrapper = []
        self.settings = {}
        self.daemons = []

    def base_config(self):
        health = {"kernel_log": str(self.kernel_log), "control_socket": str(self.control_socket)}
        sampling = {"sysfs": str(self.sysfs), "procfs": str(self.procfs)}
        return merged(DEFAULT_SETTINGS, {"sampling": sampling, "health": health})

    def set_memory(self, total, available):
        """Writes the first lines of meminfo, from sizes in bytes."""
        sizes = {"MemTotal:": total, "MemFree:": available // 3, "MemAvailable:": available, "Buffers:": 1 << 20}
        put(self.procfs / "meminfo", "\n".join(f"{name:16}{size // 1024:8} kB" for name, size in sizes.items()))

    def reboot(self):
        put(self.procfs / "sys/kernel/random/boot_id", uuid.uuid4())
        put(self.kernel_log, b"")
        self._sequence = count()

    def log(self, *messages, priority=3, seconds_ago=0):
        """Adds records as /dev/kmsg gives them."""
        microseconds = int((time.monotonic() - seconds_ago) * 1e6)
        with self.kernel_log.open("a") as log:
            log.writelines(f"{priority},{next(self._sequence)},{microseconds},-;{text}\n" for text in messages)

    def configure(self, **config):
        self.config_file.write_text(yaml.safe_dump(merged(self.base_config(), self.settings, config)))
        return f"--config.file={self.config_file}"

    def run(self, *arguments, **options):
        """Runs the installed command in a process of its own."""
        command = [*self.wrapper, COMMAND, *map(str, arguments)]
        return subprocess.run(
            command,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
            check=False,
            **options,
        )

    def call(self, *arguments):
        """Runs a one-off command in this process, and only its workers inside the wrapper."""
        return call_main(list(map(str, arguments)), self.environment, self.wrapper, self.folder)

    def read(self, **config):
        done = self.call("metrics", self.configure(**config))
        assert done.returncode == 0, done.stderr
        return Page(done.stdout)

    def serve(self, *flags, ready=True, **config):
        daemon = Daemon(self, [self.configure(**config), *flags])
        self.daemons.append(daemon)
        daemon.wait_until("ready" if ready else "listening")
        return daemon

    def close(self):
        for daemon in self.daemons:
            daemon.kill()


class Daemon:
    def __init__(self, node, flags):
        self.log_file = node.folder / f"daemon{len(node.daemons)}.log"
        command = [*node.wrapper, COMMAND, "--web.listen-address=127.0.0.1:0", "--log.format=json", *flags]
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(command, env=node.environment, stdout=log, stderr=log)

    def wait_until(self, event):
        def logged():
            assert self.process.poll() is None, self.log_file.read_text()
            return self.logs(event)

        return eventually(logged)

    @cached_property
    def url(self):
        return self.logs("listening")[0]["url"]

    def logs(self, event=None, **fields):
        entries = map(json.loads, self.log_file.read_text().split("\n")[:-1])
        return [entry for entry in entries if event in (None, entry["event"]) and fields.items() <= entry.items()]

    def get(self, path, **headers):
        return DIRECT.open(urllib.request.Request(self.url + path, headers=headers), timeout=PATIENCE_SECONDS)

    def scrape(self, **headers):
        with self.get("/metrics", **headers) as response:
            return Page(response.read().decode())

    def scrape_within(self, seconds):
        """As a scraper with that timeout, which gets the part of a reading that is in by then."""
        return self.scrape(**{"X-Prometheus-Scrape-Timeout-Seconds": str(seconds)})

    def scrape_until(self, condition, seconds=PATIENCE_SECONDS):
        return eventually(lambda: condition(page := self.scrape()) and page, seconds)

    def health(self):
        with self.get("/health") as response:
            return json.load(response)

    def checks(self, name):
        return {check["target"]: check for check in self.health()["checks"] if check["name"] == name}

    def workers(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers_of(self, source):
        found = []
        for worker in self.workers():
            with suppress(psutil.NoSuchProcess):
                if worker.cmdline()[-1:] == [source]:
                    found.append(worker)
        return found

    def reload(self):
        def outcomes():
            return sum(entry["event"].startswith("config ") for entry in self.logs())

        before = outcomes()
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: outcomes() > before)

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE_SECONDS)

    def kill(self):
        if self.process.poll() is None:
            workers = self.workers()
            self.process.kill()
            self.process.wait()
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()


class Verdict:
    """The JSON of `doctor`."""

    def __init__(self, text):
        self.text = text
        self.status, self.checks, self.node = map(json.loads(text).get, ("status", "checks", "node"))
        assert all(check["suggestion"] for check in self.checks if check["status"] != "ok"), "a problem has no fix"

    def names(self):
        return {check["name"] for check in self.checks}

    def check(self, name, target=None):
        (found,) = (check for check in self.checks if check["name"] == name and target in (None, check["target"]))
        return found

    def problems(self):
        bad = (check for check in self.checks if check["status"] != "ok" and not check["advisory"])
        return {(check["name"], check["target"]): check["status"] for check in bad}


def doctor(node, /, *arguments, **config):
    done = node.call("doctor", "--json", node.configure(**config), *arguments)
    assert done.stderr == ""
    verdict = Verdict(done.stdout)
    assert done.returncode == ["ok", "warn", "error", "unknown"].index(verdict.status)
    return verdict
