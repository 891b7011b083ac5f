"""Decides which of a node's findings are causes and which are effects.

`grouped` puts each effect under its cause, for everything that a person reads. `with_first_faults` chooses the fault
that raises each incident's critical alert. It merges more findings than `grouped` does, because a notification cannot
be taken back: unrelated faults that begin together raise only one alert.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from exporter.base.actions import ACTIONS, Action, takes_out_of_service, worst
from exporter.base.clock import Moment
from exporter.health.history import REPEAT_OFFENDER
from exporter.health.state import Finding, FirstFault

# Findings that begin within this time of each other can have one cause. A GPU can take a minute or two to time out.
AT_ONCE_SECONDS = 300
# Faults that begin within this time of each other are one incident, whatever they are.
SAME_MOMENT_SECONDS = 3
# An effect waits this long before it raises an alert, so that its cause can appear and raise the alert instead.
EFFECT_WAIT_SECONDS = 120
# One failing GPU can cause these on the other GPUs of its XGMI hive or baseboard.
SPREADING_FINDINGS = ("gpu_unresponsive", "gpu_missing", "fell_off_bus", "reset_failed", "gpu_start_failed")
# Cooling, power or a switch can cause these on many nodes at once, so they raise no critical alert for one node.
NO_CRITICAL_ALERT_PREFIXES = (
    "thermal_slowdown",
    "power_brake",
    "rdma_port_",
    "rdma_other_port_down",
    "rdma_errors_rising",
)
# These findings belong to the node, but one of its GPUs often turns out to be the cause.
NODE_EFFECTS = ("fatal_error_on_node", "cuda_unusable", "gpus_too_few")
# The next step for a driver version mismatch, which is not the fault of any GPU. Saved findings are recognised by this
# text, so it must not change.
RELOAD = "The driver's library and its kernel module differ, as after an upgrade. Drain the node and reboot it."
# These neither follow from another kind of fault nor lead to one, and each has a repair of its own.
INDEPENDENT_PREFIXES = (
    "thermal_slowdown", "power_brake", "pcie_narrow", "pcie_path_", "ecc_disabled", "inforom_corrupt"
)  # fmt: skip
LINK_FINDINGS = ("link_down", "xgmi_uncorrectable", "xgmi_corrected_rising", "link_errors_rising", "link_recovering")
# One failing GPU can block the driver for the other GPUs, which then get these findings.
STALLED_FINDINGS = ("gpu_unresponsive", "reset_failed", "gpu_start_failed")
NVSWITCH_FINDINGS = ("sxid_serious", "nvswitch_missing")
# A failed PCIe switch or baseboard causes several of these at once, and can make GPUs disappear too.
BUS_FINDINGS = ("pcie_fatal_error", "rdma_card_missing", *NVSWITCH_FINDINGS)
NVLINK_EVENTS = ("74", "nvlink_fatal")
OFF_THE_BUS_XID = "79"


class Member(NamedTuple):
    """A fault that is part of an incident, and the fault that began that incident."""

    fault: Finding
    first_fault: FirstFault


class Group(NamedTuple):
    """The findings of one incident. The first is its cause."""

    findings: list[Finding]
    link: tuple[str, ...] = ()  # the GPUs at both ends of one link, if that link is the suspect


def is_effect(finding: Finding) -> bool:
    """Returns True if the finding often follows from another fault."""
    return finding.tracking.is_effect or finding.name in NODE_EFFECTS


def causes_first(findings: Collection[Finding]) -> list[Finding]:
    """Returns a node's findings in order, with the likeliest cause first."""
    worst_cause: dict[str, Action] = {}
    for finding in findings:
        if not finding.tracking.is_effect:
            worst_cause[finding.gpu] = worst(finding.action, worst_cause.get(finding.gpu, "none"))

    def place(finding: Finding) -> tuple[object, ...]:
        # The GPU with the most severe cause comes first, starting with its earliest finding. `gpu_unresponsive` comes
        # later, because a GPU that stops responding has often logged why. Among effects, the GPU that has lost the most
        # links is the likeliest cause of its peers' losses.
        return (
            not takes_out_of_service(finding.action),
            finding.tracking.is_effect,
            not finding.gpu,
            -ACTIONS.index(worst_cause.get(finding.gpu, "none")),
            finding.name == REPEAT_OFFENDER,
            finding.name == "gpu_unresponsive",
            -finding.level if finding.name == "link_down" else 0,
            _began_at(finding),
            finding.gpu,
        )

    return sorted(findings, key=place)


