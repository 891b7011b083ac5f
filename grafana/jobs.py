"""The panels of the Job dashboard, which shows one Slurm job or pod across its nodes."""

from findings import COLUMNS
from panels import graph, links_to, number, query_variable, rows

SHARE = "gpunode_job_gpu_share_ratio"
FINDING_START = "gpunode_finding_start_timestamp_seconds"
# The times at which a job was first and last scraped are found in steps of this length.
STEP_SECONDS = 15
# How long after a job's last scrape the fault that ended it can have begun. The alerts' "Earlier owner" uses the same.
LAST_FAULT_SECONDS = 120
ZOOM_LINK = "/d/gpunode-job?${__all_variables}&from=${__data.fields.from}&to=${__value.raw}"
# A Slurm job has no namespace, and nor has a pod that is known only by its uid.
IN_NAMESPACE = 'namespace=~"$namespace|"'
HIGHEST = "max_over_time(%s[$__range])"
ABOUT_SHARING = "For a shared GPU, this covers the entire card."


def job_variables():
    """Returns the variables that choose a job. The namespace tells apart pods that have the same name."""
    namespace = query_variable("namespace", "Namespace", "label_values(gpunode_job_info, namespace)")
    jobs = f"last_over_time(gpunode_job_info{{{IN_NAMESPACE}}}[$__range])"
    named = f'label_replace(label_replace({jobs}, "name", "$1", "pod", "(.+)"), "name", "$1", "slurm_job", "(.+)")'
    job = query_variable("job", "Job id or pod", f"query_result(group by (name) ({named}))")
    return [namespace.include_all(True).all_value(".*"), job.regex('/name="([^"]+)"/')]


def _chosen(metric, template="%s"):
    """Returns a query for the chosen job's series of a metric. `template` is put around each selector."""
    by_id, by_pod = f'{metric}{{slurm_job="$job"}}', f'{metric}{{{IN_NAMESPACE}, pod="$job"}}'
    return f"({template % by_id} or {template % by_pod})"


def _by_node(total):
    """Returns a query for the highest value of one of the job's totals on each node. A crash can lower a total."""
    return f"max by (instance) ({_chosen(f'gpunode_job_{total}_total', HIGHEST)})"


def _while_held(expression, labels="instance, gpu"):
    """Returns a query for the expression's series on the job's GPUs or nodes, at the times when the job held them."""
    return f"({expression}) and on ({labels}) {_chosen(SHARE)}"


def _traffic(counter, labels):
    """Returns a query for a counter's rate. At the job's start it uses two scrapes, to leave out the job before."""
    samples = f"gpunode_{counter}_bytes_total[$__rate_interval]"
    held_throughout = _chosen(SHARE, "%s offset $__rate_interval")
    rates = f"rate({samples}) and on ({labels}) {held_throughout} or irate({samples})"
    return _while_held(f"sum by ({labels}) ({rates})", labels)


def _scrape_time(which, labels, metric=SHARE):
    """Returns a query for the first ("min") or last ("max") time in the range at which the job had this metric.

    The time is rounded up to a step. The offset adds the step that covers the end of the range.
    """
    step = f"{STEP_SECONDS}s"
    present = f"group by ({labels}) ({_chosen(metric, f'present_over_time(%s[{step}])')})"
    return f"{which}_over_time((time() * {present})[$__range:{step}] @ end() offset -{step})"


def _findings_query():
    """Returns a query for the start of each finding that was open on the job's GPUs or nodes, or that ended the job."""
    counted = _chosen("gpunode_job_hardware_faults_total", "max_over_time(%s[$__range] @ end())")
    faults = f"max by (instance) ({counted})"
    parts = []
    for finding, labels in ((FINDING_START, "instance, gpu"), (FINDING_START + '{gpu=""}', "instance")):
        join = f"on ({labels}) group_left ()"
        # One scrape had both the finding and the job.
        held_at = f"max by ({labels}) ({_chosen(SHARE, 'timestamp(%s)')})"
        parts.append(f"{finding} and (timestamp({finding}) == {join} {held_at})")
        # Or it began in the job's time. That extends past the last scrape if the daemon counted a fault for the job.
        first, last = _scrape_time("min", labels), _scrape_time("max", labels)
        latest = f"({last} + {LAST_FAULT_SECONDS} unless on (instance) {faults} == 0) or {last} - {STEP_SECONDS}"
        parts.append(f"(last_over_time({finding}[1m]) >= {join} ({first} - {STEP_SECONDS})) <= {join} ({latest})")

    # A job that began and ended between two scrapes has totals, but Prometheus never learns which GPUs it held.
    never_running = f"{_scrape_time('min', 'instance', 'gpunode_job_info')} unless {_scrape_time('min', 'instance')}"
    ended = f"(({never_running}) and {faults} > 0)"
    join = "on (instance) group_left ()"
    parts.append(f"(last_over_time({FINDING_START}[1m]) <= {join} {ended}) >= {join} ({ended} - {LAST_FAULT_SECONDS})")

    either = "\nor ".join(f"({part})" for part in parts)
    found = f"max by (instance, gpu, finding, action) ({either})"
    query = f"1000 * (min_over_time({found}[$__range:1m])\nor {found})"
    query = f'label_replace({query}, "gpu", "whole node", "gpu", "")'
    return f'label_join({query}, "next_step", " ", "finding", "action")'


