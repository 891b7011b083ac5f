"""Whether every owner can be found and placed."""

from collections.abc import Iterator

from exporter.config import Config
from exporter.core.check import CheckResult, check
from exporter.core.snapshot import Snapshot
from exporter.owners.ownership import MAX_NAMED, ownership
from exporter.owners.readings import HOOK, AllocationsBySource

FIXES = {
    "kubelet": "Check owners.kubelet_socket. Only root can open it, and a container needs its folder mounted.",
    "prolog": "Check owners.prolog_dir, and that the epilog removes what the prolog writes.",
}
UNKNOWN_DEVICE_FIX = (
    "It may be ignored or never have been read. Otherwise see docs/reference/owners.md for the names understood."
)


@check("owners")
def owners(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """Each source of [owners](owners.md) answers, and all that it names can be placed."""
    found = ownership(snapshot, config)
    if unmatched := found.unmatched_processes.total():
        message = (
            f"The owners of {unmatched} GPU processes are not known: they have exited, or cannot be seen from here"
        )
        yield CheckResult.of(
            "unknown", message, "In a container, share the host's pid namespace.", "process", advisory=True
        )
    for source, allocations in (snapshot.find(AllocationsBySource) or {}).items():
        unknown = sorted(found.unknown_devices.get(source, ())) if not snapshot.paused_until_seconds else []
        if allocations.problems:
            problems = "; ".join(allocations.problems[:MAX_NAMED])
            yield CheckResult.of("warn", f"Some owners are not known: {problems}", FIXES[source], source)
        elif unknown:
            message = f"These allocated devices cannot be matched to a GPU: {', '.join(unknown[:MAX_NAMED])}"
            yield CheckResult.of("unknown", message, UNKNOWN_DEVICE_FIX, source, advisory=True)
        elif source != HOOK:  # Its result would come and go with the jobs.
            yield CheckResult.of("ok", f"{len(allocations.held)} allocations", target=source)
    if (left_out := len(found.memory_bytes) - config.owners.max_series) > 0:
        yield CheckResult.of("warn", f"{left_out} owners are left off the page", "Raise owners.max_series.", "series")


CHECKS = (owners,)
