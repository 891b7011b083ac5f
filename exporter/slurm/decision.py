"""Decides what one run of the hook does. It does no I/O, so the tests and the simulator run the same code as a node."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from exporter.slurm import old_marks
from exporter.slurm.node import NO_REASON, Node
from exporter.slurm.record import DrainRecord, record_for
from exporter.slurm.verdict import Verdict

Context = Literal["timer", "prolog", "epilog"]
NO_TEST = "true"  # a site sets RETURN_CHECK to this to resume nodes without a test


class Check(NamedTuple):
    """The state of the RETURN_CHECK that was started last."""

    outcome: Literal["none", "running", "passed", "failed", "could not run"] = "none"
    failure: str = ""  # such as "exited 226"
    healthy_since: str = ""  # `Verdict.healthy_since` at the time that the check started
    is_alive: bool = False  # one of the check's processes still has the lock file open


class Situation(NamedTuple):
    """Every input of the decision, except the node's state in Slurm."""

    context: Context
    verdict: Verdict
    saved: DrainRecord | None
    boots: frozenset[str]  # the ids of this boot, from the kernel and from the daemon
    node_name: str = ""
    drains_on_unknown: bool = False
    return_check: str = ""  # the command; empty if none is installed
    check: Check = Check()
    why_not_resumed: str = ""  # what forbids resuming the node in this run, such as a mistake in the settings

    @property
    def cause_to_drain_for(self) -> str:
        """Returns why the node must be drained now, or an empty string if nothing calls for a drain."""
        if self.context == "prolog" and self.verdict.health != "sick" and self.verdict.unconfirmed:
            return self.verdict.unconfirmed
        must_drain = self.verdict.health == "sick" or (self.verdict.health == "unknown" and self.drains_on_unknown)
        return self.verdict.line if must_drain else ""


class Decision(NamedTuple):
    """The steps that the hook must take, in the order of the fields."""

    record: DrainRecord | None = None  # to save; with None, the saved one is removed after the updates
    check: Literal["leave", "stop", "start"] = "stop"  # stopping a check also discards its result
    updates: tuple[tuple[str, str], ...] = ()  # for `scontrol update`: a state and a reason, or one of them
    message: str = ""
    keeps_jobs_away: bool = False


def needs_slurm(situation: Situation) -> bool:
    """Returns True if this run must ask Slurm for the node's state. Around a job, a healthy node seldom must."""
    if situation.context == "timer" or situation.cause_to_drain_for:
        return True
    saved = situation.saved
    if situation.context == "epilog" or saved is None:
        return False
    may_have_got_jobs = saved.was_put_back or saved.is_from_earlier_boot(situation.boots)
    return may_have_got_jobs and _must_be_put_back(saved, situation)


def decide_without_slurm(situation: Situation) -> Decision:
    """Returns the decision of a Prolog or an Epilog that lets its job pass without calling `scontrol`.

    A job that is starting shows that any drain is over, so a Prolog also removes the record and stops the check.
    """
    message = _if_unknown(situation)
    if situation.context == "epilog":
        return Decision(situation.saved, "leave", message=message)
    return Decision(None if situation.verdict.boot_id else situation.saved, message=message)


