"""The privileged helper's survey: the caches that GPU processes really use, and those in the config."""

import asyncio
import time
from itertools import zip_longest

from msgspec.structs import replace

from exporter.config import Config
from exporter.readings.caches import CacheKind, Judgement
from exporter.sampling.errands import Errands
from exporter.sampling.protocol import Call
from exporter.sampling.surveys.cache_judge import CacheJudge
from exporter.sampling.surveys.caches import configured_subjects
from exporter.sources.jit_cache.report import FORMAT_VERSION, HelperReport, checksum
from exporter.sources.jit_cache.subject import Subject

PROCESS_SOURCE = "exporter.sources.jit_cache.processes:ProcessSource"
MAX_PROCESSES = 512
MAX_SUBJECTS = 64
SCAN_SECONDS = 30


async def survey_workloads(errands: Errands, judge: CacheJudge, config: Config) -> HelperReport:
    started = time.monotonic()
    by_uid, left_out = await _find_subjects(errands, config)
    # Users take turns, so that one with a thousand containers cannot crowd the others out.
    turns = zip_longest(*([(uid, subject) for subject in subjects] for uid, subjects in by_uid.items()))
    workloads = [pair for turn in turns for pair in turn if pair]
    left_out += len(workloads[MAX_SUBJECTS:])
    configured = [(checksum(subject), subject) for subject in configured_subjects(config, ("cuda", "comgr"))]

    async def judge_all(subjects: list[tuple[int, Subject]]) -> list[tuple[int, Judgement]]:
        groups = await asyncio.gather(*(judge.judge(subject, config) for _, subject in subjects))
        return [
            (number, cache.judgement) for (number, _), group in zip(subjects, groups, strict=True) for cache in group
        ]

    merged: dict[tuple[int, CacheKind], Judgement] = {}
    for uid, judgement in await judge_all(workloads[:MAX_SUBJECTS]):
        earlier = merged.get((uid, judgement.kind))
        merged[uid, judgement.kind] = _merge(earlier, judgement) if earlier else judgement
    worst_first = sorted(merged.items(), key=lambda item: (not item[1].found, item[0]))
    kept = worst_first[: config.jit_cache.max_workload_caches]
    judged = tuple(await judge_all(configured))
    now = time.monotonic()
    return HelperReport(
        FORMAT_VERSION,
        expires_at=now + 3 * (config.jit_cache.interval + now - started) + config.jit_cache.timeout,
        workloads=tuple((uid, judgement) for (uid, _), judgement in kept),
        configured=judged,
        left_out=left_out + len(merged) - len(kept),
    )


async def _find_subjects(errands: Errands, config: Config) -> tuple[dict[int, list[Subject]], int]:
    """The distinct standpoints of each user's GPU processes, and how many processes could not be looked at."""
    async with errands.start(PROCESS_SOURCE, config) as errand:
        listed = await errand.ask(Call("gpu_pids"), list[int], SCAN_SECONDS)
        pids = listed.value or []
        asked = (
            errand.ask(Call("describe", str(pid)), Subject, config.jit_cache.timeout) for pid in pids[:MAX_PROCESSES]
        )
        outcomes = await asyncio.gather(*asked)
    by_uid: dict[int, dict[str, Subject]] = {}
    for subject in (outcome.value for outcome in outcomes):
        if subject and subject.process:
            alike = by_uid.setdefault(subject.process.uid, {})
            loaded = {*subject.expected, *alike.get(subject.key, subject).expected}
            alike[subject.key] = replace(subject, expected=tuple(sorted(loaded)))
    missed = len(pids[MAX_PROCESSES:]) + bool(listed.failure) + sum(bool(it.failure) for it in outcomes)
    return {uid: list(subjects.values()) for uid, subjects in by_uid.items()}, missed


def _merge(one: Judgement, other: Judgement) -> Judgement:
    """One user's caches of one kind share their series: the problems of both, and the figures of the worse."""
    worse = max(one, other, key=lambda it: (len(it.found), it.size_bytes or 0))
    blind = one.blind or other.blind
    problems = {problem: False for problem in one.problems | other.problems if not blind}
    return replace(worse, problems=problems | dict.fromkeys(one.found + other.found, True), blind=blind)
