"""The node's findings. Every finding opens, changes and ends here, and its ending goes into the history."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from exporter.base.actions import takes_out_of_service
from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.gpu import Identity
from exporter.health.drains import Drains
from exporter.health.history import REPEAT_OFFENDER, entry_for, identity_at, keys_of, with_entry
from exporter.health.rule import ConditionRule, Fault, Rule
from exporter.health.rules import RULES
from exporter.health.state import ENDED_BY_ITSELF, AckedBy, EndedBy, Entry, Finding, RememberedGpu, State, Tracking
from exporter.health.totals import with_ended_finding, with_remedy


class Findings:
    """Keeps the findings that have not ended, and the history.

    `gpus` says which card is at each address. The caller keeps it up to date.
    """

    def __init__(self, state: State, gpus: Mapping[str, RememberedGpu]) -> None:
        self.entries = state.entries
        self.drains = Drains(state)
        self.totals = state.totals
        self._gpus = gpus
        self._findings: dict[tuple[str, str], Finding] = {}
        self._by_gpu: dict[str, dict[str, Finding]] = {}  # the findings, by address and then by name
        for finding in state.findings:
            self._put(finding)

    def __iter__(self) -> Iterator[Finding]:
        return iter(list(self._findings.values()))

    def get(self, name: str, gpu: str) -> Finding | None:
        return self._findings.get((name, gpu))

    def of(self, gpu: str) -> list[Finding]:
        return list(self._by_gpu.get(gpu, {}).values())

    def new_finding(self, rule: Rule, gpu: str, now: Moment, age_seconds: float = 0) -> Finding:
        """Returns a new finding that began this long ago. It is not stored, and `with_fault` has yet to fill it in."""
        since = round(now.wall_seconds - age_seconds, 3)
        tracking = Tracking(since_boot_seconds=now.boot_seconds - age_seconds)
        return Finding(rule.name, gpu, "", "none", "", since, since, tracking=tracking)

    def with_fault(self, finding: Finding, fault: Fault, config: Config, at: Moment) -> Finding:
        """Returns the finding as it is once its fault has been seen again. It is not stored."""
        rule, before = RULES[finding.name], finding.tracking
        tracking = replace(
            before,
            own_action=fault.action or rule.action,
            events=fault.events,
            parts=fault.parts,
            peers=fault.peers,
            possible_peers=fault.possible_peers,
            is_effect=fault.is_effect,
            next_step=fault.next_step,
            baseline=max(fault.baseline, before.baseline),
            last_seen_boot_seconds=at.boot_seconds,
            has_come_back=before.has_come_back or before.clean_readings > 0,
            was_reset=False,
            predates_exporter=False,
            clean_readings=0,
            clean_seconds=0,
            loaded_seconds=0,
            is_excused=before.is_excused and set(fault.events) <= set(before.events),
        )
        return replace(
            finding,
            serial=self._card(finding).serial,
            action=rule.action_for(fault.action, config),
            evidence=fault.evidence,
            last_seen_seconds=at.wall_seconds,
            level=fault.level,
            suspended=False,
            tracking=tracking,
        )

    def store(self, finding: Finding, now: Moment) -> None:
        """Adds or replaces a finding.

        If its action no longer drains the node, the history records the period in which it did.
        """
        before = self.get(finding.name, finding.gpu)
        if before and before.drains and not takes_out_of_service(finding.action):
            self.drains.record_ending(before, "cleared", by_a_person=False)
            self.totals = with_remedy(self.totals, before, "cleared")
            if before.tracking.incident:
                self._record_ending(before, "cleared", now)
        self._put(finding)

    def end(self, finding: Finding, ended_by: EndedBy, now: Moment, *, by_a_person: bool = False) -> None:
        """Removes a finding, and records how it ended in the history, the totals and the open drain."""
        del self._findings[finding.name, finding.gpu]
        del self._by_gpu[finding.gpu][finding.name]
        self.drains.record_ending(finding, ended_by, by_a_person=by_a_person)
        self.totals = with_remedy(self.totals, finding, ended_by)
        # A hidden finding was counted, and went into the history, when it was hidden.
        if finding.is_open:
            self.totals = with_ended_finding(self.totals, finding.name, ended_by)
            self._record_ending(finding, ended_by, now)

    def suspend(self, finding: Finding, ended_by: EndedBy, now: Moment) -> None:
        """Ends a finding whose rule or GPU the config now leaves out.

        If no reading could detect the fault again, the finding is kept hidden, and reopens if the config changes back.
        """
        self.end(finding, ended_by, now, by_a_person=True)
        if not (finding.acknowledged or RULES[finding.name].is_always_visible):
            self.store(replace(finding, suspended=True), now)

    def acknowledge(self, finding: Finding, acked_by: AckedBy, now: Moment) -> None:
        """Ends a finding because a person ran `ack`.

        If its condition may still be present, the finding is kept hidden, so that it reopens only if it gets worse.
        """
        finding, rule = self._findings[finding.name, finding.gpu], RULES[finding.name]
        self.end(finding, "false_alarm" if acked_by.is_false_alarm else "ack", now, by_a_person=True)
        self.record_ack(finding, acked_by, now)
        if acked_by.is_false_alarm and finding.tracking.incident:
            self._discount_false_alarm(finding)
        if finding.name == REPEAT_OFFENDER:
            self._forgive_incidents(finding, now)
        elif isinstance(rule, ConditionRule) and rule.opens != "at once":
            self.store(replace(finding, acknowledged=True, tracking=replace(finding.tracking, incident=0)), now)

    def record_ack(self, finding: Finding, acked_by: AckedBy, now: Moment) -> None:
        card = self._card(finding)
        entry = Entry("ack", round(now.wall_seconds, 3), finding.gpu, card.serial or finding.serial, card.uuid)
        self.record(replace(entry, name=finding.name, note=acked_by.note, user=acked_by.user))

    def record(self, entry: Entry) -> None:
        self.entries = with_entry(self.entries, entry, self._gpus)

    def _put(self, finding: Finding) -> None:
        self._findings[finding.name, finding.gpu] = finding
        self._by_gpu.setdefault(finding.gpu, {})[finding.name] = finding

    def _record_ending(self, finding: Finding, ended_by: EndedBy, now: Moment) -> None:
        entry = entry_for(finding, self._card(finding))
        if ended_by == "removal" and finding.name == "gpu_missing":
            entry = replace(entry, incident=0)  # A card that was taken out on purpose has not failed.
        self.record(replace(entry, ended_seconds=round(now.wall_seconds, 3), ended_by=ended_by))

    def _discount_false_alarm(self, finding: Finding) -> None:
        """Stops a false alarm from counting towards `repeat_offender`, or its effects that ended by themselves.

        The incident still counts through any finding that is open, or that needed a repair or a plain `ack`.
        """
        for key in self.entries.keys() & keys_of(finding.gpu, self._card(finding)):
            entries = list(self.entries[key])
            for place, entry in enumerate(entries):
                if entry.incident == finding.tracking.incident and entry.ended_by in ("false_alarm", *ENDED_BY_ITSELF):
                    entries[place] = replace(entry, incident=0)
            self.entries = self.entries | {key: tuple(entries)}

    def _forgive_incidents(self, offender: Finding, now: Moment) -> None:
        """Stops a card's past incidents, and the one that is going on, from counting towards `repeat_offender`."""
        for key in self.entries.keys() & keys_of(offender.gpu, self._card(offender)):
            self.entries = self.entries | {key: tuple(replace(entry, incident=0) for entry in self.entries[key])}
        for finding in self.of(offender.gpu):
            if finding.tracking.incident:
                self.store(replace(finding, tracking=replace(finding.tracking, is_forgiven=True)), now)

    def _card(self, finding: Finding) -> Identity:
        return identity_at(self._gpus, finding.gpu)
