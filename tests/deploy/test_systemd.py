"""The service's whole life, under a real systemd as PID 1 in a throwaway container with no network."""

import os
import shutil
import subprocess
from pathlib import Path

from tests.rigs.nvidia.node import NvidiaNode
from tests.rigs.nvidia.profiles import MIB
from tests.rigs.tools import ROOT, require, run

UNIT = (
    "[Unit]\nWants=dbus.service\nAfter=dbus.service\n[Service]\nType=oneshot\nExecStart=/bin/bash /test/life_cycle.sh\n"
)
# nspawn is shown one cgroup of its own, since this machine may not run systemd.
BOOT = """
    echo $$ >"$1/cgroup.procs"; shift
    exec unshare --mount --cgroup --pid --fork --kill-child --mount-proc sh -ec '
        mount -t tmpfs none /run; mount -t tmpfs none /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup
        exec systemd-nspawn "$@"' sh "$@"
"""


def test_install_serve_reload_watchdog_upgrade_and_remove(debian_root, wheels, tmp_path):
    require("systemd-nspawn")
    node = NvidiaNode(tmp_path / "node", count=2, cuda=True)
    node.set(node.addresses[0], {"UtilizationRates": (0, 0), "MemoryInfo": (81559 * MIB, 479 * MIB, 0)})
    for folder in node.environment["LD_LIBRARY_PATH"].split(":"):
        shutil.copytree(folder, node.folder / "lib", dirs_exist_ok=True)
    shutil.copytree(ROOT / "systemd", tmp_path / "systemd")
    shutil.copy(Path(__file__).with_name("life_cycle.sh"), tmp_path)
    (tmp_path / "test.service").write_text(UNIT)
    (tmp_path / "out").mkdir()

    own = Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
    cgroup = Path(run("findmnt", "-n", "-t", "cgroup2", "-o", "TARGET").split()[0] + own, f"gpunode-test-{os.getpid()}")
    options = ["--quiet", f"--directory={debian_root}", "--volatile=overlay", "--register=no", "--keep-unit"]
    options += ["--private-network", "--link-journal=no", "--console=pipe", "--capability=CAP_SYSLOG"]
    options += [f"--bind-ro={tmp_path}:/test", f"--bind={tmp_path}/out:/out"]
    options += [
        f"--bind-ro={tmp_path}/test.service:/etc/systemd/system/test.service",
        "--boot",
        "systemd.unit=test.service",
    ]
    cgroup.mkdir()
    try:
        command = ["timeout", "-k", "5", "240", "sh", "-ec", BOOT, "sh", cgroup, *options]
        boot = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    finally:
        run("find", cgroup, "-depth", "-type", "d", "-delete")
    log = tmp_path / "out/log"
    assert (tmp_path / "out/result").exists(), log.read_text()[-5000:] if log.exists() else boot.stderr
