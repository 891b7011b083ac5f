"""The checks of JIT caches. Each problem has its own check, which suggests a command to paste."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from exporter.base.records import explain
from exporter.base.units import printable, size_in_words
from exporter.config import Config
from exporter.core.check import Check, CheckResult, Status, check
from exporter.core.snapshot import Snapshot
from exporter.jit_cache.fixes import suggestion, suggestion_for_the_daemon
from exporter.jit_cache.kinds import KINDS
from exporter.jit_cache.readings import FIXED_BY_MOVING, Blindness, Cache, Caches, HelperStatus, Problem


class Wording(NamedTuple):
    """Gives the status of a cache's problem, and the words that describe it."""

    status: Status
    cause: str


PROBLEMS: dict[Problem, Wording] = {
    "disabled": Wording("warn", "is switched off, so every process compiles its kernels again"),
    "no_path": Wording("error", "has no usable path"),
    "maxsize_too_small": Wording("warn", "is limited to less than 64 MiB, too little to keep a job's kernels"),
    "maxsize_invalid": Wording("warn", "has a size limit that is not a plain number of bytes"),
    "unwritable": Wording("error", "cannot be written"),
    "index_unwritable": Wording("error", "has an index that cannot be written, so even cached kernels cannot be used"),
    "no_locks": Wording("error", "is on a filesystem that refuses POSIX locks, so the driver does not use it"),
    "lock_stuck": Wording("error", "has its index locked while others keep waiting, so new GPU processes hang"),
    "no_space": Wording("error", "is on a full filesystem"),
    "network_filesystem": Wording("warn", "is on a network filesystem, where lookups are slow and can hang a job"),
    "unresponsive": Wording("error", "does not answer, so new GPU processes will hang on it"),
    "noexec": Wording("error", "is on a filesystem mounted with noexec, so what is compiled cannot be loaded"),
    "stale_lock": Wording("error", "has a lock file over an hour old, on which a build waits for ever"),
    "switch_invalid": Wording("error", "has an on/off variable that is not a number, which makes its library fail"),
    "bad_path": Wording("warn", "has a character in its path that makes some or all of its library's builds fail"),
    "empty_entry": Wording("warn", "has a file that is empty, cut short or filled with zeros, which can stop a job"),
}
BLIND_SPOTS: dict[Blindness, tuple[str, str]] = {
    "no_permission": (
        "the exporter is not allowed to act as its user",
        "Run gpunode-exporter cache-helper as root and set jit_cache.workloads, or have the user run "
        "gpunode-exporter jit-cache.",
    ),
    "no_such_user": ("there is no such user, or it has no home", "Correct jit_cache.users or jit_cache.paths."),
    "environment_unreadable": (
        "a process has overwritten its environment, as vLLM does to set its title",
        "Start the workload with SPT_NOENV=1.",
    ),
    "not_judged": ("its worker failed, or too many are stuck", "Look for hung mounts, or run with --log.level=debug."),
}


def describe(cache: Cache) -> str:
    words = f"The {KINDS[cache.status.kind].title} cache"
    if cache.user and cache.origin != "self":
        words += f" of {cache.user} (running processes)" if cache.origin == "workload" else f" of {cache.user}"
    return f"{words} at {cache.path}" if cache.path else words


def problem_message(caches: Sequence[Cache], problem: Problem) -> str:
    """Returns one message for caches that share a problem, with the first one's path and the others' kinds."""
    first, *others = caches
    details = dict.fromkeys(filter(None, (_detail(cache, problem) for cache in caches)))
    message = f"{describe(first)} {PROBLEMS[problem].cause}" + (f": {'; '.join(details)}" if details else "")
    if others:
        message += f". The same goes for these caches: {', '.join(KINDS[cache.status.kind].title for cache in others)}"
    return message


def _detail(cache: Cache, problem: Problem) -> str:
    if problem == "network_filesystem":
        return cache.status.filesystem
    if problem == "stale_lock":
        return ", ".join(printable(os.fsdecode(lock)) for lock in cache.stale_locks)
    return cache.details.get(problem, "")


def sharing_a_result(caches: Iterable[Cache], problem: Problem) -> list[list[Cache]]:
    """Returns the caches that have this problem, in groups that each get one check result.

    The caller's default caches that do not exist yet form one group, since they usually share a cause such as a
    read-only home folder. Every other cache is alone in its group.
    """
    groups: dict[str, list[Cache]] = {}
    for cache in caches:
        if problem in cache.status.found:
            is_absent = cache.move and problem in FIXED_BY_MOVING and not cache.is_chosen and not cache.status.exists
            groups.setdefault("" if is_absent else cache.name, []).append(cache)
    return list(groups.values())


def problem_check(problem: Problem) -> Check:
    def evaluate(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
        for caches in sharing_a_result(snapshot.find(Caches) or (), problem):
            first, message = caches[0], problem_message(caches, problem)
            if first.origin == "self" and not snapshot.for_a_person:
                # No job depends on the daemon's own cache.
                yield CheckResult.of("warn", message, suggestion_for_the_daemon(first, problem), first.name)
            else:
                yield CheckResult.of(PROBLEMS[problem].status, message, suggestion(caches, problem), first.name)

    status, cause = PROBLEMS[problem]
    return Check(f"jit_cache_{problem}", f"Reported only as a problem ({status}): the cache {cause}.", evaluate)


@check("jit_cache")
def jit_cache(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """A JIT cache has none of the `jit_cache_*` problems. The result is unknown if the exporter may not read it."""
    for cache in snapshot.find(Caches) or ():
        status = cache.status
        if status.blind:
            why, fix = BLIND_SPOTS[status.blind]
            yield CheckResult.of("unknown", f"{describe(cache)} could not be fully checked: {why}", fix, cache.name)
        elif not status.found:
            state = "can be created" if status.exists is False else "is usable"
            if status.exists and status.size_bytes is not None:
                state += f", with {size_in_words(status.size_bytes)} in {status.entries} files"
            yield CheckResult.of(
                "ok", f"{describe(cache)} {state}, on {status.filesystem or 'its filesystem'}", "", cache.name
            )


@check("cache_helper")
def cache_helper(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The report of `cache-helper` is recent and complete. This runs only if `jit_cache.workloads` is on."""
    if (helper := snapshot.find(HelperStatus)) is None:
        return
    if helper.failure and helper.failure.reason == "no_permission" and snapshot.for_a_person:
        message = "The caches of other users' workloads are not shown: you may not read the helper's report"
        yield CheckResult.of("unknown", message, "Run this command as root.", advisory=True)
    elif helper.failure:
        message = f"The workloads' caches are not being checked: {explain(helper.failure)}"
        yield CheckResult.of(
            "unknown", message, "Run gpunode-exporter cache-helper as root, with the same config file."
        )
    elif helper.left_out:
        message = f"The helper left out {helper.left_out} caches or processes"
        yield CheckResult.of(
            "unknown", message, "Raise jit_cache.max_workload_caches, and check that the helper runs as root."
        )
    else:
        yield CheckResult.of("ok", "The helper's report is fresh")


CHECKS = (jit_cache, *map(problem_check, PROBLEMS), cache_helper)
