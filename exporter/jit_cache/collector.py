"""The metrics of JIT caches."""

from exporter.core.family import FamilyCollector, per_each, per_node
from exporter.jit_cache.readings import Cache, Caches, HelperStatus

per_cache = per_each(lambda report: [((it.name,), it) for it in report.snapshot.find(Caches) or ()], "cache")


def _unmeasured(cache: Cache) -> bool | None:
    return cache.status.size_bytes is None if cache.status.exists else None


class CacheCollector(FamilyCollector):
    """[JIT caches](../guides/jit-caches.md), as of their last check."""

    title = "JIT caches"
    families = (
        per_cache(
            "jit_cache_info",
            "A cache that is judged every jit_cache.interval. Its series are from the last time.",
            lambda cache: {(cache.status.kind, cache.user, cache.status.filesystem): 1},
            by=("kind", "user", "filesystem"),
        ),
        per_cache(
            "jit_cache_problem",
            "1 if the cache has this problem. One that does not apply, or could not be judged, has no series.",
            lambda cache: cache.status.problems,
            by=("problem",),
        ),
        per_cache(
            "jit_cache_unknown_info",
            "Why the cache could not be judged in full.",
            lambda cache: {cache.status.blind: 1} if cache.status.blind else None,
            by=("reason",),
        ),
        per_cache("jit_cache_size_bytes", "The size of its files.", lambda cache: cache.status.size_bytes),
        per_cache("jit_cache_entries", "The number of its files.", lambda cache: cache.status.entries),
        per_cache(
            "jit_cache_unmeasured",
            "1 if it has no size here: it is past the caps on the walk, closed, or on a network filesystem.",
            _unmeasured,
        ),
        per_cache(
            "jit_cache_limit_bytes",
            "The CUDA cache's size limit. A cache at its limit is healthy.",
            lambda cache: cache.status.limit_bytes,
        ),
        per_cache(
            "jit_cache_limit_assumed",
            "1 if no CUDA_CACHE_MAXSIZE was seen, and the limit is the default of current drivers.",
            lambda cache: cache.status.limit_assumed,
        ),
        per_cache(
            "jit_cache_lookup_duration_seconds",
            "One open and lock query of the CUDA cache's index. A cuFFT plan does about ten.",
            lambda cache: cache.status.lookup_seconds,
        ),
        per_node(
            "jit_cache_workloads_left_out",
            "Caches and processes that the helper left out, for its caps or for want of an answer.",
            lambda report: (
                helper.left_out if (helper := report.snapshot.find(HelperStatus)) and not helper.failure else None
            ),
        ),
    )
