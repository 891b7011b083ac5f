"""Reads the files, judges each boot, and makes a verdict from the latest boot's findings."""

from collections.abc import Iterable
from typing import NamedTuple

from exporter.base.actions import Action, takes_out_of_service, worst
from exporter.config import Config
from exporter.explain.boots import Boot, TimedEvent, boots_of, is_order_assumed
from exporter.explain.files import STDIN, Damaged, Refused, blocks_of, oldest_first
from exporter.explain.judge import EVENT_OF_CONDITION, findings_of
from exporter.explain.segments import SegmentReader
from exporter.health.causes import causes_first
from exporter.health.kernel_lines import KernelLine
from exporter.health.state import Finding

NO_FAULT = "no fault is open in this log, but the log alone cannot show that a node is healthy"


class JudgedBoot(NamedTuple):
    """The findings that were open at the end of one boot's log, with the causes first."""

    findings: list[Finding]
    events: list[TimedEvent]

    def last_line_of(self, finding: Finding) -> KernelLine | None:
        """Returns the last line of the first event that raised the finding."""
        name = next(iter(finding.tracking.events), EVENT_OF_CONDITION.get(finding.name))
        lines = (line for event, line in self.events if event.event == name and finding.gpu in ("", event.gpu))
        return next(lines, None)


class Explanation(NamedTuple):
    """The verdict of a log. `status` is as in `health`, and `boots` run from the latest to the earliest."""

    status: str
    action: Action
    reason: str
    boots: tuple[JudgedBoot, ...] = ()
    notes: tuple[str, ...] = ()


def explain_files(names: Iterable[str], config: Config) -> Explanation:
    """Returns the verdict. If a log was read only in part, it is unknown unless a finding drains the node."""
    reader, gaps = SegmentReader(), []
    for name in oldest_first(names):
        label = "stdin" if name == STDIN else name
        try:
            reader.read(name, blocks_of(name))
        except Damaged as error:
            gaps.append(f"{label}: {error}")
        except Refused as error:
            return Explanation("unknown", "none", f"{label}: {error}")
    boots = boots_of(reader.segments)
    try:
        judged = tuple(_judged(boot, config) for boot in boots)
    except Refused as error:
        return Explanation("unknown", "none", str(error))
    gaps += _input_problems(reader, boots)
    notes = _notes(reader, boots)

    findings = judged[0].findings if judged else []
    action = worst(*(finding.action for finding in findings))
    if takes_out_of_service(action):
        return Explanation("error", action, _reason(findings), judged, (*gaps, *notes))
    if gaps:
        return Explanation("unknown", "none", gaps[0], judged, (*gaps[1:], *notes))
    return Explanation("warn" if findings else "ok", action, _reason(findings), judged, tuple(notes))


def _judged(boot: Boot, config: Config) -> JudgedBoot:
    events = boot.events()
    return JudgedBoot(causes_first(findings_of(events, config)), events)


def _reason(findings: list[Finding]) -> str:
    if not findings:
        return NO_FAULT
    cause = findings[0]
    subject = f"GPU {cause.gpu}" if cause.gpu else "The node"
    more = f" (and {len(findings) - 1} more)" if len(findings) > 1 else ""
    return f"{cause.name}: {subject}: {cause.evidence}{more}"


def _input_problems(reader: SegmentReader, boots: list[Boot]) -> list[str]:
    """Returns the reasons why this text may contain an open fault that was not found."""
    problems = []
    if reader.damaged_line:
        advice = "Put each line back as the kernel wrote it, with nothing before its time"
        problems.append(f'a line that may show a fault was changed in copying: "{reader.damaged_line}". {advice}')
    hosts = sorted({host.decode().partition(".")[0] for host in reader.hosts} - {"localhost"})
    if len(hosts) > 1:
        problems.append(f"the lines are from several machines, such as {hosts[0]} and {hosts[1]}. Give one at a time")
    if any(boot.runs_backwards() for boot in boots):
        problems.append("the dates run backwards. Give the oldest line first")
    return problems


def _notes(reader: SegmentReader, boots: list[Boot]) -> list[str]:
    notes = []
    if is_order_assumed(boots):
        notes.append("no dates show which file has the latest boot, so it is taken to be the last one named")
    if reader.quoted_lines:
        notes.append(f"lines that quote a driver without the kernel's prefix were not counted: {reader.quoted_lines}")
    return notes
