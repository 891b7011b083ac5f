"""The panels that count drains and endings over the chosen range. They show the same in a dry run as when enforced."""

from panels import number, rows

# A node has this series in every scrape in which it could have one of the counters.
OPEN = "gpunode_drain_open"
OR_ZERO = f"or 0 * count({OPEN})"
ABOUT_DRAINS = (
    "A drain lasts from a finding that takes the node out of service until its verdict is good again, whether or not "
    "a scheduler acts on it."
)
ABOUT_ENDINGS = "If its findings ended in different ways, the largest repair counts, such as a reboot."


def growth(counter, labels="finding"):
    """Returns a query for how much each series of a counter grew in the range.

    `increase` alone misses the first value of a new series, and extrapolates. So it is used only for a counter that
    has fallen, as after a lost state file. A series counts from 0 if the range has earlier scrapes of its node that
    lack it, and otherwise from its first value: what came before a node's first scrape is not in the range.
    """
    samples = f"{counter}[$__range]"
    is_new = (
        f"count_over_time({samples}) < ignoring ({labels}) group_left () count_over_time({OPEN}[$__range]) "
        f"unless {counter} offset $__range"
    )
    return (
        f"round(increase({samples})) and resets({samples}) > 0\n"
        f"or max_over_time({samples}) and ({is_new})\n"
        f"or max_over_time({samples}) - min_over_time({samples})"
    )


def _table(title, description, query, value, labels):
    """Returns a table of the query's results that are above 0, largest first."""
    columns = {name.replace("_", " "): {} for name in labels.split(", ")}
    return rows(title, description, f"{query} > 0", value=value, when_empty="None", columns=columns, sort=["-Value"])


def drain_panels():
    both = "finding, ended_by"
    drains = growth("gpunode_drains_total")
    seconds = growth("gpunode_drain_seconds_total")
    false_alarms = growth('gpunode_drains_ended_total{ended_by="false_alarm"}', both)
    yield number("Drains", f"Drains that began in the time range. {ABOUT_DRAINS}", f"sum({drains}) {OR_ZERO}", width=6)
    yield number(
        "Node-hours drained",
        "The time in the range that nodes spent in a drain, including pauses and reboots.",
        f"sum({seconds}) / 3600 {OR_ZERO}",
        width=6,
    )
    yield number(
        "False alarms",
        "Drains that ended in the range by ack --false-alarm, and needed no repair.",
        f"sum({false_alarms}) {OR_ZERO}",
        width=6,
    )
    yield number(
        "Drains still open",
        "Drains open at the end of the time range, on nodes that could be scraped.",
        f"sum({OPEN})",
        width=6,
    )
    yield _table(
        "Drains by finding",
        f"Each drain counts once, under the finding that began it. {ABOUT_DRAINS}",
        f"sum by (finding) ({drains})",
        "drains",
        "finding",
    )
    yield _table(
        "Node-hours by finding",
        "The time in the range that nodes spent in a drain, under the finding that began it.",
        f"sum by (finding) ({seconds}) / 3600",
        "node-hours",
        "finding",
    )
    yield _table(
        "How drains ended",
        f"Each drain that ended in the time range, by the finding that began it. {ABOUT_ENDINGS}",
        f"sum by ({both}) ({growth('gpunode_drains_ended_total', both)})",
        "drains",
        both,
    )
    yield _table(
        "How findings ended",
        "Every finding that ended in the range, on each GPU, including those that were only watched.",
        f"sum by ({both}) ({growth('gpunode_findings_ended_total', both)})",
        "findings",
        both,
    )
