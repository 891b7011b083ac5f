"""The commands, routes, signals and logs."""

import gzip
import os
import re
import socket
import stat
import subprocess
import urllib.error
from contextlib import closing

import psutil
import pytest

from exporter import __version__
from exporter.app.features import COLLECTORS
from exporter.app.rendering import Renderer
from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.check import check
from exporter.core.family import FamilyCollector, per_node
from exporter.core.report import Report
from exporter.core.snapshot import Snapshot
from tests.rigs.exporter import COMMAND, DIRECT, PATIENCE_SECONDS, Page, eventually
from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.prometheus import free_address


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def healthy_daemon(tmp_path_factory):
    """One daemon on eight GPUs, for the tests that change nothing."""
    with closing(NvidiaNode(tmp_path_factory.mktemp("healthy"))) as node:
        yield node.serve()


def test_version(bare):
    assert bare.run("--version").stdout == f"gpunode-exporter {__version__}\n"


def test_routes(h100):
    h100.set(h100.addresses[0], {"Name": "<script>alert(1)</script>"})
    daemon = h100.serve()
    assert daemon.get("/metrics").headers["Content-Type"] == "text/plain; version=0.0.4; charset=utf-8"
    assert daemon.get("/-/healthy").status == daemon.get("/-/ready").status == 200
    health = daemon.health()
    assert {tuple(check) for check in health["checks"]} == {
        ("name", "target", "status", "message", "suggestion", "action", "advisory")
    }
    html = daemon.get("/").read().decode()
    assert 'href="metrics"' in html
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    with pytest.raises(urllib.error.HTTPError, match="404"):
        daemon.get("/metrics/more")


@pytest.mark.parametrize(("header", "zipped"), [("gzip", True), ("br, GZIP;q=0.5", True), ("gzip;q=0", False)])
def test_gzip(healthy_daemon, header, zipped):
    response = healthy_daemon.get("/metrics", **{"Accept-Encoding": header})
    assert (response.headers["Content-Encoding"] == "gzip") == zipped
    body = gzip.decompress(response.read()) if zipped else response.read()
    assert Page(body.decode()).value("exporter_build_info", version=__version__) == 1


def test_a_nonsense_timeout_header_is_ignored(healthy_daemon):
    for value in ("nan", "-1", "0", "inf", "soon"):
        assert healthy_daemon.scrape_within(value).value("gpus_usable") == 8


def test_it_serves_before_the_library_has_started_and_is_ready_after(h100):
    h100.fault("hang", "init")
    daemon = h100.serve(ready=False)
    assert daemon.get("/-/healthy").status == 200
    with pytest.raises(urllib.error.HTTPError, match="503"):
        daemon.get("/-/ready")
    h100.heal()
    daemon.wait_until("ready")
    assert daemon.get("/-/ready").status == 200


def test_gpus_are_read_with_no_scraper_and_only_changes_are_logged(h100):
    daemon = h100.serve(sampling={"idle_interval": 0.2})
    h100.record_calls()
    h100.fault("error 15", h100.addresses[0])
    eventually(lambda: len(h100.calls("nvmlDeviceGetUtilizationRates")) > 7 * 5)
    (entry,) = daemon.logs(check="gpu_readable")
    assert (entry["level"], entry["target"]) == ("error", h100.addresses[0])
    assert "GPU is lost" in entry["message"]


def test_sighup_applies_a_good_config_and_keeps_the_old_one_after_a_bad_one(h100):
    daemon = h100.serve()
    h100.configure(web={"disabled_families": ["gpunode_link_*"]}, sampling={"ignore_gpus": h100.addresses[0]})
    daemon.reload()
    page = daemon.scrape()
    assert (page.value("gpus_expected"), page.value("gpus_usable")) == (7, 7)
    assert "gpunode_link_" not in page.text

    h100.config_file.write_text("web:\n  typo: 1\n")
    daemon.reload()
    page = daemon.scrape()
    assert page.value("gpus_usable") == 7
    assert "gpunode_link_" not in page.text
    assert "config.yaml:2: unknown key" in daemon.checks("config_reload")[""]["message"]

    h100.configure()
    daemon.reload()
    page = daemon.scrape()
    assert (page.value("gpus_usable"), page.value("check_status", check="config_reload")) == (8, 0)


def test_sigterm_shuts_the_library_down_and_leaves_no_child(h100):
    daemon = h100.serve()
    workers = daemon.workers()
    h100.record_calls()
    assert daemon.stop() == 0
    assert [call[2] for call in h100.calls("nvmlShutdown")] == [str(worker.pid) for worker in workers]
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_even_a_wedged_worker_ends_with_the_daemon(h100, ending):
    daemon = h100.serve(sampling={"deadline": 1})
    h100.fault("wedge", h100.addresses[0])
    h100.record_calls()
    wedged = str(h100.gpus[h100.addresses[0]]["Index"])
    daemon.scrape_until(lambda _: wedged in (place for _, place, _ in h100.calls()))
    (worker,) = daemon.workers()
    getattr(daemon.process, ending)()
    daemon.process.wait(PATIENCE_SECONDS)
    eventually(lambda: is_gone(worker))


