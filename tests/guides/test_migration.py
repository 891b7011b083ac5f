"""The two migration guides: the config that each gives serves the series that it shows."""

import re
import textwrap

import pytest
import yaml

from exporter.app.settings import load_config
from tests.rigs.exporter import Page
from tests.rigs.tools import ROOT


def first_block(guide, language):
    return textwrap.dedent(re.search(rf"(?s)```{language}\n(.*?) *```", guide)[1])


@pytest.mark.parametrize("name", ["from-dcgm-exporter.md", "from-amd-exporter.md"])
def test_the_guides_config_gives_the_output_and_the_replacements_that_it_shows(bare, name):
    guide = (ROOT / "docs/guides" / name).read_text()
    done = bare.call("metrics", "--demo", bare.configure(**yaml.safe_load(first_block(guide, "yaml"))))
    pattern = first_block(guide, "sh").partition("| grep ")[2].strip()
    printed = Page("".join(re.findall(rf"(?m){pattern}.*\n", done.stdout)))
    shown = re.findall(r"(?m)^(\w+)\{(.*)\} ", first_block(guide, "text"))
    assert shown
    for metric, label_text in shown:
        labels = dict(re.findall(r'(\w+)="(.*?)"', label_text))
        labels.pop("hostname", None)
        assert metric in [sample.name for sample in printed.find(**labels)]

    reference = (ROOT / "docs/reference/metrics.md").read_text()
    for replacement in re.findall(r"gpunode_\w+", guide):
        assert f"| `{replacement}` |" in reference


@pytest.mark.parametrize(("name", "port"), [("from-dcgm-exporter.md", 9400), ("from-amd-exporter.md", 5000)])
def test_the_config_that_keeps_the_old_port_can_be_pasted(tmp_path, name, port):
    (block,) = re.findall(r"(?s)```yaml\n(web:.*?)```", (ROOT / "docs/guides" / name).read_text())
    (tmp_path / "config.yaml").write_text(block)
    assert load_config(tmp_path / "config.yaml").web.listen_address == (":19835", f":{port}")
