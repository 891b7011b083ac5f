"""The files that each release saved still open whole. The tests use only the daemon's commands and routes.

`8797266/` has a state file in the first release's format. `b7aeaa6/` has the state directory that that daemon wrote on
the NVIDIA rig, the kernel log that it read, and in `answers.json` what it then told its users. Each later release
has a folder named after its version, which `write_saved_files.py` made. Never edit them.
"""

import json
import shutil
import time
from pathlib import Path

import pytest

from tests.released import write_saved_files
from tests.rigs.data_path import DataPathRig
from tests.rigs.exporter import Page
from tests.rigs.files import put
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import ecc

HERE = Path(__file__).parent
# What had happened to each GPU when b7aeaa6 was paused for an hour and stopped:
HELD = "0000:18:00.0"  # three acknowledged Xids, and an open repeat_offender
FAILED_TWICE = "0000:2a:00.0"  # an Xid that a reset cleared, and another that was acknowledged with a note
OPEN_XID = "0000:3a:00.0"
OPEN_ECC = "0000:5d:00.0"
ACKED_ECC = "0000:9a:00.0"
# How the keys of saved times end.
BOOT_TIMES = ("boot_seconds", "started_at", "time_limit_at", "counted")
WALL_TIMES = ("at_seconds", "since_seconds", "seen_seconds", "started_seconds", "ended_seconds", "until_seconds")


def with_times_moved(value, wall_seconds, boot_seconds, key=""):
    """Returns a JSON value with each time in it moved. Zero and negative times stand for "never", and are kept."""
    if isinstance(value, list):
        return [with_times_moved(item, wall_seconds, boot_seconds, key) for item in value]
    if isinstance(value, dict):
        moved = {}
        for name, item in value.items():
            # The values of a map such as `cleared_at_boot_seconds` are times, whatever their own keys.
            time_key = key if key.endswith(BOOT_TIMES) else name
            moved[name] = with_times_moved(item, wall_seconds, boot_seconds, time_key)
        return moved
    if not isinstance(value, int | float) or value <= 0:
        return value
    if key.endswith(BOOT_TIMES):
        return value + boot_seconds
    if key.endswith(WALL_TIMES):
        return round(value + wall_seconds, 3)
    return value


def pick(documents, *keys):
    """Returns the values of these keys in each document, with times rounded to a tenth of a second."""
    rows = []
    for document in documents:
        values = [document.get(key) for key in keys]
        rows.append([pytest.approx(value, abs=0.1, rel=0) if isinstance(value, float) else value for value in values])
    return rows


class Upgrade:
    """A node on which a release stopped a moment ago. The saved times are moved to the present, and nothing else."""

    def __init__(self, node, release):
        self.node, self.rig = node, DataPathRig(node, storage=False)
        answers = json.loads((release / "answers.json").read_text())
        wall_seconds = int(time.time() - answers["stopped_seconds"])
        boot_seconds = int(time.clock_gettime(time.CLOCK_BOOTTIME) - answers["stopped_boot_seconds"]) - 1
        self.answers = with_times_moved(answers, wall_seconds, boot_seconds)
        folder = shutil.copytree(release / "state", node.folder / "state")
        for path in folder.rglob("*.json*"):
            documents = path.read_text().splitlines() if path.suffix == ".jsonl" else [path.read_text()]
            moved = [with_times_moved(json.loads(text), wall_seconds, boot_seconds) for text in documents]
            put(path, "\n".join(map(json.dumps, moved)))
        put(node.procfs / "sys/kernel/random/boot_id", json.loads((folder / "state.json").read_text())["boot_id"])
        for record in (release / "kmsg").read_text().splitlines():
            prefix, message = record.split(";")
            logged_at = int(prefix.split(",")[2]) / 1e6
            node.log(message, seconds_ago=answers["stopped_boot_seconds"] - logged_at + 2)
        node.settings["health"] = {"state_dir": str(folder)}

    def reboot(self):
        self.node.reboot()
        for gpu in self.node.addresses:
            self.node.reset(gpu)

    def command(self, *arguments):
        done = self.node.call(*arguments, "--socket", self.node.control_socket)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def history(self):
        return json.loads(self.command("history", "--json"))["entries"]

    def assert_captures_are_kept(self):
        output, keys = self.node.folder / "evidence.json", ("at_seconds", "finding", "kernel_lines")
        for gpu, saved in self.answers["captures"].items():
            self.command("evidence", gpu, "--output", output)
            captures = json.loads(output.read_text())["captures"]
            assert pick(captures, *keys) == pick(saved, *keys)
            assert all(f'gpunode_gpu_power_watts{{gpu="{gpu}"}}' in capture["metrics"] for capture in captures)


