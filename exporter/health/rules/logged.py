"""Rules for Xids and other kernel messages. The vendors' tables say which event opens which finding."""

from exporter.base.actions import ACTIONS, Action, takes_out_of_service
from exporter.core.kernel_event import KernelEvent
from exporter.gpus.nvidia import xids
from exporter.gpus.vendors import VENDORS
from exporter.health.rule import HEALTHY, Answer, EventInput, Fault, event_rule
from exporter.health.rules.shared import REBOOT, RESET

MAX_NAMED = 3
RECOVERY_XID = 154
NVLINK_XID = 74  # the peers of a GPU that has failed log it too
# Vendors that share a name for an event also share its finding and its action.
EVENTS = {event.name: event for vendor in VENDORS.values() for event in vendor.kernel_events}


def _fault(events: list[KernelEvent], usual_action: Action, opening: str) -> Answer:
    """Returns one fault for these events, or HEALTHY if there are none.

    The evidence starts with the first event that is not an effect, and the most severe event sets the action.
    """
    if not events:
        return HEALTHY
    in_order = sorted(events, key=lambda event: event.is_effect)
    most_severe = max(in_order, key=lambda event: ACTIONS.index(event.action or usual_action))
    named = in_order[:MAX_NAMED] if most_severe in in_order[:MAX_NAMED] else [*in_order[: MAX_NAMED - 1], most_severe]
    action = most_severe.action or usual_action
    return Fault(
        opening + ", then ".join(event.meaning for event in named),
        ACTIONS.index(action),
        action,
        most_severe.next_step,
        events=tuple(event.name for event in events),
        is_effect=in_order[0].is_effect,
    )


def _logged(inputs: EventInput, finding: str, usual_action: Action) -> Answer:
    events = [EVENTS[name] for name in inputs.events if name in EVENTS and EVENTS[name].finding == finding]
    return _fault(events, usual_action, "the kernel logged ")


def _xids(inputs: EventInput, *, serious: bool) -> Answer:
    """Returns a fault for the Xids that drain the node (`serious`), or else for those that are only watched."""
    overrides, events = inputs.config.health.xids, []
    for name in inputs.events:
        if name.isdecimal():
            meaning = xids.XIDS.get(int(name), xids.UNLISTED).meaning
            text = f"Xid {name} ({meaning})" if meaning else f"Xid {name}"
            action = xids.action_for(int(name), overrides)
            events.append(
                KernelEvent(
                    name,
                    text,
                    (),
                    action=action,
                    next_step=REBOOT if action == "reboot" else "",
                    is_effect=int(name) == NVLINK_XID,
                )
            )
        elif name in EVENTS and EVENTS[name].finding == "xid" and RECOVERY_XID not in overrides:
            events.append(EVENTS[name])
    chosen = []
    for event in events:
        if event.action and event.action != "none" and takes_out_of_service(event.action) == serious:
            chosen.append(event)
    return _fault(chosen, "watch", "")


@event_rule("reset", "reset", RESET)
def xid_serious(inputs: EventInput) -> Answer:
    """The GPU logged an [Xid](events.md) whose action is `drain` or worse. The finding takes that Xid's action."""
    return _xids(inputs, serious=True)


@event_rule(
    "watch",
    "quiet",
    "Look the code up in NVIDIA's Xid catalogue, and see whether it repeats on this GPU.",
)
def xid_notable(inputs: EventInput) -> Answer:
    """The GPU logged an [Xid](events.md) whose action is `watch`. Xids that an application causes are left out."""
    return _xids(inputs, serious=False)


@event_rule("reboot", "reset", REBOOT)
def fell_off_bus(inputs: EventInput) -> Answer:
    """The kernel logged that the GPU has fallen off the PCI bus."""
    return _logged(inputs, "fell_off_bus", "reboot")


@event_rule("reboot", "reset", REBOOT)
def reset_failed(inputs: EventInput) -> Answer:
    """amdgpu tried to reset the GPU, and failed. Any later successful reset clears this finding."""
    return _logged(inputs, "reset_failed", "reboot")


@event_rule("drain", "reset", RESET)
def fatal_error_logged(inputs: EventInput) -> Answer:
    """The kernel logged a fatal [error](events.md) in the GPU's memory, NVLink or firmware.

    The finding takes that error's action.
    """
    return _logged(inputs, "fatal_error_logged", "drain")


@event_rule(
    "drain",
    "reset",
    "Drain the node. Then run gpunode-exporter reset --all, or reboot. Suspect the GPU whose count of uncorrectable "
    "errors rose.",
)
def fatal_error_on_node(inputs: EventInput) -> Answer:
    """The driver logged a fatal [error](events.md) that any GPU may have caused, so the finding belongs to the node."""
    return _logged(inputs, "fatal_error_on_node", "drain")


@event_rule(
    "drain",
    "ack",
    "The driver shuts the node down at this temperature. Fix the fans, the airflow or the coolant, and then run "
    "gpunode-exporter ack ADDRESS.",
)
def over_temperature(inputs: EventInput) -> Answer:
    """amdgpu logged that the GPU passed its critical temperature."""
    return _logged(inputs, "over_temperature", "drain")


@event_rule(
    "replace",
    "ack",
    "Drain the node and have the GPU replaced. Send the vendor the output of amd-smi ras --cper. If the finding shows "
    "no serial number, run gpunode-exporter ack ADDRESS once the new card is installed.",
)
def bad_page_limit(inputs: EventInput) -> Answer:
    """amdgpu logged that the GPU has reached its limit of bad memory pages.

    If the GPU is only near the limit, the action is `watch`.
    """
    return _logged(inputs, "bad_page_limit", "replace")


@event_rule(
    "watch",
    "quiet",
    "An application can cause this. Suspect the GPU if it happens under different jobs.",
)
def driver_recovered(inputs: EventInput) -> Answer:
    """amdgpu logged a ring timeout (a hung command queue), or started a GPU reset by itself."""
    return _logged(inputs, "driver_recovered", "watch")


RULES = (
    xid_serious,
    xid_notable,
    fell_off_bus,
    reset_failed,
    fatal_error_logged,
    over_temperature,
    bad_page_limit,
    driver_recovered,
)
