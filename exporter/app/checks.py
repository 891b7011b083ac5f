"""Checks of the exporter itself."""

from collections.abc import Iterator

from exporter.base.records import explain
from exporter.config import Config
from exporter.core.check import CheckResult, check
from exporter.core.snapshot import Snapshot


@check("survey_finished")
def survey_finished(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """A slow source, such as a cache scan, gave no result, so its checks are unknown. It is absent otherwise."""
    for status in snapshot.sources:
        if status.is_survey and status.failure:
            message = f"The checks of {status.source} could not run: {explain(status.failure)}"
            yield CheckResult.of(
                "unknown", message, "Look for a hung mount or GPU, or raise doctor.deadline.", status.source
            )


@check("config_reload")
def config_reload(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The last reload of the config file succeeded."""
    if snapshot.reload_error:
        suggestion = "Correct the file, try it with gpunode-exporter check-config, and reload again."
        yield CheckResult.of("warn", f"The old config stays in effect: {snapshot.reload_error}", suggestion)
    else:
        yield CheckResult.of("ok", "The config is valid")


CHECKS = (config_reload, survey_finished)
