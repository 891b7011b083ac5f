"""The records that the daemon and the `reset` command use to plan a reset of either vendor's GPUs."""

from typing import NamedTuple

from exporter.base.records import Record
from exporter.core.gpu import Vendor


class GpuFacts(NamedTuple):
    """What the daemon knows of one GPU before a reset. For an unreadable GPU, all but `pids` are remembered values."""

    compute_capability: tuple[int, int] | None = None
    persistence_mode: bool | None = None
    link_peers: frozenset[str] = frozenset()
    pids: tuple[int, ...] = ()


class NodeFacts(NamedTuple):
    """What the daemon knows of the node before a reset. `gpus` holds one vendor's GPUs, by address."""

    gpus: dict[str, GpuFacts]
    has_nvswitch: bool
    sysfs: str
    procfs: str


class ResetGroup(Record, frozen=True):
    """The GPUs that one run of a vendor's tool resets. The first is one that the user named."""

    vendor: Vendor
    gpus: tuple[str, ...]
    why_together: str  # why the group may include GPUs that the user did not name
    pids: dict[str, tuple[int, ...]]  # by address, for each GPU that is in use
    in_persistence_mode: tuple[str, ...] = ()


class ResetOutcome(NamedTuple):
    """When a group was reset, and what went wrong. A reset that worked can have a problem too."""

    began_at_boot_seconds: float | None  # when the reset itself began, or None if there was none
    problems: list[str]