@pytest.fixture
def upgrade(make_node):
    node = make_node(NvidiaNode, count=5)
    for gpu in (OPEN_ECC, ACKED_ECC):
        node.set(gpu, ecc("uncorrected", "dram", 1))
    return Upgrade(node, HERE / "b7aeaa6")


ENTRY_KEYS = ("kind", "at_seconds", "gpu", "serial", "uuid", "name", "action", "note", "user")
PAST_FINDING_KEYS = ("name", "gpu", "action", "evidence", "since_seconds", "ended_seconds", "ended_by")


def test_b7aeaa6_in_the_same_boot_keeps_its_pause_findings_acks_history_and_captures(upgrade):
    daemon, answers = upgrade.node.serve(), upgrade.answers
    assert daemon.health()["verdict"]["state"] == "paused"

    upgrade.command("resume")
    for _ in range(4):
        page = daemon.scrape()
    assert page.findings() == {
        ("repeat_offender", HELD): "drain",
        ("xid_serious", OPEN_XID): "reset",
        ("ecc_uncorrectable", OPEN_ECC): "reset",
    }
    assert page.value("xid_errors_total", gpu=HELD, xid=95) == 3
    incidents = {HELD: 3, FAILED_TWICE: 2, OPEN_XID: 1, OPEN_ECC: 1, ACKED_ECC: 1}
    assert page.by("gpu", "gpu_incidents") == incidents

    health = daemon.health()
    keys = ("name", "gpu", "serial", "action", "since_seconds")
    findings = sorted(health["findings"], key=lambda finding: finding["gpu"])
    assert pick(findings, *keys) == pick(sorted(answers["findings"], key=lambda finding: finding["gpu"]), *keys)
    assert health["history"].keys() == answers["health_history"].keys()
    for serial, past in answers["health_history"].items():
        assert pick(health["history"][serial], *PAST_FINDING_KEYS) == pick(past, *PAST_FINDING_KEYS)
    keys = (*ENTRY_KEYS, "ended_seconds", "ended_by")
    assert pick(upgrade.history(), *keys) == pick(answers["history"], *keys)
    upgrade.assert_captures_are_kept()


def test_b7aeaa6_after_a_reboot_keeps_its_hold_history_and_captures(upgrade):
    upgrade.reboot()
    daemon, answers = upgrade.node.serve(), upgrade.answers
    daemon.scrape_until(lambda page: page.findings() == {("repeat_offender", HELD): "drain"})
    assert daemon.scrape().value("exporter_paused") == 0

    history = upgrade.history()
    assert pick(history, *ENTRY_KEYS) == pick(answers["history"], *ENTRY_KEYS)
    assert [entry["ended_by"] for entry in history if entry["gpu"] == OPEN_XID] == ["reboot"]
    recent = daemon.health()["history"]
    for serial, past in answers["health_history"].items():
        assert pick(recent[serial], *PAST_FINDING_KEYS) == pick(past, *PAST_FINDING_KEYS)
    upgrade.assert_captures_are_kept()


def test_incidents_that_b7aeaa6_counted_lead_to_a_hold(upgrade):
    upgrade.reboot()
    daemon = upgrade.node.serve()
    upgrade.node.log(f"NVRM: Xid (PCI:{FAILED_TWICE[:-2]}): 95, text")
    page = daemon.scrape_until(lambda page: ("repeat_offender", FAILED_TWICE) in page.findings())
    assert page.value("gpu_incidents", gpu=FAILED_TWICE) == 3


def test_a_port_that_b7aeaa6_saw_up_is_missed_when_it_is_gone_after_a_reboot(upgrade):
    upgrade.reboot()
    card = upgrade.rig.cards["mlx5_1"]
    upgrade.rig.unplug(card)
    daemon = upgrade.node.serve(health={"thresholds": {"rdma_port_down": 0.2}})
    page = daemon.scrape_until(lambda page: page.find("finding_device_info"))
    assert page.labels("finding_device_info")["device"] == card


@pytest.fixture
def first_release(make_node):
    """A node with the first release's state file. Its pause has ten minutes left."""
    node = make_node(NvidiaNode, count=1)
    state = json.loads((HERE / "8797266/state/state.json").read_text())
    put(node.folder / "state/state.json", json.dumps(state | {"paused_until_seconds": time.time() + 600}))
    put(node.procfs / "sys/kernel/random/boot_id", state["boot_id"])
    node.settings["health"] = {"state_dir": str(node.folder / "state")}
    return node


