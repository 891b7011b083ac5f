"""The cuFFT probe, against stand-ins for its timing and stages, and the real libcuda for a machine with no device."""

import asyncio
import json
import os
import shutil
import time
from unittest.mock import patch

import psutil
import pytest

from exporter.app.features import make_report
from exporter.app.rendering import Renderer
from exporter.app.sampler import Sampler
from exporter.app.settings import load_config
from exporter.base.clock import current_moment
from exporter.core.snapshot import Snapshot
from exporter.cufft.survey import CufftSurvey
from tests.rigs.exporter import HANG_SECONDS, Page
from tests.rigs.namespace import Namespace
from tests.rigs.nvidia.node import stand_in_cufft
from tests.rigs.nvidia.profiles import MIB
from tests.rigs.tools import debian_programs

HIT_MS, MISS_MS = 2, 300
ON = {"enabled": True, "interval": 0.5, "slow_above": "150ms"}
CONTEXT = "cuDevicePrimaryCtxRetain"


@pytest.fixture
def node(idle_node):
    idle_node.system |= {"plan/hit": HIT_MS, "plan/miss": MISS_MS}
    idle_node.write()
    return idle_node


def probe(node, **settings):
    done = node.call("jit-cache", "--probe", "--json", node.configure(cufft=ON | settings))
    document = json.loads(done.stdout)
    (check,) = (check for check in document["checks"] if check["name"] == "cufft_plan")
    return check, (document["probes"] or [None])[0]


def outcome(page):
    return next(iter(page.by(("outcome", "reason", "stage"), "cufft_probe_outcome_info")), None)


def is_quick(page):
    return outcome(page) and page.value("check_status", check="cufft_plan") == 0


def test_it_is_off_without_config(node):
    daemon = node.serve(jit_cache={"enabled": True})
    assert "gpunode_cufft" not in daemon.scrape_until(lambda page: page.find("jit_cache_info")).text
    assert node.calls(CONTEXT) == []


def test_the_warm_plan_is_from_a_new_process_and_the_control_runs_once(node):
    first, second = node.addresses
    node.system["plan/start"] = MISS_MS
    node.set(first, {"ComputeRunningProcesses": (4321, 0)})
    started = time.time()
    daemon = node.serve(cufft=ON)
    # A busy machine can slow any one plan, but only a miss or cuFFT's start would slow them all.
    page = daemon.scrape_until(is_quick)
    durations = page.by("cache", "cufft_plan_duration_seconds", gpu=second)
    assert HIT_MS <= durations["warm"] * 1000 < MISS_MS <= durations["disabled"] * 1000
    assert (outcome(page), page.value("cufft_probe_sensitive")) == (("ok", "", ""), 1)
    succeeded = page.value("cufft_probe_last_success_timestamp_seconds")
    assert started <= succeeded <= time.time()

    later = daemon.scrape_until(lambda page: page.value("cufft_probe_last_success_timestamp_seconds") > succeeded)
    assert later.value("cufft_plan_duration_seconds", cache="disabled") == durations["disabled"]
    daemon.stop()
    assert len({pid for *_, pid in node.calls(CONTEXT)}) == len(node.calls(CONTEXT)) >= 4
    assert len(node.calls("cuDevicePrimaryCtxRelease")) >= 4
    assert {line for line, *_ in node.calls("CUDA_VISIBLE")} == {f"CUDA_VISIBLE_DEVICES={node.gpus[second]['UUID']}"}
    assert all("gpunode-no-mps-" in line for line, *_ in node.calls("CUDA_MPS"))


