"""Every config key, with its type, default and description. The config reference is generated from this file."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from exporter.base.actions import Action
from exporter.config.constants import DEFAULT_CONTROL_SOCKET, DEFAULT_PORT, LogFormat, LogLevel

CacheKind = Literal[
    "cuda", "triton", "inductor", "inductor_headers", "torch_extensions", "vllm", "flashinfer", "cupy", "miopen",
    "miopen_db", "comgr", "rocfft",
]  # fmt: skip


def about(description: str) -> Meta:
    return Meta(description=description)


def written_as(form: str) -> Meta:
    """Names the parser in `config.forms` that reads a value."""
    return Meta(extra={"form": form})


Duration = Annotated[float, written_as("duration")]
PositiveDuration = Annotated[float, written_as("duration above zero")]
ListenAddress = Annotated[str, written_as("address")]
PciAddress = Annotated[str, written_as("PCI address")]
AbsolutePath = Annotated[str, written_as("absolute path")]
ConditionType = Annotated[str, written_as("node condition")]
MetricPrefix = Annotated[str, written_as("metric prefix")]
FamilyPattern = Annotated[str, written_as("metric name")]
FindingName = Annotated[str, written_as("finding")]
ThresholdName = Annotated[str, written_as("finding with a threshold")]


class Section(Struct, frozen=True):
    """An immutable group of config keys."""


class Web(Section, frozen=True):
    """These keys say where the daemon listens, and which metrics it leaves out."""

    listen_address: Annotated[
        tuple[ListenAddress, ...],
        about(
            "The addresses to listen on: `:port`, `host:port` or `[ipv6]:port`. `:port` means every IPv4 and IPv6 "
            "address. A change needs a restart."
        ),
    ] = (f":{DEFAULT_PORT}",)
    disabled_families: Annotated[
        tuple[FamilyPattern, ...],
        about("Metrics to leave out of `/metrics`. `*` matches any text, as in `gpunode_link_*`."),
    ] = ()

    def __post_init__(self) -> None:
        if not self.listen_address:
            raise ValueError("listen_address must name at least one address")


class Log(Section, frozen=True):
    """These keys set the log's level and format."""

    level: Annotated[
        LogLevel, about("The least severe messages to log. `debug` also shows what vendor libraries print to stderr.")
    ] = "info"
    format: Annotated[LogFormat, about("The format of the log on stderr. `json` writes one object on each line.")] = (
        "console"
    )


class Sampling(Section, frozen=True):
    """These keys say when the GPUs are read, and how long a worker may take."""

    deadline: Annotated[PositiveDuration, about("How long each GPU has to answer. GPUs are read in parallel.")] = 2.0
    share_window: Annotated[
        Duration,
        about(
            "Requests that arrive within this time of the start of a reading share that reading. With 0, each request "
            "takes its own, and each one counts towards confirming a finding."
        ),
    ] = 1.0
    idle_interval: Annotated[PositiveDuration, about("How often the GPUs are read when nobody scrapes.")] = 15.0
    startup_deadline: Annotated[
        PositiveDuration, about("How long one-off commands and `/-/ready` wait for a vendor library to start.")
    ] = 5.0
    terminate_after: Annotated[
        PositiveDuration,
        about("How long a worker process, which calls the vendor's library, may be stuck before it gets SIGTERM."),
    ] = 60.0
    kill_after: Annotated[PositiveDuration, about("How long after SIGTERM a worker gets SIGKILL.")] = 30.0
    max_backoff: Annotated[Duration, about("The longest wait before a failed worker process is started again.")] = 60.0
    ignore_gpus: Annotated[
        tuple[PciAddress, ...],
        about("GPUs that the exporter neither reads nor reports as missing, such as a display card."),
    ] = ()
    sysfs: Annotated[AbsolutePath, about("Where sysfs is mounted.")] = "/sys"
    procfs: Annotated[AbsolutePath, about("Where the host's procfs is mounted.")] = "/proc"


class Amd(Section, frozen=True):
    """These keys say how AMD GPUs are read."""

    enabled: Annotated[bool, about("Whether AMD GPUs are read and expected.")] = True
    backend: Annotated[
        Literal["auto", "amdsmi", "sysfs"],
        about(
            "Where [AMD values](gpus.md) come from. `auto` uses both sysfs and the AMD SMI library. The other two "
            "have no fallback."
        ),
    ] = "auto"
    rocm_path: Annotated[
        AbsolutePath | None,
        about(
            "The folder that contains `lib/libamd_smi.so` and `share/amd_smi`. If it is unset, the usual ROCm folders "
            "are searched."
        ),
    ] = None
    slot_order: Annotated[
        Literal["auto", "port", "firmware"],
        about(
            "How the driver orders XGMI links in its metrics table, which decides the peer GPU of each link. `auto` "
            "names peers only where the order is certain."
        ),
    ] = "auto"


