"""Rules for GPUs that are missing, failed to start, or do not respond."""

import re

from exporter.base.records import Failure
from exporter.core.snapshot import Snapshot
from exporter.doctor.readings import Host
from exporter.gpus.instance_types import gpus_built_in
from exporter.gpus.vendors import VENDORS
from exporter.health.causes import RELOAD
from exporter.health.rule import HEALTHY, UNKNOWN, Answer, Fault, GpuInput, NodeInput, condition
from exporter.health.rules.shared import REBOOT, RESET

GPUS_OF_A_BOARD = 8
BIND = (
    "Look in the kernel log for why the driver did not bind to the GPU. Load the driver or reboot. If that does not "
    "help, reseat the GPU."
)


def may_hide_gpus(snapshot: Snapshot) -> Failure | None:
    """Returns the failure of a library that is the only way to find this node's GPUs, if there is one."""
    if snapshot.bus:
        return None
    for source in snapshot.sources:
        if source.failure and source.needed and not (source.target or source.is_survey):
            return source.failure
    return None


@condition(
    "drain",
    "clears",
    "Compare lspci with the node's inventory, and reboot. If the node is meant to have fewer GPUs, correct "
    "health.expected_gpus.",
)
def gpus_too_few(inputs: NodeInput) -> Answer:
    """The node has fewer GPUs than `health.expected_gpus` or, if that is not set, than its EC2 instance type has.

    If a baseboard for eight GPUs has five to seven, the action is `watch`. The finding belongs to the node.
    """
    known, expected = inputs.snapshot.card_count, inputs.config.health.expected_gpus
    if expected is None:
        return _too_few_for_the_machine(inputs)
    if known >= expected:
        return HEALTHY
    if may_hide_gpus(inputs.snapshot):
        return UNKNOWN
    return Fault(f"{known} of {expected} GPUs are present", expected - known, is_effect=True)


def _too_few_for_the_machine(inputs: NodeInput) -> Answer:
    """Compares the GPUs with the machine's type or board. Those that are ignored or given to a guest count too."""
    snapshot, host = inputs.snapshot, inputs.snapshot.find(Host)
    product_name = host.product_name if host else ""
    addresses = {gpu.address for gpu in snapshot.gpus} | set(inputs.config.sampling.ignore_gpus)
    addresses |= {address for address, device in (snapshot.bus or {}).items() if not device.is_virtual_function}
    known, expected = len(addresses), gpus_built_in(product_name)
    is_part_of_board = GPUS_OF_A_BOARD // 2 < known < GPUS_OF_A_BOARD and _has_a_board(inputs)
    if known >= expected and not is_part_of_board:
        return HEALTHY
    if snapshot.bus is None:
        return UNKNOWN  # a sandbox may have been given only some of them
    if known >= expected:
        # Only watched, because a guest can be given any number of a board's GPUs.
        return Fault(f"{known} of the {GPUS_OF_A_BOARD} GPUs of its baseboard are present", 0, "watch", is_effect=True)
    evidence = f"{known} of the {expected} GPUs of a {product_name} are present"
    return Fault(evidence, expected - known, is_effect=True)


def _has_a_board(inputs: NodeInput) -> bool:
    """Returns True for NVSwitches, or for AMD modules that are sold only as boards of eight."""
    models = [gpu.identity.model for gpu in inputs.snapshot.gpus]
    return bool(inputs.path.past.nvswitches) or any(re.search(r"MI3\d\dX", model) for model in models)


@condition("reboot", "clears", f"{REBOOT} If it was removed on purpose, run: gpunode-exporter ack --removed ADDRESS")
def gpu_missing(inputs: GpuInput) -> Answer:
    """A GPU that the node used to have is no longer on the PCI bus, or its driver reports it as lost."""
    if (failure := inputs.gpu.failure) is None:
        return HEALTHY
    if _has_left_the_bus(inputs):
        return Fault("it is no longer on the PCI bus")
    return Fault(f"the driver has lost it: {failure.detail}") if failure.reason == "lost" else UNKNOWN


@condition("reboot", "clears", REBOOT)
def gpu_start_failed(inputs: GpuInput) -> Answer:
    """The kernel logged that NVIDIA's driver could not start the GPU, and the GPU has not been readable since."""
    if (failure := inputs.gpu.failure) is None:
        return HEALTHY
    logged = inputs.event_counts.get("start_failed")
    if logged is None or logged.last_at_boot_seconds <= inputs.past.read_at_boot_seconds:
        return UNKNOWN
    # The driver retries for each client, so an old log line counts only if the exporter's own attempt has failed too.
    has_tried = failure.origin in ("target", "library") and failure.reason not in (
        "no_library",
        "no_permission",
        "timeout",
    )
    return Fault("the kernel logged that the driver could not start it") if has_tried else UNKNOWN


