"""JIT caches, and the cuFFT probe that shows what CUDA's saves."""

from typing import Literal

from exporter.readings.base import Failure, Record

CacheKind = Literal["cuda", "triton", "inductor", "vllm", "flashinfer", "cupy", "miopen", "comgr", "rocfft"]
Problem = Literal[
    "disabled",
    "no_path",
    "maxsize_too_small",
    "maxsize_invalid",
    "unwritable",
    "index_unwritable",
    "no_locks",
    "lock_stuck",
    "no_space",
    "network_filesystem",
    "unresponsive",
]
Blindness = Literal["no_permission", "no_such_user", "environment_unreadable", "not_judged"]


class Judgement(Record, frozen=True):
    """Enums and numbers alone, so that the privileged helper can hand it over. An unjudged problem has no key."""

    kind: CacheKind
    problems: dict[Problem, bool] = {}
    blind: Blindness | None = None
    filesystem: str = ""  # one of `sources.mounts.FILESYSTEMS`, or "other"
    exists: bool | None = None
    size_bytes: int | None = None
    entries: int | None = None
    limit_bytes: int | None = None
    limit_assumed: bool | None = None
    lookup_seconds: float | None = None

    @property
    def found(self) -> list[Problem]:
        return [problem for problem, present in self.problems.items() if present]


class Cache(Record, frozen=True):
    """A judgement, with whose it is and what a person needs to act on it."""

    judgement: Judgement
    origin: Literal["self", "user", "path", "workload"]
    user: str = ""
    path: str = ""
    details: dict[Problem, str] = {}

    @property
    def name(self) -> str:
        who = {"self": "self", "path": f"path:{self.path}"}.get(self.origin, f"{self.origin}:{self.user}")
        return f"{who}:{self.judgement.kind}"


class HelperStatus(Record, frozen=True):
    failure: Failure | None = None
    left_out: int = 0


class Probe(Record, frozen=True):
    """The state of the cuFFT probe for one model of GPU."""

    gpu: str
    outcome: Literal["ok", "skipped", "failed"]
    reason: str = ""
    stage: str = ""
    detail: str = ""
    warm_seconds: float | None = None
    disabled_seconds: float | None = None
    succeeded_at_seconds: float | None = None
    failures: int = 0
