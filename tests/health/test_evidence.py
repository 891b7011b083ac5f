"""`history`, `ack --note` and `evidence`, and what a capture keeps."""

import asyncio
import json
import stat
from types import SimpleNamespace

import pytest

from exporter.app.rendering import render_for_evidence
from exporter.core.gpu import Identity
from exporter.health.evidence import EvidenceRecorder, RecentLines
from exporter.health.evidence_files import Capture, EvidenceFiles, NewCapture
from exporter.health.state import Health, LogBatch
from tests.rigs.exporter import Page, eventually
from tests.rigs.files import put
from tests.rigs.namespace import Namespace
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import ecc
from tests.rigs.simulated_node import SimulatedNode

NOTE = 'it\'s "reseated"\n\x1b[2J\x9b $(x) \N{SNOWMAN}'


@pytest.fixture
def node(make_node):
    node = make_node(NvidiaNode, count=2)
    node.settings = {"health": {"state_dir": str(node.folder / "state")}}
    return node


def command(node, *arguments):
    return node.call(*arguments, "--socket", node.control_socket)


def evidence(node, name):
    done = command(node, "evidence", name, "--output", node.folder / "case.json")
    assert done.returncode == 0, done.stderr
    return json.loads((node.folder / "case.json").read_text())


def test_evidence_outlasts_a_storm_a_reboot_and_a_swap(node):
    gpu, other = node.addresses
    serial, first = node.gpus[gpu]["Serial"], f"NVRM: Xid (PCI:{gpu[:-2]}): 48, An uncorrectable double bit error"
    put(node.folder / "jobs/0", "4711")
    daemon = node.serve(compat={"dcgm": True}, owners={"prolog_dir": str(node.folder / "jobs")})
    node.set(gpu, ecc("uncorrected", "dram", 2))
    storm = (f"NVRM: Xid (PCI:{gpu[:-2]}): 48, number {number}" for number in range(20_000))
    node.log(f"NVRM: Xid (PCI:{other[:-2]}): 13, another GPU's", first, *storm)
    daemon.scrape_until(lambda page: page.value("xid_errors_total", gpu=gpu, xid=48) == 20_001)
    assert daemon.scrape().by("gpu", "gpu_incidents") == {gpu: 1, other: 0}
    daemon.stop()

    node.reboot()
    node.set(gpu, ecc("uncorrected", "dram", 0) | {"Serial": "NEW", "UUID": "GPU-new"})
    node.serve()
    case = evidence(node, serial)
    (capture,) = case["captures"]
    assert (case["format"], case["gpu"]["address"], case["gpu"]["serial"]) == (1, gpu, serial)
    assert (case["gpu"]["vbios_version"], case["gpu"]["part_number"]) == ("96.00.74.00.01", "692-2G520-0200-000")
    assert capture["kernel_lines"][:2] == [first, f"NVRM: Xid (PCI:{gpu[:-2]}): 48, number 0"]
    page = Page(capture["metrics"])
    assert page.value("ecc_errors_total", block="dram", severity="uncorrected") == 2
    assert {sample.labels.get("gpu") or sample.labels["device"] for sample in page.samples} == {gpu}
    assert not any("owner" in sample.name or "DCGM" in sample.name for sample in page.samples)
    assert {entry["name"] for entry in case["history"]} == {"xid_serious", "ecc_uncorrectable"}
    file = (node.folder / "case.json").stat()
    assert (stat.S_IMODE(file.st_mode), file.st_size < 1 << 20) == (0o600, True)
    now_there = evidence(node, gpu)
    assert (now_there["gpu"]["serial"], now_there["captures"]) == ("NEW", [])


def test_an_amd_card_gives_its_firmware_and_part_number(mi300x):
    mi300x.serve(amd={"backend": "sysfs"})
    gpu = evidence(mi300x, "FAKE00000000")["gpu"]
    assert (gpu["vbios_version"], gpu["part_number"]) == ("113-M3000100-102", "102-G30211-0C")


