"""Decides what the check in NHC says. NHC drains a node while a check fails, and resumes it once all of them pass."""

from typing import NamedTuple

from exporter.slurm.decision import Situation
from exporter.slurm.node import PREFIX, Node
from exporter.slurm.record import DrainRecord, record_for


class NhcDecision(NamedTuple):
    """The result of NHC's check. It fails if there is a record, and the record's cause is then its message."""

    record: DrainRecord | None
    message: str = ""  # for the log


def decide_for_nhc(situation: Situation, node: Node | None) -> NhcDecision:
    """Returns whether NHC's check fails. `node` is None if `scontrol` failed.

    No RETURN_CHECK runs, because NHC resumes the node by itself.
    """
    record, verdict = _standing_record(situation, node), situation.verdict
    if record is None and not situation.cause_to_drain_for:
        return NhcDecision(None, verdict.line if verdict.health == "unknown" else "")
    record = (record or DrainRecord.new(situation.cause_to_drain_for)).updated(verdict).seen_in(situation.boots)
    if verdict.health == "sick":
        return NhcDecision(record)
    if verdict.health == "unknown":
        why = verdict.line
    elif not record.has_ended:
        why = "the repair is unproved, since the daemon did not see the end of the fault"
    elif situation.why_not_resumed:
        why = situation.why_not_resumed
    else:
        return NhcDecision(None)
    return NhcDecision(record, f"the node stays drained: {why}")


def _standing_record(situation: Situation, node: Node | None) -> DrainRecord | None:
    """Returns the record of the drain, or None if there is no drain or a person has resumed the node.

    The saved record is needed because NHC replaces our reason when another of its checks fails.
    """
    saved = situation.saved
    if node and node.has_our_nhc_drain:
        return record_for(node.reason.partition(PREFIX)[2], saved)
    if saved and node and node.is_in_service and not saved.is_from_earlier_boot(situation.boots):
        return None
    return saved
