"""Chooses, starts and reads the RETURN_CHECK, the test that a node must pass before it resumes.

One file in STATE_DIR says which boot and drain the test is for. It is named status.running, and is then renamed to
status.CODE or status.timeout, which works on a full disk. Removing it stops the test and discards its result.

The test shares slurmd's cgroup and limits. It survives a restart of slurmd under Slurm's own unit, which has
KillMode=process, and the hook starts it again if it is killed. The hook cannot see maintenance reservations, suspended
jobs or work outside Slurm, so the test starts in spite of them.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, NoReturn

import psutil

from exporter.slurm.decision import Check
from exporter.slurm.settings import Settings
from exporter.slurm.verdict import Verdict

MAX_OUTPUT_BYTES = 1 << 20
KILL_AFTER_SECONDS = 10
POLL_SECONDS = 0.5
AGFHC_FOLDER = "/opt/amd/agfhc"
# The exit codes of dcgmi for a failed diagnostic. 237 and 238 mean that a GPU is lost or stuck. Any other code but 0
# means that the diagnostic did not run, for example because there is no host engine.
DCGMI_FAILURES = ("205", "226", "237", "238")
# The shell's codes for a command that it cannot start. AGFHC has no code of its own for that.
CANNOT_EXECUTE = ("126", "127")


def command_for(settings: Settings, verdict: Verdict) -> str:
    """Returns RETURN_CHECK if it is set, or else the vendor's diagnostic if installed, or else an empty string."""
    if settings.return_check:
        return settings.return_check
    gpus = verdict.document["node"]["gpus"] if verdict.document else []
    vendors, path = {gpu["vendor"] for gpu in gpus}, settings.environment["PATH"]
    # With no answer from the daemon, either diagnostic may be the node's.
    if vendors != {"amd"} and shutil.which("dcgmi", path=path):
        return "dcgmi diag -r 2"
    if "nvidia" in vendors:
        return ""  # An AMD GPU beside NVIDIA's is a CPU's integrated one.
    if shutil.which("agfhc", path=path):
        return "agfhc -r all_lvl5 -o results"
    return f"{AGFHC_FOLDER}/agfhc -r all_lvl5 -o results" if shutil.which("agfhc", path=AGFHC_FOLDER) else ""


def read_check(folder: Path) -> Check:
    """Returns the state of the check that was last started."""
    # The lock is tried first, since a check renames its file before it releases the lock.
    is_alive = False
    with suppress(FileNotFoundError), (folder / "check.lock").open("rb") as lock:
        is_alive = not _try_lock(lock)
    for file in folder.glob("status.*"):
        status = file.suffix[1:]
        try:
            *words, healthy_since = file.read_text(errors="replace").split() or [""]
        except FileNotFoundError:
            return read_check(folder)  # It has just ended.
        check = Check("failed", f"exited {status}", healthy_since, is_alive)
        if status in ("running", "0"):
            return check._replace(outcome="running" if status == "running" else "passed")
        if status == "timeout":
            return check._replace(failure="timed out")
        is_default, is_dcgmi = words[:1] == ["default"], words[1:2] == ["dcgmi"]
        has_run = status in DCGMI_FAILURES if is_dcgmi else status not in CANNOT_EXECUTE
        return check._replace(outcome="could not run") if is_default and not has_run else check
    return Check(is_alive=is_alive)


def start_check(command: str, settings: Settings, verdict: Verdict) -> None:
    """Starts the check in the background. Raises OSError if STATE_DIR cannot be written."""
    folder = settings.state_dir
    origin = "RETURN_CHECK" if settings.return_check else f"default {command}"
    (folder / "status.running").write_text(f"{origin} {verdict.healthy_since}\n")
    with (folder / "check.lock").open("rb") as lock:
        if not _try_lock(lock):
            return
        # Slurm kills the hook's process group, and waits for whatever holds the hook's output. So the hook returns
        # only once the check has left both.
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            _detach_and_run(command, settings, lock.fileno())


def _try_lock(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _detach_and_run(command: str, settings: Settings, lock: int) -> NoReturn:
    """Starts the check in a new session, and exits. It must be called in a forked child of the hook.

    The process that supervises the check has the lock file as its stdin, and no other file of the hook's.
    """
    try:
        os.setsid()
        os.dup2(lock, 0)
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        if os.fork() == 0:
            os.chdir(settings.state_dir)
            _supervise(command, settings)
    finally:
        os._exit(0)


def _supervise(command: str, settings: Settings) -> None:
    """Runs the check, kills whatever it leaves in its session, and records the result in the status file's name.

    `timeout` inherits the lock. The command does not, because it may start a daemon that would keep the lock.
    """
    running, seconds, started = Path("status.running"), settings.return_check_seconds, time.monotonic()
    process = subprocess.Popen(
        ["timeout", "-k", str(KILL_AFTER_SECONDS), str(seconds), "sh", "-c", f"exec </dev/null; {command}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=settings.environment,
        start_new_session=True,
    )
    copying = threading.Thread(target=_keep_output, args=[process.stdout])
    copying.start()
    while process.poll() is None:
        if not running.exists():
            process.terminate()
            process.wait()
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == process.pid:
                os.kill(pid, signal.SIGKILL)
    code = process.returncode if process.returncode >= 0 else 128 - process.returncode
    # The command itself can end with these two codes of `timeout`.
    has_timed_out = code in (124, 137) and time.monotonic() - started >= seconds
    copying.join(POLL_SECONDS)
    with suppress(FileNotFoundError):
        running.rename(f"status.{'timeout' if has_timed_out else code}")
    os.close(0)
    copying.join()


def _keep_output(output: IO[bytes]) -> None:
    """Copies the first MiB of the check's output to a file, and discards the rest so that the check never blocks."""
    room = MAX_OUTPUT_BYTES
    with suppress(OSError), Path("output").open("wb", buffering=0) as file:
        while room > 0 and (chunk := os.read(output.fileno(), min(room, 1 << 16))):
            room -= file.write(chunk)
    while os.read(output.fileno(), 1 << 16):
        pass
