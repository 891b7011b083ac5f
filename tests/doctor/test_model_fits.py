"""How many GPUs a model needs."""

import pytest

from exporter.core.gpu import Gpu, Identity, Memory, Partition
from exporter.core.snapshot import GpuStatus
from exporter.doctor.checks.models import model_fits, model_format
from tests.doctor.model_folders import LLAMA_70B, decoder, describe, results

MIB, GIB = 1 << 20, 1 << 30
IDENTITY = Identity(model="H100", compute_capability=(9, 0))
BUSY = Memory(81559 * MIB, free_bytes=1080 * MIB, used_bytes=80000 * MIB, reserved_bytes=479 * MIB)


def h100(memory=BUSY, **more):
    return GpuStatus("0000:18:00.0", "nvidia", IDENTITY, reading=Gpu(IDENTITY, memory=memory, **more))


def fit(folder, config, size, gpus):
    (result,) = results(model_fits, describe(folder, config, {"model.safetensors": {"a": ("BF16", size)}}), gpus)
    return result.status, result.message


def test_what_the_driver_reserves_is_taken_off_and_what_jobs_use_is_not(tmp_path):
    one, two = (f"The weights alone need {count} x H100; the node has 1." for count in (1, 2))
    assert fit(tmp_path, LLAMA_70B, 81300 * MIB, [h100()]) == ("warn", two)
    assert fit(tmp_path, LLAMA_70B, 81080 * MIB, [h100()]) == ("ok", one)
    assert fit(tmp_path, LLAMA_70B, 81300 * MIB, [h100(Memory(81559 * MIB, 0))]) == ("ok", one)


def test_the_least_valid_tensor_parallel_size_is_named_beside_the_floor(tmp_path):
    message = "The weights alone need 3 x H100; the node has 8. The smallest valid tensor-parallel size is 4."
    assert fit(tmp_path, LLAMA_70B, 200 * GIB, [h100()] * 8) == ("ok", message)


@pytest.mark.parametrize(("config", "gpus"), [(LLAMA_70B, 3), (decoder(32, 71, 1, 4544), 8), (decoder(8, 2, 2, 64), 8)])
def test_enough_gpus_for_the_floor_and_for_no_valid_size_need_a_pipeline(tmp_path, config, gpus):
    status, message = fit(tmp_path, config, 200 * GIB, [h100()] * gpus)
    assert (status, "needs pipeline parallelism" in message) == ("warn", True)


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        (decoder(8, 48, 8, 6144), (1, 2, 4, 8, 16, 24, 48)),
        (decoder(8, 40, 10, 5120), (1, 2, 5, 10, 20, 40)),
        ({"num_attention_heads": 16, "text_config": decoder(8, 28, 4, 3584)}, (1, 2, 4, 28)),
        (decoder(8, 12, 4, 2048, kv_lora_rank=512), (1, 2, 3, 4, 6, 12)),
        (decoder(8, 24, 4, 5120, linear_num_key_heads=16), (1, 2, 4, 8)),
        (decoder(2, 48, 8, 2048, num_attention_heads_per_layer=[48, 64]), (1, 2, 4, 8, 16)),
        (decoder(8, 64, None, 8192, num_kv_heads=8), ()),
    ],
)
def test_a_size_must_suit_every_kind_of_head(tmp_path, config, sizes):
    assert describe(tmp_path, config).tensor_parallel_sizes == sizes


def test_partitioned_gpus_do_not_count_and_the_smallest_of_a_kind_does(tmp_path):
    for split in (h100(mig_enabled=True), h100(partitions=(Partition(0, "CPX/NPS4"),))):
        assert fit(tmp_path, LLAMA_70B, 100 * GIB, [h100(), split]) == (
            "warn",
            "The weights alone need 2 x H100; the node has 1.",
        )
        status, message = fit(tmp_path, LLAMA_70B, 100 * GIB, [split] * 2)
        assert (status, "partitioned" in message) == ("unknown", True)
    assert "need 2 x" in fit(tmp_path, LLAMA_70B, 60 * GIB, [h100(Memory(40 * GIB, 0)), h100()])[1]


def test_a_folder_that_is_not_judged_gets_no_fit_and_no_verdict_on_its_format(tmp_path):
    assert results(model_format, describe(tmp_path, LLAMA_70B), [h100()])[0].status == "ok"
    model = describe(tmp_path, LLAMA_70B, {"m-Q4_K_M.gguf": ""})
    assert results(model_fits, model, [h100()]) == results(model_format, model, [h100()]) == []