def may_cause(other: Finding, effect: Finding) -> bool:
    """Returns True if a finding of the node or of another GPU can explain this effect."""
    if other.gpu == effect.gpu or other.name == REPEAT_OFFENDER or other.name.startswith("rdma_"):
        return False
    # A GPU that has lost all its links takes one from each of its peers.
    return not other.tracking.is_effect or (other.name == effect.name == "link_down" and other.level > effect.level)


def began_within(seconds: float, first: Finding, second: Finding) -> bool:
    return abs(_began_at(first) - _began_at(second)) <= seconds


def grouped(findings: Collection[Finding]) -> list[Group]:
    """Groups the findings into incidents, most severe first. Each finding is in exactly one group."""
    ordered = causes_first(findings)
    of_links = [finding for finding in ordered if finding.name in LINK_FINDINGS]
    others = [finding for finding in ordered if finding.name not in LINK_FINDINGS]
    link_sets = _joined_by_links(of_links)
    logged_for_links = _logged_by_both_ends(link_sets, others)
    grouping, followers = _Grouping(), []
    for finding in others:
        if _can_lead(finding) and finding not in logged_for_links:
            grouping.add_cause(finding)
        else:
            followers.append(finding)
    for ends in link_sets:
        grouping.add_links(ends)
    for finding in followers:
        grouping.add_follower(finding)
    places = {(finding.gpu, finding.name): place for place, finding in enumerate(ordered)}
    return sorted(grouping.groups, key=lambda group: min(places[each.gpu, each.name] for each in group.findings))


def is_off_the_bus(finding: Finding) -> bool:
    return finding.name in ("gpu_missing", "fell_off_bus") or OFF_THE_BUS_XID in finding.tracking.events


class _Grouping:
    """Builds the groups. Causes are added first, then faulty links, and then all that may follow from either."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self._serious: list[Group] = []  # those that can explain another finding
        self._by_place: dict[str, Group] = {}  # those groups, by the address of each GPU or device that they are about
        self._by_kind: dict[tuple[str, ...], Group] = {}  # the latest with each kind of cause
        # These two are keyed by `id(group)`, to avoid searching a large group: its findings for each GPU, and whether
        # it has lost a GPU.
        self._findings_of: dict[tuple[int, str], list[Finding]] = {}
        self._with_lost_gpu: set[int] = set()

    def add_cause(self, cause: Finding) -> None:
        """Adds a finding that can explain others to a related group, or starts a new group with it."""
        group = self._group_on_same_device(cause) or self._alike(cause) or self._explaining(cause)
        self._add([cause], group)

    def add_links(self, ends: list[Finding]) -> None:
        """Adds the findings of links that share GPUs. They follow from a fault of one of those GPUs, if it has one."""
        first = ends[0]
        gpus = sorted({end.gpu for end in ends})
        peers = {peer for end in ends for peer in end.tracking.peers}
        for address in (*gpus, *sorted(peers)):
            group = self._by_place.get(address)
            if group and _can_take_links_down(self._own_findings(group, address)):
                self._add(ends, group)
                return
        if len(gpus) == 2 and peers.issubset(gpus):
            self._add(ends, None, link=tuple(gpus))
        elif peers:
            self._add(ends, None)
        else:
            self._add(ends, self._explaining(first) or self._alike(first))

    def add_follower(self, finding: Finding) -> None:
        """Adds an effect, a finding that is only watched, or one that is independent of all other kinds."""
        group = self._group_on_same_device(finding)
        if group is None or not _may_join_on_same_device(finding, group, self._own_findings(group, finding.gpu)):
            group = self._explaining(finding) or self._alike(finding)
        self._add([finding], group)

    def _own_findings(self, group: Group, gpu: str) -> list[Finding]:
        return self._findings_of.get((id(group), gpu), [])

    def _group_on_same_device(self, finding: Finding) -> Group | None:
        """Returns the group that already has a serious finding on the same GPU or device, if there is one."""
        return next((self._by_place[place] for place in _places(finding) if place in self._by_place), None)

    def _alike(self, finding: Finding) -> Group | None:
        """Returns the group in which another GPU has the same finding. Two causes must also have begun together."""
        group = self._by_kind.get(_kind(finding))
        if group is None or group.link or group.findings[0].tracking.peers or finding.name == REPEAT_OFFENDER:
            return None
        if _is_serious(finding) and not finding.name.startswith(INDEPENDENT_PREFIXES):
            return group if began_within(AT_ONCE_SECONDS, finding, group.findings[-1]) else None
        return group

    def _explaining(self, finding: Finding) -> Group | None:
        """Returns the group elsewhere on the node that explains the finding and began nearest to it in time."""
        if not (is_effect(finding) or finding.name in (*STALLED_FINDINGS, *BUS_FINDINGS, "link_down")):
            return None
        groups = [
            group
            for group in self._serious
            if _explains(group.findings[0], finding, has_lost_gpu=id(group) in self._with_lost_gpu)
        ]
        return min(groups, key=lambda group: abs(_began_at(group.findings[0]) - _began_at(finding)), default=None)

    def _add(self, findings: list[Finding], group: Group | None, link: tuple[str, ...] = ()) -> None:
        """Adds findings to a group, or else makes a new group of them."""
        first = findings[0]
        if group is None:
            group = Group([], link)
            self.groups.append(group)
            self._by_kind[_kind(first)] = group
            if _can_explain_others(first):
                self._serious.append(group)
        group.findings.extend(findings)
        for finding in findings:
            self._findings_of.setdefault((id(group), finding.gpu), []).append(finding)
            if _is_of_a_lost_gpu(finding):
                self._with_lost_gpu.add(id(group))
        for finding in filter(_can_explain_others, findings):
            for place in _places(finding):
                self._by_place.setdefault(place, group)


def _joined_by_links(findings: list[Finding]) -> list[list[Finding]]:
    """Splits link findings into sets, so that findings about one link, or about links to one GPU, are together."""
    sets: dict[int, tuple[set[str], list[Finding]]] = {}  # by the place of the set's last finding
    set_of_gpu: dict[str, int] = {}
    by_gpu: dict[str, list[Finding]] = {}
    for finding in findings:
        by_gpu.setdefault(finding.gpu, []).append(finding)
    for place, finding in enumerate(findings):
        gpus = {finding.gpu, *finding.tracking.peers, *_likely_peers(finding, by_gpu)}
        joined = []
        for other_place in sorted({set_of_gpu[gpu] for gpu in gpus if gpu in set_of_gpu}):
            other_gpus, others = sets.pop(other_place)
            gpus |= other_gpus
            joined += others
        sets[place] = gpus, [*joined, finding]
        set_of_gpu |= dict.fromkeys(gpus, place)
    return [causes_first(joined) for _, joined in sets.values()]


def _likely_peers(finding: Finding, by_gpu: dict[str, list[Finding]]) -> list[str]:
    """Returns the GPUs that the finding's link may lead to, and whose own link to it may have failed at that time."""
    peers = []
    for peer in finding.tracking.possible_peers:
        for other in by_gpu.get(peer, ()):
            may_lead_back = finding.gpu in (other.tracking.peers or other.tracking.possible_peers)
            if may_lead_back and began_within(AT_ONCE_SECONDS, finding, other):
                peers.append(peer)
    return peers


