"""Writes dashboards/*.json. With --check, lists those that are stale instead. It needs Python 3.11 or later.

A panel that only one vendor could fill shares its space with a series that both have, so none is dead on a node.
The RDMA panels are empty on a node with no RDMA port.
"""

import json
import sys
from pathlib import Path

from drains import drain_panels
from findings import ACTION_COLUMN, GRAVE, findings
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from jobs import job_panels, job_variables
from panels import BAD, DOUBTFUL, GOOD, UNKNOWN, board, coloured, graph, matrix, number, query_variable, rows
from usage import usage_panels

NODE = 'instance="$instance"'
STATUS_COLUMN = coloured({0: ("ok", GOOD), 1: ("warn", DOUBTFUL), 2: ("error", BAD), 3: ("unknown", UNKNOWN)})
PORT_COLUMN = coloured({0: ("down", DOUBTFUL), 1: ("up", GOOD)})  # amber, since it may never have been cabled
OWNER_LABELS = ("source", "user", "slurm_job", "namespace", "pod", "unit")
ABOUT_USERS = "The user is empty unless the exporter's config sets owners.user_names."
STRAGGLERS = "gpu:gpunode_busy_clock_to_median:ratio"


def of(name, more=""):
    return f"gpunode_{name}{{{NODE}{', ' if more else ''}{more}}}"


def rate(name, more=""):
    return f"rate({of(name, more)}[$__rate_interval])"


def first_screen():
    grave = f'action=~"{GRAVE}"'
    faulty = f"sum by (instance) (max by (instance, gpu) (gpunode_gpu_action{{{grave}}}))"
    of_the_node = f'gpunode_finding_start_timestamp_seconds{{gpu="", {grave}}}'
    # A node has no actions while its verdict is not known.
    or_none = "or 0 * sum(gpunode_gpus_expected)"
    yield number(
        "GPUs that cannot work",
        "GPUs whose verdict is drain or worse, plus all GPUs of a node with a node-wide fault.",
        f"sum(max by (instance) (gpunode_gpus_expected) and on (instance) {of_the_node} or {faulty}) {or_none}",
        red_from=1,
    )
    yield number(
        "Faulty GPUs",
        "GPUs whose own verdict is drain, reset, reboot or replace.",
        f"sum({faulty}) {or_none}",
        red_from=1,
    )
    yield number(
        "Nodes to drain",
        "Nodes whose verdict is drain, reset, reboot or replace.",
        f"sum(max by (instance) (gpunode_node_action{{{grave}}})) {or_none}",
        red_from=1,
    )
    yield number("GPUs to watch", "GPUs whose verdict is watch.", 'sum(gpunode_gpu_action{action="watch"})')
    yield number(
        "GPUs not read",
        "GPUs that the exporter expects but could not read. Paused nodes are excluded.",
        "sum(gpunode_gpus_expected - gpunode_gpus_usable)",
        red_from=1,
    )
    yield number(
        "Exporters down", "Targets of the job gpunode that do not answer.", 'sum(1 - up{job="gpunode"})', red_from=1
    )
    yield findings("Needs attention", height=14)


