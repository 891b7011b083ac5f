"""Runs the commands of docs/guides/drained-node.md on a simulated node, and compares the output with the guide's."""

import json
import re
import shlex

from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.smi import NvidiaSmi
from tests.rigs.tools import ROOT

GUIDE = (ROOT / "docs/guides/drained-node.md").read_text()
GPU = "0000:18:00.0"
XID_LINE = "NVRM: Xid (PCI:0000:18:00): 119, pid=1240, name=python, Timeout"


def arguments_of(words):
    """Returns the arguments of the guide's one command that has these words, outside Kubernetes."""
    commands = re.findall(r"(?m)(?:^\$ |sudo )gpunode-exporter ([^`\n]+)", GUIDE)
    (command,) = (command for command in commands if words in command)
    return shlex.split(command, comments=True)


def output_in_guide(command):
    return re.search(rf"(?ms)^\$ (?:sudo )?gpunode-exporter {command}\b.*?\n(.*?)```", GUIDE)[1]


def comparable(output):
    """Returns the words of the output, without the host's name and the times."""
    output = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", "TIME", output)
    return re.sub(r"\A\S+(?=  \d x )", "HOST", output).split()


def test_each_way_to_clear_a_finding_works_as_the_guide_shows(make_node, monkeypatch):
    node = make_node(NvidiaNode, count=2)
    node.settings["health"] = {"state_dir": str(node.folder / "state")}
    NvidiaSmi(node)
    monkeypatch.chdir(node.folder)
    daemon = node.serve()

    def run(words):
        done = node.call(*arguments_of(words), "--socket", node.control_socket)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def open_findings():
        return {name for name, _ in daemon.scrape().findings()}

    def log_the_xid():
        node.log(XID_LINE)
        assert "xid_serious" in open_findings()

    log_the_xid()
    status = node.call(*arguments_of("status"), "--url", daemon.url)
    assert comparable(status.stdout) == comparable(output_in_guide("status"))
    assert comparable(run("reset")) == comparable(output_in_guide("reset"))
    assert comparable(run("history")) == comparable(output_in_guide("history"))

    # The false alarm does not count, so it takes four faults to make a repeat offender.
    for words in ("--false-alarm", "new fan"):
        log_the_xid()
        run(words)
        assert open_findings() == set()
    log_the_xid()
    run("reset")
    assert open_findings() == {"repeat_offender"}
    run("--finding repeat_offender")
    assert open_findings() == set()

    run("evidence")
    assert XID_LINE in json.dumps(json.loads((node.folder / "case.json").read_text())["captures"])

    run("pause")
    assert daemon.health()["verdict"]["state"] == "paused"
    run("resume")
    assert daemon.health()["verdict"]["state"] == "current"

    node.unplug(GPU)
    daemon.scrape_until(lambda metrics: ("gpu_missing", GPU) in metrics.findings())
    run("--removed")
    assert ("gpu_missing", GPU) not in daemon.scrape().findings()


def test_explain_prints_what_the_guide_shows(bare, monkeypatch):
    monkeypatch.chdir(bare.folder)
    (bare.folder / "kern.log").write_text(f"Mar  2 09:14:07 gpu-017 kernel: {XID_LINE}\n")
    assert bare.call(*arguments_of("explain")).stdout.split() == output_in_guide("explain").split()
