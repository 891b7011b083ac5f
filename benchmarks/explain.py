"""Measures the CPU and the memory that `explain` takes for large logs. Exits with 1 if it misses a target."""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

MB = 1_000_000
MOST_SYSLOG_CPU_SECONDS = 3
MOST_GROWTH_MIB = 5
XID = "NVRM: Xid (PCI:0000:1a:00): {code}, pid={pid}, name=python, Graphics SM Warp Exception on (GPC 8, TPC 5, SM 0)"


def kernel_line(number, message):
    return f"{date(number)} gpu-1 kernel: [{number / 10:12.6f}] {message}\n"


def date(number):
    return time.strftime("%b %e %H:%M:%S", time.gmtime(1_737_000_000 + number // 10))


def syslog_line(number):
    """Half of the lines are the kernel's, and one in a thousand is an application's Xid."""
    if number % 1000 == 0:
        return kernel_line(number, XID.format(code=13, pid=number))
    if number % 2:
        return f"{date(number)} gpu-1 systemd[1]: Started session-{number}.scope - Session {number} of User alice.\n"
    return kernel_line(number, f"docker0: port 1(veth{number:07x}) entered forwarding state")


def storm_line(number):
    return kernel_line(number, XID.format(code=13, pid=number))


def long_line(number):
    return kernel_line(number, "NVRM: " + "word " * 1500)


def short_boot_line(number):
    """Each boot is a banner and nine Xids."""
    place = number % 10
    message = XID.format(code=119, pid=number) if place else "Linux version 6.8.0"
    return f"{date(number * 100)} gpu-1 kernel: [{place * 10:12.6f}] {message}\n"


def write_log(path, line_for, size):
    """Writes this many bytes of lines, and then a fault that the command must find."""
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        for number in count():
            size -= file.write(line_for(number))
            if size <= 0:
                break
        file.write("\n" + kernel_line(number, XID.format(code=79, pid=1)))


def measure(path):
    """Returns the command's CPU seconds and its peak resident memory in MiB."""
    command = [sys.executable, "-m", "exporter", "explain", path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 2, "the fault at the end was not found"
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


CASES = {
    "1 MB of syslog": ("log", syslog_line, MB),
    "100 MB of syslog": ("log", syslog_line, 100 * MB),
    "The same as gzip": ("log.gz", syslog_line, 100 * MB),
    "100 MB of nothing but Xids": ("log", storm_line, 100 * MB),
    "100 MB of driver lines of 7.5 kB": ("log", long_line, 100 * MB),
    "About 140 boots with Xids": ("log", short_boot_line, MB // 5),
    "One line of 1,000 MB, as gzip": ("log.gz", lambda _: "x" * 10_000, 1000 * MB),
}

if __name__ == "__main__":
    argparse.ArgumentParser(prog="benchmarks/run explain", description=__doc__).parse_args()
    cpu_seconds, peak_mib = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, (file_name, line_for, size) in CASES.items():
            write_log(Path(scratch, file_name), line_for, size)
            cpu_seconds[name], peak_mib[name] = measure(Path(scratch, file_name))
            print(f"{name}: {cpu_seconds[name]:.1f} CPU-seconds, {peak_mib[name]:.0f} MiB", flush=True)
    growth_mib = max(peak_mib.values()) - min(peak_mib.values())
    sys.exit(cpu_seconds["100 MB of syslog"] >= MOST_SYSLOG_CPU_SECONDS or growth_mib > MOST_GROWTH_MIB)
