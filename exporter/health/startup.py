"""Brings a saved state into a new run of the exporter, in the same boot or a later one."""

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.config.constants import LONGEST_PAUSE_SECONDS
from exporter.health import baseline, path_state, totals
from exporter.health.causes import AT_ONCE_SECONDS
from exporter.health.findings import Findings
from exporter.health.migration import with_boot_times
from exporter.health.rules import RULES
from exporter.health.state import State


def is_new_boot(saved: State, boot_id: str, now: Moment) -> bool:
    """Returns True if the boot id has changed or, when either id is unknown, if the boot clock has gone back."""
    if saved.boot_id and boot_id:
        return saved.boot_id != boot_id
    return (saved.running_at_boot_seconds or 0) > now.boot_seconds


def restore(saved: State, boot_id: str, now: Moment) -> State:
    """Returns the state with which a run begins."""
    state = replace(with_boot_times(saved, now), boot_id=boot_id or saved.boot_id)
    if is_new_boot(saved, boot_id, now):
        return _after_reboot(state, now)
    if state.paused_until_boot_seconds is None:
        return state
    latest_end = now.boot_seconds + LONGEST_PAUSE_SECONDS
    return replace(state, paused_until_boot_seconds=min(state.paused_until_boot_seconds, latest_end))


def _after_reboot(state: State, now: Moment) -> State:
    last_running_at = state.running_at_boot_seconds or 0
    findings = Findings(state, state.gpus)
    findings.drains.record_possible_reset()
    findings.drains.update(findings, now)  # An earlier release kept no drains.
    for finding in findings:
        if finding.acknowledged or RULES[finding.name].ends_with_reboot:
            findings.end(finding, "reboot", now)
        else:
            # Move the start back so that findings keep their order, and none is grouped with one of the new boot.
            since = (finding.tracking.since_boot_seconds or 0) - last_running_at - AT_ONCE_SECONDS
            tracking = replace(finding.tracking, since_boot_seconds=since, last_seen_boot_seconds=0, was_reset=True)
            findings.store(replace(finding, tracking=tracking), now)
    # The time that the reboot took is not counted as time without the fault.
    shift = now.boot_seconds - last_running_at
    return State(
        state.version,
        state.boot_id,
        gpus={address: baseline.after_reboot(gpu) for address, gpu in state.gpus.items()},
        excluded_gpus={
            address: baseline.after_reboot(gpu) for address, gpu in state.excluded_gpus.items() if findings.of(address)
        },
        path=path_state.after_reboot(state.path),
        findings=tuple(findings),
        entries=findings.entries,
        drains=findings.drains.all,
        totals=totals.after_reboot(findings.totals, now),
        last_incident=state.last_incident,
        clock_corrections=state.clock_corrections,
        has_read_log=state.has_read_log,
        drained_at_boot_seconds=now.boot_seconds if state.is_drained else None,
        cleared_at_boot_seconds={name: at + shift for name, at in state.cleared_at_boot_seconds.items()},
    )
