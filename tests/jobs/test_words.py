import pytest
from msgspec.structs import replace

from exporter.jobs.readings import JobFinding, JobRecord
from exporter.jobs.words import hardware_answer, totals_line

GPU = "0000:18:00.0"
JOB = JobRecord(
    slurm_job="4711",
    user="ann",
    gpus=(GPU, "0000:2a:00.0"),
    gpu_seconds=4 * 3600,
    busy_seconds=3 * 3600,
    energy_joules=2.17 * 3.6e6,
    throttled_seconds=150,
)
FELL = JobFinding("fell_off_bus", GPU, "reboot")
HOT = JobFinding("thermal_slowdown", GPU, "watch")


def test_the_line_has_every_total_and_no_user():
    expected = "job 4711: GPU time 4.0 h on 2 GPUs, busy 75%, energy 2.17 kWh, throttled 2.5 min"
    assert totals_line(JOB) == f"{expected}, no hardware fault seen"
    assert totals_line(replace(JOB, findings=(HOT, FELL))) == f"{expected}, hardware fault: fell_off_bus on GPU {GPU}"


def test_a_total_that_was_not_measured_is_not_given_as_zero():
    line = totals_line(JobRecord(namespace="team", pod="trainer", gpus=(GPU,), gpu_seconds=30))
    assert line.startswith("pod team/trainer: GPU time 30 s on 1 GPU, busy not measured, energy not measured, ")


@pytest.mark.parametrize(
    ("findings", "words"),
    [
        ((HOT, FELL), f"The hardware failed during job 4711: GPU {GPU} fell off the bus."),
        ((JobFinding("rdma_port_down", "", "drain"),), "failed during job 4711: the node has an RDMA port down."),
        ((HOT,), f"on this node, but GPU {GPU} is slowed down by heat, which does not drain the node"),
        ((), "No new hardware fault was seen for job 4711 on this node. If it also ran on other nodes"),
    ],
)
def test_only_a_finding_that_drains_blames_the_hardware(findings, words):
    assert words in hardware_answer(replace(JOB, findings=findings))


def test_an_applications_xid_is_the_answer_only_if_there_is_no_finding():
    crashed = replace(JOB, application_xids=((GPU, 31),))
    assert hardware_answer(crashed).endswith(f"GPU {GPU} logged Xid 31, which usually points at the application.")
    assert hardware_answer(replace(crashed, findings=(FELL,))).startswith("The hardware failed")
