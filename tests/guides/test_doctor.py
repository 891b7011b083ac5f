"""The doctor guide's command for an environment and a model prints what the guide shows."""

import re

from tests.doctor.model_folders import LLAMA_70B, describe
from tests.doctor.test_environments import CU126, environment
from tests.rigs.tools import ROOT

GUIDE = (ROOT / "docs/guides/doctor.md").read_text()


def test_an_environment_and_a_model(h100):
    command, shown = re.search(
        r"(?s)```sh\ngpunode-exporter (doctor --python.*?)\n```.*?```text\n(.*?)```", GUIDE
    ).groups()
    environment(h100, "venv", cuda="12.6", targets=CU126)
    describe(h100.folder / "models/llama", LLAMA_70B, {"model.safetensors": {"weights": ("BF16", 131 << 30)}})
    done = h100.call(*command.replace("~", str(h100.folder)).split(), h100.configure())
    printed = done.stdout.replace(str(h100.folder), "~")
    for line in shown.splitlines():
        assert " ".join(line.split()) in " ".join(printed.split())
