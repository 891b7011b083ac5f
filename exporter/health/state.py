"""Events, findings, and what is remembered of them. `State` is the format of the state file.

A time is on the wall clock, for display, unless its name ends in `boot_seconds`. A field that has a default may be
missing from the file.
"""

from functools import cached_property
from typing import Literal, NamedTuple, get_args

from msgspec import Struct, field

from exporter.base.actions import Action, takes_out_of_service
from exporter.base.records import Failure, Record
from exporter.core.gpu import Identity, Vendor
from exporter.health.path_state import RememberedPath

STATE_VERSION = 1
NEVER = -1.0  # a boot time that is earlier than any other
# The ways in which a finding ends, in order of how much had to be done about it.
EndedBy = Literal["cleared", "quiet time", "false_alarm", "config", "ack", "reset", "reboot", "removal"]
ENDED_BY: tuple[EndedBy, ...] = get_args(EndedBy)
ENDED_BY_ITSELF = ("cleared", "quiet time")
EndingCounts = dict[str, dict[str, int]]  # by a finding's name, and then by how it ended


class EventCount(Record, frozen=True):
    """How often a GPU has had an event since the boot. An Xid is named by its number."""

    gpu: str  # empty for the node as a whole
    event: str
    count: int
    last_at_seconds: float
    last_at_boot_seconds: float = 0


class FirstFault(Record, frozen=True):
    """The fault that began an incident, as it was at the time. The incident's alert takes its labels from this."""

    gpu: str  # empty for the node as a whole
    name: str
    action: Action
    since_seconds: float


class Tracking(Record, frozen=True):
    """The tracker's own data about a finding, used to group it and to end it. It is saved, but not shown."""

    own_action: Action | None = None  # before `health.actions`
    events: tuple[str, ...] = ()  # the events that opened it, oldest first
    parts: tuple[str, ...] = ()  # the ports, links or devices that it is about, each starting with a PCI address
    peers: tuple[str, ...] = ()  # the GPUs at the far ends of its faulty links
    possible_peers: tuple[str, ...] = ()  # the GPUs that a faulty link may lead to, if its far end is not known
    is_effect: bool = False
    next_step: str = ""  # if it is not the rule's usual one
    baseline: float = 0  # what a healthy GPU would show, in case its siblings come to fail too
    since_boot_seconds: float | None = None  # negative if it began in an earlier boot
    last_seen_boot_seconds: float = 0
    has_come_back: bool = False  # the fault is intermittent, so it must stay away for `health.window` to clear
    was_reset: bool = False  # or rebooted, since the fault was last seen
    predates_exporter: bool = False  # it was logged long before the log was first read, and so is only watched
    # Since the fault was last seen, and counting only readings that could have shown it:
    clean_readings: float = 0  # a reading that closely follows another counts as a fraction
    clean_seconds: float = 0
    loaded_seconds: float = 0
    incident: int = 0  # while it drains a GPU, the number of that GPU's incident
    is_excused: bool = False  # the node, a job or another GPU caused it
    is_forgiven: bool = False  # `repeat_offender` was acknowledged during its incident
    first_fault: FirstFault | None = None  # set while it needs a critical alert, and is not waiting for its cause

    @property
    def counts_as_incident(self) -> bool:
        return self.incident > 0 and not (self.is_excused or self.is_forgiven)


class Finding(Record, frozen=True):
    """A fault that a rule has seen, and that has not ended."""

    name: str
    gpu: str  # empty for the node as a whole
    serial: str
    action: Action
    evidence: str
    since_seconds: float
    last_seen_seconds: float
    level: float = 1
    acknowledged: bool = False  # it is hidden, and kept so that only a worse level opens it again
    suspended: bool = False  # it is hidden for as long as the config leaves out its rule or its GPU
    tracking: Tracking = Tracking()

    @property
    def is_open(self) -> bool:
        return not (self.acknowledged or self.suspended)

    @property
    def drains(self) -> bool:
        return self.is_open and takes_out_of_service(self.action)


class PastFinding(Record, frozen=True):
    """A finding that has ended, as `/health` gives it."""

    name: str
    gpu: str
    action: Action
    evidence: str
    since_seconds: float
    ended_seconds: float
    ended_by: str


class Entry(Record, frozen=True):
    """One entry of the history: a finding, an acknowledgement of one, or a reset."""

    kind: Literal["finding", "ack", "reset"]
    at_seconds: float
    gpu: str = ""  # its address then; empty for the node
    serial: str = ""
    uuid: str = ""
    name: str = ""
    action: Action = "none"
    evidence: str = ""
    ended_seconds: float | None = None
    ended_by: str | None = None
    note: str = ""
    user: str = ""
    incident: int = 0  # the incident's number, if the finding counts against the GPU
    tracking: Tracking = Tracking()  # only what it takes to group the finding with others, and to give its next step


class AckedBy(Record, frozen=True):
    """Who acknowledged something, and why."""

    user: str = ""
    note: str = ""
    is_false_alarm: bool = False


class RememberedGpu(Record, frozen=True):
    """What is known of a GPU from before the latest reading."""

    vendor: Vendor
    identity: Identity
    most_links_up: int = 0
    most_pcie_lanes: int = 0
    link_peers: dict[int, str] = {}
    mig_enabled: bool = False
    persistence_mode: bool | None = None
    was_on_bus: bool | None = None
    fatal_errors: int | None = None
    read_at_boot_seconds: float = 0
    unbound_at_boot_seconds: float | None = None  # when it lost its driver, if it has not got it back
    reset_at_boot_seconds: float = NEVER  # when its last reset, rebind or driver load began


