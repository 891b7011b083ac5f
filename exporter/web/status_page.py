"""The page at /, for people."""

from collections.abc import Iterable
from html import escape

from exporter import __version__
from exporter.checks.model import Result, overall, size_in_words, worst_first
from exporter.checks.node_report import PROTOCOLS, NodeReport, link_matrix, node_report
from exporter.checks.report import Report
from exporter.readings.snapshot import GpuStatus
from exporter.readings.software import Host

STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0; border-bottom: 1px solid #8884; }
code { font-size: .9em; } td > code { white-space: nowrap; }
.suggestion { opacity: .8; font-family: monospace; font-size: .9em; white-space: pre-wrap; overflow-wrap: anywhere; }
.status { padding: .05rem .5rem; border-radius: .3rem; color: #fff; font-weight: 600; }
.ok { background: #1a7f37; } .warn { background: #9a6700; } .error { background: #cf222e; }
.unknown { background: #59636e; }
.simulated { padding: .6rem 1rem; border: 2px solid #9a6700; border-radius: .3rem; }
"""
SIMULATED = '<p class="simulated"><b>Simulated.</b> This is <code>--demo</code>: no value comes from real hardware.</p>'


def render_status_page(report: Report) -> str:
    results = worst_first(report.results)
    problems = [result for result in results if result.status != "ok" and not result.advisory]
    unseen = [result for result in results if result.advisory]
    node = node_report(report.snapshot)
    passed = [result for result in results if result.status == "ok"]
    gpu_columns = ("GPU", "Model", "Serial", "Busy", "Memory", "Hottest", "Power", "Links up", "Source")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>gpunode-exporter</title><link rel="icon" href="data:,"><style>{STYLE}</style></head><body>
<h1>gpunode-exporter {_badge(overall(results))}</h1>
{SIMULATED if report.snapshot.simulated else ""}
<p><a href="metrics">Metrics</a> · <a href="health">Health as JSON</a> · version {__version__}</p>
{_host(node.host) if node.host else ""}
{"<h2>Needs attention</h2>" + _checks(problems) if problems else ""}
{"<h2>GPUs</h2>" + _table(gpu_columns, map(_gpu_row, report.snapshot.gpus)) if report.snapshot.gpus else ""}
{"".join(_matrix(node, protocol, title) for protocol, title in PROTOCOLS.items())}
{"<h2>What this node cannot detect</h2>" + _checks(unseen) if unseen else ""}
<h2>Passed</h2><details><summary>{len(passed)} checks</summary>{_checks(passed)}</details>
</body></html>
"""


def _host(host: Host) -> str:
    facts = (host.os, f"kernel {host.kernel}", host.cpu_model, f"{host.logical_cores} threads")
    return f"<p>{escape(' · '.join(facts))} · {size_in_words(host.memory_bytes)}</p>"


def _matrix(node: NodeReport, protocol: str, title: str) -> str:
    if not (matrix := link_matrix(node.gpus, protocol)):
        return ""
    heading, *rows = ([_code(cell) for cell in row] for row in matrix)
    return f"<h2>{title} links to each peer</h2>{_table(heading, rows)}"


def _badge(status: str) -> str:
    return f'<span class="status {status}">{status}</span>'


def _code(text: str) -> str:
    return f"<code>{escape(text)}</code>"


def _checks(results: list[Result]) -> str:
    rows = (
        [
            _badge(result.status) + f" <b>{result.action}</b>" * (result.action != "none"),
            _code(result.name),
            _code(result.target),
            f'{escape(result.message)}<div class="suggestion">{escape(result.suggestion)}</div>',
        ]
        for result in results
    )
    return _table(("Status", "Check", "Target", "Message"), rows)


def _gpu_row(gpu: GpuStatus) -> list[str]:
    row = [_code(gpu.address), escape(gpu.identity.model or gpu.vendor), escape(gpu.identity.serial)]
    if (now := gpu.reading) is None:
        return [*row, *[""] * 5, f"{_badge('error')} {gpu.failure.reason}" if gpu.failure else "paused"]
    busy, memory = now.utilization_ratio.get("compute"), now.memory
    states = [link.up for link in now.links if link.up is not None]
    return [
        *row,
        "" if busy is None else f"{busy:.0%}",
        f"{(memory.used_bytes or 0) / 2**30:.0f} of {memory.total_bytes / 2**30:.0f} GiB" if memory else "",
        f"{max(now.temperature_celsius.values()):.0f} °C" if now.temperature_celsius else "",
        f"{now.power_watts:.0f} W" if now.power_watts else "",
        f"{sum(states)} of {len(states)}" if states else "",
        "asleep" if now.suspended else gpu.source,
    ]


def _table(columns: Iterable[str], rows: Iterable[list[str]]) -> str:
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "\n".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{head}</tr>\n{body}</table>"
