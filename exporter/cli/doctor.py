"""The `doctor` command, which prints the incidents, every other check with its fix, and the node report."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

from exporter.app.features import make_report
from exporter.app.once import read_once
from exporter.app.summary import Summary, outside_incidents, summarize
from exporter.base.units import size_in_words
from exporter.cli.asking import NoAnswer
from exporter.cli.check_results import print_passed, print_problems
from exporter.cli.http_client import fetch_health
from exporter.cli.incidents import print_incident
from exporter.cli.settings import read_settings
from exporter.cli.terminal import aligned, inert, print_json, say, styled
from exporter.core.check import STATUS_CODES, WORST_FIRST, CheckResult
from exporter.core.survey import Survey
from exporter.cufft.survey import CufftSurvey
from exporter.doctor.node_report import PORT_COLUMNS, PROTOCOLS, GpuFacts, NodeReport, link_matrix, port_row
from exporter.doctor.readings import Host


def run(options: Namespace) -> int:
    if options.url and any(vars(options)[name] for name in ("doctor.hub", "doctor.python", "models.paths", "demo")):
        options.parser.error("--url cannot be combined with --online, --python, --model or --demo")
    config = read_settings(options)
    if options.url:
        summary = _ask_daemon(options, config.doctor.deadline)
    else:
        snapshot = read_once(config, _is_wanted, simulated=options.demo, for_a_person=True, on_wait=_show_progress)
        _show_progress([])
        summary = summarize(make_report(snapshot, config))
    if options.json:
        print_json(summary)
    else:
        _print(summary)
    return STATUS_CODES[summary.status]


def _is_wanted(survey: Survey) -> bool:
    """Returns False for the cuFFT probe, which uses GPU memory. `jit-cache --probe` runs that."""
    return not isinstance(survey, CufftSurvey)


def _ask_daemon(options: Namespace, seconds: float) -> Summary:
    try:
        return fetch_health(options, Summary, seconds)
    except NoAnswer as error:
        return Summary(
            "unknown",
            [CheckResult("daemon", "", "unknown", str(error), "Check --url, and that the daemon is running.")],
        )


def _show_progress(waiting_for: list[str]) -> None:
    if sys.stderr.isatty():
        line = f"Waiting for: {_listed(waiting_for)}" if waiting_for else ""
        print(f"\r{line:78.78}\r", end="", file=sys.stderr)


def _listed(words: list[str]) -> str:
    return ", ".join(words)


def _print(summary: Summary) -> None:
    if summary.simulated:
        say(styled("Simulated: no value comes from real hardware.\n", "warn"))
    for incident in summary.incidents:
        print_incident(incident)
        say()
    checks = [result for result in outside_incidents(summary) if not result.advisory]
    print_problems(checks)
    for heading, lines in _sections(summary.node):
        if lines:
            say("\n  ".join([styled(heading, "heading"), *lines]) + "\n")
    if unseen := [result for result in summary.checks if result.advisory]:
        say(styled("What this node cannot detect", "heading"))
        for result in unseen:
            say(f"  {inert(result.message)}.\n    {styled(inert(result.suggestion), 'faint')}")
        say()
    print_passed(summary.checks)
    say(f"\n{styled(summary.status.upper(), summary.status)}: {_tally(len(summary.incidents), checks)}")


def _tally(incidents: int, checks: list[CheckResult]) -> str:
    counts = Counter(result.status for result in checks)
    words = [f"{counts[status]} {status}" for status in WORST_FIRST if counts[status]]
    if incidents:
        words.insert(0, "1 incident" if incidents == 1 else f"{incidents} incidents")
    return _listed(words)


def _sections(node: NodeReport) -> Iterator[tuple[str, list[str]]]:
    yield "Host", aligned(_host_rows(node.host, node.available_memory_bytes)) if node.host else []
    columns = ["GPU", "Address", "Slot", "Model", "Memory", "Chip", "SMs", "Driver", "Serial"]
    yield "GPUs", aligned([columns, *map(_gpu_row, node.gpus)]) if node.gpus else []
    native = {gpu.model: [name for name, has in gpu.features.items() if has] for gpu in node.gpus if gpu.features}
    yield "In hardware", aligned([model, _listed(names) or "none"] for model, names in native.items())
    yield (
        "Libraries",
        aligned(
            [f"{source} {part}", version, path]
            for source, driver in node.libraries.items()
            for part, version, path in (
                ("library", driver.library_version, driver.library_path),
                ("binding", driver.binding_version, driver.binding_path),
            )
            if version or path
        ),
    )
    for protocol, title in PROTOCOLS.items():
        yield f"{title} links to each peer (? where the state is not known)", aligned(link_matrix(node.gpus, protocol))
    yield "NVSwitches", aligned([node.nvswitches]) if node.nvswitches else []
    yield "RDMA ports", aligned([list(PORT_COLUMNS), *map(port_row, node.rdma_ports)]) if node.rdma_ports else []


def _host_rows(host: Host, available_bytes: int | None) -> list[list[str]]:
    memory = size_in_words(host.memory_bytes)
    if available_bytes is not None:
        memory += f", {size_in_words(available_bytes)} available"
    return [
        ["System", f"{host.os}, kernel {host.kernel}, {host.machine}"],
        ["CPU", f"{host.cpu_model}, {host.physical_cores or '?'} cores, {host.logical_cores or '?'} threads"],
        ["Extensions", _listed([name.upper() for name, has in host.cpu_extensions.items() if has])],
        ["Memory", memory],
    ]


def _gpu_row(gpu: GpuFacts) -> list[str]:
    memory = "" if gpu.readable else "unreadable"
    if gpu.host_memory_bytes:
        memory = f"{size_in_words(gpu.host_memory_bytes)} shared"
    elif gpu.memory_bytes:
        memory = size_in_words(gpu.memory_bytes)
    place = ["" if gpu.index is None else str(gpu.index), gpu.address, gpu.slot]
    multiprocessors = str(gpu.cuda.multiprocessors) if gpu.cuda else ""
    return [*place, gpu.model or gpu.vendor, memory, gpu.chip, multiprocessors, gpu.driver_version, gpu.serial]