def fleet():
    yield from first_screen()
    yield from drain_panels()
    yield number("GPUs", "GPUs that the nodes should have.", "sum(gpunode_gpus_expected)", width=12)
    yield number("Power", "Power drawn by all GPUs.", "sum(instance:gpunode_gpu_power_watts:sum)", "watt", width=12)
    serials = "topk by (instance, gpu) (1, group by (instance, gpu, model, serial) (gpunode_gpu_info))"
    incidents = "topk(10, max by (instance, gpu) (gpunode_gpu_incidents) > 0)"
    yield rows(
        "Worst GPUs",
        "The GPUs with the most incidents in health.repeat_window, or since repeat_offender was acknowledged.",
        f"{incidents} * on (instance, gpu) group_left (model, serial) {serials}",
        value="incidents",
        when_empty="None",
        sort=["-Value"],
        width=24,
    )
    busy = "instance:gpunode_gpu_utilization_ratio:avg"
    memory = "sum(instance:gpunode_gpu_memory_used_bytes:sum) / sum(instance:gpunode_gpu_memory_total_bytes:sum)"
    yield graph(
        "Utilisation and memory",
        "The mean of the nodes' GPU utilisation, and memory in use.",
        "percentunit",
        {"busy": f"avg({busy})", "memory": memory},
    )
    hottest = {"{{instance}}": "topk(5, instance:gpunode_gpu_temperature_celsius:max)"}
    yield graph("Hottest nodes", "The hottest sensor of the five hottest nodes.", "celsius", hottest)
    models = "sum by (vendor, model, driver_version) (instance_model:gpunode_gpu_info:count)"
    yield rows("Models and drivers", "The number of GPUs by model and driver version.", models, value="GPUs")
    traffic = {"sent": "sum(instance:gpunode_link_transmit_bytes:rate5m)"}
    yield graph("Link traffic", "Data sent over XGMI and NVLink by all GPUs.", "Bps", traffic)
    ports = {
        "up": "sum(instance:gpunode_rdma_port_up:sum)",
        "nodes in a shared outage": "sum(job:gpunode_rdma_outage_nodes:count)",
    }
    yield graph(
        "RDMA ports", "Ports that are up. A sudden drop suggests a failed switch or subnet manager.", "short", ports
    )
    rdma = {
        "sent": "sum(instance:gpunode_rdma_port_transmit_bytes:rate5m)",
        "capacity": "sum(instance:gpunode_rdma_port_capacity_bytes_per_second:sum)",
    }
    yield graph("RDMA traffic", "Data sent by all ports, and the capacity of the ports that are up.", "Bps", rdma)
    errors = {
        "{{instance}} RDMA": "topk(5, instance:gpunode_rdma_port_wire_errors:rate5m > 0)",
        "{{instance}} PCIe": "topk(5, instance:gpunode_pcie_errors:rate5m > 0)",
        "{{instance}} SXids": "topk(5, instance:gpunode_sxid_errors:rate5m > 0)",
        "all PCIe": "sum(instance:gpunode_pcie_errors:rate5m)",
    }
    yield graph("Data path errors", "Errors per second, on the five worst nodes for each kind.", "cps", errors)
    slowest = f"bottomk(10, min by (instance, gpu, model) ({STRAGGLERS}))"
    yield rows(
        "Slowest GPUs",
        "Each busy GPU's clock relative to its node's median, over 10 minutes. GpuStraggler fires below 85%.",
        slowest,
        value="clock",
        unit="percentunit",
        sort=["Value"],
    )


def node():
    yield findings("Findings", NODE, height=8)
    identity = f"max by (gpu, model, serial, driver_version) ({of('gpu_info')})"
    action = f"max by (gpu, action) ({of('gpu_action')} == 1)"
    unknown = f'label_replace({identity}, "action", "unknown", "", "")'
    yield rows(
        "GPUs",
        "Each GPU and its verdict. The verdict is unknown during a pause, or until a fault is confirmed.",
        f"{identity} * on (gpu) group_left (action) {action} or on (gpu) {unknown}",
        columns={"gpu": {}, "action": ACTION_COLUMN, "model": {}, "serial": {}, "driver_version": {}},
        sort=["gpu"],
        height=10,
    )
    yield rows(
        "Owners",
        f"Who is using (process) or has been allocated (kubelet, prolog) each GPU. {ABOUT_USERS}",
        f"group by (gpu, partition, {', '.join(OWNER_LABELS)}) ({of('gpu_owner_info')})",
        when_empty="No owner is known",
        sort=["gpu"],
        height=10,
    )
    busy = {"{{gpu}}": of("gpu_utilization_ratio", 'engine="compute"')}
    busy["{{gpu}} {{unit}}"] = of("gpu_activity_ratio", 'unit=~"sm|tensor"')
    busy["{{gpu}} MIG {{partition}} {{unit}}"] = of("gpu_partition_activity_ratio", 'unit=~"sm|tensor"')
    busy["{{gpu}} partition {{partition}}"] = of("gpu_partition_utilization_ratio")
    yield graph(
        "Utilisation",
        "The share of time with a kernel running, for each GPU and AMD partition. Hopper and later also show SM and "
        "tensor activity, for each GPU and MIG instance.",
        "percentunit",
        busy,
    )
    yield graph(
        "Memory in use", "Excludes memory that the driver reserves.", "bytes", {"{{gpu}}": of("gpu_memory_used_bytes")}
    )
    yield graph(
        "Host memory",
        "Host memory that each GPU uses, and how much is still available. An APU or a GB10 keeps its model here.",
        "bytes",
        {"{{gpu}}": of("gpu_host_memory_used_bytes"), "available": of("node_memory_available_bytes")},
    )
    sensors = {"{{gpu}} {{sensor}}": of("gpu_temperature_celsius")}
    yield graph("Temperature", "All sensors. The main one is hotspot on MI300 and core on NVIDIA.", "celsius", sensors)
    power = {"{{gpu}}": of("gpu_power_watts"), "limit": f"min({of('gpu_power_limit_watts')})"}
    yield graph("Power", "Power drawn, and the lowest power limit. Running at the limit is normal.", "watt", power)
    clock = by_die(of("gpu_die_clock_hertz"), of("gpu_clock_hertz", 'clock="graphics"'))
    yield graph(
        "Clock", "The graphics clock of each GPU or AMD die. Under equal load, they should match.", "hertz", clock
    )
    slowed = {"{{reason}}": f"max by (reason) ({rate('gpu_throttle_seconds_total')})"}
    yield graph("Time slowed down", "The share of time throttled, by reason, on the worst GPU.", "percentunit", slowed)
    yield from dies()
    errors = {"{{gpu}} {{severity}}": f"sum by (gpu, severity) ({of('ecc_errors_total')})"}
    yield graph("ECC errors", "Errors in all hardware blocks since the driver loaded.", "short", errors)
    events = {
        "Xid {{xid}} on {{gpu}}": f"{of('xid_errors_total')} > 0",
        "{{event}} on {{gpu}}": f"{of('gpu_events_total')} > 0",
        "all": f"sum({of('xid_errors_total')} or {of('gpu_events_total')})",
    }
    yield graph("Driver events", "Xids and other GPU events in the kernel log since boot.", "short", events)
    yield from data_path()


