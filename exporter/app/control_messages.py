"""The requests that commands send over the control socket, and the daemon's reply."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from exporter.config.constants import LONGEST_NAME, LONGEST_NOTE, LONGEST_PAUSE_SECONDS

# The daemon resumes by itself this long after a reset began, whatever has become of the command.
RESET_PAUSE_SECONDS = 600
MAX_JOB_GPUS = 256
JOB_ID_PATTERN = r"\A[0-9]{1,12}\Z"
SlurmJobId = Annotated[str, Meta(pattern=JOB_ID_PATTERN)]
Note = Annotated[str, Meta(max_length=LONGEST_NOTE)]
Name = Annotated[str, Meta(min_length=1, max_length=LONGEST_NAME)]


class Pause(Struct, tag=True):
    """Asks the daemon to release the GPUs for this long."""

    seconds: Annotated[float, Meta(gt=0, le=LONGEST_PAUSE_SECONDS)]


class Resume(Struct, tag=True):
    """Asks the daemon to end a pause."""


class Acknowledge(Struct, tag=True):
    """Asks the daemon to end the open findings that match. None matches any GPU, or any finding."""

    gpu: str | None
    finding: str | None
    note: Note = ""
    sudo_user: Name | None = None
    is_false_alarm: bool = False


class Removed(Struct, tag=True):
    """Tells the daemon that a GPU, an RDMA card or an NVSwitch was taken out on purpose, and is no longer expected."""

    gpu: str
    note: Note = ""
    sudo_user: Name | None = None


class BeginReset(Struct, tag=True):
    """Asks the daemon to plan a reset of these GPUs, or of all if none is named, and to pause for it.

    The reply's document has the `groups` to reset, and the FinishReset to send afterwards as `finish`. The connection
    stays open until then. If it closes first, the daemon resumes and records nothing.
    """

    gpus: tuple[str, ...]
    installed_tools: tuple[str, ...]  # the vendors' tools that are on the caller's PATH


class FinishReset(Struct, tag=True):
    """Tells the daemon which GPUs the vendor's tool has reset, and asks it to resume.

    It carries all that the daemon needs, so that one which has restarted during the reset can act on it too.
    """

    gpus: tuple[str, ...]
    began_at_boot_seconds: float
    earlier_pause_end_boot_seconds: float  # of a pause that someone began before the reset, or 0


class History(Struct, tag=True):
    """Asks for the history of a slot or a card, or else of the whole node."""

    name: Name | None


class Evidence(Struct, tag=True):
    """Asks for everything that is recorded about one card."""

    name: Name


class Jobs(Struct, tag=True):
    """Asks for the records of one Slurm job or pod, or else of all that the node has kept."""

    job_id: Name | None


class HealthQuery(Struct, tag=True):
    """Asks for the JSON of /health. If a fresh reading takes longer than `patience_seconds`, the last one is used."""

    patience_seconds: float


class JobStarted(Struct, tag=True):
    """Tells the daemon that Slurm has given these devices to a job. The hook does not wait for the reply."""

    job_id: SlurmJobId
    devices: Annotated[tuple[Name, ...], Meta(min_length=1, max_length=MAX_JOB_GPUS)]
    user: Note = ""
    uid: Annotated[str, Meta(pattern=r"\A[0-9]{0,12}\Z")] = ""
    account: Note = ""
    sluid: Note = ""
    time_limit_at_seconds: float = 0  # 0 if Slurm does not say
    may_have_no_cgroup: bool = False
    partition: Note = ""


class JobEnded(Struct, tag=True):
    """Tells the daemon that a job has ended, and asks for its totals in one line."""

    job_id: SlurmJobId


class Reply(Struct):
    """Says whether the daemon did what was asked, with a message for the person who asked."""

    done: bool
    message: str
    document: dict[str, Any] = {}


Request = (
    Pause
    | Resume
    | Acknowledge
    | Removed
    | BeginReset
    | FinishReset
    | History
    | Evidence
    | Jobs
    | HealthQuery
    | JobStarted
    | JobEnded
)
