"""The totals of pods, from a real daemon that asks a kubelet."""

from tests.rigs.files import put
from tests.rigs.kubelet import kubelet, pod
from tests.rigs.nvidia.node import NvidiaNode


def test_pods_that_follow_each_other_get_their_own_energy_without_waiting_for_the_owners_interval(make_node):
    node = make_node(NvidiaNode, count=1)
    (gpu,) = node.addresses
    listed = []

    def run(name, pid):
        put(node.procfs / f"{pid}/cgroup", f"0::/kubepods/pod0a1b2c3d-0000-4000-8000-{pid:012}/{'ab12' * 16}")
        put(node.procfs / f"{pid}/status", "Uid:\t0\t0\t0\t0")
        listed[:] = [pod(name, "nvidia.com/gpu", node.gpus[gpu]["UUID"])]
        node.set(gpu, {"ComputeRunningProcesses": (pid, 5)})

    def wait_for_joules(**joules):
        daemon.scrape_until(lambda page: page.by("pod", "job_gpu_energy_joules_total") == joules)

    node.set(gpu, {"TotalEnergyConsumption": 1_000_000})
    run("first", 100)
    with kubelet(node, lambda: b"".join(listed)) as settings:
        daemon = node.serve(owners=settings | {"interval": 3600})
        wait_for_joules(first=0)
        node.set(gpu, {"TotalEnergyConsumption": 1_500_000})
        wait_for_joules(first=500)
        run("second", 200)
        wait_for_joules(first=500, second=0)
        node.set(gpu, {"TotalEnergyConsumption": 1_700_000})
        wait_for_joules(first=500, second=200)