def by_die(of_dies, of_gpus, legend=""):
    """Returns the queries of a graph that shows each AMD die, and each GPU that has no such series."""
    return {"{{gpu}} die {{die}}" + legend: of_dies, "{{gpu}}" + legend: f"{of_gpus} unless on (gpu) {of_dies}"}


def dies():
    about = "of each die of an AMD MI300 or later. Other GPUs have one line each."
    busy = by_die(of("gpu_die_utilization_ratio"), of("gpu_utilization_ratio", 'engine="compute"'))
    yield graph("Utilisation by die", f"The utilisation {about}", "percentunit", busy)
    reasons = 'reason=~"power_cap|.*thermal"'
    slowed = by_die(
        rate("gpu_die_throttle_seconds_total", reasons), rate("gpu_throttle_seconds_total", reasons), " {{reason}}"
    )
    yield graph(
        "Time slowed down by die",
        f"The share of time that power or heat limited the clock {about}",
        "percentunit",
        slowed,
    )


def data_path():
    capacity = of("rdma_port_capacity_bytes_per_second")
    by_port = "max by (device, port)"
    ports = f"{by_port} ({of('rdma_port_up')}) * on (device, port) group_left (link_layer, gpu) {of('rdma_port_info')}"
    state = {"value": "state", "columns": {"device": {}, "port": {}, "state": PORT_COLUMN}, "sort": ["device"]}
    yield rows("RDMA ports", "Each port and its nearest GPU. An uncabled port also shows as down.", ports, **state)
    yield graph(
        "RDMA capacity", "The one-way capacity of each port that is up.", "Bps", {"{{device}}/{{port}}": capacity}
    )
    both = {
        "{{device}}/{{port}} sent": rate("rdma_port_transmit_bytes_total"),
        "{{device}}/{{port}} received": rate("rdma_port_receive_bytes_total"),
    }
    yield graph("RDMA traffic", "Data sent and received over InfiniBand and RoCE.", "Bps", both)
    errors = rate("rdma_port_errors_total")
    yield graph(
        "RDMA errors",
        "Errors per second. Symbol, receive and link errors suggest the cable. Others can be congestion or a peer.",
        "cps",
        {"{{device}}/{{port}} {{error}}": f"{errors} > 0", "all": f"sum({errors})"},
    )
    bus = {
        "{{severity}} on {{device}}": f"{of('pcie_errors_total')} > 0",
        "SXid {{sxid}} on {{device}}": of("sxid_errors_total"),
        "all PCIe": f"sum({of('pcie_errors_total')})",
    }
    yield graph("PCIe errors and SXids", "Errors of GPUs, RDMA cards, NVSwitches and bridges since boot.", "short", bus)
    yield graph(
        "Clock relative to the other GPUs",
        "The 10-minute average, relative to the median of 4 or more busy GPUs of one model. Needs alerts.yml.",
        "percentunit",
        {
            "{{gpu}}": f"{STRAGGLERS}{{{NODE}}}",
            "{{gpu}} slowest die, against its card": f"gpu:gpunode_busy_die_clock_to_median:ratio{{{NODE}}}",
        },
    )