class LineMark(Record, frozen=True):
    """Identifies the last line with an event in a log file, so that it can be found again."""

    checksum: int
    previous_checksum: int  # of the line with an event before it
    index: int  # among the file's lines with an event, from 1
    uptime: float | None  # as its prefix gives it


class Drain(Struct, frozen=True):
    """A period in which the node has had findings that take it out of service, as `/health` reports it."""

    id: str
    is_open: bool = True
    is_settled_by_reboot: bool = True  # each of its findings would end with a reboot, or show again after it
    may_have_been_reset: bool = False  # it has seen a reset or a reboot, or a pause in which one can be done by hand
    # The faults that were not seen to clear, by GPU address (empty for the node). The value is "acknowledged" if a
    # person ended the fault, or "silenced" if it went away after a possible reset.
    untested: dict[str, str] = {}


class OpenDrain(Record, frozen=True):
    """The drain that is being counted. It stays open until the verdict is good."""

    finding: str  # the name of the one that began it
    ended_by: EndedBy = "cleared"  # the biggest intervention that any of its findings has needed so far
    counted_at_seconds: float = 0
    counted_at_boot_seconds: float = 0


class Totals(Record, frozen=True):
    """The counters that survive a reboot. A drain is counted under the name of the finding that began it."""

    findings_ended: EndingCounts = {}
    drains: dict[str, int] = {}
    drain_seconds: dict[str, float] = {}
    drains_ended: EndingCounts = {}
    open_drain: OpenDrain | None = None


class State(Record, frozen=True, dict=True):
    """All that survives a restart of the daemon."""

    version: int
    boot_id: str = ""
    kernel_log_cursor: int = -1
    paused_until_seconds: float = 0
    gpus: dict[str, RememberedGpu] = {}
    excluded_gpus: dict[str, RememberedGpu] = {}  # left out by the config, or passed through to a guest
    path: RememberedPath = RememberedPath()
    event_counts: tuple[EventCount, ...] = field(default=(), name="tallies")
    findings: tuple[Finding, ...] = ()
    entries: dict[str, tuple[Entry, ...]] = {}  # the history, by each card's UUID, or else its serial or address
    last_incident: int = 0
    drains: tuple[Drain, ...] = ()
    totals: Totals = field(default_factory=Totals)
    clock_corrections: dict[int, float] = {}  # by incident: how far the wall clock was stepped after it began
    last_counted_line: LineMark | None = None  # for a log with no sequence numbers
    # Earlier releases saved this instead of `last_counted_line`: how often each line was counted, by its checksum.
    counted_lines: dict[str, int] | None = None
    paused_until_boot_seconds: float | None = None
    running_at_boot_seconds: float | None = None
    log_read_at_boot_seconds: float = 0
    has_read_log: bool = False  # in this boot or an earlier one
    drained_at_boot_seconds: float | None = None  # when a finding that drains was last open
    cleared_at_boot_seconds: dict[str, float] = {}  # by a finding's name and GPU, with a space between

    @cached_property
    def open_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_open]

    @cached_property
    def findings_by_gpu(self) -> dict[str, list[Finding]]:
        """Returns the findings, open or hidden, of each GPU that has any. The node's own have an empty address."""
        by_gpu: dict[str, list[Finding]] = {}
        for finding in self.findings:
            by_gpu.setdefault(finding.gpu, []).append(finding)
        return by_gpu

    @property
    def is_drained(self) -> bool:
        return any(finding.drains for finding in self.findings)


class Pending(Struct, frozen=True):
    """A fault that is present and would drain the node, but has not yet lasted long enough to open a finding."""

    name: str
    gpu: str  # empty for the node as a whole
    evidence: str
    may_be_a_glitch: bool = False  # one odd reading after a good one, which leaves the verdict as it was


class Unread(NamedTuple):
    """A reading that the verdict needs, and that has failed. A rule may answer this in place of UNKNOWN."""

    why: str
    gpu: str = ""
    suspected: str = ""  # the finding that will open if the node's own failure is repeated
    broken_rule: str = ""  # the rule's name, if it raised an error


class Health(Record, frozen=True):
    """The state as a Snapshot carries it, with the pending faults and failures that may make it incomplete."""

    state: State
    # Either of these makes the verdict unknown, unless a finding drains the node or the fault may be a glitch.
    pending: tuple[Pending, ...] = ()
    unread: tuple[Unread, ...] = ()
    kernel_log_failure: Failure | None = None
    kernel_log_overruns: int = 0
    is_kernel_log_behind: bool = False  # it has lines that have not been read yet
    state_problem: str = ""
    keeps_no_state: bool = False


class LogBatch(Record, frozen=True):
    """The lines from one read of the kernel log. Most lines that are not from a driver are left out."""

    lines: tuple[bytes, ...] = ()
    is_backlog: bool = False  # they were there before the exporter started
    is_from_start: bool = False
    is_catching_up: bool = False  # they were there when the log was opened, or opened again
    is_incomplete: bool = False  # the reader has not yet reached the end that it last measured
    line_numbers: tuple[int, ...] = ()  # of each line in the log
    file_modified_seconds: float | None = None  # as it was when the file was opened; None for a device
