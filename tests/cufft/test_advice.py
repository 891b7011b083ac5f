"""The advice for a slow or skipped plan leads to an end, and never back to where it began."""

import fcntl
import json

import pytest

from exporter.base.clock import current_moment
from exporter.config import Config
from exporter.config.schema import Cufft
from exporter.core.check import CheckResult, overall
from exporter.core.snapshot import Snapshot
from exporter.cufft.checks import cufft_plan
from exporter.cufft.readings import Probe, Probes
from exporter.jit_cache.readings import Cache, Caches, CacheStatus

PASSED = CheckResult("other", "", "ok", "")


def result_of(probe, *records, for_a_person=False, slow_above=0.01):
    snapshot = Snapshot(current_moment(), records=(Probes([probe]), *records), for_a_person=for_a_person)
    (result,) = cufft_plan.run(snapshot, Config(cufft=Cufft(slow_above=slow_above)))
    return result


def slow(control_seconds=0.15, problems=(), outcome="ok"):
    cache = "the exporter's own cache /c"
    return Probe(
        "G", outcome, warm_seconds=0.15, disabled_seconds=control_seconds, cache=cache, cache_problems=problems
    )


@pytest.mark.parametrize(
    ("control_seconds", "words", "suspects_the_cache"),
    [
        (0.15, "is healthy, but it saves little or no time", True),
        (0.9, "is healthy, and it saves most of the time", False),
    ],
)
def test_a_healthy_cache_is_not_blamed_and_the_last_step_ends_the_warning(control_seconds, words, suspects_the_cache):
    result = result_of(slow(control_seconds))
    assert result.status == "warn"
    assert "with the exporter's own cache /c" in result.message
    assert words in result.message
    assert "jit-cache" not in result.suggestion
    assert ("CUDA_CACHE_PATH" in result.suggestion) == suspects_the_cache
    assert "reuse them, and raise cufft.slow_above" in result.suggestion
    assert overall([PASSED, result_of(slow(control_seconds), slow_above=0.2)]) == "ok"


def test_a_cache_that_could_not_be_checked_is_not_called_healthy():
    assert "That cache could not be checked" in result_of(slow(problems=None)).message


def test_a_time_from_before_a_skip_says_so():
    assert "from an earlier one" in result_of(slow(outcome="skipped")).message


def test_a_broken_caches_fix_is_referred_to_only_if_the_report_has_it():
    probe = slow(problems=("unwritable",))
    reported = Caches([Cache(CacheStatus("cuda", {"unwritable": True}), "self")])
    assert "That cache cannot be written" in result_of(probe).message
    assert "the fix that jit_cache_unwritable gives for self:cuda" in result_of(probe, reported).suggestion
    assert "Environment=CUDA_CACHE_PATH=" in result_of(probe).suggestion
    assert "has those lines already, empty that folder" in result_of(probe).suggestion


@pytest.mark.parametrize(
    ("reason", "daemons_status"),
    [
        *((reason, "ok") for reason in ("allocated", "busy", "low_memory", "mig", "mps", "exclusive_mode")),
        *((reason, "unknown") for reason in ("allocation_unknown", "use_unknown", "no_library")),
    ],
)
def test_a_skip_makes_the_daemon_unknown_only_if_something_needs_fixing(reason, daemons_status):
    probe = Probe("G", "skipped", reason)
    assert overall([PASSED, result_of(probe)]) == daemons_status
    assert overall([PASSED, result_of(probe, for_a_person=True)]) == "unknown"


def test_the_probe_names_a_problem_of_your_cache_and_its_fix_makes_the_cache_sound(idle_node):
    def slow_plan_checks():
        arguments = "jit-cache", "--probe", "--json", idle_node.configure(cufft={"slow_above": "1ms"})
        return {check["name"]: check for check in json.loads(idle_node.call(*arguments).stdout)["checks"]}

    idle_node.system |= {"plan/hit": 5, "plan/miss": 5}
    idle_node.write()
    idle_node.environment |= {"CUDA_CACHE_PATH": str(idle_node.folder), "CUDA_CACHE_DISABLE": "1"}
    checks = slow_plan_checks()
    assert f"with your cache {idle_node.folder}" in checks["cufft_plan"]["message"]
    assert "That cache is switched off" in checks["cufft_plan"]["message"]
    assert "jit_cache_disabled" in checks["cufft_plan"]["suggestion"]
    assert "unset CUDA_CACHE_DISABLE" in checks["jit_cache_disabled"]["suggestion"]
    del idle_node.environment["CUDA_CACHE_DISABLE"]
    assert "That cache is healthy" in slow_plan_checks()["cufft_plan"]["message"]


def test_a_lock_that_only_the_probe_would_wait_for_has_its_fix_in_the_probes_result(idle_node):
    idle_node.environment["CUDA_CACHE_PATH"] = str(idle_node.folder)
    with (idle_node.folder / "index").open("w") as index:
        fcntl.lockf(index, fcntl.LOCK_EX)
        done = idle_node.call("jit-cache", "--probe", "--json", idle_node.configure())
    (check,) = (check for check in json.loads(done.stdout)["checks"] if check["name"] == "cufft_plan")
    assert f"your cache {idle_node.folder}. That cache has its index locked" in check["message"]
    assert "jit-cache --env" in check["suggestion"]
