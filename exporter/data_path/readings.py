"""The records of RDMA ports, PCI devices and their links. An unknown value is None, or its key is missing."""

from typing import Literal

from exporter.base.records import Failure, Record

# These errors point to this node's card or cable. Congestion, a dead peer or the job can cause the others.
WIRE_ERRORS = ("symbol", "receive", "link_recovery", "link_integrity")
LINK_DOWNED = "link_downed"
# The state of a RoCE port whose network interface is not up. Its physical state is that of a pulled cable.
SWITCHED_OFF = "switched off"
DeviceKind = Literal["gpu", "rdma", "nvswitch", "bridge"]
Severity = Literal["corrected", "nonfatal", "fatal"]


class RdmaPort(Record, frozen=True):
    """One InfiniBand or RoCE port. If `up` is None, `gaps` says why."""

    device: str  # such as mlx5_3; it can change at a boot
    port: int
    address: str  # of its PCI function
    link_layer: str = ""  # infiniband, ethernet, or empty if unknown
    gpu: str = ""  # the nearest on PCIe, if that is certain
    is_beside_gpu: bool = False  # it shares a PCIe switch with one GPU or a pair
    up: bool | None = None
    state: str = ""  # in words, for a port that is not up: "polling", "disabled", "init", ...
    capacity_bytes_per_second: float | None = None
    receive_bytes_total: int | None = None
    transmit_bytes_total: int | None = None
    errors_total: dict[str, int] = {}
    # Counters that have stopped at their largest value. They are not true counts, so they are not in `errors_total`.
    saturated_errors: dict[str, int] = {}
    # True if it has no `counters/` or `hw_counters/`, which the kernel shows only in the device's network namespace.
    hides_counters: bool = False
    gaps: dict[str, Failure] = {}


class PciDevice(Record, frozen=True):
    """A PCI function on the data path. An `rdma` one is any network function that has, or could have, an RDMA port."""

    kind: DeviceKind
    model: str = ""  # vendor and device, as in 15b3:1021
    kernel_driver: str = ""
    bridges: tuple[str, ...] = ()  # above it, from the root port down
    errors_total: dict[Severity, int] = {}
    # False for a network function with no RDMA device, and a bridge above only those. They have no series or links.
    carries_data: bool = True
    missing_module: str = ""  # the kernel module that would give it an RDMA device, if that is not loaded
    gaps: dict[str, Failure] = {}


class PcieLink(Record, frozen=True):
    """The link from a root port or a switch's port to the device below it. Each maximum is what both ends support."""

    upper: str
    lower: str
    gpu: str = ""  # set for a GPU's own link, which slows at idle. On AMD, that is above the card's built-in switch
    width_lanes: int | None = None
    max_width_lanes: int | None = None
    transfers_per_second: float | None = None
    max_transfers_per_second: float | None = None


class PeerSettings(Record, frozen=True):
    """The host's settings that affect peer-to-peer traffic, for the GPUs and switch ports where they matter."""

    iommu_modes: dict[str, str] = {}  # by GPU, as the kernel spells them: identity, DMA, DMA-FQ
    acs_redirects: dict[str, bool] = {}  # by switch port
    gaps: dict[str, Failure] = {}  # iommu, acs


class DataPath(Record, frozen=True):
    """The data path at one reading. It leaves out virtual functions, and the ports that manage NVSwitches."""

    ports: tuple[RdmaPort, ...] = ()
    # By address, and None if the bus cannot be listed. A device whose files cannot be read is still here.
    devices: dict[str, PciDevice] | None = None
    links: tuple[PcieLink, ...] = ()
    peer_settings: PeerSettings | None = None
    hides_links: bool = False  # True if some GPU has no real bridge above it, as in a virtual machine
    links_failure: Failure | None = None  # if no link could be read
    errors_failure: Failure | None = None  # if no AER count could be read
