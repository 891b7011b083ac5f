"""The metrics of the cuFFT probe."""

from collections.abc import Callable

from exporter.core.family import Family, FamilyCollector, Values, per_each
from exporter.core.report import Report
from exporter.cufft.checks import is_sensitive
from exporter.cufft.readings import Probe, Probes

_per_probe = per_each(
    lambda report: [((probe.gpu,), (probe, report)) for probe in report.snapshot.find(Probes) or ()], "gpu"
)


def per_probe(name: str, help: str, read: Callable[[Probe, Report], Values], by: tuple[str, ...] = ()) -> Family:
    return _per_probe(name, help, lambda pair: read(*pair), by)


class CufftCollector(FamilyCollector):
    """The [cuFFT probe](../guides/jit-caches.md) times a plan on one idle GPU of each model."""

    title = "cuFFT probe"
    families = (
        per_probe(
            "cufft_plan_duration_seconds",
            "The time to make a cuFFT plan in a new process, with the JIT cache warm or disabled. The series is "
            "removed when a probe fails, or after three intervals without a new time.",
            lambda probe, _: {"warm": probe.warm_seconds, "disabled": probe.disabled_seconds},
            by=("cache",),
        ),
        per_probe(
            "cufft_plan_slow_threshold_seconds",
            "The time above which a plan with a warm cache counts as slow (cufft.slow_above).",
            lambda _, report: report.config.cufft.slow_above,
        ),
        per_probe(
            "cufft_probe_sensitive",
            "1 if the plan is slow with the cache off. If it is 0, cufft.shape cannot reveal a broken cache.",
            lambda probe, report: is_sensitive(probe, report.config),
        ),
        per_probe(
            "cufft_probe_outcome_info",
            "How the last cuFFT probe ended: ok, skipped or failed, with the reason and the stage.",
            lambda probe, _: {(probe.outcome, probe.reason, probe.stage): 1},
            by=("outcome", "reason", "stage"),
        ),
        per_probe(
            "cufft_probe_failures_total",
            "cuFFT probes that failed. Skipped probes do not count.",
            lambda probe, _: probe.failures,
        ),
        per_probe(
            "cufft_probe_last_success_timestamp_seconds",
            "When a plan was last timed.",
            lambda probe, _: probe.succeeded_at_seconds,
        ),
    )
