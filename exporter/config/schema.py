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
    """A Section is an immutable group of config keys."""


class Web(Section, frozen=True):
    """These keys say where the page is served, and what is left off it."""

    listen_address: Annotated[
        tuple[ListenAddress, ...],
        about("Where to serve: `:port`, `host:port` or `[ipv6]:port`. A change needs a restart."),
    ] = (f":{DEFAULT_PORT}",)
    disabled_families: Annotated[
        tuple[FamilyPattern, ...],
        about("Metric families to leave off the page. `*` matches any text, as in `gpunode_link_*`."),
    ] = ()

    def __post_init__(self) -> None:
        if not self.listen_address:
            raise ValueError("listen_address must name at least one address")


class Log(Section, frozen=True):
    """These keys set the log's level and format."""

    level: Annotated[LogLevel, about("`debug` also lets through what vendor libraries print to stderr.")] = "info"
    format: Annotated[LogFormat, about("`json` writes one object a line. Logs go to stderr.")] = "console"


class Sampling(Section, frozen=True):
    """These keys say when the GPUs are read, and how long a worker may take."""

    deadline: Annotated[PositiveDuration, about("How long each GPU has to answer. GPUs are read side by side.")] = 2.0
    share_window: Annotated[
        Duration,
        about(
            "Requests this soon after a reading began share it. "
            "With 0, every reading also counts in full towards a finding."
        ),
    ] = 1.0
    idle_interval: Annotated[PositiveDuration, about("How often the GPUs are read when nobody scrapes.")] = 15.0
    startup_deadline: Annotated[
        PositiveDuration, about("How long one-off commands and `/-/ready` wait for a vendor library to start.")
    ] = 5.0
    terminate_after: Annotated[PositiveDuration, about("How long a worker may be stuck before it gets SIGTERM.")] = 60.0
    kill_after: Annotated[PositiveDuration, about("How long after SIGTERM a worker gets SIGKILL.")] = 30.0
    max_backoff: Annotated[Duration, about("The longest wait before a failed worker is started again.")] = 60.0
    ignore_gpus: Annotated[
        tuple[PciAddress, ...], about("GPUs that are neither read nor expected, such as a display card.")
    ] = ()
    sysfs: Annotated[AbsolutePath, about("Where sysfs is mounted.")] = "/sys"
    procfs: Annotated[AbsolutePath, about("Where the host's procfs is mounted.")] = "/proc"


class Amd(Section, frozen=True):
    """These keys say how AMD GPUs are read."""

    enabled: Annotated[bool, about("Whether AMD GPUs are read and expected.")] = True
    backend: Annotated[
        Literal["auto", "amdsmi", "sysfs"],
        about("`auto` takes each value from [sysfs or AMD SMI](gpus.md#amd). The other two have no fallback."),
    ] = "auto"
    rocm_path: Annotated[
        AbsolutePath | None,
        about("The folder that holds `lib/libamd_smi.so` and `share/amd_smi`. Unset, the usual places are searched."),
    ] = None
    slot_order: Annotated[
        Literal["auto", "port", "firmware"],
        about("The order of XGMI slots in the driver's table. `auto` names peers only where the order is certain."),
    ] = "auto"


class Nvidia(Section, frozen=True):
    """These keys say how NVIDIA GPUs are read."""

    enabled: Annotated[bool, about("Whether NVIDIA GPUs are read and expected.")] = True
    gpm: Annotated[bool, about("Whether SM, tensor, DRAM and PCIe activity are read, on Hopper and later.")] = True


class DataPathSettings(Section, frozen=True):
    """These keys say which parts of the [data path](data-path.md) are read and judged."""

    rdma: Annotated[bool, about("Whether InfiniBand and RoCE ports are read and judged.")] = True
    pcie: Annotated[bool, about("Whether PCIe errors, and the links above GPUs and RDMA cards, are.")] = True
    nvswitch: Annotated[bool, about("Whether NVSwitches and their SXids are.")] = True


class WatchedPath(Section, frozen=True):
    """A WatchedPath is one entry of `jit_cache.paths`."""

    path: AbsolutePath
    kind: CacheKind = "cuda"
    user: str | None = None