def test_a_note_stays_text_and_bad_input_gets_a_clear_error(node):
    gpu = node.addresses[0]
    assert (command(node, "history").returncode, command(node, "history").stdout) == (1, "")
    node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 119, timeout")
    node.serve()
    too_long = command(node, "ack", gpu, "--note", "x" * 1001)
    assert (too_long.returncode, "the limit is 1000" in too_long.stderr) == (2, True)
    node.environment["SUDO_USER"] = "ann"
    assert command(node, "ack", gpu, "--note", NOTE).returncode == 0
    as_json, as_text = command(node, "history", gpu, "--json").stdout, command(node, "history").stdout
    finding, ack = json.loads(as_json)["entries"]
    assert (finding["kind"], finding["ended_by"], finding["serial"]) == ("finding", "ack", node.gpus[gpu]["Serial"])
    assert (ack["kind"], ack["name"], ack["note"], "ann" in ack["user"]) == ("ack", "xid_serious", NOTE, True)
    assert [line.split()[0] for line in as_text.splitlines() if line[:1].isalpha()] == ["RESET", "NOTE"]
    assert {"\x1b", "\x9b"}.isdisjoint(as_text + as_json)
    assert json.loads(command(node, "history", node.addresses[1], "--json").stdout)["entries"] == []
    output = node.folder / "case.json"
    for arguments, words in (
        (["history", "0000:ee:00.0"], "no GPU with the address"),
        (["evidence", "nonesuch", "--output", output], "no GPU with the serial"),
        (["evidence", gpu, "--output", node.folder / "absent/case.json"], "No such file"),
    ):
        done = command(node, *arguments)
        assert (done.returncode, words in done.stderr, output.exists()) == (1, True, False)


def test_on_a_full_disk_an_ack_says_that_it_is_not_saved_and_the_evidence_is_still_given(node):
    gpu, space = node.addresses[0], Namespace(node)
    try:
        space.shell("mkdir /var/tmp/s; mount -t tmpfs -o size=2m none /var/tmp/s")
        daemon = node.serve(health={"state_dir": "/var/tmp/s"})
        space.shell("cat /dev/zero >/var/tmp/s/fill || true")
        node.log(f"NVRM: Xid (PCI:{gpu[:-2]}): 119, timeout")
        daemon.scrape()
        done = command(node, "ack", gpu, "--note", "kept")
        assert (done.returncode, "No space left" in done.stderr) == (1, True)
        assert len(evidence(node, gpu)["captures"]) == 1
        space.shell("rm /var/tmp/s/fill")
        daemon.stop()
        assert "kept" in space.path("/var/tmp/s/state.json").read_text()
        assert len(list(space.path("/var/tmp/s/evidence").iterdir())) == 1
    finally:
        space.close()


def test_a_daemon_that_is_killed_in_the_first_minute_has_saved_the_first_capture(node):
    gpu = node.addresses[0]
    daemon = node.serve()
    node.log(line := f"NVRM: Xid (PCI:{gpu[:-2]}): 119, timeout")
    eventually(lambda: list((node.folder / "state/evidence").glob("*.json")))
    daemon.kill()
    node.reboot()
    node.serve()
    (capture,) = evidence(node, gpu)["captures"]
    assert capture["kernel_lines"] == [line]


def save(folder, *captures):
    """Saves (card, incident, finding) in one run of the daemon, and returns each card's incidents and findings."""

    async def run():
        files = EvidenceFiles(folder)
        for card, incident, finding in captures:
            files.add(NewCapture("slot", Identity(uuid=f"../{card}"), incident, Capture(incident, finding, [], "")))
        return await files.cards()

    return [{number: capture.finding for number, capture in card.captures.items()} for card in asyncio.run(run())]


def test_the_first_incident_and_the_last_four_are_kept(tmp_path):
    incidents = [("card", number, "first") for number in range(1, 9)]
    second_captures = [("card", number, "second") for number in (2, 6)]
    assert save(tmp_path, *incidents, *second_captures) == [
        {1: "first", 5: "first", 6: "second", 7: "first", 8: "first"}
    ]


def test_a_restart_replaces_no_capture(tmp_path):
    save(tmp_path, ("card", 1, "before"))
    assert save(tmp_path, ("card", 1, "first"), ("card", 1, "second")) == [{1: "before"}]


