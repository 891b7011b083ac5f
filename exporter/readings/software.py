"""The host, and the software and models that are meant to run on it."""

from typing import Literal

from exporter.readings.base import Failure, Record


class Host(Record, frozen=True):
    os: str
    kernel: str
    machine: str
    cpu_model: str
    physical_cores: int | None
    logical_cores: int | None
    memory_bytes: int
    cpu_extensions: dict[str, bool]  # empty where they are not known


class CudaDevice(Record, frozen=True):
    multiprocessors: int
    threads_per_block: int
    shared_memory_per_block_bytes: int


class CudaStart(Record, frozen=True):
    """What came of `cuInit`."""

    failure: Failure | None = None
    cuda_version: tuple[int, int] | None = None
    devices: dict[str, CudaDevice] = {}


class ModelStore(Record, frozen=True):
    """The Hugging Face cache."""

    path: str
    failure: Failure | None = None
    writable: bool | None = None
    why_not: str = ""
    volume: str = ""
    free_bytes: int | None = None


TokenOutcome = Literal["accepted", "missing", "malformed", "rejected", "no_licence", "rate_limited", "untested"]


class Hub(Record, frozen=True):
    endpoint: str
    state: Literal["reachable", "unreachable", "rate_limited", "offline"]
    latency_seconds: float | None = None
    token: TokenOutcome = "untested"
    detail: str = ""


class TorchBuild(Record, frozen=True):
    version: str
    cuda_version: str = ""
    hip_version: str = ""
    targets: tuple[str, ...] = ()  # such as sm_90, compute_90 or gfx942; empty if not known


class Environment(Record, frozen=True):
    path: str
    failure: Failure | None = None
    torch: TorchBuild | None = None
    flash_attention: dict[int, str] = {}  # the package that provides each major version


class Model(Record, frozen=True):
    """Text is empty, and a number None, where no rule is known."""

    name: str
    path: str
    failure: Failure | None = None
    architecture: str = ""
    task: str = ""
    feed_forward: str = ""
    attention: str = ""
    formats: tuple[str, ...] = ()
    kv_bytes_per_token: int | None = None
    weight_bytes: int | None = None
    complete: bool | None = None
    file_problems: tuple[str, ...] = ()