def test_a_shape_that_is_quick_even_with_the_cache_off_tests_nothing(node):
    node.system["plan/miss"] = HIT_MS
    node.write()
    check, _ = probe(node, slow_above="1m")
    assert (check["status"], "cannot reveal" in check["message"]) == ("unknown", True)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"ComputeRunningProcesses": (4321, 0)}, "busy"),
        ({"GraphicsRunningProcesses": (4321, 0)}, "busy"),
        ({"UtilizationRates": (3, 0)}, "busy"),
        ({"MemoryInfo": (81559 * MIB, 479 * MIB, 600 * MIB)}, "busy"),
        ({"MemoryInfo": (2048 * MIB, 479 * MIB, 0)}, "low_memory"),
        ({"MemoryInfo": "!3"}, "memory_unknown"),
        ({"MigMode": (1, 1)}, "mig"),
        ({"MPSComputeRunningProcesses": (4321, 0)}, "mps"),
        ({"ComputeMode": 3}, "exclusive_mode"),
        ({"ComputeRunningProcesses": "!4"}, "use_unknown"),
    ],
)
def test_a_gpu_that_is_not_plainly_free_is_not_touched(node, keys, reason):
    for address in node.addresses:
        node.set(address, keys)
    check, result = probe(node)
    assert (check["status"], result["outcome"], result["reason"]) == ("unknown", "skipped", reason)
    assert node.calls("cu") == []


def test_an_idle_mps_daemon_and_gpus_that_are_not_the_callers_are_left_alone(node):
    node.environment["CUDA_VISIBLE_DEVICES"] = ""
    assert probe(node)[1] is None
    node.environment["CUDA_VISIBLE_DEVICES"] = "1"
    (node.folder / "mps").mkdir()
    (node.folder / "mps/control").touch()
    assert probe(node)[1].items() >= {"gpu": node.addresses[1], "reason": "mps"}.items()
    node.fault("error 999", node.addresses[0])
    assert probe(node)[1] is None
    assert node.calls("cu") == []


@pytest.mark.parametrize(
    ("place", "fault", "reason", "stage"),
    [
        ("cuda/cuInit", "error 802", "system_not_ready", "init"),
        (f"cuda/{CONTEXT}", "error 2", "out_of_memory", "context"),
        (f"cuda/{CONTEXT}", "hang", "timeout", "context"),
        ("cufft/4", "crash", "crashed", "warm_up"),
        ("cufft/96", "error 5", "cufft_error", "plan"),
    ],
)
def test_a_failure_is_located_and_has_no_duration(node, place, fault, reason, stage):
    node.fault(fault, place)
    check, result = probe(node, timeout=HANG_SECONDS) if fault == "hang" else probe(node)
    assert (check["status"], result["outcome"], result["reason"], result["stage"]) == ("warn", "failed", reason, stage)
    assert "warm_seconds" not in result


def test_a_hang_costs_nothing_else_and_no_second_probe_joins_it(node):
    daemon = node.serve(cufft=ON | {"timeout": HANG_SECONDS}, sampling={"kill_after": 3})
    daemon.scrape_until(lambda page: outcome(page) == ("ok", "", ""))
    node.fault("wedge", "cufft/96")
    page = daemon.scrape_until(lambda page: page.value("cufft_probe_failures_total"))
    assert (outcome(page), page.value("gpus_usable")) == (("failed", "timeout", "plan"), 2)
    assert page.find("cufft_plan_duration_seconds") == []
    assert page.value("cufft_probe_last_success_timestamp_seconds")

    def only_the_latest_context_lives(page):
        *earlier, _ = (int(pid) for *_, pid in node.calls(CONTEXT))
        assert not any(map(psutil.pid_exists, earlier))
        return page

    daemon.scrape_until(lambda page: only_the_latest_context_lives(page).value("cufft_probe_failures_total") >= 2)
    node.heal()
    daemon.scrape_until(lambda page: outcome(only_the_latest_context_lives(page)) == ("ok", "", ""))