def decide(situation: Situation, node: Node) -> Decision:
    """Returns whether to drain the node, keep it drained, test it or resume it, as steps for the hook to take."""
    record, cause = _standing_record(situation, node), situation.cause_to_drain_for
    is_ours_again = record and not record.is_taken_over and node.has_refusal_as_reason and not node.is_refused
    is_held = node.is_held_by_another and not is_ours_again
    if record is None and not cause:
        # Without the daemon's boot id, it may be too soon to tell that a person has resumed the node.
        kept = None if situation.verdict.boot_id else situation.saved
        # `scontrol reboot ASAP` and NHC keep an old reason, so their drains would be mistaken for ours.
        updates = (("", NO_REASON),) if node.has_our_leftover_reason else ()
        return Decision(kept, updates=updates, message=_if_unknown(situation))
    if record:
        record = _with_owner(record, node)
    elif is_held and node.awaits_reboot_or_power and not node.is_refused:
        # Slurm ends the drain of `scontrol reboot ASAP` by itself, so a fault during it must be recorded too.
        record = _with_owner(DrainRecord.new(cause), node)
    if record or not is_held:
        record = (record or DrainRecord.new(cause)).updated(situation.verdict)
        # Slurm may clear the drain when the node registers, so it does not count as in place during a reboot.
        record = replace(record, boots=frozenset()) if node.is_rebooting else record.seen_in(situation.boots)
    if is_held or record is None:
        message = f"{situation.node_name} is not changed, as it is already out of service for '{node.reason}': {cause}"
        return Decision(record, message=message if cause else "", keeps_jobs_away=True)
    if situation.verdict.health == "sick":
        return _keep_drained(record, node, record.cause, check="stop")
    if why := _why_it_waits(situation, node, record):
        return _keep_drained(record, node, _present_words(node, record), message=why)
    if not _needs_test(record, situation):
        return _resume(node)
    return _decide_on_test(situation, node, record)


def _with_owner(record: DrainRecord, node: Node) -> DrainRecord:
    """Returns the record, updated with whether the drain is still ours, is somebody else's, or has disappeared."""
    if node.is_refused or node.has_refusal_as_reason:
        return record
    if node.is_held_by_another:
        return replace(record, is_taken_over=True)
    return replace(record, is_taken_over=False, was_put_back=record.was_put_back or not node.is_drained)


def _standing_record(situation: Situation, node: Node) -> DrainRecord | None:
    """Returns the record of the hook's drain, or None if there is no drain or a person has resumed the node."""
    saved = situation.saved
    if node.has_our_drain:
        return record_for(node.our_words.rpartition(" | ")[2], saved)
    if saved is None or node.is_held_by_another:
        return saved
    # Without a reboot, only a person can have removed the drain. During a reboot, Slurm can remove it too.
    has_rebooted = node.is_rebooting or saved.is_from_earlier_boot(situation.boots)
    return saved if has_rebooted and _must_be_put_back(saved, situation) else None


def _must_be_put_back(saved: DrainRecord, situation: Situation) -> bool:
    """Returns True if a drain that Slurm dropped in a reboot is still needed, for an open fault or for a test."""
    record = saved.updated(situation.verdict)
    if record.is_for_a_fault and not record.has_ended:
        return True
    return _needs_test(record, situation)


def _needs_test(record: DrainRecord, situation: Situation) -> bool:
    """Returns True if the node must pass the check before it resumes. With no check installed, an `ack` is enough."""
    if not record.untested or situation.return_check == NO_TEST:
        return False
    return bool(situation.return_check) or not record.is_acknowledged


def _why_it_waits(situation: Situation, node: Node, record: DrainRecord) -> str:
    """Returns why a node that is not sick is neither tested nor resumed in this run, or an empty string."""
    name, verdict = situation.node_name, situation.verdict
    if verdict.health == "unknown" or verdict.unconfirmed:
        why = f"there is no verdict: {verdict.unconfirmed or verdict.line}"
    elif not record.has_ended:
        why = "the repair is unproved, since the daemon did not see the end of the fault that drained the node. "
        why += f"Its state file may have been lost. If the node is fixed: scontrol update NodeName={name} State=UNDRAIN"
    elif situation.why_not_resumed:
        why = situation.why_not_resumed
    elif node.awaits_reboot_or_power or node.is_refused:
        why = f"Slurm has not yet rebooted it, registered it or changed its power state. Its state is {node.state}"
    elif situation.context != "timer":
        why = "only the periodic health check resumes a node, and not a Prolog or an Epilog"
    else:
        return ""
    return f"{name} stays drained: {why}"


