"""What the slow sources find on the simulated node."""

import math
import time
from typing import get_args

from exporter.readings.caches import Cache, HelperStatus, Judgement, Probe, Problem
from exporter.readings.snapshot import Surveys
from exporter.sources.demo import NVIDIA


def simulated_surveys() -> Surveys:
    wobble = 1 + math.sin(time.time() / 60) / 4

    def cuda_cache(filesystem: str, lookup_seconds: float, *found: Problem) -> Judgement:
        problems = {problem: problem in found for problem in get_args(Problem)}
        size = int(3e8 * wobble)
        return Judgement(
            "cuda", problems, None, filesystem, True, size, size // 50_000, 1 << 30, True, lookup_seconds * wobble
        )

    return Surveys(
        caches=(
            Cache(cuda_cache("ext4", 2e-5), "self", "gpunode-exporter", "/var/cache/gpunode-exporter/cuda"),
            Cache(cuda_cache("xfs", 3e-5), "workload", "alice"),
            Cache(cuda_cache("nfs4", 4e-3, "network_filesystem"), "workload", "bob"),
        ),
        helper=HelperStatus(),
        probes=(Probe(NVIDIA[0], "ok", "", "", "simulated", 0.0009 * wobble, 0.085, time.time()),),
    )