def interconnect():
    sent = rate("link_transmit_bytes_total")
    yield number(
        "Links down",
        "Link ports that are down. Both ends of a link count.",
        f"sum(1 - {of('link_up')})",
        red_from=1,
        width=8,
    )
    yield number("Sent", "Data sent by all GPUs of the node.", f"sum({sent})", "Bps", width=8)
    use = f"{sent} / {of('link_capacity_bytes_per_second')}"
    yield number(
        "Busiest link", "Traffic as a share of the link's one-way capacity.", f"max({use})", "percentunit", width=8
    )
    peers = f'label_replace({of("link_info")}, "peer", "switch or unknown", "peer", "")'
    by_peer = f"sum by (gpu, peer) ({sent} * on (gpu, protocol, port) group_left (peer) {peers})"
    yield matrix(
        "Traffic between GPUs", "Data sent from the GPU in each row to the GPU in each column.", by_peer, "Bps"
    )
    yield graph(
        "Link utilisation",
        "The traffic of each GPU's busiest link, as a share of its capacity.",
        "percentunit",
        {"{{gpu}}": f"max by (gpu) ({use})"},
    )
    both = {
        "{{gpu}} sent": f"sum by (gpu) ({sent})",
        "{{gpu}} received": f"sum by (gpu) ({rate('link_receive_bytes_total')})",
    }
    yield graph("Traffic", "Data sent and received over all links of each GPU.", "Bps", both)
    xgmi = rate("ecc_errors_total", 'block="xgmi_wafl"')
    errors = {"{{gpu}} NVLink": f"sum by (gpu) ({rate('link_errors_total')})", "{{gpu}} XGMI": f"sum by (gpu) ({xgmi})"}
    yield graph("Link errors", "Errors of all kinds per second.", "cps", errors, width=8)
    replays = {"{{gpu}}": rate("gpu_pcie_errors_total", 'error="replay"')}
    yield graph("PCIe replays", "Replays per second. A few are normal.", "cps", replays, width=8)
    yield graph(
        "PCIe width",
        "Lanes in use. GPUs of one model should have the same width.",
        "none",
        {"{{gpu}}": of("gpu_pcie_width_lanes")},
        width=8,
    )


def caches():
    checks = f"max by (check, target) ({of('check_status')})"
    status = {"value": "status", "columns": {"status": STATUS_COLUMN}, "sort": ["-Value", "check"]}
    yield rows(
        "Checks that do not pass", "The node's status page has the fix for each check.", f"{checks} > 0", **status
    )
    problems = f"sum by (cache) ({of('jit_cache_problem')})"
    described = f"{problems} * on (cache) group_left (user, filesystem) {of('jit_cache_info')}"
    yield rows("JIT caches", "Each cache, and how many problems it has.", described, value="problems")
    times = {
        "cuFFT plan, cache {{cache}}": of("cufft_plan_duration_seconds"),
        "slow above": f"max({of('cufft_plan_slow_threshold_seconds')})",
        "lookup in {{cache}}": of("jit_cache_lookup_duration_seconds"),
        "judging all caches": of("source_duration_seconds", 'source=~"jit_cache|demo_surveys"'),
    }
    yield graph(
        "Plan and lookup times", "A warm cuFFT plan should be far quicker than one with the cache off.", "s", times
    )
    yield graph(
        "Cache size",
        "The size of each cache. It is normal for a cache to reach its limit.",
        "bytes",
        {"{{cache}}": of("jit_cache_size_bytes")},
    )
    yield rows(
        "Every check", "The result of every check that the exporter runs.", checks, **status, width=24, height=10
    )


def shared_gpus():
    shares = "(owner_gpu:gpunode_gpu_share:ratio < 0.999)"
    by_basis = {
        "measured": f"owner_gpu:gpunode_measured_use:ratio and on (job, instance, gpu) {shares}",
        "even split, not measured": f"owner_gpu:gpunode_unmeasured_use:ratio and {shares}",
        "SM activity of the MIG instance": (
            "owner_partition:gpunode_gpu_owner_info:max * on (job, instance, gpu, partition) group_left () "
            'gpunode_gpu_partition_activity_ratio{unit="sm"}'
        ),
    }
    labels = ", ".join(("instance", "gpu", "partition", *OWNER_LABELS))
    parts = (f'label_replace(sum by ({labels}) ({use}), "basis", "{basis}", "", "")' for basis, use in by_basis.items())
    return rows(
        "Shared GPUs",
        "Each owner's use of a shared GPU, and whether it was measured. Owners of one MIG instance share a value. "
        + ABOUT_USERS,
        "\nor ".join(parts),
        value="busy",
        unit="percentunit",
        columns={"instance": {}, "gpu": {}, "partition": {}, "busy": {}, "basis": {"custom.minWidth": 240}},
        sort=["instance", "gpu"],
        width=24,
    )


