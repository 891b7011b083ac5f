"""What the slow sources find on the simulated node."""

import math
import time
from typing import get_args

from exporter.readings.caches import Cache, HelperStatus, Judgement, Probe, Problem
from exporter.readings.owners import Owner
from exporter.readings.snapshot import Surveys
from exporter.readings.software import CudaDevice, CudaStart, Environment, Host, Model, ModelStore, TorchBuild
from exporter.sources.demo import NVIDIA

EXTENSIONS = dict.fromkeys(("avx", "avx2", "avx512", "fma"), True)
MODEL = Model(
    name="demo/chat-120b-nvfp4",
    path="/models/chat",
    architecture="DemoForCausalLM",
    task="generation",
    feed_forward="routed_experts",
    attention="gqa",
    formats=("nvfp4",),
    kv_bytes_per_token=98304,
    weight_bytes=90 << 30,
    complete=True,
)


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
        host=Host("Simulated Linux", "6.12.0", "x86_64", "Simulated CPU", 96, 192, 2 << 40, EXTENSIONS),
        cuda=CudaStart(None, (13, 0), dict.fromkeys(NVIDIA, CudaDevice(132, 1024, 49152))),
        store=ModelStore("/models/hub", None, True, "", "/models", int(9e11 * wobble)),
        environments=(
            Environment("/opt/serving", None, TorchBuild("2.9.1", "13.0", "", ("sm_80", "sm_90")), {2: "vLLM"}),
        ),
        models=(MODEL,),
        process_owners={1000: Owner("process", "alice", "4711"), 1001: Owner("process", "bob", "4712")},
        probes=(Probe(NVIDIA[0], "ok", "", "", "simulated", 0.0009 * wobble, 0.085, time.time()),),
    )
