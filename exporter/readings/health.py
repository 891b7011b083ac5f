"""Events, findings, and what is remembered of them. `State` is the format of the state file."""

from typing import Literal, get_args

from exporter.readings.base import Failure, Record, Vendor
from exporter.readings.gpu import Identity

Action = Literal["none", "watch", "drain", "reset", "reboot", "replace"]
ACTIONS: tuple[Action, ...] = get_args(Action)
STATE_VERSION = 1


def worst(*actions: Action) -> Action:
    return max(actions, key=ACTIONS.index, default="none")


def takes_out_of_service(action: Action) -> bool:
    return ACTIONS.index(action) >= ACTIONS.index("drain")


class Tally(Record, frozen=True):
    """How often a GPU has had an event. An Xid is named by its number."""

    gpu: str
    event: str
    count: int
    last_at_seconds: float


class Finding(Record, frozen=True):
    name: str
    gpu: str  # empty for the node as a whole
    serial: str
    action: Action
    evidence: str
    since_seconds: float
    last_seen_seconds: float
    level: float = 1
    # It is kept, out of sight, so that only a worse level raises it again.
    acknowledged: bool = False


class PastFinding(Record, frozen=True):
    name: str
    gpu: str
    action: Action
    evidence: str
    since_seconds: float
    ended_seconds: float
    ended_by: str


class RememberedGpu(Record, frozen=True):
    vendor: Vendor
    identity: Identity
    # The energy counter starts again when a GPU is reset or its driver reloaded, even while the exporter is stopped.
    energy_joules: float = 0
    most_links_up: int = 0


class State(Record, frozen=True):
    version: int
    boot_id: str = ""
    kernel_log_cursor: int = -1
    paused_until_seconds: float = 0
    gpus: dict[str, RememberedGpu] = {}
    tallies: tuple[Tally, ...] = ()
    findings: tuple[Finding, ...] = ()
    history: dict[str, tuple[PastFinding, ...]] = {}  # by serial

    @property
    def open_findings(self) -> list[Finding]:
        standing = (finding for finding in self.findings if not finding.acknowledged)
        return sorted(
            standing, key=lambda finding: (-ACTIONS.index(finding.action), finding.since_seconds, finding.gpu)
        )


class Health(Record, frozen=True):
    state: State
    kernel_log_failure: Failure | None = None
    kernel_log_overruns: int = 0
    state_problem: str = ""
    lacks_state_dir: bool = False
