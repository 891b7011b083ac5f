"""Reads the job of a Prolog or an Epilog from the variables that Slurm sets."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from exporter.app.control_messages import JOB_ID_PATTERN, MAX_JOB_GPUS, JobEnded, JobStarted
from exporter.base.units import text
from exporter.config.constants import LONGEST_NAME
from exporter.slurm.slurm_config import gpu_names, runs_prolog_without_a_step

DEFAULT_SLURM_CONF = "/etc/slurm/slurm.conf"
# Slurm sets SLURM_JOB_GPUS for every job with a GPU, a shard or a share of MPS. The others depend on gres.conf.
GPU_VARIABLES = ("SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def job_ended(environment: Mapping[str, str]) -> JobEnded | None:
    """Returns the request that ends the job, or None if there is no job id.

    Each task of an array and each part of a heterogeneous job has an id of its own, which its cgroup has too.
    """
    job_id = environment.get("SLURM_JOB_ID", "")
    return JobEnded(job_id) if re.match(JOB_ID_PATTERN, job_id) else None


def job_started(environment: Mapping[str, str], node: str) -> JobStarted | None:
    """Returns the request that records the job, or None if it has no GPU on this node."""
    job = job_ended(environment)
    slurm_conf = Path(environment.get("SLURM_CONF") or DEFAULT_SLURM_CONF)
    devices = _devices(environment, slurm_conf, node)
    if job is None or not devices:
        return None
    uid = _number(environment.get("SLURM_JOB_UID", ""))
    return JobStarted(
        job.job_id,
        tuple(device[:LONGEST_NAME] for device in devices[:MAX_JOB_GPUS]),
        user=text(environment.get("SLURM_JOB_USER", "")) or uid,
        uid=uid,
        account=text(environment.get("SLURM_JOB_ACCOUNT", "")),
        partition=text(environment.get("SLURM_JOB_PARTITION", "")),
        sluid=text(environment.get("SLURM_JOB_SLUID", "")),
        time_limit_at_seconds=int(_number(environment.get("SLURM_JOB_END_TIME", "")) or 0),
        may_have_no_cgroup=runs_prolog_without_a_step(slurm_conf),
    )


def _devices(environment: Mapping[str, str], slurm_conf: Path, node: str) -> list[str]:
    """Returns the names of the job's GPUs. A UUID, which Slurm gives for a MIG instance, is preferred to a number."""
    listed = next(filter(None, map(environment.get, GPU_VARIABLES)), "").split(",")
    visible = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if len(visible) != len(listed):
        visible = listed
    uuids, numbers = [], []
    for entry, visible_entry in zip(listed, visible, strict=True):
        if visible_entry.startswith(("GPU-", "MIG-")):
            uuids.append(text(visible_entry))
        elif _number(entry):
            numbers.append(int(entry))
    if numbers:
        with suppress(ValueError, OSError):
            return uuids + gpu_names(numbers, slurm_conf, node)
    return uuids + [f"any#{number}" for number in numbers]


def _number(value: str) -> str:
    return value if re.fullmatch(r"[0-9]{1,12}", value) else ""