def test_a_duration_outlasts_a_skip_only_for_a_while(node):
    def with_interval(interval):
        node.configure(cufft=ON | {"interval": interval})
        return load_config(node.config_file)

    async def probe_and_then_skip_twice():
        sampler = Sampler(with_interval("1h"))
        survey = CufftSurvey(sampler.context)

        async def next_page(config):
            records = await survey.take(config)
            return Page(Renderer().render(make_report(Snapshot(current_moment(), records=records), config)).decode())

        try:
            assert outcome(await next_page(with_interval("1h")))[0] == "ok"
            for address in node.addresses:
                node.set(address, {"UtilizationRates": (99, 0)})
            recent = await next_page(with_interval("1h"))
            # Three intervals have passed once they are this short.
            return recent, await next_page(with_interval("1ms"))
        finally:
            await sampler.close()

    with patch.dict(os.environ, node.environment, clear=True):
        recent, old = asyncio.run(probe_and_then_skip_twice())
    assert outcome(recent)[0] == outcome(old)[0] == "skipped"
    assert recent.find("cufft_plan_duration_seconds")
    assert old.find("cufft_plan_duration_seconds") == []
    assert (old.value("cufft_probe_failures_total"), old.value("check_status", check="cufft_plan")) == (0, 3)


def test_the_daemons_probe_gets_a_private_cache_and_never_runs_on_a_hung_one(node):
    space = Namespace(node)
    try:
        space.fuse("/var/tmp/hung", "hang")
        node.environment |= {"HOME": "", "CUDA_CACHE_PATH": "/var/tmp/hung"}
        daemon = node.serve(cufft=ON, jit_cache={"timeout": HANG_SECONDS})
        assert outcome(daemon.scrape_until(outcome))[1] == "cache_hung"
        daemon.kill()
        del node.environment["CUDA_CACHE_PATH"]
        daemon = node.serve(cufft=ON)
        daemon.scrape_until(is_quick)
        (check,) = daemon.checks("cufft_plan").values()
        assert "with the private cache /var/tmp/gpunode-cuda-cache-0" in check["message"]
        assert node.calls("CUDA_CACHE")[0][0] == "CUDA_CACHE_PATH=/var/tmp/gpunode-cuda-cache-0"
    finally:
        space.close()


@pytest.mark.parametrize(
    ("variable", "place", "driver_cuda", "is_found"),
    [
        ("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/cufft/lib/libcufft.so.11", 13010, True),
        ("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/cu13/lib/libcufft.so.12", 13010, True),
        ("CONDA_PREFIX", "lib/libcufft.so.11", 12080, True),
        ("CUDA_HOME", "targets/x86_64-linux/lib/libcufft.so.12", 13010, True),
        ("CUDA_HOME", "lib64/libcufft.so.12", 12080, False),
        ("CUDA_HOME", "lib64/stubs/libcufft.so.12", 13010, False),
    ],
)
def test_libcufft_is_found_in_each_layout_unless_it_is_too_new(node, variable, place, driver_cuda, is_found):
    library = node.folder / "prefix" / place
    library.parent.mkdir(parents=True)
    shutil.copy(stand_in_cufft() / "libcufft.so.12", library)
    node.environment[variable] = str(node.folder / "prefix")
    node.system |= {"cuda": driver_cuda, "plan/miss": 0}
    node.write()
    # Named in the config, it is the only place looked at, whatever this machine has installed.
    _, result = probe(node) if is_found else probe(node, library=str(node.folder / "prefix"))
    assert (str(library) in result["detail"]) == is_found
    assert is_found or (result["reason"], node.calls("cuInit")) == ("no_library", [])


def test_the_real_libcuda_with_no_device(node):
    real = next(debian_programs("libcuda1", component="non-free").rglob("libcuda.so.1")).parent
    # Debian's driver is for CUDA 12, whose cuFFT has this name.
    (node.folder / "libcufft.so.11").symlink_to(stand_in_cufft() / "libcufft.so.12")
    node.environment["LD_LIBRARY_PATH"] = f"{real}:{node.folder}:{node.environment['LD_LIBRARY_PATH']}"
    _, result = probe(node)
    assert (result["outcome"], result["reason"], result["stage"]) == ("failed", "no_device", "init")
