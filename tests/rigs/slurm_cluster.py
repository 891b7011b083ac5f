"""Debian's slurmctld, slurmd and munge as a cluster of one node, with the real hook and the real daemon.

Slurm runs in a chroot that holds one Debian suite's packages, so nothing is installed on the machine. The hook and the
daemon run outside the chroot, and reach Slurm through an `scontrol` that enters it.
"""

import os
import re
import shlex
import socket
import subprocess
import time

import psutil

from tests.rigs.exporter import COMMAND, PATIENCE_SECONDS, eventually
from tests.rigs.files import put
from tests.rigs.namespace import require_root
from tests.rigs.slurm_hook import HOOK
from tests.rigs.tools import require, run, slurm_root

# Debian 12 has Slurm 22.05, and Debian 13 has 24.11. Debian testing had 26.05 when this was written.
OLDEST, STABLE, NEWEST = SUITES = ("bookworm", "trixie", "forky")
# Slurm works out a node's boot time from whole seconds.
CLOCK_MARGIN_SECONDS = 2

# Slurm listens on every address, so it gets a network of its own. Its getaddrinfo fails if that has only 127.0.0.1.
# The first process reaps orphans, and its end is the end of every process and mount of the cluster.
NAMESPACES = """
    root=$1 folder=$2
    ip link set lo up
    ip addr add 127.0.0.2/8 dev lo
    for path in /tmp /run; do mount -t tmpfs none "$root$path"; done
    for path in /dev /proc /sys "$folder"; do mkdir -p "$root$path"; mount --rbind "$path" "$root$path"; done
    echo ready
    while :; do sleep 1; done
"""
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/controller
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
RebootProgram=/bin/true
HealthCheckProgram={folder}/hook
HealthCheckInterval={interval}
HealthCheckNodeState=ANY
SchedulerParameters=nohold_on_prolog_fail,sched_interval=1,batch_sched_delay=0
SelectType=select/cons_tres
GresTypes={gres_types}
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 {resources}
PartitionName=gpu Nodes=n1 Default=YES State=UP
"""
# Slurm passes its hooks no environment, so this points the hook at the test's settings, and records each run that ends.
# Entering the mount namespace again leaves the chroot, and keeps the process group that Slurm will kill.
HOOK_WRAPPER = """#!/bin/sh
echo >{folder}/hook-started
GPUNODE_SETTINGS={folder}/settings /usr/bin/nsenter --target=1 --mount {folder}/installed >>{folder}/hook.log 2>&1
code=$?
echo "${{SLURM_SCRIPT_CONTEXT:-timer}} $code" >>{folder}/runs
exit $code
"""
CLIENT_WRAPPER = """#!/bin/sh
SLURM_CONF={folder}/slurm.conf exec unshare --root={root} /usr/bin/{name} "$@"
"""


class Cluster:
    """A cluster whose node, n1, is one of the rigs. Slurm and the daemon do not run until `start`."""

    def __init__(self, node, suite):
        require_root()
        require("ip", "nsenter", "unshare")
        self.node, self.suite, self.folder = node, suite, node.folder / "slurm"
        self.folder.mkdir()
        self._root = slurm_root(suite)
        self._environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "SLURM_CONF": str(self.folder / "slurm.conf")}
        unshare = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = [*unshare, "sh", "-ec", NAMESPACES, "sh", self._root, self.folder]
        self._holder = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline()
        (first,) = psutil.Process(self._holder.pid).children()
        self._enter = ["nsenter", f"--target={first.pid}", "--net", "--pid", "--mount"]
        node.wrapper = ["nsenter", f"--target={first.pid}", "--net"]
        node.settings["health"] = {"state_dir": str(node.folder)}
        self._servers = {}
        self._booted_at = 0
        self.daemon = None
        self.install_hook(HOOK)
        for name in ("scontrol", "sbatch", "sinfo"):
            self.install_program(name, CLIENT_WRAPPER.format(folder=self.folder, root=self._root, name=name))

    def install_hook(self, program):
        """Makes this the program that Slurm runs from now on."""
        link = self.folder / "installed.new"
        link.symlink_to(program)
        link.replace(self.folder / "installed")

    def install_program(self, name, script):
        """Puts a script on the hook's PATH."""
        put(self.folder / "bin" / name, script)
        (self.folder / "bin" / name).chmod(0o755)

    def start(self, *, around_jobs=False, interval=1, slurm="", **settings):
        """Starts everything, and waits for an idle node. `slurm` is more of slurm.conf; `settings` are the hook's."""
        folder = self.folder
        host = socket.gethostname().partition(".")[0]
        config = CONFIG.format(host=host, folder=folder, interval=interval, **self.node_settings()) + slurm
        if around_jobs:
            config += f"\nProlog={folder}/hook\nEpilog={folder}/hook"
        put(folder / "slurm.conf", config)
        if self.suite != OLDEST:
            put(folder / "cgroup.conf", "CgroupPlugin=disabled")
        put(folder / "hook", HOOK_WRAPPER.format(folder=folder))
        put(folder / "runs", b"")
        put(folder / "key", os.urandom(128))
        (folder / "hook").chmod(0o755)
        (folder / "key").chmod(0o600)
        self.configure(**settings)
        files = {"socket": "munge.sock", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
        self._serve("munged", "-F", "-f", *(f"--{option}={folder}/{name}" for option, name in files.items()))
        eventually((folder / "munge.sock").exists)
        self._serve("slurmctld", "-D")
        self.start_daemon()
        self.start_slurmd()
        self.wait_for("IDLE")

    def node_settings(self):
        """What slurm.conf says that the node has."""
        return {"gres_types": "gpu", "resources": f"CPUs=1 Gres=gpu:{len(self.node.addresses)}"}

    def configure(self, **settings):
        """Writes the hook's settings file."""
        settings = {"DRY_RUN": 0, "EXPORTER": COMMAND, "LOGGER": "true", "STATE_DIR": self.folder / "state"} | settings
        settings = {"SOCKET": self.node.control_socket} | settings
        lines = [f"{name}={shlex.quote(str(value))}" for name, value in settings.items()]
        put(self.folder / "settings", "\n".join([*lines, f"export PATH={self.folder}/bin:/usr/bin:/bin"]))

    def start_daemon(self):
        self.daemon = self.node.serve("--web.listen-address=127.0.0.1:19835")

    def gres_lines(self):
        """The lines of gres.conf for the GPUs that the node has now, as AutoDetect=nvml would find them."""
        lines = []
        for gpu in self.node.gpus.values():
            device = self.folder / f"nvidia{gpu['MinorNumber']}"
            device.unlink(missing_ok=True)
            device.symlink_to("/dev/null")
            lines.append(f"Name=gpu File={device}")
        return lines

    def start_slurmd(self, *flags):
        put(self.folder / "gres.conf", "\n".join(self.gres_lines()))
        self._serve("slurmd", "-D", "-N", "n1", *flags)

    def stop_slurmd(self):
        if entered := self._servers.pop("slurmd", None):
            (slurmd,) = psutil.Process(entered.pid).children()
            slurmd.terminate()
            entered.wait(PATIENCE_SECONDS)

    def restart_slurmd(self):
        """Restarts slurmd with no reboot. It runs the hook once as it starts."""
        self.stop_slurmd()
        self.start_slurmd()

    def boot(self, while_off=lambda: None):
        """Boots in the worst order: slurmd is up, and has begun its health check, before the daemon starts."""
        self.stop_slurmd()
        self.daemon.stop()
        while_off()
        self.node.reboot()
        # Slurm ignores a boot that seems older than the request.
        time.sleep(CLOCK_MARGIN_SECONDS)
        (self.folder / "hook-started").unlink(missing_ok=True)
        self.start_slurmd("-b")
        eventually((self.folder / "hook-started").exists)
        self._booted_at = time.monotonic()
        self.start_daemon()

    def request_reboot(self, *words):
        """Runs `scontrol reboot`, and waits until Slurm has told the node to reboot."""
        # Slurm takes the reboot as done if the last boot seems to be no older than the request.
        time.sleep(max(0, self._booted_at + CLOCK_MARGIN_SECONDS - time.monotonic()))
        self.scontrol("reboot", *words, "n1")
        eventually(lambda: "REBOOT_ISSUED" in self.show()[0])

    def reboot(self, *words):
        self.request_reboot(*words)
        self.boot()
        eventually(lambda: "REBOOT_ISSUED" not in self.show()[0])

    def run(self, *command):
        """Runs a command on the node, with Slurm's clients on its PATH, and returns its output."""
        return run(*self._enter, *command, env={"PATH": f"{self.folder}/bin:/usr/bin:/bin"})

    def scontrol(self, *words):
        return self.run("scontrol", *words)

    def show(self):
        """The node's state and the first line of its reason."""
        shown = self.scontrol("show", "node", "n1")
        reason = re.search(r"^   Reason=(.*) \[root@.*\]$", shown, re.MULTILINE)
        # Slurm calls a node silent from an UNDRAIN until its next ping.
        return re.search(r"State=(\S+)", shown)[1].replace("+NOT_RESPONDING", ""), reason[1] if reason else ""

    def wait_for(self, state, reason=""):
        """Waits for this state and a reason that starts with these words, and returns the whole reason."""
        seen = ("", "")

        def has_come():
            nonlocal seen
            if (now := self.show()) != seen:
                print("The node is", *now)  # pytest shows this when a test has failed.
                seen = now
            return now[0] == state and now[1].startswith(reason)

        eventually(has_come)
        return seen[1]

    def runs(self, context):
        """The exit code of each run of the hook so far."""
        lines = (self.folder / "runs").read_text().splitlines()
        return [int(line.split()[1]) for line in lines if line.startswith(context)]

    def after_a_whole_check(self):
        """The node's state and reason, after a run of the hook that began after this call."""
        before = len(self.runs("timer"))
        eventually(lambda: len(self.runs("timer")) >= before + 2)
        return self.show()

    def submit(self, name, *, runs_on=False):
        """Returns a file that exists once the job has started. A job that runs on ends when that is removed."""
        started = self.folder / f"job-{name}"
        script = f"touch {started}" + (f"; while [ -e {started} ]; do sleep 0.2; done" if runs_on else "")
        options = [f"--job-name={name}", "--gres=gpu:1", f"--chdir={self.folder}", "--output=/dev/null"]
        self.run("sbatch", *options, f"--wrap={script}")
        return started

    def wait_until_started(self, job):
        """Waits for a job that `submit` returned, and that a Prolog may have turned away."""

        def has_started():
            # Slurm delays a requeued job for two minutes. This fails, and does no harm, once the job is running.
            name = job.name.removeprefix("job-")
            self.run("sh", "-c", f"scontrol update JobName={name} StartTime=now || true")
            return job.exists()

        eventually(has_started)

    def close(self):
        self._holder.kill()
        for process in (self._holder, *self._servers.values()):
            process.wait()
        self._holder.stdout.close()
        # pytest shows these when a test has failed.
        for log in sorted(self.folder.glob("*.log")):
            print(f"--- {log.name}\n{log.read_text()[-3000:]}")

    def _serve(self, program, *arguments):
        with (self.folder / f"{program}.log").open("a") as log:
            command = [*self._enter, "unshare", f"--root={self._root}", program, *arguments]
            self._servers[program] = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)
