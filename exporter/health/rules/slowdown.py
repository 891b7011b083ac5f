"""Rules for thermal slowdowns and power brakes.

These show only under load, so a GPU on a drained node looks repaired. Their findings therefore end only after the GPU
has run under load without slowing down.
"""

from msgspec.structs import replace

from exporter.health.rule import HEALTHY, Answer, Fault, GpuInput, condition
from exporter.health.rules.shared import judge_growth

HOW_TO_CLEAR = (
    "Then run a load on the GPU for as long as health.window, or run gpunode-exporter ack ADDRESS. A reboot does not "
    "clear this finding."
)
# Once a GPU is drained, this share of the threshold is enough to show that it is not repaired.
SHARE_TO_STAY = 0.1
THROTTLE_PARTS = ("throttle", "throttle_time")


def _slowed_down(inputs: GpuInput, signal: str) -> Answer:
    if inputs.is_draining:
        inputs = replace(inputs, threshold=inputs.threshold * SHARE_TO_STAY)
    return judge_growth(inputs, signal, "s of slowdown ({part})", *THROTTLE_PARTS)


@condition(
    "drain",
    "load",
    f"Check the fans, the airflow or coolant, and the heat sink. {HOW_TO_CLEAR}",
    300,
    signals=("thermal", "mild_thermal"),
    opens="at once",
    needs=THROTTLE_PARTS,
)
def thermal_slowdown(inputs: GpuInput) -> Answer:
    """Heat has slowed the GPU's clocks for at least the threshold, in seconds, within `health.window`.

    For NVIDIA's software slowdown, which only keeps a GPU at its maximum operating temperature, the action is `watch`.
    """
    if (answer := _slowed_down(inputs, "thermal")) is not HEALTHY:
        return answer
    mild = judge_growth(inputs, "mild_thermal", "s of slowdown ({part})")
    return mild._replace(action="watch") if isinstance(mild, Fault) else mild


@condition(
    "drain",
    "load",
    f"Check the BMC's log for faults in the power supplies and their feeds. {HOW_TO_CLEAR}",
    300,
    signals=("brake",),
    opens="at once",
    needs=THROTTLE_PARTS,
)
def power_brake(inputs: GpuInput) -> Answer:
    """An external signal has slowed the GPU's clocks for at least the threshold, in seconds, within `health.window`.

    The signal is NVIDIA's power brake or AMD's PROCHOT. A power cap does not count.
    """
    return _slowed_down(inputs, "brake")


RULES = (thermal_slowdown, power_brake)
