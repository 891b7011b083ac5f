"""Renders the HTML status page that is served at /."""

from collections.abc import Iterable
from html import escape

from msgspec import to_builtins

from exporter import __version__
from exporter.app.health_line import status_of
from exporter.app.summary import Summary, outside_incidents, summarize
from exporter.base.actions import takes_out_of_service
from exporter.base.clock import time_in_words
from exporter.base.units import printable, size_in_words
from exporter.core.check import CheckResult
from exporter.core.gpu import HostMemory, Memory
from exporter.core.report import Report
from exporter.core.snapshot import GpuStatus
from exporter.doctor.node_report import PORT_COLUMNS, PROTOCOLS, NodeReport, link_matrix, port_row
from exporter.doctor.readings import Host
from exporter.health.incident_records import Incident
from exporter.health.verdict import action_for
from exporter.owners.ownership import owners_in_words, ownership_in

STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 80rem; margin: 2rem auto; padding: 0 1rem; }
h1 { margin-bottom: 0; } h1 + p { margin-top: 0; }
h1, p, .text { overflow-wrap: anywhere; }
.verdict { padding: .8rem 1rem; border-radius: .3rem; color: #fff; }
.verdict h2, .verdict p { margin: 0; }
.table { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #8884; }
td { white-space: nowrap; } .text { white-space: normal; min-width: 6.5rem; }
code { font-size: .9em; }
.incident { margin: 1rem 0; padding: .8rem 1rem; border: 1px solid #8886; border-radius: .3rem; }
.incident h3 { margin: 0 0 .5rem; overflow-wrap: anywhere; }
.incident dl { display: grid; grid-template-columns: max-content 1fr; gap: .15rem 1rem; margin: 0; }
.incident dt { grid-column: 1; opacity: .7; } .incident dd { grid-column: 2; margin: 0; overflow-wrap: anywhere; }
.incident dd:last-child { font-weight: 600; }
.check { padding: .4rem 0; border-bottom: 1px solid #8884; } .check p { margin: .1rem 0; }
.suggestion { opacity: .8; font-family: monospace; font-size: .9em; white-space: pre-wrap; }
.status { padding: .05rem .5rem; border-radius: .3rem; color: #fff; font-weight: 600; }
.ok { background: #1a7f37; } .warn { background: #9a6700; } .error { background: #cf222e; }
.unknown { background: #59636e; }
.simulated { padding: .6rem 1rem; border: 2px solid #9a6700; border-radius: .3rem; }
"""
SIMULATED = '<p class="simulated"><b>Simulated.</b> This is <code>--demo</code>: no value comes from real hardware.</p>'
GPU_COLUMNS = (
    "GPU", "Slot", "Address", "Action", "Owners", "Model", "Serial", "Busy", "Memory", "Hottest", "Power", "Links up",
    "Source",
)  # fmt: skip


def render_status_page(report: Report) -> str:
    summary = summarize(report)
    results = outside_incidents(summary)
    problems = [result for result in results if result.status != "ok" and not result.advisory]
    unseen = [result for result in results if result.advisory]
    node = summary.node
    passed = [result for result in results if result.status == "ok"]
    gpus = [_gpu_row(gpu, report) for gpu in report.snapshot.gpus]
    hostname = _text(report.snapshot.hostname)
    status, headline, reason = _verdict(report, summary)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{hostname}: {headline} · gpunode-exporter</title>
<link rel="icon" href="data:,"><style>{STYLE}</style></head><body>
<h1>{hostname}</h1>
<p>Read at {time_in_words(report.snapshot.taken_at.wall_seconds)}</p>
{SIMULATED if report.snapshot.simulated else ""}
<div class="verdict {status}"><h2>{headline}</h2><p>{_text(reason)}</p></div>
{"".join(map(_incident, summary.incidents))}
{"<h2>Needs attention</h2>" + _checks(problems) if problems else ""}
{"<h2>GPUs</h2>" + _table(GPU_COLUMNS, gpus) if gpus else ""}
{"".join(_matrix(node, protocol, title) for protocol, title in PROTOCOLS.items())}
{_ports(node)}
{"<h2>What this node cannot detect</h2>" + _checks(unseen) if unseen else ""}
<h2>Passed checks</h2><details><summary>{len(passed)} checks</summary>{_checks(passed)}</details>
{_host(node.host) if node.host else ""}
<p><a href="metrics">Metrics</a> · <a href="health">Health as JSON</a> · gpunode-exporter {__version__}</p>
</body></html>
"""


def _verdict(report: Report, summary: Summary) -> tuple[str, str, str]:
    """Returns the status, headline and reason for the banner. If there are incidents, the reason is their count."""
    status, action, reason = status_of(to_builtins(summary), acts_on_it=False)
    if report.snapshot.paused_until_seconds:
        headline = "Paused: no GPU is being read"
    elif status == "unknown":
        headline = "Unknown: the exporter cannot tell whether this node is healthy"
    elif status == "error":
        headline = f"{action.capitalize()}: no new job should start here"
    elif action == "watch":
        headline = "Watch: jobs can still run"
    elif status == "warn":
        headline = "No fault, but a check needs attention"
    else:
        headline = "Healthy: jobs can run"
    if summary.incidents and status != "unknown":
        reason = "1 incident" if len(summary.incidents) == 1 else f"{len(summary.incidents)} incidents"
    return status, headline, reason


def _incident(incident: Incident) -> str:
    status = "error" if takes_out_of_service(incident.action) else "warn"
    fields = {
        "Evidence": [incident.evidence],
        "Since": [time_in_words(incident.since_seconds)],
        "Serial": [incident.serial],
        "Affects": [incident.affects] if incident.affects_others else [],
        "Effects": incident.effects,
        "Owners": [incident.owners],
        "Next step": [incident.next_step],
    }
    rows = []
    for label, texts in fields.items():
        if any(texts):
            rows.append(f"<dt>{label}</dt>")
            rows += [f"<dd>{_text(text)}</dd>" for text in texts]
    heading = f"<h3>{_badge(status, incident.action)} {_text(incident.cause)}</h3>"
    return f'<section class="incident">{heading}<dl>{"".join(rows)}</dl></section>\n'


def _host(host: Host) -> str:
    facts = (host.os, f"kernel {host.kernel}", host.cpu_model, f"{host.logical_cores} threads")
    return f"<p>{_text(' · '.join(facts))} · {size_in_words(host.memory_bytes)}</p>"


def _matrix(node: NodeReport, protocol: str, title: str) -> str:
    if not (matrix := link_matrix(node.gpus, protocol)):
        return ""
    heading, *rows = (list(map(_link_cell, row)) for row in matrix)
    return f"<h2>{title} links to each peer</h2>{_table(heading, rows)}"


def _link_cell(text: str) -> str:
    return _badge("error", _text(text)) if text.endswith("DOWN") else _code(text)


def _ports(node: NodeReport) -> str:
    rows = [[_text(cell) for cell in port_row(port)] for port in node.rdma_ports]
    return f"<h2>RDMA ports</h2>{_table(PORT_COLUMNS, rows)}" if rows else ""


def _text(text: str) -> str:
    """Returns untrusted text as HTML, with markup escaped and control characters made visible."""
    return escape(printable(text))


def _badge(status: str, word: str) -> str:
    return f'<span class="status {status}">{word}</span>'


def _code(text: str) -> str:
    return f"<code>{_text(text)}</code>"


def _wrapping(text: str) -> str:
    return f'<div class="text">{_text(text)}</div>'


def _checks(results: list[CheckResult]) -> str:
    return "\n".join(map(_check, results))


def _check(result: CheckResult) -> str:
    badge = _badge(result.status, result.status if result.action == "none" else result.action)
    suggestion = "\n".join(map(_text, result.suggestion.split("\n")))
    return (
        f'<div class="check"><p>{badge} <b>{_code(result.name)}</b> {_code(result.target)}</p>'
        f'<p>{_text(result.message)}</p><p class="suggestion">{suggestion}</p></div>'
    )


def _gpu_action(gpu: GpuStatus, report: Report) -> str:
    action = action_for(gpu, report.snapshot)
    if action is None:
        return _badge("unknown", "unknown")
    if action == "none":
        return _badge("ok", action)
    return _badge("error" if takes_out_of_service(action) else "warn", action)


def _memory(memory: Memory | HostMemory) -> str:
    total = f"{memory.total_bytes / 2**30:.0f} GiB"
    if isinstance(memory, HostMemory):
        total += " shared"
    return total if memory.used_bytes is None else f"{memory.used_bytes / 2**30:.0f} of {total}"


def _gpu_row(gpu: GpuStatus, report: Report) -> list[str]:
    row = [
        "" if gpu.identity.index is None else str(gpu.identity.index),
        _text(gpu.identity.slot),
        _code(gpu.address),
        _gpu_action(gpu, report),
        _wrapping(owners_in_words(report.derive(ownership_in), gpu.address)),
        _wrapping(gpu.identity.model or gpu.vendor),
        _text(gpu.identity.serial),
    ]
    if (now := gpu.reading) is None:
        return [*row, *[""] * 5, _badge("error", gpu.failure.reason) if gpu.failure else "paused"]
    busy = now.utilization_ratio.get("compute")
    states = [link.up for link in now.links if link.up is not None]
    return [
        *row,
        "" if busy is None else f"{busy:.0%}",
        _memory(now.primary_memory) if now.primary_memory else "",
        f"{max(now.temperature_celsius.values()):.0f} °C" if now.temperature_celsius else "",
        f"{now.power_watts:.0f} W" if now.power_watts else "",
        f"{sum(states)} of {len(states)}" if states else "",
        "asleep" if now.suspended else gpu.source,
    ]


def _table(columns: Iterable[str], rows: Iterable[list[str]]) -> str:
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "\n".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="table"><table><tr>{head}</tr>\n{body}</table></div>'
