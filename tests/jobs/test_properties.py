"""What holds for the totals whatever happens on the node. Each history comes from a fixed seed."""

import random

import pytest

from exporter.core.gpu import Partition
from exporter.owners.readings import Owner
from tests.jobs.node import FAILED, A, Node, allocated, card, in_pod, slurm, unreadable

TOTALS = ("gpu_seconds", "busy_seconds", "energy_joules", "throttled_seconds")
OWNERS = {1: slurm(1), 2: slurm(2), 3: in_pod("x"), 4: in_pod("y"), 5: Owner("process"), 6: None}
INSTANCES = (Partition(1, "4g.40gb", "MIG-a"), Partition(2, "2g.20gb", "MIG-b"))


def some(rng, choices):
    return [choice for choice in choices if rng.random() < 0.4]


def random_card(rng, has_mig, **meters):
    pids = some(rng, OWNERS)
    if rng.random() < 0.1:
        return unreadable(A, pids)
    if has_mig:
        activity = {number: {"graphics": rng.random()} for number in (1, 2) if rng.random() < 0.8}
        placed = [(pid, rng.choice((1, 2, None))) for pid in pids]
        return card(pids=placed, busy=None, partitions=INSTANCES, partition_activity_ratio=activity, **meters)
    busy, weights = rng.random(), {pid: rng.random() for pid in pids}
    measured = {pid: busy * weight / sum(weights.values()) for pid, weight in weights.items()}
    return card(pids=pids, busy=busy, process_utilization_ratio=rng.choice((measured, {})), **meters)


@pytest.mark.parametrize("seed", range(20))
def test_totals_never_fall_and_never_exceed_the_card(seed):
    rng, node, has_mig = random.Random(seed), Node(kubelet_socket="/nowhere"), seed % 2
    devices = (A, "MIG-a", "MIG-b") if has_mig else (A,)
    at = counter = used_joules = 0
    before = {}
    for _ in range(80):
        seconds, joules = rng.choice((1, 15, 15, 400)), rng.uniform(0, 5000)
        at, used_joules = at + seconds, used_joules + joules
        counter = joules if rng.random() < 0.05 else counter + joules
        shown = None if rng.random() < 0.1 else counter
        gpu = random_card(rng, has_mig, joules=shown, throttle_seconds_total={"thermal": at, "power_brake": at})
        kubelet = allocated(*((rng.choice(devices), pod) for pod in some(rng, ("web", "db"))))
        hook = allocated(*((rng.choice(devices), job) for job in some(rng, (1, 3))))
        owners = rng.choice((OWNERS, OWNERS, OWNERS, {}, None))
        node.read(at, gpu, owners=owners, hook=hook, kubelet=rng.choice((kubelet, kubelet, FAILED)))

        served = node.ledger.served(node.config, node.now)
        assert sum(served.held_ratios.values()) <= 1 + 1e-9
        assert len({job.key for job in served.jobs}) == len(served.jobs)
        now = {job.number: [getattr(job.record, total) or 0 for total in TOTALS] for job in node.ledger.table}
        for number, totals in before.items():
            assert all(new >= old for old, new in zip(totals, now[number], strict=True))
        for held, busy, _, throttled in now.values():
            assert max(busy, throttled) <= held + 1e-6
        assert sum(totals[0] for totals in now.values()) <= at + 1e-6
        assert sum(totals[2] for totals in now.values()) <= used_joules + 1e-6
        before = now
        if rng.random() < 0.1:
            node.epilog(at, rng.choice((1, 2, 3)))
        if rng.random() < 0.1:
            node.restart()
    assert sum(totals[0] for totals in before.values()) > 0


@pytest.mark.parametrize("seed", range(10))
def test_totals_are_within_one_reading_however_often_the_card_is_read(seed):
    rng = random.Random(seed)
    start, end = rng.uniform(20, 60), rng.uniform(150, 250)
    for interval in (2, 7, 15, 30):
        node = Node()
        for at in range(0, 300, interval):
            pids = (1,) if start <= at < end else ()
            node.read(at, card(pids=pids, busy=0.5, joules=400 * at), owners=OWNERS)
        job = node.job(1)
        assert job.gpu_seconds == pytest.approx(end - start, abs=interval)
        assert job.busy_seconds == pytest.approx(0.5 * (end - start), abs=0.5 * interval)
        assert job.energy_joules == pytest.approx(400 * (end - start), abs=400 * interval)
