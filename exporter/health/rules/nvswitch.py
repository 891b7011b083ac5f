"""Rules for NVSwitches: their SXid errors, and a switch that disappears from the PCI bus.

The action is `reboot`, because a reset would have to cover every GPU and switch at once.
"""

from exporter.base.actions import Action, takes_out_of_service
from exporter.data_path.device_messages import BY_NAME, DeviceEvent
from exporter.health.rule import UNKNOWN, Answer, EventInput, Fault, NodeInput, condition, event_rule
from exporter.health.rules.parts import combined

REBOOT = "Drain the node and reboot it. If this comes back, have the GPU baseboard checked."
USUAL_ACTIONS: dict[str, Action] = {"sxid_serious": "reboot", "sxid_notable": "watch", "": "none"}


def _sxids(inputs: EventInput, *, serious: bool) -> Answer:
    answers: dict[str, Answer] = {}
    for event in filter(None, map(DeviceEvent.named, inputs.events)):
        if event.sxid.isdecimal():
            row = BY_NAME[event.kind]
            action = inputs.config.health.sxids.get(int(event.sxid), USUAL_ACTIONS[row.finding])
            if action != "none" and takes_out_of_service(action) == serious:
                evidence = f"SXid {event.sxid} ({row.meaning}) on NVSwitch {event.address}"
                answers[f"{event.address}/{event.name}"] = Fault(evidence, action=action, events=(event.name,))
    return combined(inputs, answers)


@event_rule("reboot", "reboot", REBOOT, path_part="nvswitch")
def sxid_serious(inputs: EventInput) -> Answer:
    """An NVSwitch logged a fatal [SXid](events.md), or shut down because it overheated.

    `health.sxids` changes the action for a code.
    """
    return _sxids(inputs, serious=True)


@event_rule(
    "watch",
    "quiet",
    "Look the code up in NVIDIA's Fabric Manager guide, and see whether it repeats.",
    path_part="nvswitch",
)
def sxid_notable(inputs: EventInput) -> Answer:
    """An NVSwitch logged an SXid that is neither fatal nor corrected, or slowed down because it is too hot."""
    return _sxids(inputs, serious=False)


@condition(
    "reboot",
    "clears",
    f"{REBOOT} If it was removed on purpose, run: gpunode-exporter ack --removed ADDRESS",
    path_part="nvswitch",
)
def nvswitch_missing(inputs: NodeInput) -> Answer:
    """An NVSwitch that the node used to have is no longer on the PCI bus."""
    if inputs.path.reading.devices is None:
        return UNKNOWN
    answers = {}
    for address in filter(inputs.path.has_left_the_bus, inputs.path.past.nvswitches):
        answers[address] = Fault(f"NVSwitch {address} is no longer on the PCI bus", action="reboot")
    return combined(inputs, answers)


RULES = (nvswitch_missing, sxid_serious, sxid_notable)