class Nvidia(Section, frozen=True):
    """These keys say how NVIDIA GPUs are read."""

    enabled: Annotated[bool, about("Whether NVIDIA GPUs are read and expected.")] = True
    gpm: Annotated[
        bool,
        about(
            "Whether SM, tensor, DRAM and PCIe activity are read from GPU Performance Monitoring, on Hopper and later."
        ),
    ] = True


class DataPathSettings(Section, frozen=True):
    """These keys say which parts of the [data path](data-path.md) are monitored."""

    rdma: Annotated[bool, about("Whether InfiniBand and RoCE ports are monitored.")] = True
    pcie: Annotated[
        bool, about("Whether PCIe errors, and the PCIe links between the CPU and each GPU or RDMA card, are monitored.")
    ] = True
    nvswitch: Annotated[bool, about("Whether NVSwitches and their errors (SXids) are monitored.")] = True


class WatchedPath(Section, frozen=True):
    """One entry of `jit_cache.paths`."""

    path: AbsolutePath
    kind: CacheKind = "cuda"
    user: str | None = None


class JitCache(Section, frozen=True):
    """These keys say which JIT caches are checked, and within what limits."""

    enabled: Annotated[bool, about("Whether the daemon checks [JIT caches](../guides/jit-caches.md).")] = True
    users: Annotated[tuple[str, ...], about("Users, by name or uid, whose default cache folders are checked.")] = ()
    paths: Annotated[
        tuple[WatchedPath, ...],
        about(
            "Cache folders to check. An entry can be just a path: `kind` defaults to `cuda`, and `user` to the "
            "folder's owner."
        ),
    ] = ()
    workloads: Annotated[
        bool,
        about(
            "Whether the daemon reads the report of `cache-helper`, which checks the caches of running GPU processes. "
            "Their users' names then appear in `/metrics`."
        ),
    ] = False
    helper_report: Annotated[AbsolutePath, about("The file that `cache-helper` writes and the daemon reads.")] = (
        "/run/gpunode-exporter-helper/caches.json"
    )
    max_workload_caches: Annotated[
        int, about("The most caches that `cache-helper` reports. One user's caches of one kind count as one.")
    ] = 64
    interval: Annotated[PositiveDuration, about("How often the caches are checked.")] = 120.0
    timeout: Annotated[PositiveDuration, about("How long a cache has to answer before it is `unresponsive`.")] = 5.0
    max_entries: Annotated[
        int, about("The most files and folders that are examined in one cache. A larger cache has no size metric.")
    ] = 200_000
    max_walk_time: Annotated[PositiveDuration, about("The time limit for examining the files of one cache.")] = 5.0


class Cufft(Section, frozen=True):
    """These keys set up the cuFFT probe."""

    enabled: Annotated[
        bool, about("Whether the daemon times a cuFFT plan on a GPU that is idle and not allocated.")
    ] = False
    interval: Annotated[PositiveDuration, about("How often the daemon tries to time a plan.")] = 900.0
    slow_above: Annotated[
        PositiveDuration, about("A plan that takes longer than this, with its kernels already cached, gets a warning.")
    ] = 0.01
    timeout: Annotated[PositiveDuration, about("How long each stage of the probe may take.")] = 30.0
    shape: Annotated[tuple[int, ...], about("The three dimensions of the real-to-complex plan that is timed.")] = (
        96,
        96,
        96,
    )
    library: Annotated[
        AbsolutePath | None,
        about(
            "The path of libcufft, or of a CUDA, conda or virtual environment folder that contains it. If it is "
            "unset, the exporter searches its own environment, `VIRTUAL_ENV`, `CONDA_PREFIX`, `CUDA_HOME`, "
            "`CUDA_PATH`, the loader's path and `/usr/local/cuda*`."
        ),
    ] = None

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or not all(2 <= side <= 512 for side in self.shape):
            raise ValueError("shape must be three numbers from 2 to 512")


