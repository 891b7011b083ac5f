"""Installs the working tree and a baseline commit in the same way, so that only their code differs."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.rigs.tools import ROOT, run

# It has only the exporter's own requirements, because the development tools would slow the imports.
PYTHON = ROOT / ".venv/bin/python"
FOLDERS = ("exporter", "deploy/slurm")
ENTRY_POINT = "#!{python}\nimport sys\nfrom exporter.cli.main import main\nsys.exit(main())\n"


class Version(NamedTuple):
    command: Path
    slurm_hook: Path


WORKING_TREE = Version(ROOT / ".venv/bin/gpunode-exporter", ROOT / "deploy/slurm/gpunode-health-check")


class Versions(NamedTuple):
    current: Version
    baseline: Version


def install_versions(folder, baseline_ref):
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / "current" / name, ignore=shutil.ignore_patterns("__pycache__"))
    archive = subprocess.run(["git", "archive", baseline_ref, *FOLDERS], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        raise SystemExit(f"cannot export the baseline {baseline_ref}: {archive.stderr.decode().strip()}")
    (folder / "baseline").mkdir()
    subprocess.run(["tar", "-x", "-C", folder / "baseline"], input=archive.stdout, check=True)
    return Versions(_install(folder / "current"), _install(folder / "baseline"))


def _install(source):
    """Compiles the source, and gives it a virtual environment that borrows the libraries of `.venv`."""
    run(PYTHON, "-m", "compileall", "-q", source / "exporter")
    run(PYTHON, "-m", "venv", "--without-pip", source / "venv")
    (libraries,) = ROOT.glob(".venv/lib/python*/site-packages")
    (own_libraries,) = source.glob("venv/lib/python*/site-packages")
    (own_libraries / "benchmark.pth").write_text(f"{source}\n{libraries}\n")
    command = source / "venv/bin/gpunode-exporter"
    command.write_text(ENTRY_POINT.format(python=source / "venv/bin/python"))
    command.chmod(0o755)
    return Version(command, source / "deploy/slurm/gpunode-health-check")
