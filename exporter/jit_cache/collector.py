"""The metrics of JIT caches."""

from exporter.core.family import FamilyCollector, per_each, per_node
from exporter.jit_cache.readings import Cache, Caches, HelperStatus

per_cache = per_each(lambda report: [((it.name,), it) for it in report.snapshot.find(Caches) or ()], "cache")


def _unmeasured(cache: Cache) -> bool | None:
    return cache.status.size_bytes is None if cache.status.exists else None


class CacheCollector(FamilyCollector):
    """The state of each [JIT cache](../guides/jit-caches.md) at its last check."""

    title = "JIT caches"
    families = (
        per_cache(
            "jit_cache_info",
            "A JIT cache that is checked every jit_cache.interval. Its metrics are from the last check.",
            lambda cache: {(cache.status.kind, cache.user, cache.status.filesystem): 1},
            by=("kind", "user", "filesystem"),
        ),
        per_cache(
            "jit_cache_problem",
            "1 if the cache has this problem. A problem that does not apply or could not be checked has no series.",
            lambda cache: cache.status.problems,
            by=("problem",),
        ),
        per_cache(
            "jit_cache_unknown_info",
            "Why the cache could not be fully checked.",
            lambda cache: {cache.status.blind: 1} if cache.status.blind else None,
            by=("reason",),
        ),
        per_cache(
            "jit_cache_size_bytes", "The total size of the cache's files.", lambda cache: cache.status.size_bytes
        ),
        per_cache("jit_cache_entries", "The number of files in the cache.", lambda cache: cache.status.entries),
        per_cache(
            "jit_cache_unmeasured",
            "1 if the cache's size is unknown, because it is too large, unreadable or on a network filesystem.",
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
            "The time to open the CUDA cache's index and query its lock. A cuFFT plan does this about ten times.",
            lambda cache: cache.status.lookup_seconds,
        ),
        per_node(
            "jit_cache_workloads_left_out",
            "Caches and processes that cache-helper skipped, because of its limits or because they did not answer.",
            lambda report: (
                helper.left_out if (helper := report.snapshot.find(HelperStatus)) and not helper.failure else None
            ),
        ),
    )
