from collections.abc import Callable

from exporter.checks.cufft import is_sensitive
from exporter.checks.report import Report
from exporter.collectors.family import Family, Subject, Values, per_each, per_node
from exporter.readings.caches import Cache, Probe

per_cache = per_each(lambda report: [((it.name,), it) for it in report.snapshot.surveys.caches or ()], "cache")
_per_probe = per_each(lambda report: [((it.gpu,), (it, report)) for it in report.snapshot.surveys.probes or ()], "gpu")


def per_probe(name: str, help: str, read: Callable[[Probe, Report], Values], by: tuple[str, ...] = ()) -> Family:
    return _per_probe(name, help, lambda pair: read(*pair), by)


def _unmeasured(cache: Cache) -> bool | None:
    return cache.judgement.size_bytes is None if cache.judgement.exists else None


class CacheCollector(Subject):
    """[JIT caches](jit-caches.md), as of their last judging."""

    title = "JIT caches"
    families = (
        per_cache(
            "jit_cache_info",
            "A cache that is judged every jit_cache.interval. Its series are from the last time.",
            lambda cache: {(cache.judgement.kind, cache.user, cache.judgement.filesystem): 1},
            by=("kind", "user", "filesystem"),
        ),
        per_cache(
            "jit_cache_problem",
            "1 if the cache has this problem. One that does not apply, or could not be judged, has no series.",
            lambda cache: cache.judgement.problems,
            by=("problem",),
        ),
        per_cache(
            "jit_cache_unknown_info",
            "Why the cache could not be judged in full.",
            lambda cache: {cache.judgement.blind: 1} if cache.judgement.blind else None,
            by=("reason",),
        ),
        per_cache("jit_cache_size_bytes", "The size of its files.", lambda cache: cache.judgement.size_bytes),
        per_cache("jit_cache_entries", "The number of its files.", lambda cache: cache.judgement.entries),
        per_cache(
            "jit_cache_unmeasured",
            "1 if it has no size here: it is past the caps on the walk, closed, or on a network filesystem.",
            _unmeasured,
        ),
        per_cache(
            "jit_cache_limit_bytes",
            "The CUDA cache's size limit. A cache at its limit is healthy.",
            lambda cache: cache.judgement.limit_bytes,
        ),
        per_cache(
            "jit_cache_limit_assumed",
            "1 if no CUDA_CACHE_MAXSIZE was seen, and the limit is the default of current drivers.",
            lambda cache: cache.judgement.limit_assumed,
        ),
        per_cache(
            "jit_cache_lookup_duration_seconds",
            "One open and lock query of the CUDA cache's index. A cuFFT plan does about ten.",
            lambda cache: cache.judgement.lookup_seconds,
        ),
        per_node(
            "jit_cache_workloads_left_out",
            "Caches and processes that the helper left out, for its caps or for want of an answer.",
            lambda report: (
                helper.left_out if (helper := report.snapshot.surveys.helper) and not helper.failure else None
            ),
        ),
    )


class CufftCollector(Subject):
    """The [cuFFT probe](jit-caches.md#the-cufft-probe), on one GPU of each model."""

    title = "cuFFT probe"
    families = (
        per_probe(
            "cufft_plan_duration_seconds",
            "The first plan of a shape in a new process, with the cache warm or disabled. It is from the last probe, "
            "and goes when one fails or after three intervals.",
            lambda probe, _: {"warm": probe.warm_seconds, "disabled": probe.disabled_seconds},
            by=("cache",),
        ),
        per_probe(
            "cufft_plan_slow_threshold_seconds",
            "A warm plan that takes longer is slow (cufft.slow_above).",
            lambda _, report: report.config.cufft.slow_above,
        ),
        per_probe(
            "cufft_probe_sensitive",
            "1 if the plan is slow with the cache off. At 0, this shape tests nothing.",
            lambda probe, report: is_sensitive(probe, report.config),
        ),
        per_probe(
            "cufft_probe_outcome_info",
            "How the last attempt ended: ok, skipped or failed, with the reason and the stage.",
            lambda probe, _: {(probe.outcome, probe.reason, probe.stage): 1},
            by=("outcome", "reason", "stage"),
        ),
        per_probe(
            "cufft_probe_failures_total", "Attempts that failed. A skip is no failure.", lambda it, _: it.failures
        ),
        per_probe(
            "cufft_probe_last_success_timestamp_seconds",
            "When a plan was last timed.",
            lambda probe, _: probe.succeeded_at_seconds,
        ),
    )
