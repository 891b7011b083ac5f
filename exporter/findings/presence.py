"""GPUs that are gone, or do not answer, and what the kernel says of them."""

from exporter.findings import xids
from exporter.findings.rule import Case, Evidence, NotKnown, rule
from exporter.readings.health import ACTIONS, Action, takes_out_of_service

RESET = "Drain the GPU, then run gpunode-exporter pause, reset it or reboot, and resume. Replace it if this comes back."
REBOOT = "Drain the node and reboot it. If this comes back, reseat or replace the GPU."
RECOVERY_ACTIONS: dict[str, Action] = {
    "reset_gpu": "reset",
    "drain_and_reset": "reset",
    "reset_bus": "reset",
    "reboot_node": "reboot",
    "reboot_system": "reboot",
}


@rule("reboot", "clears", f"{REBOOT} If it was removed on purpose: gpunode-exporter ack --removed ADDRESS")
def gpu_missing(case: Case) -> Evidence | None:
    """A GPU that was there has left the PCI bus, or its driver calls it lost."""
    if (failure := case.gpu.failure) is None:
        return None
    if case.snapshot.bus is not None and case.gpu.address not in case.snapshot.bus:
        return Evidence("it is no longer on the PCI bus")
    if failure.reason == "lost":
        return Evidence(f"the driver has lost it: {failure.detail}")
    raise NotKnown


@rule("drain", "clears", RESET, 60, is_sustained=True)
def gpu_unresponsive(case: Case) -> Evidence | None:
    """A GPU has given no reading for this many seconds. A missing library, or a lack of rights, does not count."""
    if (failure := case.gpu.failure) is None or failure.reason == "lost":
        return None
    device = (case.snapshot.bus or {}).get(case.gpu.address)
    if case.snapshot.bus is not None and device is None:
        return None
    # When every GPU fails alike, the fault may well be the exporter's, as when its container loses the devices.
    others_answer = any(gpu.reading and gpu.vendor == case.gpu.vendor for gpu in case.snapshot.gpus)
    was_read = bool(case.remembered.identity.model)
    is_its_own_fault = {
        "timeout": True,
        "reset_required": True,
        "no_permission": False,
        # A container is often given only some of the GPUs.
        "not_found": was_read and others_answer,
    }.get(failure.reason, others_answer)
    if is_its_own_fault or (was_read and device and not device.kernel_driver):
        return Evidence(f"it gives no reading: {failure.detail or failure.reason}")
    return None


@rule("watch", "quiet", "Look for corrected errors and Xids. A failing GPU is often slow only under load.", 10)
def gpu_slow(case: Case) -> Evidence | None:
    """One call to a GPU's driver has taken this many seconds."""
    failure = case.gpu.failure
    # A library that is slow to start is no one GPU's fault.
    if failure and (failure.stuck_seconds or 0) >= case.threshold and "init" not in failure.stuck_call.lower():
        return Evidence(f"{failure.stuck_call or 'a call'} took over {case.threshold:g} s")
    return None


@rule("drain", "clears", "Do as the driver asks. nvidia-smi -q shows it as the GPU recovery action.")
def recovery_action(case: Case) -> Evidence | None:
    """NVIDIA's driver asks for a recovery. The action follows the request: `drain`, `reset` or `reboot`."""
    if (asked := case.reading("recovery_action").recovery_action) in (None, "none"):
        return None
    action = RECOVERY_ACTIONS.get(str(asked), "drain")
    return Evidence(f"the driver asks for {asked}", ACTIONS.index(action), action)


def _worst_xid(case: Case, *, serious: bool) -> Evidence | None:
    actions = {
        int(name): xids.action_for(int(name), case.settings.xids) for name in case.new_events if name.isdecimal()
    }
    codes = [code for code, action in actions.items() if action != "none" and takes_out_of_service(action) == serious]
    if not codes:
        return None
    code = max(codes, key=lambda code: ACTIONS.index(actions[code]))
    meaning = f" ({xids.MEANINGS[code]})" if code in xids.MEANINGS else ""
    return Evidence(f"Xid {code}{meaning}", ACTIONS.index(actions[code]), actions[code])


@rule("reset", "reset", RESET)
def xid_serious(case: Case) -> Evidence | None:
    """An Xid that calls for `drain` or worse. The action is that Xid's."""
    return _worst_xid(case, serious=True)


@rule("watch", "quiet", "Look the code up in NVIDIA's Xid catalogue, and see whether it repeats on this GPU.")
def xid_notable(case: Case) -> Evidence | None:
    """An Xid that is neither serious nor an application's own."""
    return _worst_xid(case, serious=False)


def _logged(case: Case, **events: str) -> Evidence | None:
    return next((Evidence(f"the kernel logged {events[name]}") for name in events if name in case.new_events), None)


@rule("reboot", "reset", REBOOT)
def fell_off_bus(case: Case) -> Evidence | None:
    """The kernel says that the GPU has fallen off the bus."""
    return _logged(case, fell_off_bus="that it fell off the bus")


@rule("reboot", "reset", REBOOT)
def reset_failed(case: Case) -> Evidence | None:
    """amdgpu tried to reset the GPU, and failed."""
    return _logged(case, reset_failed="a reset that failed")


@rule("drain", "reset", RESET)
def fatal_error_logged(case: Case) -> Evidence | None:
    """The kernel logged new uncorrectable RAS errors on this AMD GPU, or a fatal error on one of its NVLinks."""
    return _logged(case, ras_uncorrectable="uncorrectable hardware errors", nvlink_fatal="a fatal NVLink error")


@rule("watch", "quiet", "An application can cause this. Suspect the GPU if it happens under different jobs.")
def driver_recovered(case: Case) -> Evidence | None:
    """amdgpu timed a ring out, or began a reset by itself."""
    return _logged(case, reset="a GPU reset", ring_timeout="a ring timeout")


RULES = (
    gpu_missing,
    gpu_unresponsive,
    gpu_slow,
    recovery_action,
    xid_serious,
    xid_notable,
    fell_off_bus,
    reset_failed,
    fatal_error_logged,
    driver_recovered,
)
