"""The Owners dashboard's tables of what jobs used over the chosen range."""

from panels import links_to, rows

JOB = "slurm_job, namespace, pod"
JOB_ON_NODE = f"instance, {JOB}"
JOB_LINK = "/d/gpunode-job?${datasource:queryparam}&${__url_time_range}&var-job=${__value.raw}"
ABOUT_EMPTY_LABELS = {
    "user": "The user is empty unless the exporter's config sets owners.user_names.",
    "account": "Only Slurm jobs have an account.",
    "namespace": "Only pods have a namespace.",
}


def _started_again():
    """Returns a query for the jobs whose totals began again from 0 in the range, as when a pod's name is reused."""
    starts = "job:gpunode_starting_timestamp_seconds:max"
    twice = f"max_over_time({starts}[$__range]) - min_over_time({starts}[$__range]) > 300"
    after_an_earlier_run = (
        f"present_over_time({starts}[$__range]) "
        f"and on ({JOB_ON_NODE}) present_over_time(gpunode_job_gpu_seconds_total[1d] offset $__range) "
        f"unless present_over_time({starts}[2m] offset $__range)"
    )
    return f"({twice} or {after_an_earlier_run})"


def _growth(total):
    """Returns a query for how much a total grew in the range, for each job on each node.

    It is the highest value in the range, minus the value before it, or minus 0 if the day before has none. `increase`
    misses a job's first value, extrapolates, and takes the small fall after a crash for a reset. So it is used only
    for a total that really began again.
    """
    counter, by_job = f"gpunode_job_{total}_total", f"max by ({JOB_ON_NODE})"
    of_several_runs = f"{by_job} (increase({counter}[$__range])) and on ({JOB_ON_NODE}) {_started_again()}"
    highest = f"{by_job} (max_over_time({counter}[$__range]))"
    before = f"{by_job} (max_over_time({counter}[2m] offset $__range) or last_over_time({counter}[1d] offset $__range))"
    # Subtracting with `sum` reads the range once. The label keeps `or` from dropping the earlier value.
    difference = f'sum without (part) ({highest} or label_replace(-{before}, "part", "before", "", ""))'
    return f"({of_several_runs}\nor clamp_min({difference}, 0))"


def _sum_by(label, use):
    """Returns a query that adds up the jobs' use by a label of gpunode_job_info."""
    if label == "namespace":
        return f"sum by (namespace) ({use})"
    # A job whose label was filled in later has two series, and the one with the label wins.
    named = f'2 * last_over_time(gpunode_job_info{{{label}!=""}}[$__range])'
    info = f"topk by ({JOB_ON_NODE}) (1, {named} or last_over_time(gpunode_job_info[$__range]))"
    return f"sum by ({label}) ({use}\n* on ({JOB_ON_NODE}) group_left ({label}) sgn({info}))"


def usage_panels():
    held = _growth("gpu_seconds")
    is_measured = f"on ({JOB_ON_NODE}) present_over_time(gpunode_job_gpu_busy_seconds_total[$__range])"
    measures = (
        ("GPU-hours", "GPU time allocated to jobs in the range. A shared GPU counts as its share.", f"{held} / 3600"),
        (
            "Idle GPU-hours",
            "Allocated GPU time minus busy GPU time in the range, for the jobs whose load is known.",
            f"clamp_min({held}\n- {_growth('gpu_busy_seconds')}\nand {is_measured}, 0) / 3600",
        ),
        ("kWh", "The jobs' share of their GPUs' energy in the range.", f"{_growth('gpu_energy_joules')} / 3.6e6"),
    )
    for name, description, use in measures:
        for label, about_empty in ABOUT_EMPTY_LABELS.items():
            yield rows(
                f"{name} by {label}",
                f"{description} {about_empty}",
                f"{_sum_by(label, use)} > 0",
                value=name,
                when_empty="None",
                columns={label: {}},
                sort=["-Value"],
                width=8,
            )
    yield rows(
        "Largest jobs",
        "The 100 jobs with the most GPU-hours in the range. Click one to open the Job dashboard.",
        f"topk(100, sum by ({JOB}) ({held}) / 3600 > 0)",
        value="GPU-hours",
        when_empty="None",
        columns={
            "slurm_job": links_to("Open the job", JOB_LINK),
            "namespace": {},
            "pod": links_to("Open the job", JOB_LINK + "&var-namespace=${__data.fields.namespace}"),
        },
        sort=["-Value"],
        width=24,
    )
