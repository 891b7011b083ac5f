"""The table of open findings: which GPU, why, whose job, and what to do."""

from panels import BAD, DOUBTFUL, GOOD, UNKNOWN, coloured, rows, sentences

from exporter.base.actions import ACTIONS, takes_out_of_service
from exporter.gpus.nvidia.xids import XIDS
from exporter.health.rules import RULES
from exporter.health.rules.shared import STEP_OF_ACTION

GRAVE_ACTIONS = [action for action in ACTIONS if takes_out_of_service(action)]
GRAVE = "|".join(GRAVE_ACTIONS)
ACTION_COLUMN = coloured(
    {"none": ("none", GOOD), "watch": ("watch", DOUBTFUL), "unknown": ("unknown", UNKNOWN)}
    | {action: (action, BAD) for action in GRAVE_ACTIONS}
)
COLUMNS = {
    "instance": {"custom.width": 170},
    "gpu": {"custom.width": 115},
    "action": ACTION_COLUMN,
    "finding": {"custom.width": 185},
    "Xid": {"custom.width": 55},
    "owners": {"custom.width": 180, "custom.wrapText": True},
    "next step": sentences(
        {f"{rule.name} {rule.action}": rule.next_step for rule in RULES.values()},
        {f".* {action}": f"{step} The node's status page says more." for action, step in STEP_OF_ACTION.items()},
    ),
    "serial": {"custom.width": 135},
    "since": {"custom.width": 135},
}
DESCRIPTION = (
    "All open findings, with the serious ones first. Xid is the GPU's latest serious Xid. The owners column shows "
    "who is using the GPU, or who last used a lost GPU. It needs the recording rules, and names users only if the "
    "exporter's config sets owners.user_names. The next step is general advice; the node's status page has the "
    "evidence and the exact step."
)


def _query(selector):
    """Each join has exactly one series for each finding, so no row is lost or doubled."""
    starts = f"gpunode_finding_start_timestamp_seconds{{{selector}}}"
    also = f"{selector}, " if selector else ""
    serious = "|".join(str(code) for code, xid in sorted(XIDS.items()) if takes_out_of_service(xid.action))
    latest_xid = f'gpunode_xid_last_timestamp_seconds{{{also}xid=~"{serious}"}}'
    xids = f'label_replace(label_replace({latest_xid}, "Xid", "$1", "xid", "(.*)"), "finding", "xid_serious", "", "")'
    joins = (
        ("instance, gpu", "serial", f'gpunode_gpu_info{{{also}serial!=""}}'),
        ("instance, gpu", "owners", f"gpu:gpunode_finding_owners:group{{{selector}}}"),
        ("instance, gpu, finding", "Xid", xids),
    )
    query = f"1000 * max by (instance, gpu, finding, action) ({starts})"
    for keys, label, series in joins:
        one = f"group by ({keys}, {label}) (topk by ({keys}) (1, {series}))"
        query += f"\n* on ({keys}) group_left ({label}) ({one} or on ({keys}) group by ({keys}) ({starts}))"
    query = f'label_replace({query},\n"gpu", "whole node", "gpu", "")'
    # Grafana sorts an empty text last.
    query = f'label_replace({query}, "sort_is_grave", "yes", "action", "{GRAVE}")'
    return f'label_join({query}, "next_step", " ", "finding", "action")'


def findings(title, selector="", *, height):
    return rows(
        title,
        DESCRIPTION,
        _query(selector),
        value="since",
        unit="dateTimeFromNow",
        when_empty="No finding",
        columns=COLUMNS,
        sort=("sort_is_grave", "instance", "Value"),
        width=24,
        height=height,
    )
