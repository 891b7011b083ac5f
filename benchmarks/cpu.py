"""Measures the CPU time of a server or a command, with all of its workers, including those that have ended."""

import ctypes
import os
import resource
import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

LIBC = ctypes.CDLL(None)
PR_SET_CHILD_SUBREAPER = 36


def process_tree(pid):
    """Returns this pid and those of its descendants."""
    pids = [pid]
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                for child in (thread / "children").read_text().split():
                    pids += process_tree(int(child))
    return pids


def tree_cpu_ms(pid):
    """Returns the CPU time of a process and its descendants. That of the ended ones has a resolution of 10 ms."""
    seconds = 0
    for member in process_tree(pid):
        clock = ctypes.c_int()
        if LIBC.clock_getcpuclockid(member, ctypes.byref(clock)) == 0:
            with suppress(OSError, psutil.NoSuchProcess):
                times = psutil.Process(member).cpu_times()
                seconds += time.clock_gettime(clock.value) + times.children_user + times.children_system
    return seconds * 1000


def command_cpu_ms(command, environment, exit_code=0):
    """Runs a command, and returns its CPU time. No other thread may start or wait for a process meanwhile."""
    # A worker that the command does not wait for then becomes our child, and so is counted.
    LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    earlier_children = set(process_tree(os.getpid()))
    before = _children_cpu_ms()
    done = subprocess.run(command, env=environment, capture_output=True, check=False)
    assert done.returncode == exit_code, done
    for orphan in set(process_tree(os.getpid())) - earlier_children:
        with suppress(ChildProcessError):
            os.waitpid(orphan, 0)
    return _children_cpu_ms() - before


def _children_cpu_ms():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) * 1000


def medians_in_turns(measures, rounds, seconds_apart=0):
    """Calls each function once a round, and returns the median result of each.

    Taking turns lets other work on the machine slow them alike. A first round warms up, and is not counted.
    """
    results = [[] for _ in measures]
    for _ in range(1 + rounds):
        for measure, own_results in zip(measures, results, strict=True):
            next_turn = time.monotonic() + seconds_apart / len(measures)
            own_results.append(measure())
            sleep_until(next_turn)
    return [statistics.median(own_results[1:]) for own_results in results]


def sleep_until(monotonic_seconds):
    time.sleep(max(monotonic_seconds - time.monotonic(), 0))
