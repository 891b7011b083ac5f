"""The check `owners`, which reports owners that cannot be found or matched to a GPU."""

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
    "Check that the GPU is not ignored and can be read. docs/reference/owners.md lists the device names that work."
)


@check("owners")
def owners(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """Each source of [owners](owners.md) can be read, and each device that it names matches a GPU."""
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
        elif source != HOOK:  # A result for the hook would appear and disappear with each job.
            yield CheckResult.of("ok", f"{len(allocations.held)} allocations", target=source)
    if (left_out := len(found.memory_bytes) - config.owners.max_series) > 0:
        yield CheckResult.of(
            "warn", f"{left_out} owners are left out of /metrics", "Raise owners.max_series.", "series"
        )


CHECKS = (owners,)
