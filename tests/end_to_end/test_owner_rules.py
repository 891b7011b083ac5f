"""The owner rules count each owner once, however many sources see it."""

from tests.end_to_end.rules import minutes, promtool_test

GPUS, BUSY = "owner:gpunode_gpus:sum", "owner:gpunode_busy_gpus:sum"
LOAD = {'gpunode_gpu_utilization_ratio{gpu="A", engine="compute"}': 0.75}


def owner(source, values=1, *, measured=None, **labels):
    selector = ", ".join(f'{name}="{value}"' for name, value in ({"gpu": "A", "source": source} | labels).items())
    series = {f'gpunode_gpu_owner_info{{job="gpunode", {selector}}}': values}
    if measured is not None:
        series[f'gpunode_gpu_owner_utilization_ratio{{job="gpunode", {selector}}}'] = measured
    return series


def partitions(count, each):
    series = {f'gpunode_gpu_partition_memory_total_bytes{{gpu="A", partition="{n}"}}': each for n in range(count)}
    return series | {'gpunode_gpu_memory_total_bytes{gpu="A"}': 80}


def check(folder, *cases):
    """Each case is series, and the expected sum of each selector."""
    sums = [(series, {f"sum({name})": value for name, value in wanted.items()}) for series, wanted in cases]
    assert "SUCCESS" in promtool_test(folder, sums, eval_time="1m")


def test_a_slurm_job_counts_once(tmp_path):
    held = LOAD | owner("prolog", slurm_job=1)
    used = owner("process", slurm_job=1, user="ann")
    measured = owner("prolog", slurm_job=1, measured=0.75) | owner("process", slurm_job=1, user="ann", measured=0.75)
    check(
        tmp_path,
        (held, {GPUS: 1, BUSY: 0.75}),
        (held | owner("prolog", slurm_job=1, user="ann"), {GPUS: 1, GPUS + '{user="ann"}': 1}),
        (held | used, {GPUS: 1, GPUS + '{user="ann", source="process"}': 1, BUSY: 0.75}),
        (
            held | used | owner("process", slurm_job=1, user="root") | owner("prolog", slurm_job=2),
            {GPUS: 1, 'owner_gpu:gpunode_gpu_share:ratio{slurm_job="2"}': 0.5, BUSY: 0.75},
        ),
        (
            LOAD | measured | owner("prolog", slurm_job=2, user="bob", measured=0),
            {GPUS: 1, BUSY: 0.75, BUSY + '{user="ann"}': 0.75, BUSY + '{user="bob"}': 0},
        ),
    )


def test_a_pod_counts_once_and_under_its_namespace(tmp_path):
    held = LOAD | owner("kubelet", namespace="x", pod="p", container="a")
    second = owner("kubelet", namespace="y", pod="q")
    measured = owner("process", pod_uid="u", measured=0.5) | owner("process", unit="x.service", measured=0.25)
    check(
        tmp_path,
        (held | owner("process", pod_uid="u"), {GPUS: 1, GPUS + '{namespace="x"}': 1, BUSY: 0.75}),
        (held | owner("kubelet", namespace="x", pod="p", container="b") | second, {GPUS + '{namespace="y"}': 0.5}),
        (held | second | measured, {BUSY: 0.75, BUSY + '{namespace="x"}': 0.25, BUSY + '{source="process"}': 0.25}),
        (LOAD | owner("process", pod_uid="u"), {GPUS: 1, BUSY: 0.75}),
    )


def test_units_and_containers_count_beside_jobs(tmp_path):
    job = LOAD | owner("prolog", slurm_job=1, user="ann") | owner("process", slurm_job=1, user="ann")
    others = owner("process", unit="x.service") | owner("process", container="a") | owner("process", container="b")
    check(tmp_path, (job | others, {GPUS: 1, GPUS + '{user="ann"}': 0.25, BUSY: 0.75}))


def test_partitions_add_up_to_at_most_their_card(tmp_path):
    mig, amd = partitions(2, each=20), partitions(4, each=80)
    held = owner("prolog", slurm_job=1, partition=0)
    check(
        tmp_path,
        (mig | held | owner("process", slurm_job=1, partition=0), {GPUS: 0.25}),
        (mig | owner("kubelet", pod="p", partition=1) | owner("process", pod_uid="u", partition=1), {GPUS: 0.25}),
        (amd | LOAD | held | owner("process", slurm_job=1), {GPUS: 0.25, BUSY: 0.25 * 0.75}),
        (amd | held | owner("process", unit="x.service"), {GPUS: 1}),
    )


def test_a_job_stays_idle_once_when_it_opens_its_gpu(tmp_path):
    series = {'gpunode_gpu_utilization_ratio{gpu="A", engine="compute"}': 0}
    series |= owner("prolog", slurm_job=1) | owner("process", minutes((1, 50, 61)), slurm_job=1)
    assert "SUCCESS" in promtool_test(tmp_path, [(series, {"sum(owner_gpu:gpunode_gpu_idle:ratio)": 1})])
