"""How a card's time, energy and throttling are measured and divided among jobs."""

import pytest

from exporter.core.gpu import Partition
from exporter.owners.readings import Owner
from tests.jobs.node import A, B, Node, allocated, card, in_pod, slurm

TWO_JOBS = {1: slurm(1), 2: slurm(2)}
MI300X = "AMD Instinct MI300X"


def ten_seconds(owners=(), allocations=None, **fields):
    """Returns a node on whose card 10 s have passed, and 1,000 J have been used."""
    node = Node()
    for at, joules in ((100, 5000), (110, 6000)):
        node.read(at, card(joules=joules, **fields), owners=owners, **(allocations or {}))
    return node


def test_a_job_that_three_sources_see_counts_once():
    held = allocated((A, 1))
    node = ten_seconds({1: slurm(1), 2: slurm(1)}, {"hook": held, "prolog": held}, pids=(1, 2), busy=0.4)
    (job,) = node.records()
    assert (job.gpu_seconds, job.busy_seconds, job.energy_joules) == pytest.approx((10, 4, 1000))
    assert (job.user, job.account, job.gpus) == ("ann", "physics", (A,))


def test_a_shared_card_is_split_by_measured_use():
    node = ten_seconds(TWO_JOBS, pids=(1, 2), busy=0.8, process_utilization_ratio={1: 0.6, 2: 0.2})
    assert node.totals("gpu_seconds") == pytest.approx({"1": 7.5, "2": 2.5})
    assert node.totals("busy_seconds") == pytest.approx({"1": 6, "2": 2})
    assert node.totals("energy_joules") == pytest.approx({"1": 750, "2": 250})


@pytest.mark.parametrize(("busy", "measured"), [(0.8, {}), (0, {1: 0, 2: 0})])
def test_a_shared_card_is_otherwise_split_evenly(busy, measured):
    node = ten_seconds(TWO_JOBS, pids=(1, 2), busy=busy, process_utilization_ratio=measured)
    assert node.totals("energy_joules") == pytest.approx({"1": 500, "2": 500})


def test_the_work_of_a_process_of_no_job_is_charged_to_nobody():
    owners = {1: slurm(1), 2: Owner("process", "bob", unit="miner.service")}
    (job,) = ten_seconds(owners, pids=(1, 2), busy=0.8, process_utilization_ratio={1: 0.2, 2: 0.6}).records()
    assert (job.gpu_seconds, job.busy_seconds, job.energy_joules) == pytest.approx((10, 2, 250))


def test_a_process_that_cannot_be_seen_belongs_to_the_job_that_was_given_the_gpu():
    node = ten_seconds({1: None}, {"kubelet": allocated((A, "web"))}, pids=(1,), process_utilization_ratio={1: 1})
    assert node.totals("busy_seconds") == pytest.approx({"ml/web": 10})


def test_several_pods_on_one_device_split_it_evenly():
    kubelet = allocated((f"GPU-{A}::0", "one"), (f"GPU-{A}::1", "two"))
    owners = {1: in_pod("first"), 2: in_pod("second")}
    node = ten_seconds(owners, {"kubelet": kubelet}, pids=(1, 2), process_utilization_ratio={1: 0.9, 2: 0.1})
    assert node.totals("energy_joules") == pytest.approx({"ml/one": 500, "ml/two": 500})


def test_a_slurm_job_in_a_pod_is_charged_and_the_pod_has_only_the_other_gpus():
    node = Node()
    kubelet = allocated((A, "slurmd"), (B, "slurmd"))
    for at in (0, 10):
        node.read(at, card(A, pids=(1,)), card(B), owners={1: slurm(1, pod_uid="uid")}, kubelet=kubelet)
    assert node.totals("gpu_seconds") == {"1": 10, "ml/slurmd": 10}
    assert node.totals("gpus") == {"1": (A,), "ml/slurmd": (B,)}


def test_mig_instances_hold_their_slices_and_split_energy_by_activity():
    instances = (Partition(1, "3g.40gb", "MIG-a"), Partition(2, "1g.10gb", "MIG-b"))
    activity = {1: {"graphics": 0.5}, 2: {"graphics": 0.5}}
    kubelet = {"kubelet": allocated(("MIG-a", "big"), ("MIG-b", "small"))}
    node = ten_seconds((), kubelet, busy=None, partitions=instances, partition_activity_ratio=activity)
    assert node.totals("gpu_seconds") == pytest.approx({"ml/big": 30 / 7, "ml/small": 10 / 7})
    assert node.totals("busy_seconds") == pytest.approx({"ml/big": 15 / 7, "ml/small": 5 / 7})
    assert node.totals("energy_joules") == pytest.approx({"ml/big": 750, "ml/small": 250})


def test_a_mig_instance_with_no_measured_activity_has_no_busy_time_and_energy_by_size():
    instances = (Partition(1, "2g.12gb"),)
    (job,) = ten_seconds(TWO_JOBS, pids=((1, 1),), busy=None, model="NVIDIA A30", partitions=instances).records()
    assert (job.gpu_seconds, job.busy_seconds, job.energy_joules) == (5, None, 500)


