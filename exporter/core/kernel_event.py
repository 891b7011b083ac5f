"""How a vendor's lines in the kernel log are declared. docs/reference/events.md is generated from the declarations."""

from typing import NamedTuple

from exporter.base.actions import Action

# A PCI address, with or without its function.
GPU = r"(?P<gpu>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)"
# The events that the health code refers to by name, to tell when a GPU was reset.
DRIVER_LOADED = "driver_loaded"
RESET = "reset"
RESET_BY_USER = "reset_by_user"
RESET_BY_DRIVER = "reset_by_driver"
RESET_FAILED = "reset_failed"
RESET_SUCCEEDED = "reset_succeeded"


class Wording(NamedTuple):
    """One way in which a driver logs an event.

    The pattern is matched from the start of the message, because the names of processes appear further on, and users
    choose those. Without a `gpu` group the event is the node's. A `total` group holds a running total, and makes the
    line an event only when that has changed.
    """

    pattern: str
    example: str  # a complete message, about the GPU at 0000:65:00.0
    source: str  # the driver's file
    versions: str  # the driver versions whose source has this wording


class KernelEvent(NamedTuple):
    """Something that a driver logs, and the finding that it raises, if any."""

    name: str
    meaning: str  # follows "the kernel logged"
    wordings: tuple[Wording, ...]
    finding: str = ""
    action: Action | None = None  # set if it differs from the finding's usual action
    next_step: str = ""  # set if it differs from the finding's usual next step
    is_counted: bool = True  # in gpunode_gpu_events_total
    is_effect: bool = False  # it often follows from another fault, even another GPU's
