"""The jobs guide shows what the commands print for one simulated night, and names panels that exist."""

import json
import re
from argparse import Namespace

import msgspec
import pytest

from exporter.app.control_messages import Reply
from exporter.app.documents import jobs_document
from exporter.cli import jobs
from exporter.owners.readings import Allocation, Allocations, Owner
from tests.jobs.node import A, B, Node, card, finding
from tests.rigs.tools import ROOT

GUIDE = (ROOT / "docs/guides/jobs.md").read_text()
C = "0000:3a:00.0"
HOUR = 3600


def last_night():
    """Returns the records at 09:00. Ann's GPU fell off the bus at 02:00, and Bob's two have been idle since 23:30."""
    node = Node()
    node.wall_at_boot = 1_767_304_800  # 2026-01-01 22:00 UTC
    anns = [Allocation(A, Owner("prolog", "ann", "4711", account="physics"))]
    bobs = [Allocation(gpu, Owner("prolog", "bob", "4712", account="biology")) for gpu in (B, C)]

    def read(hour, held):
        seconds = hour * HOUR
        working = card(A, busy=0.75, joules=542.5 * seconds, throttle_seconds_total={"thermal": 0})
        idle = [card(gpu, busy=0, joules=70 * seconds) for gpu in (B, C)]
        node.read(seconds, working, *idle, hook=Allocations(tuple(held)))

    read(0, anns)
    read(1.5, anns + bobs)
    node.findings = [finding("fell_off_bus", A, 4 * HOUR, action="reboot")]
    read(4, anns + bobs)
    node.epilog(4 * HOUR, 4711)
    read(11, bobs)
    return node.records()


@pytest.mark.parametrize("job_id", [None, "4711"])
def test_the_output_is_that_of_the_command(job_id, monkeypatch, capsys):
    reply = msgspec.json.encode(Reply(True, "", jobs_document(last_night(), job_id)))
    monkeypatch.setattr(jobs, "ask", lambda *_: msgspec.json.decode(reply, type=Reply))
    monkeypatch.setenv("COLUMNS", "80")
    jobs.run(Namespace(job_id=job_id, json=False))
    command = f"gpunode-exporter jobs {job_id or ''}".strip()
    assert f"$ sudo {command}\n{capsys.readouterr().out}```" in GUIDE


def test_the_steps_in_grafana_name_its_dashboards_variables_and_panels():
    names = {"Last 24 hours"}  # Grafana's own
    for name in ("job", "owners"):
        dashboard = json.loads((ROOT / f"grafana/dashboards/{name}.json").read_text())
        names.add(dashboard["title"])
        names.update(panel["title"] for panel in dashboard["panels"])
        names.update(variable["label"] for variable in dashboard["templating"]["list"])
    steps = GUIDE.partition("## Find it in Grafana")[2].partition("\n## ")[0]
    in_bold = set(re.findall(r"\*\*(.+?)\*\*", steps))
    assert "Job id or pod" in in_bold
    assert in_bold - names == set()
