"""Writes the reference pages, the alerts' next steps and the chart's version from the code.

With --check, it only lists the files that are out of date.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import yaml
from msgspec import inspect, to_builtins

from exporter import __version__
from exporter.app.features import CHECKS, COLLECTORS
from exporter.app.rendering import COLLECTOR_UP
from exporter.cli.main import COMMANDS
from exporter.compat import amd, amd_devices, dcgm, dcgm_4_9_fields
from exporter.config import Config
from exporter.data_path.device_messages import EVENTS as DEVICE_EVENTS
from exporter.gpus.nvidia.xids import XIDS
from exporter.gpus.vendors import VENDORS
from exporter.health.rules import RULES
from exporter.health.rules.shared import STEP_OF_ACTION
from exporter.jit_cache.kinds import KINDS

ROOT = Path(__file__).resolve().parents[1]
BEGIN = "<!-- The rest of this page is written by scripts/generate.py. -->"
BEGIN_RULES = "  # The rest of this file is written by scripts/generate.py.\n"
PLAIN_TYPES = {
    inspect.BoolType: "boolean",
    inspect.IntType: "whole number",
    inspect.FloatType: "number",
    inspect.StrType: "text",
}


def table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def metric_reference():
    for collector in (collector for collector in COLLECTORS if collector.families):
        families = [*collector.families, *[COLLECTOR_UP] * (collector is COLLECTORS[-1])]
        rows = ([f"`{family.name}`", family.type, ", ".join(family.labels), family.help] for family in families)
        introduction = " ".join(collector.__doc__.split())
        yield f"## {collector.title}\n\n{introduction}\n\n" + table(["Name", "Type", "Labels", "Meaning"], rows)


def dcgm_reference():
    rows = ([f"`{family.name}`", family.type, family.help] for family in dcgm.FAMILIES)
    yield "### With `compat.dcgm`\n\n" + table(["Name", "Type", "Meaning"], rows)
    older_names = {entry.field.name: entry.older_name for entry in dcgm_4_9_fields.ENTRIES}
    older_names |= {"DEV_XID_ERROR": "DEV_XID_ERRORS", "XID_ERRORS_TOTAL": "XID_ERRORS_TOTAL"}
    rows = []
    for family in dcgm.FAMILIES_4_9:
        older_name = older_names[family.short_name]
        rows.append([f"`{family.name}`", family.type, family.help, older_name and f"`{family.prefix}{older_name}`"])
    yield "### With `compat.dcgm_4_9`\n\n" + table(["Name in 4.9", "Type", "Meaning", "Up to 4.8"], rows)


def type_name(kind):
    match kind:
        case inspect.Metadata(extra={"form": form}):
            return form
        case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, _)):
            return type_name(inner)
        case inspect.VarTupleType():
            return f"list: {type_name(kind.item_type)}"
        case inspect.DictType():
            return f"map: {type_name(kind.key_type)} to {type_name(kind.value_type)}"
        case inspect.StructType():
            return "{" + ", ".join(field.name for field in kind.fields) + "}"
        case inspect.LiteralType():
            return ", ".join(f"`{value}`" for value in kind.values)
    return PLAIN_TYPES[type(kind)]


def spelt(default, kind):
    if default is None or default in ((), {}):
        return ""
    if type_name(kind).startswith("duration"):
        if default < 1:
            return f"`{default * 1000:g}ms`"
        unit, size = next(
            pair for pair in (("d", 86400), ("h", 3600), ("m", 60), ("s", 0)) if not pair[1] or default >= pair[1] * 2
        )
        return f"`{default / (size or 1):g}{unit}`"
    return f"`{yaml.safe_dump(to_builtins(default), default_flow_style=True, width=999).splitlines()[0]}`"


def config_reference():
    for section in inspect.type_info(Config).fields:
        defaults = getattr(Config(), section.name)
        rows = (
            [
                f"`{key.name}`",
                type_name(key.type),
                spelt(getattr(defaults, key.name), key.type),
                key.type.extra_json_schema["description"],
            ]
            for key in section.type.fields
        )
        yield f"## {section.name}\n\n" + table(["Key", "Type", "Default", "Meaning"], rows)


def command_reference():
    yield "## Every command\n"
    for name, command in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        for add_flags in command.flag_groups:
            add_flags(parser)
        # argparse has no public list of a parser's arguments.
        rows = [
            [f"`{argument_usage(action)}`", with_flags_as_code(action.help % vars(action))]
            for action in parser._actions
        ]
        text = with_flags_as_code(f"{command.description}\n\nExit codes: {command.exit_codes}")
        yield f"### {name}\n\n{text}\n\n" + table(["Argument", "Meaning"], rows)


def argument_usage(action):
    """Returns an argument as it is typed, such as `--output FILE`."""
    if not action.option_strings:
        return action.metavar
    flag = action.option_strings[0]
    if action.nargs == 0:
        return flag
    if action.choices:
        return f"{flag} {'|'.join(action.choices)}"
    return f"{flag} {action.metavar or action.dest.upper()}"


def with_flags_as_code(text):
    return re.sub(r"--for (?:slurm|npd)|--[a-z-]+", r"`\g<0>`", text)


def cache_reference():
    rows = []
    for name, kind in KINDS.items():
        places = [
            re.sub(r"\{([A-Z_]+)\}", r"$\1", place).format(home="~", tmp="$TMPDIR", user="$USER")
            for place in kind.places
        ]
        switches = []
        for switch in (*kind.switches, *kind.borrowed_switches):
            switches += switch.names
        rows.append(
            [
                f"`{name}`",
                ", else ".join(f"`{place}`" for place in places),
                ", ".join(f"`{switch}`" for switch in switches),
            ]
        )
    yield "## The caches that are checked\n\n" + table(["Kind", "Location", "Variables that can turn it off"], rows)


def check_reference():
    yield table(
        ["Check", "Passes when"],
        ([f"`{check.name}`", check.description] for check in CHECKS if check.name not in RULES),
    )


def finding_reference():
    rows = (
        [
            f"`{it.name}`",
            it.meaning,
            f"{it.threshold:g}" if it.threshold else "",
            it.action,
            it.ends,
            it.next_step,
        ]
        for it in RULES.values()
    )
    yield "## Findings\n\n" + table(["Finding", "Means", "Threshold", "Action", "Ends", "Next step"], rows)


def event_reference():
    alike = defaultdict(list)
    for code, xid in sorted(XIDS.items()):
        alike[xid].append(str(code))
    rows = [[", ".join(codes), xid.action, xid.meaning, xid.source] for xid, codes in alike.items()]
    yield "## Xids\n\n" + table(["Codes", "Action", "Meaning", "Source"], [*rows, ["Every other", "watch", "", ""]])
    drivers = {vendor.kernel_driver: vendor.kernel_events for vendor in VENDORS.values()}
    for driver, events in (drivers | {"NVSwitches and RDMA cards": DEVICE_EVENTS}).items():
        rows = (
            [
                f"`{wording.example}`",
                f"`{event.name}`" if event.is_counted else "",
                outcome_of(event),
                wording.source,
                wording.versions,
            ]
            for event in events
            for wording in event.wordings
        )
        yield f"## Lines of {driver}\n\n" + table(["Example", "Counted as", "Raises", "Source", "Versions"], rows)


def outcome_of(event):
    if event.finding == "xid":
        return f"`{'xid_notable' if event.action == 'watch' else 'xid_serious'}`: {event.action}"
    return f"`{event.finding}`: {event.action or RULES[event.finding].action}" if event.finding else ""


def amd_reference():
    rows = []
    for family in amd.families(""):
        further_labels = [label for label in family.labels if label not in amd_devices.LABELS]
        rows.append([f"`{family.name}`", ", ".join(further_labels), family.help])
    yield table(["Name", "Further labels", "Meaning"], rows)


def page(name, sections):
    path = ROOT / "docs" / name
    return path, "\n".join([path.read_text().partition(BEGIN)[0] + BEGIN + "\n", *sections])


def next_step_rule(labels):
    return (
        "      - record: finding:gpunode_next_step:info\n"
        "        expr: vector(1)\n"
        f"        labels: {json.dumps(labels)}\n"
    )


def alerts_with_next_steps():
    path = ROOT / "deploy/prometheus/alerts.yml"
    steps = [{"finding": rule.name, "action": rule.action, "step": rule.next_step} for rule in RULES.values()]
    steps += [{"action": action, "step": step} for action, step in STEP_OF_ACTION.items()]
    group = "  - name: gpunode-next-steps\n    rules:\n" + "".join(map(next_step_rule, steps))
    return path, path.read_text().partition(BEGIN_RULES)[0] + BEGIN_RULES + group


def names_read_by(expression, recorded):
    """Returns the metric names that an expression reads, directly or through recording rules."""
    found = set()
    waiting = [expression]
    while waiting:
        for name in re.findall(r"[\w:]*gpunode_[\w:]+", waiting.pop()):
            if name not in found:
                found.add(name)
                waiting += recorded.get(name, ())
    return found - recorded.keys()


def alerts_by_family():
    """Returns the module that tells `check-config` which alerts read each family."""
    rules = []
    for name in ("alerts.yml", "recording.yml"):
        for group in yaml.safe_load((ROOT / "deploy/prometheus" / name).read_text())["groups"]:
            rules += group["rules"]
    recorded = defaultdict(list)
    for rule in rules:
        if "record" in rule:
            recorded[rule["record"]].append(rule["expr"])
    alerts = defaultdict(set)
    for rule in rules:
        if "alert" in rule:
            for family in names_read_by(rule["expr"], recorded):
                alerts[family].add(rule["alert"])
    lines = [
        '"""The shipped alerts whose condition reads each family. Written by scripts/generate.py."""',
        "",
        "ALERTS_BY_FAMILY = {",
    ]
    for family, names in sorted(alerts.items()):
        lines += [f'    "{family}": [', *(f'        "{name}",' for name in sorted(names)), "    ],"]
    return ROOT / "exporter/app/alerts_by_family.py", "\n".join([*lines, "}", ""])


def chart_with_version():
    path = ROOT / "deploy/helm/gpunode-exporter/Chart.yaml"
    return path, re.sub(r"(?m)^(version|appVersion): .*", rf"\1: {__version__}", path.read_text())


def main():
    wanted = [
        chart_with_version(),
        alerts_by_family(),
        alerts_with_next_steps(),
        page("reference/metrics.md", metric_reference()),
        page("reference/configuration.md", config_reference()),
        page("reference/commands.md", command_reference()),
        page("guides/jit-caches.md", cache_reference()),
        page("reference/checks.md", check_reference()),
        page("reference/findings.md", finding_reference()),
        page("reference/events.md", event_reference()),
        page("reference/dcgm-metrics.md", dcgm_reference()),
        page("reference/amd-metrics.md", amd_reference()),
    ]
    stale = [(path, text) for path, text in wanted if not path.exists() or path.read_text() != text]
    for path, text in stale:
        if "--check" in sys.argv:
            print(f"{path.relative_to(ROOT)} is stale: run .venv-dev/bin/python scripts/generate.py")
        else:
            path.write_text(text)
    return bool(stale and "--check" in sys.argv)


if __name__ == "__main__":
    sys.exit(main())
