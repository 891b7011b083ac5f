"""Builds the node's open incidents, each with the jobs that it affects and the failed checks that it explains."""

from msgspec.structs import replace

from exporter.core.check import CheckResult
from exporter.core.report import Report
from exporter.health.causes import Group, grouped
from exporter.health.incident_records import CheckKey, Incident
from exporter.health.incident_text import GpuNames, describe_group
from exporter.health.next_steps import incident_step
from exporter.health.repeated_checks import GPU_CHECKS, repeats
from exporter.health.verdict import open_findings
from exporter.owners.ownership import owners_in_words, ownership_in


def open_incidents(report: Report) -> list[Incident]:
    """Returns the open findings as incidents, with the most severe first."""
    groups = grouped(open_findings(report.snapshot))
    if not groups:
        return []
    names = GpuNames({gpu.address: gpu.identity for gpu in report.snapshot.gpus})
    incidents = []
    for group, repeated in zip(groups, _repeated_checks(groups, report), strict=True):
        incident = describe_group(group, names)
        checks = [CheckKey(finding.name, finding.gpu) for finding in group.findings]
        checks += [CheckKey(result.name, result.target) for result in repeated]
        unread = [result.target for result in repeated if result.name in GPU_CHECKS]
        gpus = list(dict.fromkeys(incident.gpus + unread))
        incidents.append(
            replace(
                incident,
                gpus=gpus,
                affects=names.in_one_line(gpus),
                effects=[*incident.effects, *_lines_for(repeated, group, names)],
                next_step=incident_step(group),
                owners=owners_in_words(report.derive(ownership_in), *gpus),
                checks=checks,
            )
        )
    return incidents


def _repeated_checks(groups: list[Group], report: Report) -> list[list[CheckResult]]:
    """Returns, for each incident, the failed checks that it explains. A check belongs to one incident at most."""
    repeated: list[list[CheckResult]] = [[] for _ in groups]
    for result in report.results:
        if result.status == "ok" or result.advisory or result.action != "none":
            continue
        explaining = [place for place, group in enumerate(groups) if repeats(result, group, report.snapshot)]
        of_its_gpu = [place for place in explaining if groups[place].findings[0].gpu == result.target]
        if explaining:
            repeated[(of_its_gpu or explaining)[0]].append(result)
    return repeated


def _lines_for(results: list[CheckResult], group: Group, names: GpuNames) -> list[str]:
    """Returns a line of text for each failed check, except on GPUs already reported as missing or unresponsive."""
    absent = {finding.gpu for finding in group.findings if finding.name in ("gpu_missing", "gpu_unresponsive")}
    by_name: dict[str, list[CheckResult]] = {}
    for result in results:
        if result.target not in absent:
            by_name.setdefault(result.name, []).append(result)
    lines = []
    for name, alike in by_name.items():
        if name not in GPU_CHECKS:
            lines.append(f"{alike[0].message} [{name}]")
            continue
        messages = {result.message for result in alike}
        message = messages.pop() if len(messages) == 1 else GPU_CHECKS[name]
        lines.append(f"{names.short([result.target for result in alike])}: {message} [{name}]")
    return lines
