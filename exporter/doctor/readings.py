"""The host, and the software and models that are meant to run on it."""

from typing import Literal

from exporter.base.records import Failure, Record

TokenOutcome = Literal["accepted", "missing", "malformed", "rejected", "no_licence", "rate_limited", "untested"]


class Host(Record, frozen=True):
    """The operating system, the CPU and the memory."""

    os: str
    kernel: str
    machine: str
    cpu_model: str
    physical_cores: int | None
    logical_cores: int | None
    memory_bytes: int
    cpu_extensions: dict[str, bool]  # empty where they are not known
    product_name: str = ""  # from the firmware. On EC2 it is the instance type


class CudaDevice(Record, frozen=True):
    """The limits that CUDA reports for one GPU."""

    multiprocessors: int
    threads_per_block: int
    shared_memory_per_block_bytes: int


class CudaStart(Record, frozen=True):
    """The result of `cuInit`. A failure's origin is `exporter` if the exporter's own environment may explain it."""

    failure: Failure | None = None
    cuda_version: tuple[int, int] | None = None
    devices: dict[str, CudaDevice] = {}
    is_first_failure: bool = False  # the try before it did not fail through a fault of the node's


class ModelStore(Record, frozen=True):
    """Says whether the Hugging Face cache can be written, and how much space it has."""

    path: str
    failure: Failure | None = None
    writable: bool | None = None
    why_not: str = ""
    volume: str = ""
    free_bytes: int | None = None


class Hub(Record, frozen=True):
    """Says whether the Hugging Face Hub answered, and whether it accepted the token."""

    endpoint: str
    state: Literal["reachable", "unreachable", "rate_limited", "offline"]
    latency_seconds: float | None = None
    token: TokenOutcome = "untested"
    detail: str = ""


class TorchBuild(Record, frozen=True):
    """What an installed PyTorch was compiled for."""

    version: str
    cuda_version: str = ""
    hip_version: str = ""
    targets: tuple[str, ...] = ()  # such as sm_90, compute_90 or gfx942; empty if not known


class Environment(Record, frozen=True):
    """What was found in one Python environment, or why it could not be read."""

    path: str
    failure: Failure | None = None
    torch: TorchBuild | None = None
    flash_attention: dict[int, str] = {}  # the package that provides each major version


class Model(Record, frozen=True):
    """Describes one model folder. A value that cannot be worked out is an empty string or None."""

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
    not_judged: str = ""  # why the weights get no size, where nothing shows that they are damaged
    kv_unknown_key: str = ""  # the key of the config that leaves the KV cache with no size
    tensor_parallel_sizes: tuple[int, ...] = ()  # those that the heads allow, in rising order


class Environments(tuple[Environment, ...]):
    """The environments of `doctor.python`."""


class Models(tuple[Model, ...]):
    """The models of `models.paths`."""
