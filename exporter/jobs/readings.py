"""What is known of each job. A job is a Slurm job or a pod."""

from msgspec import Struct

from exporter.base.actions import Action


class JobFinding(Struct, frozen=True):
    """A finding that began on a job's GPU, or on the node, while the job ran."""

    name: str
    gpu: str  # empty for the node as a whole
    action: Action


class JobRecord(Struct, frozen=True):
    """One job on this node, as the `jobs` command shows it. A total that could not be measured is None."""

    slurm_job: str = ""
    namespace: str = ""
    pod: str = ""  # the pod's uid, if the kubelet has not named it
    user: str = ""
    account: str = ""
    gpus: tuple[str, ...] = ()  # the PCI address of each GPU that it has held
    started_seconds: float = 0
    ended_seconds: float | None = None  # None while it runs
    gpu_seconds: float = 0
    busy_seconds: float | None = None
    energy_joules: float | None = None
    throttled_seconds: float | None = None
    findings: tuple[JobFinding, ...] = ()  # each incident's cause comes before its effects
    application_xids: tuple[tuple[str, int], ...] = ()  # by GPU and code; these raise no finding