@condition("drain", "clears", RESET, 60, opens="sustained")
def gpu_unresponsive(inputs: GpuInput) -> Answer:
    """The GPU has been unreadable for longer than the threshold, in seconds.

    A failure that is caused by the exporter's own setup, such as a missing permission, does not count. If NVIDIA's
    library and kernel module have different versions, the action is `reboot`.
    """
    if (failure := inputs.gpu.failure) is None:
        return HEALTHY
    if failure.reason in ("lost", "reset_required") or _has_left_the_bus(inputs):
        return UNKNOWN  # gpu_missing and recovery_action cover these
    if inputs.gpu.identity.is_integrated:
        return UNKNOWN  # no job needs it
    if _has_no_driver(inputs):
        return Fault("no driver is bound to it", next_step=BIND) if _should_have_a_driver(inputs) else UNKNOWN
    if failure.origin == "slowness":
        # A driver that makes progress is not hung, but that does not show that an earlier fault is gone.
        return UNKNOWN if inputs.finding else HEALTHY
    if failure.origin == "library" and failure.reason == "version_mismatch":
        return Fault(f"no program can use it: {failure.detail}", action="reboot", next_step=RELOAD)
    if not _is_the_nodes_fault(inputs, failure):
        return UNKNOWN
    return Fault(f"it cannot be read: {failure.detail or failure.reason}", adds_up=not failure.stuck_call)


def _is_the_nodes_fault(inputs: GpuInput, failure: Failure) -> bool:
    """Returns True if the failed reading points to the GPU or its driver, rather than to the exporter's setup."""
    if failure.origin == "exporter" or failure.reason in (
        "no_permission",
        "no_library",
        "unsupported",
        "unknown_table",
    ):
        return False
    others_answer = any(gpu.reading and gpu.vendor == inputs.gpu.vendor for gpu in inputs.snapshot.gpus)
    if failure.reason == "not_found":
        # A container is often given only some of the GPUs.
        return (bool(inputs.past.identity.model) and others_answer) or (
            failure.origin == "target" and _too_few_work(inputs)
        )
    if failure.reason == "timeout":
        return True
    # A library also fails to start, or crashes, when its container has lost the devices.
    return others_answer or (failure.origin == "target" and failure.reason not in ("crashed", "no_driver"))


def _has_left_the_bus(inputs: GpuInput) -> bool:
    bus = inputs.snapshot.bus
    return bus is not None and inputs.gpu.address not in bus and inputs.past.was_on_bus is not False


def _has_no_driver(inputs: GpuInput) -> bool:
    device = (inputs.snapshot.bus or {}).get(inputs.gpu.address)
    return device is not None and device.kernel_driver != VENDORS[inputs.gpu.vendor].kernel_driver


def _should_have_a_driver(inputs: GpuInput) -> bool:
    """Returns True if something shows that the card is meant for jobs. Otherwise it may be an unused display."""
    bus, driver = inputs.snapshot.bus or {}, VENDORS[inputs.gpu.vendor].kernel_driver
    device_id = bus[inputs.gpu.address].device_id
    twin_has_one = device_id is not None and any(
        (device.device_id, device.kernel_driver) == (device_id, driver) for device in bus.values()
    )
    return (
        bool(inputs.past.identity.model)
        or "probe_failed" in inputs.event_counts
        or twin_has_one
        or _too_few_work(inputs)
    )


def _too_few_work(inputs: GpuInput) -> bool:
    """Returns True if fewer GPUs than `health.expected_gpus` are present and bound to their driver."""
    bus, may_work = inputs.snapshot.bus or {}, 0
    for gpu in inputs.snapshot.gpus:
        is_absent = gpu.failure and gpu.failure.reason in ("not_found", "lost")
        is_unbound = gpu.address in bus and bus[gpu.address].kernel_driver != VENDORS[gpu.vendor].kernel_driver
        if not (gpu.identity.is_integrated or is_absent or is_unbound):
            may_work += 1
    return may_work < (inputs.config.health.expected_gpus or 0)


@condition(
    "watch",
    "quiet",
    "Look for corrected errors and Xids. A failing GPU is often slow only under load.",
    10,
    opens="at once",
)
def gpu_slow(inputs: GpuInput) -> Answer:
    """One reading of the GPU took longer than the threshold, in seconds."""
    if (failure := inputs.gpu.failure) is None:
        return HEALTHY
    # A library that is slow to start is not the fault of any one GPU.
    if failure.origin in ("target", "slowness") and failure.stuck_seconds and failure.stuck_seconds >= inputs.threshold:
        return Fault(f"{failure.stuck_call or 'a reading'} took over {inputs.threshold:g} s")
    return UNKNOWN


RULES = (gpu_missing, gpu_start_failed, gpu_unresponsive, gpu_slow)