def _logged_by_both_ends(link_sets: list[list[Finding]], findings: list[Finding]) -> list[Finding]:
    """Returns the errors that the two ends of a faulty link have both logged, and that no other GPU has."""
    pairs = [{end.gpu for end in ends} for ends in link_sets]
    by_kind: dict[tuple[str, ...], list[Finding]] = {}
    for finding in findings:
        if finding.tracking.events and not (finding.name in SPREADING_FINDINGS or is_off_the_bus(finding)):
            by_kind.setdefault(_kind(finding), []).append(finding)
    logged = []
    for alike in by_kind.values():
        if len(alike) == 2 and {finding.gpu for finding in alike} in pairs:
            logged += alike
    return logged


def _may_join_on_same_device(finding: Finding, group: Group, own: list[Finding]) -> bool:
    """Returns True if a finding belongs to the incident that its GPU or device is already part of.

    `own` are that GPU's findings in the incident. If they are only effects of a fault elsewhere, or of a faulty link,
    the GPU's unrelated warnings stay separate.
    """
    if finding.name.startswith(INDEPENDENT_PREFIXES):
        return False
    if is_effect(finding) or finding.name in ("gpu_slow", REPEAT_OFFENDER) or (group.link and finding.tracking.events):
        return True
    return any(_can_lead(other) and other.name not in LINK_FINDINGS for other in own)


def _explains(cause: Finding, finding: Finding, *, has_lost_gpu: bool) -> bool:
    """Returns True if the incident with this cause, of another GPU or of the node, can explain this finding."""
    at_once = began_within(AT_ONCE_SECONDS, cause, finding)
    if finding.name in BUS_FINDINGS:
        return at_once and (cause.name in BUS_FINDINGS or has_lost_gpu)
    if cause.name.startswith("rdma_"):
        return False
    if finding.name in STALLED_FINDINGS:
        return at_once
    if _began_at(cause) > _began_at(finding) + AT_ONCE_SECONDS:
        return False
    if finding.name == "gpus_too_few":
        return has_lost_gpu
    takes_links = has_lost_gpu or cause.name in NVSWITCH_FINDINGS
    if finding.name == "link_down":
        return takes_links
    if finding.tracking.events and finding.tracking.events[0] in NVLINK_EVENTS:
        return takes_links or at_once
    return at_once or not is_effect(cause)


