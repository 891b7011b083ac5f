"""The dashboards' JSON against Grafana's own types."""

import json
import re
import subprocess

from tests.rigs.tools import ROOT, made_once, require, run


def test_dashboards_match_grafanas_schema(tmp_path):
    require("npm")
    packages = ["@grafana/schema@13.2.3", "typescript@5"]
    tools = made_once(
        "grafana-schema", lambda folder: run("npm", "install", "--prefix", folder, "--ignore-scripts", *packages)
    )
    (tmp_path / "node_modules").symlink_to(tools / "node_modules")
    lines = ["import type {Dashboard} from '@grafana/schema';"]
    for path in ROOT.glob("grafana/dashboards/*.json"):
        lines.append(f"const {path.stem}: Dashboard = {path.read_text()};")
    (tmp_path / "all.ts").write_text("\n".join(lines))
    options = [
        "--noEmit",
        "--skipLibCheck",
        "--moduleResolution",
        "bundler",
        "--module",
        "esnext",
        "--target",
        "es2022",
    ]
    done = subprocess.run(
        [tools / "node_modules/.bin/tsc", *options, "all.ts"], cwd=tmp_path, capture_output=True, text=True
    )
    enums = json.loads(run("node", "-p", f"JSON.stringify(require('{tools}/node_modules/@grafana/schema'))"))

    def is_a_member(error):
        """JSON spells an enum's member as its string, which TypeScript does not accept for the enum."""
        found = re.search(r"""Type '"(.+)"' is not assignable to type '(\w+)'""", error)
        return found and found[1] in enums.get(found[2], {}).values()

    assert [line for line in done.stdout.splitlines() if "error" in line and not is_a_member(line)] == []