def history_of(node):
    entries = json.loads(node.call("history", "--json", "--socket", node.control_socket).stdout)["entries"]
    return pick(entries, "at_seconds", "name", "serial", "ended_by")


def test_8797266_in_the_same_boot_keeps_its_pause_findings_counts_gpus_and_history(first_release):
    daemon = first_release.serve()
    assert daemon.health()["verdict"]["state"] == "paused"
    assert history_of(first_release) == [
        [1780000000, "link_down", "OLD", "ack"],
        [1790000000.5, "xid_serious", "OLD", None],
    ]
    (past,) = daemon.health()["history"]["OLD"]
    assert past == json.loads((HERE / "8797266/state/state.json").read_text())["history"]["OLD"][0]

    first_release.call("resume", "--socket", first_release.control_socket)
    page = daemon.scrape_until(Page.findings)
    assert page.value("finding_start_timestamp_seconds", finding="xid_serious", action="reboot") == 1790000000.5
    assert page.value("xid_errors_total", gpu="0000:18:00.0", xid=79) == 2
    assert page.value("gpu_info", gpu="0000:3a:00.0", serial="GONE") == 1


def test_8797266_after_a_reboot_keeps_its_gpus_and_history(first_release):
    first_release.reboot()
    daemon = first_release.serve()
    page = daemon.scrape_until(lambda page: ("xid_serious", "0000:18:00.0") not in page.findings())
    assert page.value("gpu_info", gpu="0000:3a:00.0", serial="GONE") == 1
    assert history_of(first_release)[:2] == [
        [1780000000, "link_down", "OLD", "ack"],
        [1790000000.5, "xid_serious", "OLD", "reboot"],
    ]
    assert [past["ended_by"] for past in daemon.health()["history"]["OLD"]] == ["ack", "reboot"]


@pytest.fixture(params=sorted(HERE.glob("*.*.*/state")), ids=lambda state: state.parent.name)
def numbered_release(request, make_node):
    """A node on which 0.2.0 or a later release stopped, with the record of its Slurm hook."""
    node = make_node(NvidiaNode, count=write_saved_files.GPUS)
    node.settings |= write_saved_files.SETTINGS
    upgrade = Upgrade(node, request.param.parent)
    upgrade.hook = write_saved_files.hook_of(node)
    shutil.copytree(request.param.parent / "hook", upgrade.hook.state_dir)
    return upgrade


def as_saved(value, saved):
    """Returns a JSON value without the fields that `saved` lacks, and with numbers that match to a tenth."""
    if isinstance(value, dict) and isinstance(saved, dict):
        return {key: as_saved(item, saved[key]) for key, item in value.items() if key in saved}
    if isinstance(value, list) and isinstance(saved, list) and len(value) == len(saved):
        return list(map(as_saved, value, saved))
    return pytest.approx(value, abs=0.1, rel=0) if isinstance(value, float) else value


def test_a_numbered_release_in_the_same_boot_gives_the_same_answers(numbered_release):
    node, saved = numbered_release.node, numbered_release.answers
    daemon = node.serve()
    assert daemon.health()["verdict"]["state"] == "paused"

    numbered_release.command("resume")
    answers = write_saved_files.answers_of(node, daemon)
    assert as_saved(answers, saved["answers"]) == saved["answers"]
    totals = write_saved_files.running_totals(daemon)
    assert [name for name, value in saved["running_totals"].items() if totals[name] < value] == []


def test_a_numbered_release_after_a_reboot_keeps_its_records_and_its_drain(numbered_release):
    node, hook, saved = numbered_release.node, numbered_release.hook, numbered_release.answers["answers"]
    numbered_release.reboot()
    answers = write_saved_files.answers_of(node, node.serve())
    assert answers["findings"] == []
    assert answers["allocations"] == []
    assert pick(answers["history"], *ENTRY_KEYS) == pick(saved["history"], *ENTRY_KEYS)
    assert as_saved(answers["captures"], saved["captures"]) == saved["captures"]
    keys = ("slurm_job", "user", "account", "gpus", "started_seconds", "findings")
    assert pick(answers["jobs"], *keys) == pick(saved["jobs"], *keys)

    # Slurm has dropped the drain in the reboot, so only the hook's record says that the node is untested.
    hook.call()
    assert hook.state == "IDLE+DRAIN"
    assert "Xid 95" in hook.reason