def test_captures_are_kept_for_64_cards(tmp_path):
    for first in (0, 35):
        save(tmp_path, *((card, card + 1, "") for card in range(first, first + 35)))
    assert len(list(tmp_path.iterdir())) == 64


def test_a_jobs_storm_does_not_push_out_the_line_that_matters():
    lines = RecentLines()
    lines.add("NVRM: GPU at PCI:0000:10:00: long ago", 0)
    for code in (13, 79, 13):
        for number in range(500 if code == 13 else 1):
            lines.add(f"NVRM: Xid (PCI:0000:10:00): {code}, {number}", 5000)
    codes = [line.rpartition(": ")[2] for line in lines.since(1)]
    assert codes == [*(f"13, {it}" for it in range(15)), "79, 0", *(f"13, {it}" for it in range(495, 500))]


def test_lines_that_differ_only_in_their_numbers_are_one_kind():
    lines = RecentLines()
    for number in range(500):
        lines.add(f"amdgpu 0000:10:00.0: amdgpu: in page starting at address {number * 0xABC:#x}", 0)
    assert len(lines.since(0)) == 20


class Recording:
    """A recorder on a simulated node, and the captures that it has written."""

    def __init__(self, *model):
        self.node, self.written = SimulatedNode(*model), []
        self.recorder = EvidenceRecorder(SimpleNamespace(add=self.written.append), render_for_evidence)
        self.node.start()
        self.update()

    def update(self):
        self.recorder.record_reading(self.node.snapshot)
        self.recorder.update(self.node.snapshot.find(Health), self.node.now)

    def log(self, line):
        self.recorder.record_log(LogBatch((line.encode(),)), self.node.now)
        self.node.kernel(line)

    def read_for(self, seconds):
        until = self.node.now.boot_seconds + seconds
        while self.node.now.boot_seconds < until:
            self.node.read()
            self.update()

    def ecc_errors(self):
        pages = [Page(new.capture.metrics) for new in self.written]
        return [page.value("ecc_errors_total", block="dram", severity="uncorrected") for page in pages]


def test_an_incident_is_captured_when_it_opens_and_once_more_a_minute_later():
    recording = Recording()
    gpu = recording.node.gpus[0]
    lines = [f"NVRM: Xid (PCI:{gpu.address[:-2]}): {code}, text" for code in (48, 63, 45)]
    recording.log(lines[0])
    recording.read_for(1)
    recording.node.set(gpu, {"ecc_errors_total.dram.uncorrected": 2})
    recording.log(lines[1])
    recording.read_for(30)
    assert len(recording.written) == 1
    recording.read_for(45)
    recording.log(lines[2])
    recording.read_for(300)
    assert [new.capture.kernel_lines for new in recording.written] == [lines[:1], lines[:2]]
    assert recording.ecc_errors() == [0, 2]


def test_the_second_capture_takes_no_reading_from_after_a_pause():
    recording = Recording()
    node, gpu = recording.node, recording.node.gpus[0]
    node.set(gpu, {"ecc_errors_total.dram.uncorrected": 2})
    while not recording.written:
        recording.read_for(1)
    node.pause()
    node.read()
    recording.update()
    node.set(gpu, {"ecc_errors_total.dram.uncorrected": 0, "row_remap_failed": True})
    node.resume()
    recording.read_for(120)
    assert recording.ecc_errors() == [2, 2]


def test_the_nodes_fatal_error_is_captured_for_the_gpu_that_logged_it():
    recording = Recording("mi300x")
    gpu = recording.node.gpus[2].address
    lines = [
        f"pcieport 0000:2e:01.0: AER: Uncorrected (Fatal) error received: {gpu}",
        f"amdgpu {gpu}: {{1}}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!",
    ]
    for line in (*lines, "usb 1-1: new device"):
        recording.log(line)
    recording.read_for(1)
    (new,) = recording.written
    assert (new.address, new.capture.finding, new.capture.kernel_lines) == (gpu, "fatal_error_on_node", lines)
