"""The advice and the tests that several rules share."""

from exporter.health.rule import HEALTHY, UNKNOWN, Answer, Fault, GpuInput, NodeInput

RESET = "Drain the GPU, then run gpunode-exporter reset ADDRESS, or reboot. Replace it if this comes back."
# A finding whose next step begins with this sets no node condition on which a controller deletes the node.
LET_THE_JOB_FINISH = "Let the running job finish"
RESET_AFTER_THE_JOB = f"{LET_THE_JOB_FINISH}. Then run gpunode-exporter reset ADDRESS."
REBOOT = "Drain the node and reboot it. If this comes back, reseat or replace the GPU."
# A rule's next step is for its usual action. The evidence or the config can choose another, and the
# dashboards and the alerts then give these.
STEP_OF_ACTION = {
    "watch": "Jobs can still run.",
    "drain": "Drain the node.",
    "reset": "Drain the GPU, then run gpunode-exporter reset ADDRESS.",
    "reboot": "Drain the node and reboot it.",
    "replace": "Drain the node and have the part replaced.",
}


def grown(inputs: GpuInput, signal: str, what: str, *parts: str) -> Answer:
    """Whether a counter has grown by the threshold within the window. `what` may name the `{part}` that grew most."""
    part, amount = inputs.trend.largest(signal)
    if inputs.reading() is None:
        return UNKNOWN
    if amount and amount >= inputs.threshold:
        return Fault(f"{max(amount, 1):.0f} {what.format(part=part)} {within_window(inputs)}")
    return UNKNOWN if failed_to_read(inputs, "counters", *parts) else HEALTHY


def failed_to_read(inputs: GpuInput, *parts: str) -> bool:
    """Whether any of these parts is missing for a reason that may pass."""
    gaps = inputs.gpu.reading.gaps if inputs.gpu.reading else {}
    failed = gaps.keys() & parts
    return bool(failed) and any(gaps[part].reason != "unsupported" for part in failed)


def within_window(inputs: NodeInput) -> str:
    return f"within {inputs.config.health.window / 60:.3g} minutes"