def or_unnamed(expression):
    """Returns a query in which each series with neither a user nor a namespace says why, for its legend."""
    joined = f'label_join({expression}, "named", "", "user", "namespace")'
    return f'sum without (named) (label_replace({joined}, "user", "no user name: see owners.user_names", "named", ""))'


def owners():
    idle = "owner_gpu:gpunode_gpu_idle:ratio"
    held = f"count(count by (instance, gpu) ({idle})) or vector(0)"
    yield number(
        "Allocated but idle",
        "GPUs that have had an owner and been under 2% busy for 30 minutes. MIG is excluded.",
        held,
        width=12,
    )
    yield number(
        "With an owner",
        "GPUs that are in use or allocated.",
        "count(count by (instance, gpu) (gpunode_gpu_owner_info))",
        width=12,
    )
    yield from usage_panels()
    yield rows("Idle GPUs and their owners", f"One row for each owner of an idle GPU. {ABOUT_USERS}", idle, width=24)
    who = "{{user}}{{namespace}} ({{source}})"
    yield graph(
        "GPUs by owner",
        "Each owner counts once, under one source. A shared GPU is split evenly, and a partition counts by its memory. "
        + ABOUT_USERS,
        "short",
        {who: or_unnamed("owner:gpunode_gpus:sum")},
    )
    yield graph(
        "Busy GPUs by owner",
        f"Each owner's GPUs, weighted by utilisation. This includes use that was split evenly. {ABOUT_USERS}",
        "short",
        {who: or_unnamed("owner:gpunode_busy_gpus:sum")},
    )
    yield shared_gpus()
    split = "owner:gpunode_evenly_split_busy_gpus:sum"
    yield graph(
        "Busy GPUs split evenly, not measured",
        "The part of each owner's busy GPUs that the driver did not measure by process. Do not use it for billing. "
        + ABOUT_USERS,
        "short",
        {who: or_unnamed(split), "all": f"sum({split}) or 0 * sum(owner:gpunode_gpus:sum)"},
    )
    memory = {"{{user}}": or_unnamed("topk(20, sum by (user) (gpunode_gpu_owner_memory_used_bytes))")}
    yield graph("Memory by user", f"GPU memory in use by the top twenty users. {ABOUT_USERS}", "bytes", memory)


ONE_NODE = [query_variable("instance", "Node", "label_values(gpunode_gpus_expected, instance)")]
DASHBOARDS = {
    "fleet": (fleet, "Fleet", "What needs attention, and how the fleet is used. It needs the recording rules.", []),
    "node": (node, "Node", "One node's GPUs and data path.", ONE_NODE),
    "interconnect": (interconnect, "Interconnect", "XGMI, NVLink and PCIe on one node.", ONE_NODE),
    "caches": (caches, "Caches and doctor", "JIT caches, the cuFFT probe and the checks of one node.", ONE_NODE),
    "owners": (owners, "Owners", "Who is using or has been allocated GPUs. It needs the recording rules.", []),
    "job": (job_panels, "Job", "One Slurm job or pod: its GPUs, its totals and its findings.", job_variables()),
}


def main():
    stale = []
    for name, (make_panels, title, description, variables) in DASHBOARDS.items():
        dashboard = board(name, title, description, variables)
        for panel_id, panel in enumerate(make_panels(), 1):
            dashboard.with_panel(panel.id(panel_id))
        document = json.loads(JSONEncoder().encode(dashboard.build()))
        # The SDK gives every variable the keys of an interval variable, which Grafana's schema does not have.
        for variable in document["templating"]["list"]:
            for key in ("auto", "auto_count", "auto_min"):
                variable.pop(key, None)
        text = json.dumps(document, sort_keys=True, indent=1) + "\n"
        path = Path(__file__).with_name("dashboards") / f"{name}.json"
        if "--check" not in sys.argv:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            stale.append(path.name)
    return f"stale: {', '.join(stale)}. Run .venv-dev/bin/python grafana/generate.py" if stale else 0


if __name__ == "__main__":
    sys.exit(main())
