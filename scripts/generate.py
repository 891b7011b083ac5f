"""Writes the reference pages from the declarations in the code. With --check, lists those that are stale instead."""

import sys
from pathlib import Path

import yaml
from msgspec import inspect, to_builtins

from exporter.checks.report import ALL_CHECKS
from exporter.collectors.dcgm import DcgmCollector
from exporter.collectors.page import COLLECTOR_UP, COLLECTORS
from exporter.config import Config
from exporter.findings.catalogue import RULES
from exporter.findings.rule import ENDINGS
from exporter.findings.xids import XIDS_BY_ACTION

ROOT = Path(__file__).resolve().parents[1]
BEGIN = "<!-- The rest of this page is written by scripts/generate.py. -->"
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
    for collector in (collector for collector in COLLECTORS if collector is not DcgmCollector):
        families = [*collector.families, *[COLLECTOR_UP] * (collector is COLLECTORS[-1])]
        rows = ([f"`{family.name}`", family.type, ", ".join(family.labels), family.help] for family in families)
        introduction = " ".join(collector.__doc__.split())
        yield f"## {collector.title}\n\n{introduction}\n\n" + table(["Name", "Type", "Labels", "Meaning"], rows)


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
        unit, size = next(pair for pair in (("h", 3600), ("m", 60), ("s", 0)) if not pair[1] or default >= pair[1] * 2)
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


def check_reference():
    yield table(["Check", "Passes when"], ([f"`{check.name}`", check.description] for check in ALL_CHECKS))


def finding_reference():
    rows = (
        [
            f"`{it.name}`",
            it.meaning,
            f"{it.threshold:g}" if it.threshold else "",
            it.action,
            ENDINGS[it.ending],
            it.next_step,
        ]
        for it in RULES.values()
    )
    yield "## Findings\n\n" + table(["Finding", "Means", "Threshold", "Action", "Ends", "Next step"], rows)
    rows = [[action, ", ".join(map(str, codes))] for action, codes in XIDS_BY_ACTION.items()]
    yield "## Xids\n\n" + table(["Action", "Codes"], [*rows, ["watch", "Every other"]])


def page(name, sections):
    path = ROOT / "docs" / name
    return path, "\n".join([path.read_text().partition(BEGIN)[0] + BEGIN + "\n", *sections])


def main():
    wanted = [
        page("metrics.md", metric_reference()),
        page("configuration.md", config_reference()),
        page("checks.md", check_reference()),
        page("findings.md", finding_reference()),
        page(
            "dcgm.md",
            [table(["Name", "Type", "Meaning"], ([f"`{it.name}`", it.type, it.help] for it in DcgmCollector.families))],
        ),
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
