"""What the hook makes of a Prolog's variables and of Slurm's configuration files."""

import pytest

from exporter.slurm import slurm_config
from exporter.slurm.job import job_ended, job_started
from tests.rigs.files import put


@pytest.fixture
def started(tmp_path):
    def started(**variables):
        environment = {"SLURM_JOB_ID": "7", "SLURM_CONF": str(tmp_path / "slurm.conf")}
        return job_started(environment | variables, "gpu07")

    return started


@pytest.mark.parametrize(
    ("gres_conf", "devices"),
    [
        ("", ("any#0", "any#2")),
        ("AutoDetect=nvml", ("nvml#0", "nvml#2")),
        ("autodetect=RSMI # a comment\nName=gpu File=/dev/dri/renderD[128-135]", ("rsmi#0", "rsmi#2")),
        ("#AutoDetect=nvml\nName=gpu Type=a100 File=/dev/nvidia[1-2,5]", ("nvidia1", "nvidia5")),
        (
            "Name=nic File=/dev/x\nName=gpu File=/dev/nvidia3\nName=gpu \\\n File=/dev/nvidia[0-1]",
            ("nvidia3", "nvidia1"),
        ),
        (
            "AutoDetect=nvml\nNodeName=a,gpu[01-08] AutoDetect=off Name=gpu File=/dev/nvidia[4-7]",
            ("nvidia4", "nvidia6"),
        ),
        ("NodeName=gpu[1-8] AutoDetect=nvml\nNodeName=gpu07 Name=gpu File=/dev/nvidia1", ("nvidia1", "any#2")),
        ("NodeName=gpu[07,09] AutoDetect=nvidia", ("nvidia#0", "nvidia#2")),
        ("Name=gpu MultipleFiles=/dev/dri/card9,/dev/dri/renderD136", ("renderD136", "any#2")),
        ("Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[21-22]", ("nvidia-cap21", "any#2")),
        ("Name=gpu File=/dev/dri/card[1-3]", ("renderD128", "any#2")),
        ("Include more.conf", ("full#0", "full#2")),
        ("Include gres.conf", ("any#0", "any#2")),
        ("Name=gpu File=/dev/nvidia[a-b]", ("any#0", "any#2")),
        ("NodeName=n[0-99999999999999999999] AutoDetect=nvml", ("any#0", "any#2")),
        (b"\xff\0Include \0", ("any#0", "any#2")),
    ],
)
def test_gres_conf_says_what_slurms_numbers_mean(started, tmp_path, monkeypatch, gres_conf, devices):
    put(tmp_path / "gres.conf", gres_conf)
    put(tmp_path / "more.conf", "AutoDetect=full")
    (tmp_path / "drm/card1/device/drm/renderD128").mkdir(parents=True)
    monkeypatch.setattr(slurm_config, "DRM_FOLDER", tmp_path / "drm")
    assert started(SLURM_JOB_GPUS="0,2").devices == devices


@pytest.mark.parametrize(
    ("variables", "devices"),
    [
        ({"SLURM_JOB_GPUS": "1,4", "CUDA_VISIBLE_DEVICES": "1,MIG-abc"}, ("MIG-abc", "any#1")),
        ({"SLURM_JOB_GPUS": "3", "CUDA_VISIBLE_DEVICES": "0"}, ("any#3",)),
        ({"ROCR_VISIBLE_DEVICES": "5"}, ("any#5",)),
        ({"CUDA_VISIBLE_DEVICES": "GPU-abc"}, ("GPU-abc",)),
    ],
)
def test_a_uuid_is_preferred_to_a_number(started, variables, devices):
    assert started(**variables).devices == devices


@pytest.mark.parametrize("variables", [{}, {"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, {"SLURM_JOB_GPUS": "-1,"}])
def test_a_job_with_no_gpu_here_is_not_recorded(started, variables):
    assert started(**variables) is None


@pytest.mark.parametrize("job_id", ["", "7\n", "7; reboot", "9" * 13])
def test_a_job_id_is_a_number(job_id):
    assert job_ended({"SLURM_JOB_ID": job_id}) is None


def test_a_user_with_no_name_goes_by_uid_and_an_account_is_printable(started):
    request = started(SLURM_JOB_GPUS="0", SLURM_JOB_UID="4242", SLURM_JOB_ACCOUNT="phys\x1b\udcffics")
    assert (request.user, request.account) == ("4242", "physics")


@pytest.mark.parametrize(("flags", "expected"), [("Serial", False), ("Alloc,NoHold", True), ("Alloc,X11", False)])
def test_prolog_flags_say_whether_a_job_may_have_no_cgroup(started, tmp_path, flags, expected):
    put(tmp_path / "slurm.conf", f"ClusterName=a\nPrologFlags={flags}")
    assert started(SLURM_JOB_GPUS="0").may_have_no_cgroup is expected
