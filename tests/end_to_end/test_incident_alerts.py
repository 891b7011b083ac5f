"""An alert gives its incident in the exporter's words, and both ends of a link are one incident."""

from exporter.app.rendering import Renderer
from exporter.core.report import Report
from exporter.health.collector import HealthCollector
from exporter.health.next_steps import LINK_STEPS
from exporter.health.rules.shared import REBOOT
from tests.end_to_end.rules import minutes, promtool_annotation_test, promtool_test, series_of
from tests.end_to_end.test_alert_texts import LAST_LINE
from tests.rigs.exporter import Page
from tests.rigs.incidents import do
from tests.rigs.simulated_faults import break_link, change, name, started, xid
from tests.rigs.simulated_node import address_of


def published(node):
    """Returns the series of the node's findings, once effects have waited for their cause."""
    node.wait(180)
    text = Renderer([HealthCollector]).render(Report(node.snapshot, node.settings, (), node.now)).decode()
    series = series_of(Page(text))
    return {key: value for key, value in series.items() if key.startswith(("gpunode_fi", "up"))}


def labels(gpu, finding, action, **more):
    return {"instance": "n1", "gpu": address_of(gpu), "finding": finding, "action": action, **more}


def check(folder, annotation, *cases):
    assert "SUCCESS" in promtool_annotation_test(folder, annotation, cases, eval_time="6m")


def test_a_page_says_that_the_gpu_fell_off_the_bus_and_an_effect_gives_the_step_of_its_cause(tmp_path):
    node = started(gpus=3)
    xid(node, 1, "79, GPU has fallen off the bus.")
    change(node, 2, links__3__up=False)
    series, cause = published(node), f"{name(1)} fell off the bus"
    page = labels(1, "xid_serious", "reboot")
    check(tmp_path, "summary", (series, "GpuSeriousXid", page, f"n1: {cause}, which calls for reboot"))

    lines = ["Node: n1", f"GPU: {address_of(2)}", f"Part of: {cause}", f"Affects: {name(1)} and {name(2)}"]
    lines += ["Cause: link_down", "Calls for: drain", f"Next step: {REBOOT}", LAST_LINE]
    ticket = "GpuLinkDown", labels(2, "link_down", "drain", follows="true"), "\n".join(lines)
    rebooting = {key: minutes((value, 0, 4)) for key, value in series.items()} | {"up{}": minutes((1, 0, 4), (0, 4, 9))}
    check(tmp_path, "description", (series, *ticket), (rebooting, *ticket))


def test_a_link_that_is_down_pages_once_and_is_named_as_the_suspect(tmp_path):
    node = started("mi300x", 4)
    break_link(node, 1, 2)
    series, cause = published(node), f"The XGMI link between {name(1)} and {name(2)} is down"
    ends = [labels(1, "link_down", "drain"), labels(2, "link_down", "drain", follows="true")]
    check(tmp_path, "summary", (series, "GpuLinkDown", ends, [f"n1: {cause}; suspect the link, not the GPUs"] * 2))

    lines = [f"Incident: {cause}", f"Affects: {name(1)} and {name(2)}", "Cause: link_down", "Calls for: drain"]
    lines += [f"Next step: {LINK_STEPS['drain']}", LAST_LINE]
    texts = ["\n".join(["Node: n1", f"GPU: {end['gpu']}", *lines]) for end in ends]
    check(tmp_path, "description", (series, "GpuLinkDown", ends, texts))


def test_errors_at_both_ends_of_a_link_are_one_warning_and_those_on_links_to_a_switch_are_two(tmp_path):
    hive, bridged, switched = started("mi300x", 4), started(gpus=2), started(gpus=2)
    do(hive, "rise", {"gpu": [1, 2], "ecc_errors_total.xgmi_wafl.corrected": 1})
    for gpu in (0, 1):
        change(bridged, gpu, links__all__peer=address_of(1 - gpu))
    for node in (bridged, switched):
        do(node, "rise", {"gpu": "all", "links.2.errors_total.crc": 5})
    firing = 'count(ALERTS{alertstate="firing", gpu!=""})'
    cases = [(published(node), {firing: count}) for node, count in ((hive, 1), (bridged, 1), (switched, 2))]
    assert "SUCCESS" in promtool_test(tmp_path, cases, eval_time="6m")
