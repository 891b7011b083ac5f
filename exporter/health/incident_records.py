"""Incidents as the daemon reports them. The commands that print them import this file, and none of the rules."""

from msgspec import Struct

from exporter.base.actions import Action


class FindingKey(Struct, frozen=True):
    """Identifies one of the open findings."""

    name: str
    gpu: str  # empty for the node as a whole


class CheckKey(Struct, frozen=True):
    """Identifies one of the checks' results."""

    name: str
    target: str


class Incident(Struct, frozen=True):
    """One fault and its effects, as `/health` reports it. Its fields can contain unescaped text from outside."""

    cause: str  # such as "GPU 3 (0000:3a:00.0, slot 2) fell off the bus"
    action: Action  # the most severe action among its findings
    since_seconds: float
    evidence: str  # of the cause, with the name of its finding
    gpus: list[str]  # the addresses of all that it affects, the cause's first
    affects: str  # those GPUs in one line
    effects: list[str]  # a line for each kind of further finding
    next_step: str
    findings: list[FindingKey]  # the cause first
    suspect_link: list[str] = []  # the GPUs at both ends of a link, if it is the suspect
    serial: str = ""  # of the GPU that is the cause
    owners: str = ""  # of the GPUs that it affects
    checks: list[CheckKey] = []  # the checks whose results this incident already explains

    @property
    def affects_others(self) -> bool:
        """Returns True if it affects a GPU that its cause does not name."""
        named = self.suspect_link or [cause.gpu for cause in self.findings[:1]]
        return not set(self.gpus).issubset(named)


class PastIncident(Incident, frozen=True):
    """An incident of the history. It has a next step only while it is open."""

    ended_seconds: float | None = None
    ended_by: list[str] = []  # each way in which its findings ended, the cause's first


class Intervention(Struct, frozen=True):
    """One ack or reset, however many findings or GPUs it covered."""

    kind: str
    at_seconds: float
    text: str
    note: str
