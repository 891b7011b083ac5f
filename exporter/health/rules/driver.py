"""Rules for the recovery that NVIDIA's driver requests, and for whether CUDA and the NVLink fabric start."""

from exporter.base.actions import ACTIONS, Action
from exporter.config import Config
from exporter.core.snapshot import Snapshot
from exporter.doctor.cuda_state import CudaState, cuda_state
from exporter.doctor.readings import CudaStart
from exporter.health.rule import HEALTHY, UNKNOWN, Answer, Fault, GpuInput, NodeInput, condition
from exporter.health.rules.shared import RESET, RESET_AFTER_THE_JOB, failed_to_read
from exporter.health.state import Unread

REQUESTS: dict[str, tuple[Action, str]] = {
    **dict.fromkeys(("reset_gpu", "reset_bus"), ("reset", RESET)),
    # The driver asks for this after an error that it has contained, so other work on the GPU is safe.
    "drain_and_reset": ("reset", RESET_AFTER_THE_JOB),
    **dict.fromkeys(("reboot_node", "reboot_system"), ("reboot", "Drain the node and reboot it.")),
    # A healthy Blackwell GPU requests this while a change of link mode is pending.
    "drain_p2p": ("watch", "No action is needed. The driver clears this once peer-to-peer traffic has stopped."),
    "recover_imex_domain": (
        "watch",
        "The GPU itself is healthy. To recover the IMEX domain, restart nvidia-imex on its nodes.",
    ),
}
REQUESTS_IN_WORDS = {
    "reset_gpu": "a GPU reset",
    "reset_bus": "a reset of the PCI bus",
    "drain_and_reset": "a GPU reset once the running work has finished",
    "reboot_node": "a reboot of the node",
    "reboot_system": "a reboot of the system",
    "drain_p2p": "that peer-to-peer traffic be stopped",
    "recover_imex_domain": "a recovery of the IMEX domain",
    "other": "a recovery that this exporter does not recognise",
}
# Any failure of cuInit drains the node. For these statuses, the fix is also known.
CUDA_ACTIONS: dict[str, Action] = {
    "driver_mismatch": "reboot",
    "ecc_uncorrectable": "reset",
    "nvlink_uncorrectable": "reset",
}
WAITING = ("not_started", "in_progress")


def last_cuda_state(snapshot: Snapshot, config: Config) -> CudaState | None:
    """Returns what the last `cuInit` showed, or None if one is due and has not been tried."""
    if start := snapshot.find(CudaStart):
        return cuda_state(start, snapshot)
    if config.doctor.cuda_init and any(gpu.vendor == "nvidia" for gpu in snapshot.gpus):
        return None
    return CudaState("starts")  # cuInit is never tried here, so assume that it works


def _any_gpu_waits_for_the_fabric(inputs: NodeInput) -> bool:
    return any(gpu.reading and gpu.reading.fabric_state in WAITING for gpu in inputs.snapshot.gpus)


def _fails_for_the_fabric(inputs: NodeInput, cuda: CudaState) -> bool:
    """Returns True if `cuInit` fails because the NVLink fabric is not up, as it does for a while after a boot."""
    if cuda.outcome != "fails" or cuda.status in CUDA_ACTIONS:
        return False
    return cuda.status == "system_not_ready" or _any_gpu_waits_for_the_fabric(inputs)


@condition(
    "drain",
    "clears",
    "Carry out the recovery that the driver requests. nvidia-smi -q shows it under GPU Recovery Action.",
    needs=("recovery_action",),
)
def recovery_action(inputs: GpuInput) -> Answer:
    """NVIDIA's driver requests a recovery, such as a GPU reset or a reboot.

    The action is `watch`, `drain`, `reset` or `reboot`, depending on the request.
    """
    if inputs.gpu.failure and inputs.gpu.failure.reason == "reset_required":
        asked: str | None = "reset_gpu"
    elif (gpu := inputs.reading()) and not failed_to_read(inputs, "recovery_action"):
        asked = gpu.recovery_action
    else:
        return UNKNOWN
    if asked is None or asked == "none":
        return HEALTHY
    action, next_step = REQUESTS.get(asked, ("drain", ""))
    request = REQUESTS_IN_WORDS.get(asked, f"the recovery action {asked}")
    return Fault(f"the driver requests {request}", ACTIONS.index(action), action, next_step, is_effect=True)