def has_lost_a_gpu(group: Group) -> bool:
    """Returns True if one of the incident's GPUs has left the bus, hangs or cannot be started."""
    return any(map(_is_of_a_lost_gpu, group.findings))


def _is_of_a_lost_gpu(finding: Finding) -> bool:
    return finding.name in SPREADING_FINDINGS or is_off_the_bus(finding)


def _can_take_links_down(own: list[Finding]) -> bool:
    """Returns True if a GPU with these findings has stopped or logged a fatal error. Bad memory leaves links up."""
    return any(finding.tracking.events or finding.name in (*SPREADING_FINDINGS, *BUS_FINDINGS) for finding in own)


def _can_lead(finding: Finding) -> bool:
    """Returns True if the finding can be the cause of an incident with other findings in it."""
    return _can_explain_others(finding) and not is_effect(finding)


def _can_explain_others(finding: Finding) -> bool:
    return _is_serious(finding) and not finding.name.startswith((*INDEPENDENT_PREFIXES, REPEAT_OFFENDER))


def _is_serious(finding: Finding) -> bool:
    """Returns True if the finding drains the node, or would if the config had not changed its action."""
    return takes_out_of_service(worst(finding.action, finding.tracking.own_action or "none"))


def _places(finding: Finding) -> list[str]:
    """Returns the addresses of the GPU or of the other devices that a finding is about."""
    if finding.gpu:
        return [finding.gpu]
    return [part.partition("/")[0] for part in finding.tracking.parts]


def _kind(finding: Finding) -> tuple[str, ...]:
    """Returns the finding's name and first event, which are equal for the same fault on different GPUs."""
    return finding.name, *finding.tracking.events[:1]


def with_first_faults(findings: Collection[Finding], before: Iterable[Finding], now: Moment) -> list[Finding]:
    """Returns the findings, with `first_fault` set on each one that needs a critical alert.

    `before` are the findings from before this update, so that an incident continues when one fault replaces another.
    """
    members = {}
    for fault in before:
        if fault.tracking.first_fault:
            members[fault.gpu, fault.name] = Member(fault, fault.tracking.first_fault)
    faults = causes_first([finding for finding in findings if _needs_a_critical_alert(finding)])
    if members or not all(_waits_for_its_cause(fault, now) for fault in faults):
        for fault in sorted(faults, key=is_effect):
            if (fault.gpu, fault.name) not in members:
                members[fault.gpu, fault.name] = Member(fault, _first_fault_for(fault, members.values(), now))

    result = []
    for finding in findings:
        member = members.get((finding.gpu, finding.name))
        first_fault = member.first_fault if member and _needs_a_critical_alert(finding) else None
        result.append(replace(finding, tracking=replace(finding.tracking, first_fault=first_fault)))
    return result


def _first_fault_for(fault: Finding, members: Collection[Member], now: Moment) -> FirstFault:
    """Returns the first fault of the incident that a new fault joins or begins."""
    for _, first_fault in members:
        if first_fault.gpu == fault.gpu:
            return first_fault
    for other, first_fault in members:
        # An effect that has only just begun does not stop a cause on the same GPU from raising its own alert.
        if other.gpu == fault.gpu and not _waits_for_its_cause(other, now):
            return first_fault
    if members and is_effect(fault):
        return max(members, key=lambda member: _began_at(member.fault)).first_fault
    for other, first_fault in members:
        if _share_a_cause(fault, other):
            return first_fault
    return FirstFault(fault.gpu, fault.name, fault.action, fault.since_seconds)


def _share_a_cause(fault: Finding, other: Finding) -> bool:
    """Returns True if a new cause began so soon after a fault elsewhere on the node that they are one incident."""
    may_spread = fault.name in SPREADING_FINDINGS or not fault.gpu or not other.gpu
    if may_spread or (_kind(fault) == _kind(other) and not is_effect(other)):
        return began_within(AT_ONCE_SECONDS, fault, other)
    return began_within(SAME_MOMENT_SECONDS, fault, other)


def _needs_a_critical_alert(finding: Finding) -> bool:
    return finding.drains and not finding.name.startswith(NO_CRITICAL_ALERT_PREFIXES)


def _waits_for_its_cause(fault: Finding, now: Moment) -> bool:
    return is_effect(fault) and now.boot_seconds - _began_at(fault) < EFFECT_WAIT_SECONDS


def _began_at(finding: Finding) -> float:
    return finding.tracking.since_boot_seconds or 0
