"""JIT caches. Each problem is a check of its own, whose suggestion can be pasted."""

from collections.abc import Iterator
from typing import NamedTuple

from exporter.checks.model import Check, Opinion, Status, check, size_in_words
from exporter.checks.reach import explain
from exporter.config import Config
from exporter.readings.cache_kinds import CUDA_LIMIT_VARIABLE, KINDS
from exporter.readings.caches import Blindness, Cache, Problem
from exporter.readings.snapshot import Snapshot


class Wording(NamedTuple):
    status: Status
    cause: str


PROBLEMS: dict[Problem, Wording] = {
    "disabled": Wording("warn", "is switched off, so every process compiles its kernels again"),
    "no_path": Wording("error", "has nowhere to go: neither CUDA_CACHE_PATH nor HOME is set"),
    "maxsize_too_small": Wording("warn", "is limited to less than 64 MiB, too little to keep a job's kernels"),
    "maxsize_invalid": Wording("warn", "has a size limit that is not a plain number of bytes"),
    "unwritable": Wording("error", "cannot be written"),
    "index_unwritable": Wording("error", "has an index that cannot be written, which even a hit needs"),
    "no_locks": Wording("error", "is on a filesystem that refuses POSIX locks, so the driver does without it"),
    "lock_stuck": Wording("error", "has its index locked while others keep waiting, so new GPU processes hang"),
    "no_space": Wording("error", "is on a full filesystem"),
    "network_filesystem": Wording("warn", "is on a network filesystem, where lookups are slow and can hang a job"),
    "unresponsive": Wording("error", "does not answer, so new GPU processes will hang on it"),
}
BLIND_SPOTS: dict[Blindness, tuple[str, str]] = {
    "no_permission": (
        "the exporter cannot take on its user's identity",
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
    whose = f" of {cache.user}{' (running processes)' * (cache.origin == 'workload')}" * (cache.origin != "self")
    return (
        f"The {KINDS[cache.judgement.kind].title} cache{whose if cache.user else ''}{cache.path and ' at '}{cache.path}"
    )


def problem_message(cache: Cache, problem: Problem) -> str:
    detail = cache.judgement.filesystem if problem == "network_filesystem" else cache.details.get(problem)
    return f"{describe(cache)} {PROBLEMS[problem].cause}" + (f": {detail}" if detail else "")


def suggestion(cache: Cache, problem: Problem) -> str:
    name, kind = cache.judgement.kind, KINDS[cache.judgement.kind]
    if problem == "disabled" and kind.off_switch:
        shell, unit = f"unset {kind.off_switch[0]}", f"UnsetEnvironment={kind.off_switch[0]}"
    elif problem.startswith("maxsize"):
        shell, unit = f"export {CUDA_LIMIT_VARIABLE}={1 << 30}", f"Environment={CUDA_LIMIT_VARIABLE}={1 << 30}"
    else:
        # `mkdir` without -p and the test of ownership keep out a folder that someone else has planted.
        file = "/kernels.db" * kind.is_file
        shell = (
            f'd=/var/tmp/{name}-cache-$(id -u); mkdir -m 700 "$d" 2>/dev/null; '
            f'[ -O "$d" ] && [ ! -L "$d" ] && export {kind.variable}="$d{file}"'
        )
        unit = f"CacheDirectory=%N/{name}\n                   Environment={kind.variable}=%C/%N/{name}{file}"
    return f"In a shell:        {shell}\nIn a systemd unit: {unit}"


def problem_check(problem: Problem) -> Check:
    def judge(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
        for cache in snapshot.surveys.caches or ():
            if problem in cache.judgement.found:
                message = problem_message(cache, problem)
                # No job depends on the daemon's own cache.
                status = "warn" if cache.origin == "self" and not snapshot.for_a_person else PROBLEMS[problem].status
                yield Opinion(status, message, suggestion(cache, problem), cache.name)

    status, cause = PROBLEMS[problem]
    return Check(f"jit_cache_{problem}", f"Appears, as {status}, only for a cache that {cause}.", judge)


@check("jit_cache")
def jit_cache(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """A cache has none of the problems below. It is unknown where the exporter may not look."""
    for cache in snapshot.surveys.caches or ():
        judged = cache.judgement
        if judged.blind:
            why, fix = BLIND_SPOTS[judged.blind]
            yield Opinion("unknown", f"{describe(cache)} could not be judged in full: {why}", fix, cache.name)
        elif not judged.found:
            state = "can be created" if judged.exists is False else "is usable"
            if judged.exists and judged.size_bytes is not None:
                state += f", with {size_in_words(judged.size_bytes)} in {judged.entries} files"
            yield Opinion(
                "ok", f"{describe(cache)} {state}, on {judged.filesystem or 'its filesystem'}", "", cache.name
            )


@check("cache_helper")
def cache_helper(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """With `jit_cache.workloads` on, the helper's report is fresh and complete."""
    if (helper := snapshot.surveys.helper) is None:
        return
    if helper.failure:
        message = f"The workloads' caches are not being judged: {explain(helper.failure)}"
        yield Opinion("unknown", message, "Run gpunode-exporter cache-helper as root, with the same config file.")
    elif helper.left_out:
        message = f"The helper left out {helper.left_out} caches or processes"
        yield Opinion(
            "unknown", message, "Raise jit_cache.max_workload_caches, and check that the helper runs as root."
        )
    else:
        yield Opinion("ok", "The helper's report is fresh")


CHECKS = (jit_cache, *map(problem_check, PROBLEMS), cache_helper)
