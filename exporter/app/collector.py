"""The metrics of the sources, and of the exporter's own processes."""

from collections.abc import Callable

from exporter import __version__
from exporter.core.family import Family, FamilyCollector, per_node
from exporter.core.snapshot import ProcessUsage, SourceStatus


def per_source(name: str, help: str, read: Callable[[SourceStatus], float | None]) -> Family:
    return per_node(
        name,
        help,
        lambda report: {
            (status.source, status.target): read(status) for status in report.snapshot.sources if status.needed
        },
        by=("source", "target"),
    )


def usage(name: str, help: str, read: Callable[[ProcessUsage], float]) -> Family:
    return per_node(name, help, lambda report: read(report.snapshot.usage) if report.snapshot.usage else None)


class SourceCollector(FamilyCollector):
    """The status of each source of readings. `target` is a GPU, or is empty for the source itself."""

    title = "Sources"
    families = (
        per_source(
            "source_up", "1 if the source answered in the latest reading.", lambda status: status.failure is None
        ),
        per_source(
            "source_duration_seconds", "How long the source took to answer.", lambda status: status.duration_seconds
        ),
        per_node(
            "source_errors_total",
            "Readings in which the source failed.",
            lambda report: report.snapshot.source_errors,
            by=("source", "target", "reason"),
        ),
        per_node(
            "source_stuck_seconds",
            "How long a call that missed its deadline has been running. call is the vendor function or the file that "
            "it is waiting for.",
            lambda report: {
                (status.source, status.target, status.failure.stuck_call): status.failure.stuck_seconds
                for status in report.snapshot.sources
                if status.failure
            },
            by=("source", "target", "call"),
        ),
        per_node(
            "source_unused_info",
            "A source that is not available and that this node does not need, such as NVML with no NVIDIA GPU.",
            lambda report: {
                (status.source, status.failure.reason): 1
                for status in report.snapshot.sources
                if status.failure and not status.needed and not status.target
            },
            by=("source", "reason"),
        ),
        per_node(
            "source_info",
            "The versions of a source's driver and library. cuda_version is the newest CUDA that the driver supports.",
            lambda report: {
                (status.source, driver.driver_version, driver.cuda_version, driver.library_version): 1
                for status in report.snapshot.sources
                if (driver := status.driver)
            },
            by=("source", "driver_version", "cuda_version", "library_version"),
        ),
    )


class ExporterCollector(FamilyCollector):
    """The exporter itself. The `process` families count the server and its workers together."""

    title = "The exporter"
    families = (
        per_node("exporter_build_info", "The exporter's version.", lambda report: {__version__: 1}, by=("version",)),
        per_node(
            "exporter_simulated",
            "1 under --demo, when every value in /metrics is simulated.",
            lambda report: report.snapshot.simulated,
        ),
        per_node(
            "exporter_reading_timestamp_seconds",
            "When the latest reading began. Requests within sampling.share_window share one reading.",
            lambda report: round(report.snapshot.taken_at.wall_seconds, 3),
        ),
        usage("process_start_time_seconds", "When the server started.", lambda used: used.start_time_seconds),
        usage(
            "process_cpu_seconds_total",
            "CPU time of the server and its workers, including workers that have exited.",
            lambda used: used.cpu_seconds,
        ),
        usage(
            "process_resident_memory_bytes",
            "Resident memory of the server and its workers. Shared memory is counted once for each process.",
            lambda used: used.resident_bytes,
        ),
        usage("process_open_fds", "Open file descriptors of the server and its workers.", lambda used: used.open_fds),
        usage("process_threads", "Threads of the server and its workers.", lambda used: used.threads),
        usage(
            "processes",
            "The number of the exporter's processes, including workers that are stuck and cannot be killed.",
            lambda used: used.processes,
        ),
    )