def test_process_metrics_count_the_workers(h100):
    daemon = h100.serve()
    page = daemon.scrape()
    processes = [psutil.Process(daemon.process.pid), *daemon.workers()]
    assert page.value("processes") == len(processes) == 2
    assert page.value("process_threads") == sum(process.num_threads() for process in processes)
    resident = sum(process.memory_info().rss for process in processes)
    assert page.value("process_resident_memory_bytes") == pytest.approx(resident, rel=0.15)


def test_the_serving_process_loads_no_vendor_library(healthy_daemon):
    server, (worker,) = psutil.Process(healthy_daemon.process.pid), healthy_daemon.workers()
    assert [any("nvidia-ml" in it.path for it in process.memory_maps()) for process in (server, worker)] == [
        False,
        True,
    ]


def test_a_port_in_use_is_one_clear_message(bare):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = bare.run(bare.configure(), "--web.listen-address", address)
    assert done.returncode == 2
    assert re.fullmatch(f"gpunode-exporter: cannot listen on {address}: Address already in use.*\n", done.stderr)


def test_flags_win_over_the_file(h100, bare):
    done = h100.run("metrics", h100.configure(nvidia={"enabled": False}), "--path.sysfs", bare.sysfs)
    assert Page(done.stdout).value("gpus_on_bus", vendor="nvidia") == 0
    assert re.search(r"\[warning *\] check changed check='gpus_present'", done.stderr)


def test_metrics_replaces_its_output_file_whole(h100, tmp_path):
    output = tmp_path / "textfile/gpu.prom"
    output.parent.mkdir()
    output.write_text("old")
    with output.open() as reader:
        assert h100.call("metrics", h100.configure(), "--output", output).stdout == ""
        assert reader.read() == "old"
    assert Page(output.read_text()).value("gpus_usable") == 8
    assert stat.S_IMODE(output.stat().st_mode) == 0o644
    assert list(output.parent.iterdir()) == [output]


def test_metrics_says_why_it_cannot_write_and_replaces_no_special_file(bare, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"absent/gpu.prom": "No such file or directory", "pipe": "it is not a regular file"}.items():
        done = bare.call("metrics", bare.configure(), "--log.level=error", "--output", tmp_path / name)
        assert (done.returncode, done.stderr) == (1, f"gpunode-exporter: cannot write {tmp_path / name}: {cause}\n")


def test_the_demo_has_both_vendors_moving_values_and_faults_and_says_that_it_is_simulated(make_node):
    node = make_node(NvidiaNode, count=1)
    daemon = node.serve("--demo")
    first = daemon.scrape()
    assert first.text.startswith("# SIMULATED")
    assert first.value("exporter_simulated") == 1
    assert "Simulated" in daemon.get("/").read().decode()
    assert {vendor for _, vendor in first.by(("gpu", "vendor"), "gpu_info")} == {"amd", "nvidia"}
    assert first.find(gpu=node.addresses[0]) == []
    assert 0 in first.by(("gpu", "port"), "link_up").values()
    daemon.scrape_until(lambda page: page.find("link_receive_bytes_total") != first.find("link_receive_bytes_total"))


def test_the_demo_opens_each_port_of_the_file_but_only_on_loopback(bare):
    second = free_address()
    command = [COMMAND, "--demo", bare.configure(web={"listen_address": [":0", second.removeprefix("127.0.0.1")]})]
    with subprocess.Popen(command, env=bare.environment, stderr=subprocess.PIPE, text=True) as process:
        first_line = process.stderr.readline()
        process.terminate()
        other_lines = process.stderr.read()
    assert "http://127.0.0.1:" in first_line
    assert f"http://{second}" in other_lines


def test_a_collector_or_check_that_raises_costs_only_itself():
    answers = [1]

    class FlakyCollector(FamilyCollector):
        families = (per_node("flaky", "Answers once.", lambda report: answers.pop()),)

    @check("broken")
    def broken(snapshot, config):
        raise PermissionError

    renderer, report = (
        Renderer([FlakyCollector, *COLLECTORS]),
        Report(Snapshot(Moment(0, 0)), Config(), [broken], Moment(0, 0)),
    )
    first, second = (Page(renderer.render(report).decode()) for _ in range(2))
    assert (first.value("flaky"), first.value("collector_up", collector="flaky")) == (1, 1)
    assert (second.value("flaky"), second.value("collector_up", collector="flaky")) == (None, 0)
    assert second.value("gpus_expected") == 0
    assert second.value("check_status", check="broken") == 3


def test_a_log_that_cannot_be_written_stops_nothing(h100):
    command = [COMMAND, h100.configure(), "--web.listen-address=127.0.0.1:0"]
    with subprocess.Popen(command, env=h100.environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://[\d.:]+", process.stderr.readline())[0]
            process.stderr.close()
            h100.fault("error 15", h100.addresses[0])
            assert Page(DIRECT.open(f"{url}/metrics").read().decode()).down() == {h100.addresses[0]}
        finally:
            process.terminate()
    assert process.returncode == 0
