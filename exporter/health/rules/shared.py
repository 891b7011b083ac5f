"""Next steps and helper functions that several rules share."""

from exporter.health.rule import HEALTHY, UNKNOWN, Answer, Fault, GpuInput, NodeInput

RESET = "Drain the node, then run gpunode-exporter reset ADDRESS, or reboot. Replace the GPU if this comes back."
# A finding whose next step begins with this text sets no Kubernetes condition that makes a controller delete the node.
# Saved findings contain the text, so it must not change.
LET_THE_JOB_FINISH = "Let the running job finish"
RESET_AFTER_THE_JOB = f"{LET_THE_JOB_FINISH}. Then run gpunode-exporter reset ADDRESS."
REBOOT = "Drain the node and reboot it. If this comes back, reseat or replace the GPU."
# A rule's next step is written for its usual action. If the evidence or the config chooses another action, the
# dashboards and alerts show one of these general steps instead.
STEP_OF_ACTION = {
    "watch": "Jobs can still run.",
    "drain": "Drain the node.",
    "reset": "Drain the node, then run gpunode-exporter reset ADDRESS.",
    "reboot": "Drain the node and reboot it.",
    "replace": "Drain the node and have the part replaced.",
}


def judge_growth(inputs: GpuInput, signal: str, what: str, *parts: str) -> Answer:
    """Returns a fault if the `signal` counter has grown by at least the threshold within `health.window`.

    `what` names the counter in the evidence, where `{part}` stands for the block or link that grew most. The answer is
    UNKNOWN if there is no fault and one of the `parts` of the reading failed.
    """
    part, amount = inputs.trend.largest(signal)
    if inputs.reading() is None:
        return UNKNOWN
    if amount and amount >= inputs.threshold:
        return Fault(f"{max(amount, 1):.0f} {what.format(part=part)} {within_window(inputs)}")
    return UNKNOWN if failed_to_read(inputs, "counters", *parts) else HEALTHY


def failed_to_read(inputs: GpuInput, *parts: str) -> bool:
    """Returns True if any of these parts of the GPU's reading is missing for a reason other than being unsupported."""
    gaps = inputs.gpu.reading.gaps if inputs.gpu.reading else {}
    failed = gaps.keys() & parts
    return bool(failed) and any(gaps[part].reason != "unsupported" for part in failed)


def within_window(inputs: NodeInput) -> str:
    return f"within {inputs.config.health.window / 60:.3g} minutes"
