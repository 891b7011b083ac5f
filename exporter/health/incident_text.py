"""Puts incidents into words: the cause, the GPUs that it affects, its effects, and one next step."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from itertools import groupby

from msgspec.structs import replace

from exporter.base.actions import worst
from exporter.core.gpu import Identity, gpu_name
from exporter.health.cause_words import LINK_WORDS, WORDS, cause_in_words
from exporter.health.causes import Group, grouped
from exporter.health.incident_records import FindingKey, Incident
from exporter.health.next_steps import incident_step
from exporter.health.state import Finding

# Up to this many GPUs each get a line, or their full names. More are listed together, by index.
MOST_NAMED_IN_FULL = 2
MOST_ADDRESSES = 8


class GpuNames:
    """Names a node's GPUs. One whose identity is not known is named by its address."""

    def __init__(self, identities: Mapping[str, Identity]) -> None:
        self._identities = identities
        # Each vendor numbers its GPUs from 0, and a GPU that is lost gives up its index.
        self._index_counts = Counter(identity.index for identity in identities.values())

    def full(self, address: str) -> str:
        """Returns a GPU's index, address and slot, or "The node" for an empty address."""
        if not address:
            return "The node"
        identity = self._identities.get(address, Identity())
        return gpu_name(address, identity.index, identity.slot)

    def short(self, addresses: Collection[str]) -> str:
        """Returns a short name for several GPUs, such as "GPUs 0-2, 5".

        It uses addresses if an index is unknown or is not unique.
        """
        if "" in addresses:
            return "The node"
        noun = "GPU" if len(addresses) == 1 else "GPUs"
        indexes = []
        for address in addresses:
            index = self._identities.get(address, Identity()).index
            if index is not None and self._index_counts[index] == 1:
                indexes.append(index)
        if len(indexes) == len(addresses):
            return f"{noun} {_ranges(indexes)}"
        listed = ", ".join(sorted(addresses)[:MOST_ADDRESSES])
        if len(addresses) > MOST_ADDRESSES:
            return f"{noun} {listed} and {len(addresses) - MOST_ADDRESSES} more"
        return f"{noun} {listed}"

    def in_one_line(self, addresses: list[str]) -> str:
        if not addresses:
            return "the whole node"
        if len(addresses) <= MOST_NAMED_IN_FULL:
            return " and ".join(map(self.full, addresses))
        return self.short(addresses)


def incidents_in(findings: Collection[Finding], identities: Mapping[str, Identity] | None = None) -> list[Incident]:
    """Returns the findings as incidents, most severe first. It needs their `tracking`, but no reading.

    `identities` gives the index and slot of the GPU at each address, where they are known.
    """
    names = GpuNames(identities or {})
    return [replace(describe_group(group, names), next_step=incident_step(group)) for group in grouped(findings)]


def describe_group(group: Group, names: GpuNames) -> Incident:
    """Returns the incident in words. Its next step is left empty, since one that has ended has none."""
    cause, *others = group.findings
    gpus = list(dict.fromkeys(finding.gpu for finding in group.findings if finding.gpu))
    evidence, serial = f"{cause.evidence} [{cause.name}]", cause.serial
    if group.link:
        one_end, other_end = map(names.full, group.link)
        link = "XGMI link" if cause.name.startswith("xgmi_") or "XGMI" in cause.evidence else "NVLink"
        headline = f"The {link} between {one_end} and {other_end} {LINK_WORDS[cause.name]}"
        ends = [finding for finding in group.findings if finding.name == cause.name]
        others = [finding for finding in others if finding.name != cause.name]
        seen = "; ".join(f"{names.short([end.gpu])}: {end.evidence}" for end in ends)
        evidence, serial = f"{seen} [{cause.name}]", ""
    else:
        headline = f"{names.full(cause.gpu)} {cause_in_words(cause)}"
    return Incident(
        cause=headline,
        action=worst(*(finding.action for finding in group.findings)),
        since_seconds=min(finding.since_seconds for finding in group.findings),
        evidence=evidence,
        gpus=gpus,
        affects=names.in_one_line(gpus),
        effects=_effects(others, names),
        next_step="",
        findings=[FindingKey(finding.name, finding.gpu) for finding in group.findings],
        suspect_link=list(group.link),
        serial=serial,
    )


def _effects(findings: Iterable[Finding], names: GpuNames) -> list[str]:
    """Returns a line for each finding's evidence. Many GPUs that have one finding share a line."""
    gpus_by_name: dict[str, dict[str, list[str]]] = {}
    for finding in findings:
        gpus_by_name.setdefault(finding.name, {}).setdefault(finding.evidence, []).append(finding.gpu)
    lines = []
    for name, gpus_by_evidence in gpus_by_name.items():
        if len(gpus_by_evidence) > MOST_NAMED_IN_FULL:
            all_gpus = [gpu for gpus in gpus_by_evidence.values() for gpu in gpus]
            lines.append(f"{names.short(all_gpus)}: each {WORDS.get(name, 'has it')} [{name}]")
        else:
            lines += [f"{names.short(gpus)}: {evidence} [{name}]" for evidence, gpus in gpus_by_evidence.items()]
    return lines


def _ranges(numbers: Iterable[int]) -> str:
    """Returns numbers in order, with each run of three or more as a range: "0-2, 4, 5"."""
    words = []
    for _, pairs in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ", ".join(words)