@condition(
    "drain",
    "clears",
    "Drain the node and reboot it. If jobs can use CUDA, check whether the exporter's library path contains a "
    "different libcuda.",
    opens="sustained",
    threshold_of="gpu_unresponsive",
)
def cuda_unusable(inputs: NodeInput) -> Answer:
    """CUDA cannot start on this node, although its GPUs can be read.

    `cuInit` has failed, crashed or hung for as long as the threshold of `gpu_unresponsive`. The action is `reboot` if
    libcuda and the kernel module have different versions, and `reset` after an uncorrectable error. Failures that are
    caused by the exporter's own setup do not count, and [doctor](../guides/doctor.md) reports them.
    """
    if (cuda := last_cuda_state(inputs.snapshot, inputs.config)) is None:
        return UNKNOWN
    if cuda.outcome == "starts":
        return HEALTHY
    if cuda.outcome == "absent":
        return UNKNOWN if inputs.finding else HEALTHY
    if cuda.outcome == "unknown":
        return Unread(f"it is not known whether CUDA starts: {cuda.why}")
    # Other rules cover the fabric and failed GPUs. A GPU that the driver does not list may be an unused display card.
    failures = [gpu.failure for gpu in inputs.snapshot.gpus if gpu.failure and gpu.vendor == "nvidia"]
    if _fails_for_the_fabric(inputs, cuda) or any(failure.reason != "not_found" for failure in failures):
        return UNKNOWN
    if (start := inputs.snapshot.find(CudaStart)) and start.is_first_failure:
        return Unread(f"CUDA did not start, and will be tried again: {cuda.why}", suspected="cuda_unusable")
    action = CUDA_ACTIONS.get(cuda.status)
    next_step = "Drain the node. Then run gpunode-exporter reset --all, or reboot." if action == "reset" else ""
    return Fault(f"CUDA does not start: {cuda.why}", action=action, next_step=next_step, is_effect=True)


@condition(
    "drain",
    "clears",
    "Read the log of nvidia-fabricmanager. Restart it with the node drained, or reboot.",
    needs=("fabric",),
)
def fabric_unhealthy(inputs: GpuInput) -> Answer:
    """The GPU failed to join the NVLink fabric, or reports that the fabric is unhealthy.

    If the fabric only has limited capacity, the action is `watch`.
    """
    if (gpu := inputs.reading()) is None or failed_to_read(inputs, "fabric"):
        return UNKNOWN
    if gpu.fabric_state == "failed":
        return Fault("it failed to join the NVLink fabric", 2, is_effect=True)
    if gpu.fabric_health == "unhealthy":
        return Fault("the NVLink fabric is unhealthy", 2, is_effect=True)
    if gpu.fabric_state in WAITING:
        return UNKNOWN
    return Fault("the NVLink fabric has limited capacity", 1, "watch") if gpu.fabric_health == "limited" else HEALTHY


@condition(
    "watch",
    "clears",
    "Start nvidia-fabricmanager. On a host that leaves the fabric to its guests (FABRIC_MODE=1), set this finding's "
    "action to none.",
    300,
    opens="sustained",
)
def fabric_not_joined(inputs: GpuInput) -> Answer:
    """The GPU has waited longer than the threshold, in seconds, to join the NVLink fabric.

    If `cuInit` fails as a result, the action is `drain`.
    """
    if (gpu := inputs.reading()) is None or failed_to_read(inputs, "fabric"):
        return UNKNOWN
    if inputs.gpu.vendor != "nvidia":
        return HEALTHY
    cuda, is_waiting = last_cuda_state(inputs.snapshot, inputs.config), gpu.fabric_state in WAITING
    # Before Hopper a GPU does not report the fabric, and only cuInit shows that it is missing.
    if cuda and _fails_for_the_fabric(inputs, cuda) and (is_waiting or not _any_gpu_waits_for_the_fabric(inputs)):
        return Fault("CUDA does not start, because the NVLink fabric is not ready", 2, "drain", is_effect=True)
    if inputs.is_draining and (cuda is None or cuda.outcome in ("unknown", "fails")):
        return UNKNOWN
    if is_waiting:
        return Fault(f"it has not joined the NVLink fabric (state: {gpu.fabric_state})".replace("_", " "))
    return UNKNOWN if cuda is None and not inputs.finding else HEALTHY


RULES = (recovery_action, fabric_unhealthy, fabric_not_joined)
