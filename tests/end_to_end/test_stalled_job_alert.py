"""The alert for a job that hangs in a collective, and the work that looks like it."""

from tests.end_to_end.rules import minutes, promtool_annotation_test, promtool_test, waiting_gpus

EVER_FIRED = 'count(count_over_time(ALERTS{alertname="GpuJobStalled", alertstate="firing"}[2h])) or vector(0)'
STILL, MOVING = "5+0x60", "0+60000000000x60"
HUNG = waiting_gpus("AB")


def port(node, values=STILL, device="mlx5_0", gpu=""):
    own = f'instance="{node}", device="{device}", port="1"'
    series = {f'gpunode_rdma_port_info{{{own}, gpu="{gpu}"}}': 1, f"gpunode_rdma_port_up{{{own}}}": 1}
    if values:
        series[f"gpunode_rdma_port_transmit_bytes_total{{{own}}}"] = values
        series[f"gpunode_rdma_port_receive_bytes_total{{{own}}}"] = values
    return series


def on_two_nodes(gpus, **settings):
    return waiting_gpus(gpus, **settings) | waiting_gpus(gpus, node="n2", **settings)


def check(folder, alerts, jobs):
    cases = [(series, {f"{EVER_FIRED} # {name}": alerts}) for name, series in jobs.items()]
    assert "SUCCESS" in promtool_test(folder, cases, eval_time="30m")


def test_a_hung_job_raises_one_alert(tmp_path):
    ports = port("n1", gpu="A") | port("n2", gpu="A")
    hangs = {
        "one node": HUNG,
        "MI300X": waiting_gpus("ABCD", watts=230, limit=750),
        "a pod": waiting_gpus("AB", job='namespace="x", pod="p"'),
        "two nodes": on_two_nodes("AB") | ports,
        "one GPU on each node": on_two_nodes("A", links=None) | ports,
        "another job uses its own port": on_two_nodes("A") | ports | port("n1", MOVING, "mlx5_1", gpu="B"),
        "a little management traffic": on_two_nodes("A") | port("n1", "0+60000x60") | port("n2"),
        "a failed scrape": waiting_gpus("AB", share=minutes((1, 0, 10), (1, 11, 22), (1, 23, 61))),
    }
    check(tmp_path, 1, hangs)


def test_ordinary_work_raises_none(tmp_path):
    braked = {'gpunode_gpu_throttle_active{gpu="A", reason="power_brake"}': 1}
    work = {
        "one GPU at low power": waiting_gpus("A") | port("n1"),
        "two jobs with one GPU each": waiting_gpus("A") | waiting_gpus("B", job='slurm_job="8"'),
        "memory-bound inference": waiting_gpus("AB", memory=0.6),
        "inference with pauses": waiting_gpus("AB", busy="1 1 0.6 " * 20),
        "inference over the links": waiting_gpus("AB", links=MOVING),
        "training over RDMA": on_two_nodes("A") | port("n1", MOVING, gpu="A") | port("n2", MOVING, gpu="A"),
        "over a neighbour's port": on_two_nodes("A") | port("n1", MOVING, gpu="B") | port("n2", MOVING, gpu="B"),
        "one rank writes a checkpoint": HUNG | waiting_gpus("C", busy=0),
        "a checkpoint to RDMA storage": HUNG | port("n1", MOVING),
        "a checkpoint of 15 minutes": waiting_gpus("AB", watts=minutes((650, 0, 61), (130, 5, 20))),
        "copies over PCIe": HUNG | {'gpunode_gpu_pcie_transmit_bytes_per_second{gpu="A"}': 5e9},
        "a compute phase": waiting_gpus("AB", watts=650),
        "a low power cap": waiting_gpus("AB", watts=195, limit=200),
        "a power brake": HUNG | braked,
        "shared cards": waiting_gpus("AB", share=0.5),
        "a job that ended": waiting_gpus("AB", share=minutes((1, 0, 10))),
    }
    check(tmp_path, 0, work)


def test_unknown_traffic_or_power_raises_none(tmp_path):
    links_down = {f'gpunode_link_up{{gpu="{gpu}", port="0"}}': 0 for gpu in "AB"}
    unknown = {
        "no counters": on_two_nodes("AB", links=None),
        "PCIe cards beside an unused port": waiting_gpus("AB", links=None) | port("n1"),
        "cards with no bridge": HUNG | links_down,
        "one GPU on each node, over TCP": on_two_nodes("A"),
        "one node has no RDMA counters": on_two_nodes("A") | port("n1"),
        "one port has no counters": on_two_nodes("A") | port("n1") | port("n2") | port("n2", None, "mlx5_1"),
        "no power": waiting_gpus("AB", watts=None),
        "no utilisation": waiting_gpus("AB", busy=None),
    }
    check(tmp_path, 0, unknown)


def test_the_alert_names_the_job_its_owner_and_its_nodes(tmp_path):
    info = 'gpunode_job_info{{job="gpunode", instance="{}", slurm_job="7", user="ann", account="{}"}}'.format
    job = on_two_nodes("AB") | {info("n1", "physics"): 1, info("n2", ""): 1}
    labels = {"slurm_job": "7", "user": "ann", "account": "physics"}
    pod = waiting_gpus("AB", job='namespace="x", pod="p"')
    summaries = [
        (job, "GpuJobStalled", labels, "Job 7 of ann seems to hang on its 4 GPUs"),
        (pod, "GpuJobStalled", {"namespace": "x", "pod": "p"}, "Pod x/p seems to hang on its 2 GPUs"),
    ]
    assert "SUCCESS" in promtool_annotation_test(tmp_path, "summary", summaries, eval_time="17m")
    description = (
        "Cause: its GPUs are fully busy at low power and exchange no data, as in a hung collective\n"
        "Node: n1\nNode: n2\n"
        "Next step: Tell the job's owner to check its output, and to cancel it if it makes no progress. "
        "You need not drain the nodes."
    )
    cases = [(job, "GpuJobStalled", labels, description)]
    assert "SUCCESS" in promtool_annotation_test(tmp_path, "description", cases, eval_time="17m")