class Doctor(Section, frozen=True):
    """These keys set up the checks of CUDA, Hugging Face and Python environments."""

    deadline: Annotated[
        PositiveDuration,
        about(
            "How long `doctor` and `metrics` wait for slow checks, and how long `doctor` waits for a library to start."
        ),
    ] = 15.0
    interval: Annotated[PositiveDuration, about("How often the daemon checks `hf_cache` and `python`.")] = 600.0
    timeout: Annotated[
        PositiveDuration, about("The time limit for reading one cache folder, environment or model.")
    ] = 10.0
    cuda_init: Annotated[
        bool, about("Whether to test that CUDA starts, by calling `cuInit`. This creates no CUDA context.")
    ] = True
    cuda_init_interval: Annotated[
        PositiveDuration, about("How often the daemon calls `cuInit`. A failure is retried within a minute.")
    ] = 3600.0
    min_compute_capability: Annotated[float, about("An NVIDIA GPU with a lower compute capability gets a warning.")] = (
        7.0
    )
    hf_cache: Annotated[
        AbsolutePath | None,
        about(
            "The Hugging Face cache folder to check. If it is unset, `doctor` checks the caller's, and the daemon "
            "checks none."
        ),
    ] = None
    min_free_gib: Annotated[
        float, about("The free space, in GiB, below which the Hugging Face cache gets a warning.")
    ] = 10.0
    hub: Annotated[bool, about("Whether to check that the Hugging Face Hub answers and accepts the token.")] = False
    hub_model: Annotated[str, about("The gated model with which the Hugging Face token is tested.")] = (
        "meta-llama/Llama-3.2-1B"
    )
    hub_interval: Annotated[
        PositiveDuration, about("How often the daemon checks the Hub. It varies at random by up to 20%.")
    ] = 3600.0
    python: Annotated[
        tuple[AbsolutePath, ...], about("Python environments to check. Give an interpreter or an environment's folder.")
    ] = ()
    require_flash_attention: Annotated[
        tuple[Literal[2, 3], ...],
        about("FlashAttention versions that each environment must have, if the GPUs support them."),
    ] = ()


class Models(Section, frozen=True):
    """These keys say which model folders are checked."""

    paths: Annotated[
        tuple[AbsolutePath, ...],
        about("Models to check. Give a model's folder, or a `models--*` folder of a Hugging Face cache."),
    ] = ()
    interval: Annotated[PositiveDuration, about("How often the daemon checks the models.")] = 3600.0


class HealthSettings(Section, frozen=True):
    """These keys set the findings' actions and thresholds, and where their state is kept."""

    expected_gpus: Annotated[
        int | None,
        about("How many physical GPUs the node should have. On EC2, the default comes from the instance type."),
    ] = None
    expected_rdma_ports: Annotated[
        int | None,
        about(
            "How many [RDMA ports for job traffic](data-path.md) must be up. Set it to detect a card that was missing "
            "before the daemon first ran."
        ),
    ] = None
    actions: Annotated[
        dict[FindingName, Action],
        about("Overrides the action of a [finding](findings.md). `none` turns the finding off."),
    ] = {}
    thresholds: Annotated[
        dict[ThresholdName, float], about("Overrides the threshold of a [finding](findings.md).")
    ] = {}
    xids: Annotated[dict[int, Action], about("Overrides the action for an [Xid](events.md), by its number.")] = {}
    sxids: Annotated[dict[int, Action], about("Overrides the action for an NVSwitch's SXid, by its number.")] = {}
    window: Annotated[
        PositiveDuration,
        about("The period over which the increase of an error counter is compared with its threshold."),
    ] = 600.0
    quiet_time: Annotated[
        Duration,
        about("How long a fault must not recur before its finding clears, for the findings that clear in this way."),
    ] = 21600.0
    repeat_window: Annotated[
        PositiveDuration,
        about(
            "The period over which a GPU's incidents are counted for [`repeat_offender`](../guides/drained-node.md)."
        ),
    ] = 604800.0
    backlog: Annotated[
        PositiveDuration,
        about(
            "A [kernel log event](events.md) that is already older than this when it is read opens no `watch` "
            "finding. The first time that a node's log is read, a GPU fault of that age gets only `watch`."
        ),
    ] = 3600.0
    read_kernel_log: Annotated[
        bool, about("Whether events are read from the kernel log. A change needs a restart.")
    ] = True
    kernel_log: Annotated[
        AbsolutePath,
        about("The kernel log device, or a file of lines from it or from `dmesg`. A change needs a restart."),
    ] = "/dev/kmsg"
    drop_capabilities: Annotated[
        bool,
        about(
            "Whether the daemon gives up all its capabilities once the kernel log is open. It keeps its uid. "
            "A change needs a restart."
        ),
    ] = False
    state_dir: Annotated[
        AbsolutePath | None,
        about(
            "The folder in which findings and the list of known devices are saved. If it is unset, it is systemd's "
            "`STATE_DIRECTORY`, or else `$XDG_STATE_HOME/gpunode-exporter`. A change needs a restart."
        ),
    ] = None
    control_socket: Annotated[
        AbsolutePath | None,
        about(
            "The socket for the Slurm hook and for commands such as `ack` and `jobs`. If it is unset, it is "
            f"`{DEFAULT_CONTROL_SOCKET}`, and the demo has none. A change needs a restart, and the same path in the "
            "hook's `SOCKET`."
        ),
    ] = None


