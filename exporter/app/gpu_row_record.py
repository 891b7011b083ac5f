"""A GPU's row as the daemon reports it. `status` imports this file, and none of the code that fills the row."""

from msgspec import Struct

from exporter.base.actions import Action


class GpuRow(Struct):
    """One GPU's main values. A value that is not known is None."""

    address: str
    vendor: str
    index: int | None
    slot: str
    model: str
    action: Action | None
    why_unread: str = ""  # empty if the GPU was read
    utilization_ratio: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    temperature_celsius: float | None = None  # of the hottest sensor
    power_watts: float | None = None
    clock_hertz: float | None = None
    links: int | None = None
    links_up: int | None = None
    partitions: int = 0
    mig_enabled: bool = False
    owners: list[str] = []  # the first MAX_OWNERS of `owner_count`
    owner_count: int = 0
    may_have_other_owners: bool = True
    is_host_memory: bool = False  # the two figures for memory are of what the GPU shares with the host
