"""The hook's own record of its drain. Slurm's reason is not enough, because a reboot, Slurm and NHC can replace it."""

from msgspec import Struct
from msgspec.structs import replace

from exporter.slurm import old_marks
from exporter.slurm.verdict import UNKNOWN, Mark, Untested, Verdict


class DrainRecord(Struct, frozen=True):
    """Why the hook drained the node, and what must happen before it resumes."""

    cause: str  # the verdict's line, with its mark
    boots: frozenset[str] = frozenset()  # the ids of the boot in which the drain was last seen in place
    has_ended: bool = False  # the daemon saw the fault end, and has since reported the node healthy
    untested: Untested = {}
    last_counted: str | None = None  # the id of the daemon's last drain that is already included in `untested`
    was_put_back: bool = False  # Slurm dropped the drain in a reboot, and may have sent jobs before it was back
    is_taken_over: bool = False  # somebody has given the drain a reason of their own

    @classmethod
    def new(cls, cause: str) -> "DrainRecord":
        """Returns the record of a new drain, in which no earlier fault is outstanding."""
        return cls(cause, has_ended=True)

    @property
    def is_for_a_fault(self) -> bool:
        """Returns True if the node was drained for a fault, and not for an unknown verdict."""
        return not self.cause.startswith(UNKNOWN)

    @property
    def is_acknowledged(self) -> bool:
        """Returns True if a person has acknowledged every fault that calls for a test."""
        return all(ending == "acknowledged" for ending in self.untested.values())

    def is_from_earlier_boot(self, boots: frozenset[str]) -> bool:
        """Returns True if the drain has not been seen in Slurm during the boot that has these ids."""
        return not (self.boots and boots <= self.boots)

    def seen_in(self, boots: frozenset[str]) -> "DrainRecord":
        """Returns the record, marked as seen in Slurm during the boot that has these ids."""
        return replace(self, boots=boots if self.is_from_earlier_boot(boots) else self.boots)

    def updated(self, verdict: Verdict) -> "DrainRecord":
        """Returns the record with what the daemon now says: how earlier faults ended, and any present one."""
        if verdict.health == "unknown":
            return self
        record = self._with_endings(verdict)
        drained_for = "" if self.has_ended else self.cause
        if verdict.health == "sick":
            return replace(record, cause=f"{verdict.line} {verdict.mark(drained_for)}", has_ended=False)
        return replace(record, has_ended=verdict.accounts_for(drained_for))

    def _with_endings(self, verdict: Verdict) -> "DrainRecord":
        """Returns the record with the GPUs to be tested for each of the daemon's drains that has newly ended."""
        ended = [drain for drain in verdict.drains if not drain["is_open"]]
        ids, mark, untested = [drain["id"] for drain in ended], Mark.find(self.cause), dict(self.untested)
        is_known = mark is not None and any(drain["id"] == mark.drain for drain in verdict.drains)
        if self.is_for_a_fault and not (self.has_ended or is_known):
            untested |= self._endings_not_listed(verdict)
        if self.last_counted is not None:
            first = ids.index(self.last_counted) + 1 if self.last_counted in ids else 0
        else:
            first = ids.index(mark.drain) if mark and mark.drain in ids else len(ids)
        for drain in ended[first:]:
            untested |= drain["untested"]
        return replace(self, untested=untested, last_counted=ids[-1] if ids else "")

    def _endings_not_listed(self, verdict: Verdict) -> Untested:
        """Returns the `untested` entries for a drain that the daemon has forgotten, or that an older release made."""
        if Mark.find(self.cause):
            return {"forgotten": "silenced"}
        if verdict.health == "sick" and verdict.accounts_for(self.cause):
            return {}  # The daemon's own record of the open drain takes its place.
        return {"": "acknowledged" if old_marks.was_acknowledged(self.cause, verdict.document) else "silenced"}


def record_for(cause: str, saved: DrainRecord | None) -> DrainRecord:
    """Returns the record of a drain whose reason gives this cause. The saved one may be lost, or out of date."""
    if saved is None:
        return DrainRecord(cause)
    if Mark.find(cause) == Mark.find(saved.cause) or cause.startswith(UNKNOWN):
        return saved
    return DrainRecord(cause, saved.boots, untested=saved.untested)