def _decide_on_test(situation: Situation, node: Node, record: DrainRecord) -> Decision:
    """Returns the decision for a node whose fault has ended, and which must pass the check before it resumes."""
    check, verdict = situation.check, situation.verdict

    def keep_drained_as(words: str, step: Literal["leave", "stop", "start"] = "leave") -> Decision:
        return _keep_drained(record, node, f"{words} | {record.cause}", check=step)

    tokens = verdict.healthy_since, old_marks.healthy_since(verdict.document, verdict.boot_checksum)
    # A fault since the check began cancels a pass. A failure still counts until the next boot.
    if check.outcome == "failed" and check.healthy_since.startswith(f"[{verdict.boot_checksum}@"):
        record = replace(record, untested=record.untested | {"return check": "failed"})
        return keep_drained_as(f"failed: the RETURN_CHECK {check.failure}")
    outcome = check.outcome if check.healthy_since in tokens else "none"
    if outcome == "passed":
        return _resume(node, f"passed: the RETURN_CHECK exited 0 | {record.cause}")
    if check.is_alive and outcome == "running":
        return keep_drained_as("testing: the RETURN_CHECK is running")
    if check.is_alive:
        return _keep_drained(record, node, _present_words(node, record), check="stop")
    if outcome == "could not run" and record.is_acknowledged:
        return _resume(node)
    if outcome == "could not run" or not situation.return_check:
        why = f"{situation.return_check} cannot run" if situation.return_check else "no RETURN_CHECK is installed"
        how = f"scontrol update NodeName={situation.node_name} State=RESUME"
        # A check that could not run is started again, in case the cause has been fixed.
        return keep_drained_as(f"untested: {why}. To resume: {how}", "start" if situation.return_check else "leave")
    # No check has run, or one was killed, for example with slurmd. That says nothing about the GPUs.
    if node.has_no_job:
        return keep_drained_as("testing: the RETURN_CHECK is running", "start")
    return keep_drained_as("untested: the RETURN_CHECK waits for the jobs to end")


def _present_words(node: Node, record: DrainRecord) -> str:
    """Returns the hook's part of the reason: the one that Slurm has now, or a new one if Slurm dropped the drain."""
    if node.has_our_drain:
        return node.our_words
    if record.is_for_a_fault and record.has_ended:
        return f"untested: the RETURN_CHECK has not run | {record.cause}"
    return record.cause


def _keep_drained(
    record: DrainRecord,
    node: Node,
    words: str,
    *,
    check: Literal["leave", "stop", "start"] = "leave",
    message: str = "",
) -> Decision:
    """Returns a decision that drains the node with these words, and updates Slurm only if its reason differs."""
    # Slurm's words from a reboot are removed too, since the next reboot would replace a reason that has them.
    is_in_place = (
        node.is_drained and node.our_words == words and " : reboot " not in node.whole_reason[len(node.reason) :]
    )
    updates = () if is_in_place else (("DRAIN", node.reason_with(words)),)
    return Decision(record, check, updates, "" if updates else message, keeps_jobs_away=True)


def _resume(node: Node, last_words: str = "") -> Decision:
    """Returns a decision that removes the hook's drain.

    It uses UNDRAIN because, unlike RESUME, that leaves a DOWN node down. Such a node keeps a reason, and `last_words`
    become the hook's part of it.
    """
    # Some versions of Slurm would leave our reason on the node, where NHC's next drain would inherit it.
    updates = [("UNDRAIN", "" if node.is_down else NO_REASON)]
    if node.is_down and (last_words or node.has_our_drain) and node.whole_reason != node.reason_with(last_words):
        updates.insert(0, ("DRAIN", node.reason_with(last_words or node.our_words)))
    if node.is_down and node.their_words.startswith("Not responding"):
        updates.append(("DOWN", "Not responding"))  # ReturnToService=1 goes by that reason.
    return Decision(updates=tuple(updates))


def _if_unknown(situation: Situation) -> str:
    if situation.verdict.health != "unknown":
        return ""
    return f"no verdict, so {situation.node_name} is not changed: {situation.verdict.line}"
