"""Which backend and which worker reads each GPU as things fail, on simulated processes and a simulated clock."""

import asyncio
import math
import shutil
import time
from signal import SIGKILL, SIGTERM

import pytest

from exporter.base.records import Failure
from exporter.config import Config
from exporter.config.schema import Amd, Nvidia, Sampling
from exporter.core.gpu import Driver, Gpu, Identity
from exporter.gpus.inventory import Inventory
from exporter.gpus.poll import ErrorCounts, GpuReader, Poll
from exporter.workers.pool import WorkerPool
from tests.rigs.files import pci_device
from tests.rigs.simulated_workers import Exit, Hang, Machine, simulated

GPUS = FIRST, BAD, LAST = [f"0000:{bus}:00.0" for bus in ("05", "26", "46")]
COMPLETE = Gpu(Identity(), power_watts=500)
INCOMPLETE = Gpu(Identity(), power_watts=400, gaps={"bad_pages": Failure("error")})
DEADLINE = 2


class AmdMachine(Machine):
    """Three AMD GPUs. `faults` holds, by backend and GPU, what replaces a reading. The GPU None stands for `open`."""

    def __init__(self, sysfs):
        super().__init__()
        self.faults = {}
        self._sysfs = sysfs
        for address in GPUS:
            pci_device(sysfs, address, "0x1002", "0x120000", "amdgpu", "0x74a1")

    def answer(self, name, call):
        if call.method == "open":
            return self.faults.get((name, None), Driver())
        return self.faults.get((name, *call.arguments), COMPLETE)

    def fail_everywhere(self, address, fault):
        self.faults |= {("amdsmi", address): fault, ("sysfs", address): fault}

    def start(self, backend="auto", nvidia=False):
        sampling = Sampling(deadline=DEADLINE, terminate_after=60, max_backoff=60, sysfs=str(self._sysfs))
        config = Config(sampling=sampling, amd=Amd(backend=backend), nvidia=Nvidia(enabled=nvidia))
        self._inventory = Inventory(config)
        self._reader = GpuReader(config, self._inventory, WorkerPool(), lambda *_: None, simulated=False)
        self._reader.scan_bus()

    def scan_bus(self):
        self._reader.scan_bus()

    async def read(self, patience=math.inf):
        """Returns what a scraper gets that waits this long."""
        poll = Poll(self._inventory, ErrorCounts(), DEADLINE, patience, paused_until=0)
        reading = asyncio.create_task(self._reader.read(poll, paused=False))
        await asyncio.wait([reading], timeout=min(patience, DEADLINE + 0.01))
        return poll.snapshot()

    async def sources_over(self, seconds):
        """Reads every 15 s, and returns each different assignment of backends to the GPUs in order of appearance."""
        seen = []
        for _ in range(seconds // 15):
            await asyncio.sleep(15)
            current = sources(await self.read())
            if seen[-1:] != [current]:
                seen.append(current)
        return seen


@pytest.fixture
def machine(tmp_path):
    return AmdMachine(tmp_path)


def sources(snapshot):
    """Returns the backend that read each GPU, or for a GPU that is down the reason."""
    return [gpu.source or gpu.failure.reason for gpu in snapshot.gpus]


@simulated
async def test_sysfs_is_not_started_while_the_library_reads_everything(machine):
    machine.faults["amdsmi", BAD] = Gpu(Identity(), gaps={"fan": Failure("unsupported")})
    machine.start()
    assert await machine.sources_over(60) == [["amdsmi"] * 3]
    assert [process.name for process in machine.processes] == ["amdsmi"]


@pytest.mark.parametrize("fault", [Failure("no_library"), Exit(), Hang()], ids=["absent", "crashes", "hangs"])
@simulated
async def test_sysfs_reads_the_whole_node_until_the_library_opens(machine, fault):
    machine.faults["amdsmi", None] = fault
    machine.start()
    assert await machine.sources_over(600) == [["sysfs"] * 3]
    machine.faults.clear()
    assert (await machine.sources_over(180))[-1] == ["amdsmi"] * 3


@simulated
async def test_a_crash_of_the_library_in_a_reading_costs_no_gpu_its_series(machine):
    machine.faults["amdsmi", FIRST] = Exit()
    machine.start()
    assert await machine.sources_over(300) == [["sysfs"] * 3]


@pytest.mark.parametrize("patience", [math.inf, 0.5])
@simulated
async def test_the_other_gpus_are_read_in_the_very_reading_in_which_one_hangs(machine, patience):
    machine.start()
    await machine.read()
    machine.fail_everywhere(BAD, Hang())
    assert sources(await machine.read(patience)) == ["amdsmi", "timeout", "sysfs"]


@simulated
async def test_sysfs_reads_the_whole_node_at_once_while_the_library_is_stuck(machine):
    machine.fail_everywhere(BAD, Hang())
    machine.start()
    await machine.read()
    asked_at = time.monotonic()
    assert sources(await machine.read()) == ["sysfs", "timeout", "sysfs"]
    assert time.monotonic() == asked_at


@simulated
async def test_a_gpu_that_hangs_for_an_hour_leaves_few_processes_and_the_others_always_read(machine):
    machine.fail_everywhere(BAD, Hang())
    machine.ignored_signals = {SIGTERM, SIGKILL}
    machine.start()
    for first, bad, last in await machine.sources_over(3600):
        assert {first, last} <= {"amdsmi", "sysfs"}
        assert bad == "timeout"
    assert len(machine.running()) <= 8


@pytest.mark.parametrize("fault", [INCOMPLETE, Failure("not_found")], ids=["a part", "the GPU"])
@simulated
async def test_only_the_gpu_that_the_library_fails_on_is_read_from_sysfs(machine, fault):
    machine.faults["amdsmi", BAD] = fault
    machine.start()
    assert await machine.sources_over(600) == [["amdsmi", "sysfs", "amdsmi"]]


@simulated
async def test_an_incomplete_reading_is_served_if_sysfs_gives_none(machine):
    machine.faults = {("amdsmi", BAD): INCOMPLETE, ("sysfs", None): Exit(1)}
    machine.start()
    assert (await machine.read()).gpus[1].reading == INCOMPLETE


@pytest.mark.parametrize(("fault", "reason"), [(Hang(), "timeout"), (Exit(), "crashed")])
@simulated
async def test_a_gpu_that_hangs_or_crashes_its_worker_has_its_own_until_it_reads_again(machine, fault, reason):
    machine.faults["sysfs", BAD] = fault
    machine.start("sysfs")
    await machine.sources_over(120)
    assert await machine.sources_over(600) == [["sysfs", reason, "sysfs"]]
    machine.faults.clear()
    assert (await machine.sources_over(240))[-1] == ["sysfs"] * 3
    assert len(machine.running()) == 1


@simulated
async def test_a_gpus_own_sysfs_worker_ends_once_the_library_reads_it_again(machine):
    machine.fail_everywhere(BAD, Hang())
    machine.start()
    await machine.sources_over(120)
    assert len(machine.running("sysfs")) == 2
    machine.faults.clear()
    machine.running("amdsmi")[0].finish(COMPLETE)
    await asyncio.sleep(1)
    assert sources(await machine.read()) == ["amdsmi"] * 3
    await machine.read()
    assert len(machine.running("sysfs")) == 1


@simulated
async def test_a_library_that_keeps_failing_a_gpu_is_restarted_at_doubling_intervals(machine):
    machine.faults["amdsmi", BAD] = Failure("error")
    machine.start("amdsmi")
    assert await machine.sources_over(3000) == [["amdsmi", "error", "amdsmi"]]
    minutes = [int(process.started_at - machine.processes[0].started_at) // 60 for process in machine.processes]
    assert minutes == [0, 1, 3, 7, 15, 31, 47]


@simulated
async def test_nvml_is_not_started_on_an_amd_node_until_an_nvidia_gpu_appears(machine, tmp_path):
    machine.start(nvidia=True)
    await machine.sources_over(120)
    assert [process.name for process in machine.processes] == ["amdsmi"]
    pci_device(tmp_path, "0000:99:00.0", "0x10de", "0x030200", "nvidia", "0x2330")
    machine.faults["nvml",] = 1
    machine.scan_bus()
    assert (await machine.read()).gpus[-1].source == "nvml"


@simulated
async def test_nvml_is_tried_again_while_the_bus_shows_no_gpu(machine, tmp_path):
    for address in GPUS:
        device = tmp_path / "bus/pci/devices" / address
        shutil.rmtree(device.resolve())
        device.unlink(missing_ok=True)
    machine.faults["nvml", None] = Failure("no_driver")
    machine.start(nvidia=True)
    await machine.sources_over(120)
    machine.faults = {("nvml",): 1, ("nvml", 0): {FIRST: "nvidia"}}
    await asyncio.sleep(60)
    assert [gpu.source for gpu in (await machine.read()).gpus] == ["nvml"]
