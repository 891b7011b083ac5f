"""The daemon's part in `gpunode-exporter reset`. The command runs the vendor's tool, and the daemon never does."""

from msgspec import to_builtins

from exporter.app.control_messages import RESET_PAUSE_SECONDS, BeginReset, FinishReset, Reply
from exporter.app.reset_plan import ResetRefusedError, chosen_gpus, plan_reset
from exporter.app.sampler import Sampler
from exporter.base.clock import current_moment, time_in_words
from exporter.base.records import explain
from exporter.health.rules import RULES
from exporter.health.state import Finding
from exporter.health.verdict import describe, open_findings


async def begin_reset(sampler: Sampler, request: BeginReset) -> tuple[Reply, FinishReset | None]:
    """Plans the reset on a fresh reading, and pauses the daemon unless the reset is refused.

    Returns the reply and, if it paused, a request that ends the reset without recording any GPU. If the daemon was
    already paused, it resumes for the reading, and that pause is restored afterwards.
    """
    await sampler.first_snapshot()
    earlier_pause_end = 0.0
    try:
        chosen = chosen_gpus(request, await sampler.snapshot())
        if paused_until := sampler.paused_until:
            earlier_pause_end = current_moment().boot_seconds_at(paused_until)
            await sampler.resume()
        groups = plan_reset(chosen, await sampler.fresh_snapshot(), sampler.health.reported.state.gpus, sampler.config)
    except ResetRefusedError as error:
        await _restore_pause(sampler, earlier_pause_end)
        return Reply(False, str(error)), None
    warning = ""
    # A worker that is stuck on a hung GPU must not prevent that GPU's reset. The vendor's tool decides.
    if stuck := await sampler.pause(RESET_PAUSE_SECONDS):
        warning = f"These processes of the exporter are stuck in the driver, and may hold a GPU: {stuck}"
    finish = FinishReset((), 0, earlier_pause_end)
    return Reply(True, warning, to_builtins({"groups": groups, "finish": finish})), finish


async def finish_reset(sampler: Sampler, request: FinishReset) -> Reply:
    """Records the GPUs that were reset, and resumes. The reply has problems in its message, and notes for the user."""
    await sampler.first_snapshot()
    if recorded := [address for address in request.gpus if address in sampler.health.reported.state.gpus]:
        await sampler.record_reset(recorded, request.began_at_boot_seconds)
    snapshot = await sampler.resume()
    notes = []
    if recorded:
        notes = [_status_of(finding) for finding in open_findings(snapshot)] or ["No finding is open."]
    if await _restore_pause(sampler, request.earlier_pause_end_boot_seconds):
        notes.append(f"The pause from before the reset continues until {time_in_words(sampler.paused_until)}.")
    problems = []
    for gpu in snapshot.gpus:
        if gpu.failure and gpu.address in recorded:
            problems.append(f"GPU {gpu.address} cannot be read after the reset: {explain(gpu.failure)}")
    return Reply(not problems, "\n".join(problems), {"notes": notes})


def _status_of(finding: Finding) -> str:
    if finding.tracking.was_reset and finding.tracking.clean_readings and RULES[finding.name].ending != "load":
        return f"No longer seen, and will clear if the next reading agrees: {finding.name}: {describe(finding)}"
    return f"Still open: {finding.name}: {describe(finding)}"


async def _restore_pause(sampler: Sampler, end_boot_seconds: float) -> bool:
    """Pauses the daemon until `end_boot_seconds` and returns True, or returns False if that time has passed."""
    seconds = end_boot_seconds - current_moment().boot_seconds
    if seconds > 0:
        await sampler.pause(seconds)
    return seconds > 0