def _totals():
    held, busy = _by_node("gpu_seconds"), _by_node("gpu_busy_seconds")
    since_start = "Counted from the job's start. If several runs have this name, the largest is shown."
    yield number(
        "GPU-hours", f"GPU time allocated. A shared GPU counts as its share. {since_start}", f"sum({held}) / 3600"
    )
    yield number("Busy GPU-hours", f"GPU time weighted by utilisation. {since_start}", f"sum({busy}) / 3600")
    yield number(
        "Idle GPU-hours",
        f"Allocated time minus busy time, on nodes whose load is known. {since_start}",
        f"sum(clamp_min({held} - {busy}, 0)) / 3600",
    )
    yield number(
        "kWh", f"The job's share of its GPUs' energy. {since_start}", f"sum({_by_node('gpu_energy_joules')}) / 3.6e6"
    )
    yield number(
        "Throttled GPU time",
        f"GPU time slowed by heat or a power brake. {since_start}",
        f"sum({_by_node('gpu_throttled_seconds')})",
        "s",
    )
    yield number(
        "Hardware faults",
        "Incidents that began on the job's GPUs or nodes while it ran.",
        f"sum({_by_node('hardware_faults')})",
        red_from=1,
    )


def _tables():
    columns = {name: COLUMNS[name] for name in ("instance", "gpu", "action", "finding", "next step", "since")}
    yield rows(
        "Findings during the job",
        "Findings that were open on the job's GPUs or nodes while it ran, or that began as it ended.",
        _findings_query(),
        value="since",
        unit="dateTimeAsIso",
        when_empty="No finding",
        columns=columns,
        sort=["Value"],
        width=24,
    )
    yield rows(
        "GPUs of the job",
        "Each GPU that the job had in the time range, and its largest share of that GPU.",
        f"max by (instance, gpu) ({_chosen(SHARE, HIGHEST)})",
        value="share",
        unit="percentunit",
        when_empty="No scrape in the range saw it running",
        sort=["instance", "gpu"],
    )
    job = "slurm_job, namespace, pod"
    start = f'count_values by ({job}) ("from", 1000 * ({_scrape_time("min", job)} - 2 * {STEP_SECONDS}))'
    yield rows(
        "When it ran",
        "When the job was last seen running. Click the time to zoom to the job.",
        f"1000 * {_scrape_time('max', job)} * on ({job}) group_right () {start}",
        value="last seen",
        unit="dateTimeAsIso",
        when_empty="No scrape in the range saw it running",
        # The link needs the column of the start, so it is hidden and not removed.
        columns={"last seen": links_to("Zoom to the job", ZOOM_LINK), "from": {"custom.hidden": True}},
    )


def _graphs():
    gpu = "{{instance}} {{gpu}}"
    mig_activity = 'gpunode_gpu_partition_activity_ratio{unit="sm"}'
    load = {
        gpu: _while_held('gpunode_gpu_utilization_ratio{engine="compute"}'),
        gpu + " MIG {{partition}}": f"{mig_activity} and on (instance, gpu, partition) "
        + _chosen("gpunode_gpu_owner_info"),
        gpu + " partition {{partition}}": "gpunode_gpu_partition_utilization_ratio and on (instance, gpu, partition) "
        + _chosen("gpunode_gpu_owner_info"),
    }
    yield graph(
        "Load", f"Time with a kernel running, or a MIG instance's SM activity. {ABOUT_SHARING}", "percentunit", load
    )
    memory = {
        gpu: _while_held("gpunode_gpu_memory_used_bytes"),
        gpu + " host memory": _while_held("(gpunode_gpu_host_memory_used_bytes and gpunode_gpu_host_memory_primary)"),
    }
    yield graph("Memory", f"GPU memory in use. {ABOUT_SHARING}", "bytes", memory)
    yield graph("Power", f"Power drawn. {ABOUT_SHARING}", "watt", {gpu: _while_held("gpunode_gpu_power_watts")})
    clocks = {gpu: _while_held('gpunode_gpu_clock_hertz{clock="graphics"}')}
    yield graph("Clock", "The graphics clock. The slowest GPU sets the pace of a job that spans them.", "hertz", clocks)
    links = {
        gpu + " sent": _traffic("link_transmit", "instance, gpu"),
        gpu + " received": _traffic("link_receive", "instance, gpu"),
    }
    yield graph("Link traffic", f"Traffic over XGMI and NVLink. {ABOUT_SHARING}", "Bps", links)
    rdma = {
        "{{instance}} sent": _traffic("rdma_port_transmit", "instance"),
        "{{instance}} received": _traffic("rdma_port_receive", "instance"),
    }
    yield graph("RDMA traffic", "Traffic on all ports of each node, including that of other jobs.", "Bps", rdma)


def job_panels():
    yield from _totals()
    yield from _tables()
    yield from _graphs()
