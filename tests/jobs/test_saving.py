"""The saved jobs, and the totals of a real daemon through a crash, an Xid and a disk that fails."""

import stat
from itertools import pairwise

import pytest

from exporter.jobs import journal
from exporter.jobs.journal import Journal
from exporter.jobs.ledger import Ledger
from tests.jobs.node import A, Node, allocated, card
from tests.rigs.exporter import eventually
from tests.rigs.files import put

JOB = {"slurm_job": "123"}


def read_and_save(node, file, at, job):
    node.read(at, card(joules=at), hook=allocated((A, job)))
    file.write(node.ledger.to_save(is_complete=file.needs_all_jobs))


def test_a_reading_appends_little_and_the_file_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MAX_APPENDED_BYTES", 50_000)
    node, file, sizes = Node(), Journal(tmp_path), [0]
    for job in range(1, 1500):
        read_and_save(node, file, job, job)
        sizes.append(file.path.stat().st_size)
    growths = sorted(after - before for before, after in pairwise(sizes))
    assert 0 < growths[len(growths) // 2] < 2000
    assert max(sizes[1100:]) < max(sizes[:1100]) * 1.1
    assert list(Ledger(Journal(tmp_path).load(), "boot").table) == list(node.ledger.table)
    assert stat.S_IMODE(file.path.stat().st_mode) == 0o600


@pytest.mark.parametrize("damage", [b'{"boot_id":"boot","jobs":[{"num', b"\0\xff\xfe\n", b'{"jobs":7}\n', b"[" * 9999])
def test_a_damaged_line_costs_only_itself(tmp_path, damage):
    node, file = Node(), Journal(tmp_path)
    for at in (0, 10):
        read_and_save(node, file, at, 1)
    file.path.write_bytes(file.path.read_bytes() + damage)
    node.ledger = Ledger(Journal(tmp_path).load(), "boot")
    assert node.job(1).gpu_seconds == 10


def test_a_file_that_is_deleted_is_written_again_with_all_jobs(tmp_path):
    node, file = Node(), Journal(tmp_path)
    read_and_save(node, file, 0, 1)
    file.path.unlink()
    with pytest.raises(FileNotFoundError):
        read_and_save(node, file, 10, 2)
    read_and_save(node, file, 20, 3)
    assert [job.record.slurm_job for job in Journal(tmp_path).load().jobs] == ["1", "2", "3"]


def start_job(node):
    put(node.procfs / "100/cgroup", "0::/system.slice/slurmstepd.scope/job_123/step_0")
    put(node.procfs / "100/status", "Uid:\t4242\t4242\t4242\t4242")
    node.set(node.addresses[0], {"ComputeRunningProcesses": (100, 5), "TotalEnergyConsumption": 1_000_000})
    node.settings = {"health": {"state_dir": str(node.folder / "state")}, "owners": {"interval": 0.1}}
    return node.folder / "state/jobs.jsonl"


def has_energy(joules):
    return lambda page: page.by("slurm_job", "job_gpu_energy_joules_total") == {"123": joules}


def test_a_daemon_catches_up_after_a_crash_and_gives_the_job_the_xid_that_killed_it(h100):
    gpu, saved = h100.addresses[0], start_job(h100)
    daemon = h100.serve()
    page = daemon.scrape_until(has_energy(0))
    assert page.labels("job_info", **JOB)["user"] == ""
    assert page.by("gpu", "job_gpu_share_ratio", **JOB) == {gpu: 1}
    h100.set(gpu, {"TotalEnergyConsumption": 1_500_000})
    daemon.scrape_until(has_energy(500))
    eventually(lambda: b'"energy_joules":500' in saved.read_bytes())
    daemon.kill()

    before = saved.read_bytes()
    assert not h100.read().find("job_info")
    assert saved.read_bytes() == before

    h100.set(gpu, {"TotalEnergyConsumption": 1_800_000})
    daemon = h100.serve(owners={"user_names": True})
    assert daemon.scrape().value("job_gpu_energy_joules_total", **JOB) >= 500
    assert daemon.scrape_until(has_energy(800)).labels("job_info", **JOB)["user"] == "4242"

    h100.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 95, pid=100, name=python, Uncontained ECC error")
    h100.set(gpu, {"ComputeRunningProcesses": ()})
    page = daemon.scrape_until(lambda page: not page.find("job_gpu_share_ratio"))
    assert page.value("job_hardware_faults_total", **JOB) == 1


def test_jobs_that_cannot_be_saved_are_still_counted_and_leave_the_verdict_alone(h100):
    start_job(h100).mkdir(parents=True)
    daemon = h100.serve()
    daemon.scrape_until(has_energy(0))
    assert len(daemon.wait_until("the jobs' totals cannot be saved, so a restart would lose them")) == 1
    assert daemon.checks("state_file") == {}
    assert not daemon.scrape().findings()
    assert daemon.stop() == 0
    assert (h100.folder / "state/state.json").is_file()


def test_the_demo_shows_jobs_and_saves_none(bare):
    daemon = bare.serve("--demo", health={"state_dir": str(bare.folder / "state")})
    page = daemon.scrape_until(lambda page: page.find("job_gpu_energy_joules_total"))
    assert page.by("slurm_job", "job_info").keys() == {"4711", "4712"}
    assert daemon.stop() == 0
    assert not (bare.folder / "state").exists()
