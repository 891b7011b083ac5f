"""Fetches and builds the real programs that the tests need, into .tools. It installs nothing and needs no root."""

import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"
DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


def made_once(name, make):
    """The folder that `make` fills. Test processes that run side by side wait for the first."""
    TOOLS.mkdir(exist_ok=True)
    folder = TOOLS / name
    with (TOOLS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / ".complete").touch()
    return folder


def compiled(sources, library_names, *flags):
    """The folder of a shared library built from C files, under each of its names."""
    require("cc")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources) + repr(flags).encode()).hexdigest()[:10]

    def make(folder):
        first, *others = library_names
        c_files = [path for path in sources if path.suffix == ".c"]
        run("cc", "-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-pthread", "-o", folder / first, *c_files, *flags)
        for name in others:
            (folder / name).symlink_to(first)

    return made_once(f"{library_names[0]}-{digest}", make)


class DebianSuite:
    """One component of one suite of this machine's Debian mirror, with apt state of its own."""

    def __init__(self, suite, component="main"):
        require("apt-get", "dpkg-deb")
        if not DEBIAN_KEYRING.exists():
            pytest.skip("Debian's packages cannot be verified here: debian-archive-keyring is not installed")
        name = f"apt-{suite}" if component == "main" else f"apt-{suite}-{component}"
        self._options = self._options_for(made_once(name, lambda folder: self._update(folder, suite, component)))

    def dependencies(self, package):
        return run("apt-cache", *self._options, "depends", package).split()

    def unpack(self, folder, *packages):
        run("apt-get", "-qq", *self._options, "download", *packages, cwd=folder)
        for archive in folder.glob("*.deb"):
            run("dpkg-deb", "-x", archive, folder)
            archive.unlink()

    def with_dependencies(self, *packages):
        """The names of the packages that apt would install on an empty system to get these."""
        plan = run("apt-get", *self._options, "--simulate", "--no-install-recommends", "install", *packages)
        return [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]

    def _update(self, folder, suite, component):
        listed = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
        mirror = os.environ.get("DEBIAN_MIRROR") or next((uri for uri in listed if uri.endswith("/debian/")), None)
        if not mirror:
            pytest.skip("apt knows no Debian mirror; name one in DEBIAN_MIRROR")
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "sources.list").write_text(f"deb [signed-by={DEBIAN_KEYRING}] {mirror} {suite} {component}\n")
        run("apt-get", "-qq", *self._options_for(folder), "update", "--error-on=any")

    @staticmethod
    def _options_for(folder):
        settings = {
            "Dir::Etc::sourcelist": folder / "sources.list",
            "Dir::Etc::sourceparts": "-",
            "Dir::State::lists": folder / "lists",
            "Dir::State::status": "/dev/null",
            "Dir::Cache": folder,
            "Acquire::Retries": 3,
            "APT::Sandbox::User": "root",
        }
        return [word for name, value in settings.items() for word in ("-o", f"{name}={value}")]


@cache
def debian_programs(*packages, suite="bookworm", component="main"):
    name = f"{packages[0]}-{suite}"
    return made_once(name, lambda folder: DebianSuite(suite, component).unpack(folder, *packages)) / "usr"


def prometheus_program(name):
    return debian_programs("prometheus") / "bin" / name


@cache
def require_namespaces():
    require("unshare")
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True, check=False).returncode:
        pytest.skip("user namespaces are not available")


@cache
def amd_smi_prefix():
    """Debian testing's AMD SMI, with the newer C library that it needs."""
    if platform.machine() != "x86_64":
        pytest.skip("Debian builds AMD SMI for x86-64 alone")

    def make(folder):
        testing = DebianSuite("forky")
        library = next(name for name in testing.dependencies("amd-smi") if name.startswith("libamd-smi"))
        needed = ["libe-smi64-1", "libc6", "libstdc++6", "libgcc-s1", "libmnl0", "libnl-3-200", "libnl-genl-3-200"]
        testing.unpack(folder, "amd-smi", library, *needed)

    return made_once("amd-smi", make) / "usr"


@cache
def slurm_root(suite):
    """A folder for chroot, with one Debian suite's Slurm and munge, a shell and nsenter. No package's script is run."""

    def make(folder):
        debian = DebianSuite(suite)
        packages = ["slurmctld", "slurmd", "slurm-client", "munge", "base-files", "dash", "coreutils", "util-linux"]
        debian.unpack(folder, *debian.with_dependencies(*packages))
        # The packages' scripts would make these links and accounts.
        for program in (folder / "usr/sbin").glob("*-wlm"):
            program.with_name(program.name.removesuffix("-wlm")).symlink_to(program.name)
        (folder / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n")
        (folder / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")

    return made_once(f"slurm-{suite}", make)


@cache
def pypi_package(requirement):
    """The folder that holds one distribution from PyPI, without its dependencies."""

    def make(folder):
        run(sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, requirement)

    return made_once(requirement.replace("==", "-"), make)


@cache
def conda_package(name, *others):
    """Returns the prefix that has these packages from conda-forge, without their dependencies.

    Only tests/deploy and tests/packages may use it, since `.ci/run` must pass without micromamba.
    """
    require("micromamba")

    def make(folder):
        options = ["--yes", "--quiet", "--no-deps", "--override-channels", "--channel", "conda-forge"]
        run(
            "micromamba",
            "create",
            *options,
            "--root-prefix",
            TOOLS / "conda",
            "--prefix",
            folder / "prefix",
            name,
            *others,
        )

    return made_once(name, make) / "prefix"
