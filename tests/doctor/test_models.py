"""Model folders, through the workers to the page and to `doctor`."""

import json
import os

import pytest

from tests.doctor.model_folders import PLAIN, describe, safetensors
from tests.rigs.exporter import HANG_SECONDS, doctor
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode

pytestmark = pytest.mark.usefixtures("without_nvml")


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def model(node, name, config=PLAIN, **files):
    folder = node.folder / name
    for file, content in {"config": config, **files}.items():
        put(folder / f"{file}.json", json.dumps(content))
    return folder


def read(node, *folders):
    return node.read(models={"paths": list(map(str, folders))})


def test_formats_and_whether_they_run_natively(h100):
    mixed = {
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}},
    }
    cases = {
        "bf16": (None, 1),
        "fp8": ({"quant_method": "fp8"}, 1),
        "nvfp4": (group(type="float", num_bits=4, group_size=16), 0),
        "mxfp4": ({"global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}}}, 0),
        "awq": ({"quant_method": "awq"}, None),
        "int4": (group(type="int", num_bits=4), None),
        "fp8+nvfp4": (mixed, 0),
        "other": ({"quant_method": "something_new"}, None),
    }
    folders = [model(h100, name, PLAIN | {"quantization_config": declared}) for name, (declared, _) in cases.items()]
    page = read(h100, *folders, model(h100, "modelopt", hf_quant_config={"quantization": {"quant_algo": "FP8"}}))
    assert set(page.by(("model", "format"), "model_info")) == {*((name, name) for name in cases), ("modelopt", "fp8")}
    assert {name: page.value("model_format_native", model=name) for name in cases} == {
        n: it[1] for n, it in cases.items()
    }
    check = doctor(h100, "--model", h100.folder / "nvfp4").check("model_format")
    assert (check["status"], check["message"]) == ("warn", "NVFP4 weights will be emulated on NVIDIA H100 80GB HBM3.")


def test_a_hub_snapshot_is_sized_through_its_index_and_fitted_to_the_gpus(make_node):
    node = make_node(NvidiaNode, count=2)
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    repository = "hub/models--acme--big"
    snapshot = model(node, f"{repository}/snapshots/abc", **{"model.safetensors.index": {"weight_map": shards}})
    model(node, f"{repository}/snapshots/old", {})
    put(node.folder / repository / "refs/main", b"abc")
    for name, shard in shards.items():
        safetensors(node.folder / repository / "blobs" / name, **{name: ("BF16", 81559 << 20), "more": ("F32", 2)})
        (snapshot / shard).symlink_to(f"../../blobs/{name}")
    safetensors(snapshot / "consolidated.safetensors", again=("BF16", 999))
    page = read(node, node.folder / repository)
    assert page.value("model_weight_bytes", model="acme/big") == 2 * (81559 << 20) + 4
    assert page.value("model_complete") == 1
    assert page.value("model_kv_bytes_per_token") == 131_072
    labels = page.labels("model_info")
    assert (labels["task"], labels["feed_forward"], labels["attention"]) == ("generation", "dense", "gqa")
    assert page.value("model_min_gpus", gpu_model="NVIDIA H100 80GB HBM3") == 3
    assert page.value("check_status", check="model_fits") == 1


def test_each_damaged_model_is_reported_with_its_cause_and_the_rest_goes_on(bare, space):
    def weights(name, content):
        put(model(bare, name) / "model.safetensors", content)

    def framed(header):
        return len(header).to_bytes(8, "little") + header

    safetensors(model(bare, "good") / "model.safetensors", a=("F16", 8))
    weights("cut", (bare.folder / "good/model.safetensors").read_bytes()[:-1])
    weights("header", (bare.folder / "good/model.safetensors").read_bytes()[:20])
    weights("huge", (100_000_001).to_bytes(8, "little"))
    weights("junk", framed(b'{"a": {"dtype": 1}}'))
    weights("pointer", "version https://git-lfs.github.com/spec/v1")
    safetensors(model(bare, "shard") / "model-00001-of-00002.safetensors", a=("F16", 8))
    (model(bare, "link") / "model.safetensors").symlink_to("gone")
    os.mkfifo(model(bare, "pipe") / "model.safetensors")
    model(bare, "escape", **{"model.safetensors.index": {"weight_map": {"a": "../good/model.safetensors"}}})
    put(bare.folder / "json/config.json", "{")
    put(bare.folder / "deep/config.json", "[" * 100_000)
    put(model(bare, "pickled") / "pytorch_model.bin", "")
    space.fuse("/var/tmp/hung", "hang")
    causes = {
        "good": ("ok", "8 B of FP16 weights"),
        "cut": ("warn", "is truncated: it has"),
        "header": ("warn", "truncated within its header"),
        "huge": ("warn", "past the limit"),
        "junk": ("warn", "malformed header"),
        "pointer": ("warn", "Git LFS pointer"),
        "shard": ("warn", "model-00002-of-00002.safetensors is missing"),
        "link": ("warn", "broken symlink"),
        "pipe": ("warn", "not a regular file"),
        "escape": ("warn", "outside the folder"),
        "json": ("error", "malformed JSON"),
        "deep": ("error", "malformed JSON"),
        "absent": ("error", "does not exist"),
        "pickled": ("unknown", "not safetensors"),
        "/var/tmp/hung": ("unknown", "timeout"),
    }
    report = doctor(
        bare, models={"paths": [str(bare.folder / name) for name in causes]}, doctor={"timeout": HANG_SECONDS}
    )
    for name, (status, cause) in causes.items():
        check = report.check("model_files", name.rpartition("/")[2])
        assert (check["status"], cause in check["message"]) == (status, True), check


def test_text_from_a_model_stays_text_and_two_of_one_name_stay_apart(bare):
    config = PLAIN | {"architectures": ['<img src=x>"\\\n\ud800ForCausalLM']}
    folders = [str(model(bare, f"{parent}/<b>", config)) for parent in "ab"]
    daemon = bare.serve(models={"paths": folders})
    page = daemon.scrape_until(lambda page: page.find("model_info"))
    assert set(page.by("model", "model_info", architecture='<img src=x>"\\ForCausalLM')) == set(folders)
    assert "<img" in page.text
    assert "<img" not in daemon.get("/").read().decode()


def test_the_report_says_which_model_is_not_judged(bare):
    describe(bare.folder / "packed", PLAIN, {"m.gguf": ""})
    printed = bare.call("doctor", "--model", bare.folder / "packed", bare.configure()).stdout
    (line,) = (line for line in printed.splitlines() if "GGUF" in line)
    assert line.startswith("  The model packed was not checked")
    assert not line.endswith("..")