class JitCache(Section, frozen=True):
    """These keys say which JIT caches are checked, and within what limits."""

    enabled: Annotated[bool, about("Whether the daemon checks [JIT caches](../guides/jit-caches.md).")] = True
    users: Annotated[
        tuple[str, ...], about("Users, by name or uid, whose caches in the default places are checked.")
    ] = ()
    paths: Annotated[
        tuple[WatchedPath, ...],
        about("Caches to check. `kind` defaults to `cuda`, and `user` to the folder's owner. A path alone will do."),
    ] = ()
    workloads: Annotated[
        bool, about("Whether to take in the report of `cache-helper`, on the caches that GPU processes really use.")
    ] = False
    helper_report: Annotated[AbsolutePath, about("The file that `cache-helper` writes and the daemon reads.")] = (
        "/run/gpunode-exporter-helper/caches.json"
    )
    max_workload_caches: Annotated[int, about("The most pairs of user and kind that the helper reports.")] = 64
    interval: Annotated[PositiveDuration, about("How often the caches are checked.")] = 120.0
    timeout: Annotated[PositiveDuration, about("How long a cache has to answer before it is `unresponsive`.")] = 5.0
    max_entries: Annotated[int, about("The most files and folders that are visited to measure one cache.")] = 200_000
    max_walk_time: Annotated[PositiveDuration, about("The longest that measuring one cache may take.")] = 5.0


class Cufft(Section, frozen=True):
    """These keys set up the cuFFT probe."""

    enabled: Annotated[
        bool, about("Whether the daemon times a cuFFT plan on a GPU that is idle and not allocated.")
    ] = False
    interval: Annotated[PositiveDuration, about("How often it tries.")] = 900.0
    slow_above: Annotated[PositiveDuration, about("A plan that takes longer with a primed cache is slow.")] = 0.01
    timeout: Annotated[PositiveDuration, about("How long each stage of the probe may take.")] = 30.0
    shape: Annotated[tuple[int, ...], about("The three sides of the real-to-complex plan.")] = (96, 96, 96)
    library: Annotated[
        AbsolutePath | None,
        about("libcufft itself, or a CUDA, conda or virtual environment folder with it. Unset, it is searched for."),
    ] = None

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or not all(2 <= side <= 512 for side in self.shape):
            raise ValueError("shape must be three numbers from 2 to 512")


class Doctor(Section, frozen=True):
    """These keys set up the checks of CUDA, Hugging Face and Python environments."""

    deadline: Annotated[
        PositiveDuration,
        about("How long `doctor` and `metrics` wait for their slow checks, and `doctor` for a library to start."),
    ] = 15.0
    interval: Annotated[PositiveDuration, about("How often the daemon looks at `hf_cache` and `python`.")] = 600.0
    timeout: Annotated[PositiveDuration, about("How long one folder, environment or model has to answer.")] = 10.0
    cuda_init: Annotated[bool, about("Whether to try `cuInit`, which makes no context.")] = True
    cuda_init_interval: Annotated[PositiveDuration, about("How often. A failure is retried within a minute.")] = 3600.0
    min_compute_capability: Annotated[float, about("An NVIDIA GPU below this gets a warning.")] = 7.0
    hf_cache: Annotated[
        AbsolutePath | None,
        about("The Hugging Face cache. Unset, `doctor` checks the caller's, and the daemon checks none."),
    ] = None
    min_free_gib: Annotated[float, about("Less free space than this for that cache gets a warning.")] = 10.0
    hub: Annotated[bool, about("Whether to ask the Hugging Face Hub.")] = False
    hub_model: Annotated[str, about("The gated model that the token is tried on.")] = "meta-llama/Llama-3.2-1B"
    hub_interval: Annotated[PositiveDuration, about("How often the daemon asks, give or take a fifth.")] = 3600.0
    python: Annotated[
        tuple[AbsolutePath, ...], about("Python environments to check: an interpreter, or its environment's folder.")
    ] = ()
    require_flash_attention: Annotated[
        tuple[Literal[2, 3], ...], about("Versions whose absence is an error, on GPUs that support them.")
    ] = ()


class Models(Section, frozen=True):
    """These keys say which model folders are checked."""

    paths: Annotated[
        tuple[AbsolutePath, ...], about("Model folders, or `models--*` folders of a Hugging Face cache.")
    ] = ()
    interval: Annotated[PositiveDuration, about("How often the daemon reads them.")] = 3600.0


