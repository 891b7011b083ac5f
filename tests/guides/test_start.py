"""Checks the README, the manual's index and the runbook's anchors against the product."""

import re

from tests.rigs.tools import ROOT
from tests.test_docs import anchors, links

# Sites' copies of the alerts of release b7aeaa6 link to these.
RELEASED_ANCHORS = {
    "cufftplansslow", "cufftprobefailing", "datapathneedswatching", "gpuecccorrectedrising", "gpueccuncorrectable",
    "gpuexporterabsent", "gpuexporterblind", "gpuexporterdown", "gpufaultwatched", "gpuhealthrulefailing",
    "gpulinkdown", "gpumissing", "gpuneedsaction", "gpuneedswatching", "gpunodedoctorerror", "gpuseriousxid",
    "gpustraggler", "gputhermalslowdown", "gpuunresponsive", "gpuverdictunknown", "jitcachebroken", "jitcachehung",
    "nvswitchfault", "pciefault", "rdmacardfault", "rdmafabricneedswatching", "rdmafabricoutage", "rdmaportfault",
    "xgmicorrectederrorsrising", "xgmiuncorrectableerrors",
}  # fmt: skip


def test_the_runbook_has_every_anchor_that_a_released_alert_links_to():
    assert RELEASED_ANCHORS - anchors(ROOT / "docs/runbook.md") == set()


def test_the_index_links_to_every_page_of_the_manual():
    index = ROOT / "docs/README.md"
    linked = {path for path, _ in links(index)}
    assert set(ROOT.glob("docs/**/*.md")) - linked == {index}


def test_the_demo_serves_the_series_that_the_readme_shows(bare):
    shown = re.findall(r"(?m)^(gpunode_\S+) \S+$", (ROOT / "README.md").read_text())
    served = bare.call("metrics", "--demo", bare.configure()).stdout
    assert shown
    assert [series for series in shown if f"\n{series} " not in served] == []
