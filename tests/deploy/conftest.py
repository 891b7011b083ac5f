import os
import sys

import pytest

from tests.rigs.namespace import require_root
from tests.rigs.tools import ROOT, made_once, require, run


@pytest.fixture(scope="session")
def debian_root():
    """A small Debian with systemd and Python."""
    require_root()
    require("mmdebstrap")
    mirror = next(
        uri
        for uri in run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
        if uri.endswith("/debian/")
    )
    options = ["--quiet", "--variant=apt", "--include=systemd,systemd-sysv,dbus,python3-venv,curl,procps"]

    def make(folder):
        run(
            "mmdebstrap",
            *options,
            "--dpkgopt=force-unsafe-io",
            "bookworm",
            folder / "root",
            f"deb {mirror} bookworm main",
        )

    return made_once("debian-root", make) / "root"


@pytest.fixture
def wheels(tmp_path):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("the wheels must be for Debian 12's Python, 3.11")
    run(ROOT / "scripts/build-wheels", tmp_path / "dist", env=os.environ | {"PYTHON": sys.executable})
    return tmp_path / "dist"