def test_a_job_that_is_given_all_of_a_mig_card_holds_all_of_it():
    node = ten_seconds((), {"hook": allocated((A, 1))}, busy=None, partitions=(Partition(1, "3g.40gb"),))
    assert node.job(1).gpu_seconds == pytest.approx(10)


def test_amd_partitions_are_equal_parts():
    partitions = tuple(Partition(number, "CPX/NPS4") for number in range(8))
    node = ten_seconds(TWO_JOBS, pids=((1, 0), (1, 1), (2, 7)), model=MI300X, partitions=partitions)
    assert node.totals("gpu_seconds") == pytest.approx({"1": 2.5, "2": 1.25})
    assert node.totals("energy_joules") == pytest.approx({"1": 250, "2": 125})


def test_an_amd_partitions_job_is_charged_by_that_partitions_utilisation():
    partitions = tuple(Partition(number, "QPX/NPS1") for number in range(4))
    measured = {"busy": 0.25, "partition_utilization_ratio": {0: 0.9, 1: 0, 2: 0, 3: 0.1}}
    node = ten_seconds(TWO_JOBS, pids=((1, 0), (2, 3)), model=MI300X, partitions=partitions, **measured)
    assert node.totals("gpu_seconds") == pytest.approx({"1": 2.5, "2": 2.5})
    assert node.totals("busy_seconds") == pytest.approx({"1": 2.25, "2": 0.25})
    assert node.totals("energy_joules") == pytest.approx({"1": 900, "2": 100})


def test_the_dies_of_an_mi250_split_the_one_energy_counter_by_their_use():
    node, mi250 = Node(), {"model": "AMD Instinct MI250X", "architecture": "gfx90a"}
    for at, joules in ((0, 0), (10, 1000)):
        first = card(A, pids=(1,), busy=0.2, joules=joules, **mi250)
        node.read(at, first, card(B, pids=(2,), busy=0.8, joules=None, **mi250), owners=TWO_JOBS)
    assert node.totals("energy_joules") == pytest.approx({"1": 200, "2": 800})


def job_after(*readings):
    """Returns the one job of a card that is read every 10 s with these values."""
    node = Node()
    for number, fields in enumerate(readings):
        node.read(10 * number, card(pids=(1,), **fields), owners=TWO_JOBS)
    return node.job(1)


def test_power_is_added_up_where_there_is_no_energy_counter():
    assert job_after({"joules": None, "power_watts": 100}, {"joules": None, "power_watts": 300}).energy_joules == 2000


def test_what_cannot_be_measured_is_none():
    job = job_after({"joules": None, "busy": None}, {"joules": None, "busy": None})
    assert (job.gpu_seconds, job.busy_seconds, job.energy_joules, job.throttled_seconds) == (10, None, None, None)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [((9000, 9100, 50, 80), 130), ((9000, 9100, None, 50, 80), 130), ((100, None, None, 400), 300)],
    ids=["reset", "reset that is first withheld", "missing from two readings"],
)
def test_a_counter_that_restarts_adds_nothing_and_one_that_is_missed_catches_up(counts, expected):
    assert job_after(*({"joules": joules, "power_watts": 700} for joules in counts)).energy_joules == expected


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (
            {"throttle_seconds_total": {"hardware_thermal": 1, "power_brake": 0, "power_cap": 0}},
            {"throttle_seconds_total": {"hardware_thermal": 7, "power_brake": 5, "power_cap": 10}},
            6,
        ),
        (
            {"firmware_ticks_total": 1000, "throttle_ticks_total": {"prochot": 0, "socket_thermal": 100}},
            {"firmware_ticks_total": 3000, "throttle_ticks_total": {"prochot": 200, "socket_thermal": 600}},
            2.5,
        ),
        ({"throttle_active": {"socket_thermal": True}}, {"throttle_active": {"socket_thermal": True}}, 10),
        ({"throttle_seconds_total": {"thermal": 500}}, {"throttle_seconds_total": {"thermal": 2}}, 0),
    ],
    ids=["NVIDIA's seconds", "AMD's ticks", "flags alone", "reset"],
)
def test_a_throttled_second_counts_once(first, second, expected):
    assert job_after(first, second).throttled_seconds == expected


@pytest.mark.parametrize("measured", [{1: 0.1, 2: 0.1}, {1: 0, 2: 0}, {1: 0, 2: 0.8}])
@pytest.mark.parametrize(
    ("second", "allocations"),
    [({}, {}), ({2: None}, {}), ({2: Owner("process", "ann", container="ab12")}, {"hook": allocated((A, 1))})],
    ids=["not looked up yet", "cannot be seen", "outside the cgroup of the job that was given the card"],
)
def test_a_job_that_has_a_card_to_itself_gets_all_of_its_work(second, allocations, measured):
    node = ten_seconds({1: slurm(1)} | second, allocations, pids=(1, 2), busy=0.8, process_utilization_ratio=measured)
    (job,) = node.records()
    assert (job.gpu_seconds, job.busy_seconds, job.energy_joules) == pytest.approx((10, 8, 1000))
