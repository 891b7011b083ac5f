"""Jobs that come and go leave nothing behind, but for the totals of the last ones."""

from tests.owners.test_owners import process
from tests.rigs.amd.node import AmdNode
from tests.rigs.files import put


def test_after_ten_thousand_jobs_series_and_memory_are_back_where_they_began(make_node):
    node = make_node(AmdNode)
    daemon = node.serve(owners={"interval": 0.05}, sampling={"ignore_gpus": node.addresses[1:]})

    def run_jobs(first):
        pids = range(first, first + 500)
        for pid in pids:
            process(node, pid, f"0::/system.slice/slurmstepd.scope/job_{pid}/step_0")
            put(node.sysfs / f"class/kfd/kfd/proc/{pid}/vram_10001", 1)
        page = daemon.scrape_until(lambda page: page.find("gpu_owner_info", slurm_job=first))
        (node.sysfs / "class/kfd/kfd/proc").rename(node.folder / f"ended{first}")
        return page

    def at_rest():
        page = daemon.scrape_until(lambda page: page.value("processes") == 2 and not page.find("gpu_owner_info"))
        series = {(it.name, *it.labels.values()) for it in page.samples if not it.name.startswith("gpunode_job_")}
        return series, page.value("process_resident_memory_bytes")

    # The daemon keeps the last 1,000 jobs.
    for first in range(8_500, 10_500, 500):
        run_jobs(first)
    series, memory = at_rest()
    for first in range(10_500, 20_500, 500):
        busy = run_jobs(first)
    with_a_job = [it.name for it in busy.samples if "slurm_job" in it.labels]
    assert [name for name in with_a_job if not name.startswith(("gpunode_gpu_owner_", "gpunode_job_"))] == []
    assert with_a_job.count("gpunode_job_info") == 512
    assert at_rest()[0] == series
    assert at_rest()[1] < memory + (4 << 20)
