"""What a person would see in each panel: a real Prometheus's answers, passed through @grafana/data under Node."""

import colorsys
import json
import os
from pathlib import Path

from tests.rigs.tools import ROOT, made_once, require, run

PACKAGES = ["@grafana/data@13.2.3", "jsdom@26.1.0", "react@19.3.1", "react-dom@19.3.1", "rxjs@7.8.2"]


def panels_of(dashboard):
    return json.loads((ROOT / f"grafana/dashboards/{dashboard}.json").read_text())["panels"]


def expression_of(target, instance="", *, job="", namespace=".*", time_range="1h"):
    """Returns a panel's query with its variables filled in. `job` is a Slurm job's id or a pod's name."""
    variables = {
        "instance": instance,
        "job": job,
        "namespace": namespace,
        "__rate_interval": "1m",
        "__range": time_range,
    }
    expression = target["expr"]
    for name, value in variables.items():
        expression = expression.replace(f"${name}", value)
    return expression


class Cell(str):
    """A Cell is the text of one value, with the name of its colour: red, amber, green, grey, or None."""

    def __new__(cls, text, colour):
        cell = super().__new__(cls, text)
        cell.colour = colour and _colour_name(colour)
        return cell


def _colour_name(code):
    parts = code[code.index("(") + 1 : -1].split(",") if "(" in code else bytes.fromhex(code[1:])
    hue, saturation, _ = colorsys.rgb_to_hsv(*map(float, parts[:3]))
    if saturation < 0.2:
        return "grey"
    for name, last_degree in (("red", 15), ("amber", 65), ("green", 170), ("blue", 330)):
        if hue * 360 <= last_degree:
            return name
    return "red"


def show(server, dashboard, instance="", job=""):
    """Each panel's rows by its title. A row maps the name of a column, or a legend, to a Cell."""
    require("npm")
    options = ["--ignore-scripts", "--no-package-lock"]
    tools = made_once("grafana-data", lambda folder: run("npm", "install", "--prefix", folder, *options, *PACKAGES))
    panels = panels_of(dashboard)
    for target in (target for panel in panels for target in panel["targets"]):
        answers = server.query(expression_of(target, instance, job=job))
        target["series"] = [(labels, str(value)) for labels, value in answers]
    environment = os.environ | {"NODE_PATH": str(tools / "node_modules")}
    output = run("node", Path(__file__).with_suffix(".js"), input=json.dumps(panels), env=environment)
    shown = {}
    for panel, rows in zip(panels, json.loads(output), strict=True):
        shown[panel["title"]] = [{name: Cell(**cell) for name, cell in row} for row in rows]
        assert list(map(len, shown[panel["title"]])) == list(map(len, rows)), f"{panel['title']} repeats a name: {rows}"
    return shown