class Owners(Section, frozen=True):
    """These keys say how the jobs and pods on each GPU are found."""

    processes: Annotated[
        bool, about("Whether the [jobs and pods](owners.md) that use each GPU are found from its processes.")
    ] = True
    user_names: Annotated[
        bool,
        about(
            "Whether the [user name](owners.md) of a GPU's owner appears in labels and messages. Anyone who can reach "
            "the port can read it."
        ),
    ] = False
    pids: Annotated[bool, about("Whether each process gets series of its own, with its pid.")] = False
    kubelet_socket: Annotated[
        AbsolutePath | None,
        about(
            "The kubelet's pod-resources socket, which tells which pod has each GPU. It is usually "
            "`/var/lib/kubelet/pod-resources/kubelet.sock`."
        ),
    ] = None
    prolog_dir: Annotated[
        AbsolutePath | None, about("The folder in which a Slurm Prolog writes a file for each GPU, to name its jobs.")
    ] = None
    prolog_numbering: Annotated[
        Literal["device", "index"],
        about("Whether the files in `prolog_dir` are numbered by the GPU's device file or by its index."),
    ] = "device"
    interval: Annotated[
        PositiveDuration,
        about(
            "How often the kubelet and `prolog_dir` are read. The start of a pod's first process, or the end of its "
            "last, also causes a read."
        ),
    ] = 30.0
    timeout: Annotated[PositiveDuration, about("How long each source of owners has to answer.")] = 5.0
    max_series: Annotated[int, about("The most owners that appear in `/metrics`.")] = 512


class Kubernetes(Section, frozen=True):
    """These keys say whether the daemon publishes its verdict to Kubernetes."""

    node_conditions: Annotated[
        bool,
        about(
            "Whether the daemon publishes [conditions and events](node-conditions.md) for the node `NODE_NAME`. "
            "A change needs a restart."
        ),
    ] = False
    service_account_dir: Annotated[
        AbsolutePath,
        about("The folder that contains the service account's `token` and `ca.crt`. A change needs a restart."),
    ] = "/var/run/secrets/kubernetes.io/serviceaccount"
    ready_condition: Annotated[
        ConditionType | None,
        about(
            "The name of an extra node condition, such as `AcceleratedHardwareReady`. It is `False` while a GPU needs "
            "a reset, a reboot or replacement. A change needs a restart."
        ),
    ] = None


class Compat(Section, frozen=True):
    """These keys turn on other exporters' metric names."""

    dcgm: Annotated[
        bool,
        about("Whether to also serve [dcgm-exporter's metrics](dcgm-metrics.md), with their names up to version 4.8."),
    ] = False
    dcgm_4_9: Annotated[
        bool,
        about(
            "Whether to also serve dcgm-exporter's metrics with their names in version 4.9. It can be combined with "
            "`dcgm`."
        ),
    ] = False
    amd: Annotated[bool, about("Whether to also serve the metrics of [AMD's exporter](amd-metrics.md).")] = False
    amd_prefix: Annotated[MetricPrefix, about("A prefix for the names of AMD's metrics, such as `amd_`.")] = ""

    @property
    def has_dcgm_names(self) -> bool:
        return self.dcgm or self.dcgm_4_9


class Config(Section, frozen=True):
    """The Config holds every setting, by section."""

    web: Web = field(default_factory=Web)
    log: Log = field(default_factory=Log)
    sampling: Sampling = field(default_factory=Sampling)
    amd: Amd = field(default_factory=Amd)
    nvidia: Nvidia = field(default_factory=Nvidia)
    data_path: DataPathSettings = field(default_factory=DataPathSettings)
    jit_cache: JitCache = field(default_factory=JitCache)
    cufft: Cufft = field(default_factory=Cufft)
    doctor: Doctor = field(default_factory=Doctor)
    models: Models = field(default_factory=Models)
    health: HealthSettings = field(default_factory=HealthSettings)
    owners: Owners = field(default_factory=Owners)
    kubernetes: Kubernetes = field(default_factory=Kubernetes)
    compat: Compat = field(default_factory=Compat)