class HealthSettings(Section, frozen=True):
    """These keys set the findings' actions and thresholds, and where their state is kept."""

    expected_gpus: Annotated[
        int | None, about("How many GPUs the node should have, in whole cards. On EC2, the instance type's by default.")
    ] = None
    expected_rdma_ports: Annotated[
        int | None, about("How many [rails](data-path.md#which-ports-matter) must be up. It covers a card never seen.")
    ] = None
    actions: Annotated[
        dict[FindingName, Action], about("The action for a [finding](findings.md). `none` switches it off.")
    ] = {}
    thresholds: Annotated[dict[ThresholdName, float], about("The threshold of a finding that has one.")] = {}
    xids: Annotated[dict[int, Action], about("The action for an Xid.")] = {}
    sxids: Annotated[dict[int, Action], about("The action for an NVSwitch's SXid.")] = {}
    window: Annotated[PositiveDuration, about("The time over which rising counters are added up.")] = 600.0
    quiet_time: Annotated[Duration, about("How long a finding that ends by quiet must not recur.")] = 21600.0
    repeat_window: Annotated[
        PositiveDuration,
        about("The time over which a GPU's [incidents](../guides/drained-node.md#repeat-offenders) are counted."),
    ] = 604800.0
    backlog: Annotated[
        PositiveDuration,
        about(
            "An [event](events.md) that is older than this when it is read raises no `watch` finding. "
            "In the first read of a node's log, a GPU's fault of that age is only watched."
        ),
    ] = 3600.0
    read_kernel_log: Annotated[
        bool, about("Whether events are read from the kernel log. A change needs a restart.")
    ] = True
    kernel_log: Annotated[
        AbsolutePath, about("The device, or a file of its lines or dmesg's. A change needs a restart.")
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
            "Where findings and the inventory are kept. Unset, it is systemd's `STATE_DIRECTORY`, or else "
            "`$XDG_STATE_HOME/gpunode-exporter`. A change needs a restart."
        ),
    ] = None
    control_socket: Annotated[
        AbsolutePath | None,
        about(
            f"The socket for `pause`, `ack`, `history` and their kin. Unset, it is `{DEFAULT_CONTROL_SOCKET}`; "
            "the demo has none. A change needs a restart."
        ),
    ] = None


class Owners(Section, frozen=True):
    """These keys say how the jobs and pods on each GPU are found."""

    processes: Annotated[bool, about("Whether [owners](owners.md) are found from the processes on each GPU.")] = True
    user_names: Annotated[
        bool,
        about(
            "Whether the [user name](owners.md#user-names) of a GPU's owner is served, in labels or text. "
            "Anyone who can reach the port can read it."
        ),
    ] = False
    pids: Annotated[bool, about("Whether each process gets series of its own, with its pid.")] = False
    kubelet_socket: Annotated[AbsolutePath | None, about("Usually `/var/lib/kubelet/pod-resources/kubelet.sock`.")] = (
        None
    )
    prolog_dir: Annotated[
        AbsolutePath | None, about("The folder in which Slurm's prolog writes a file for each GPU.")
    ] = None
    prolog_numbering: Annotated[
        Literal["device", "index"], about("Whether those files are numbered by device file, or by the GPU's index.")
    ] = "device"
    interval: Annotated[
        PositiveDuration,
        about("How often the kubelet and the prolog's files are read. A pod's first or last process also prompts it."),
    ] = 30.0
    timeout: Annotated[PositiveDuration, about("How long each source has to answer.")] = 5.0
    max_series: Annotated[int, about("The most owners on the page.")] = 512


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
        AbsolutePath, about("The folder that holds `token` and `ca.crt`. A change needs a restart.")
    ] = "/var/run/secrets/kubernetes.io/serviceaccount"
    ready_condition: Annotated[
        ConditionType | None,
        about(
            "The name of one more condition, such as `AcceleratedHardwareReady`. It is `False` while a GPU needs a "
            "reset, a reboot or replacing. A change needs a restart."
        ),
    ] = None


class Compat(Section, frozen=True):
    """These keys turn on other exporters' metric names."""

    dcgm: Annotated[bool, about("Whether [dcgm-exporter's metrics](dcgm-metrics.md) up to 4.8 are served too.")] = False
    dcgm_4_9: Annotated[
        bool, about("Whether those of dcgm-exporter 4.9 are served too. It can be on beside `dcgm`.")
    ] = False
    amd: Annotated[bool, about("Whether the metrics of [AMD's exporter](amd-metrics.md) are served too.")] = False
    amd_prefix: Annotated[MetricPrefix, about("What the names of AMD's metrics start with, such as `amd_`.")] = ""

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
