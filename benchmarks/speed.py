"""Measures the working tree against a baseline commit and nvitop-exporter on simulated nodes, and prints a table.

CPU time is that of all processes, including those that have ended.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import commands, driver_load, events, scrapes, sizes, steady
from benchmarks.table import HEADING
from benchmarks.versions import install_versions

DEFAULT_BASELINE = "b7aeaa6"
PARTS = {
    "scrape-amd": scrapes.amd,
    "scrape-nvidia": scrapes.nvidia,
    "scrape-rdma": scrapes.rdma,
    "scrape-dcgm": scrapes.dcgm,
    "findings": scrapes.many_findings,
    "short-jobs": scrapes.short_jobs,
    "amd-variants": scrapes.amd_variants,
    "scaling": scrapes.scaling,
    "slow-driver": scrapes.slow_driver,
    "health": commands.health,
    "history": commands.history,
    "prolog": commands.prolog,
    "metrics": commands.metrics,
    "doctor": commands.doctor,
    "job-start": commands.job_start,
    "routes": sizes.routes,
    "full-history": sizes.full_history,
    "job-records": sizes.job_records,
    "node-conditions": sizes.node_conditions,
    "start": steady.start,
}
# These spend nearly all of their time waiting, so they run side by side.
WAITING_PARTS = {
    "two-minutes": steady.two_minutes,
    "idle-amd": steady.idle_amd,
    "nvidia-calls": driver_load.nvidia,
    "amd-reads": driver_load.amd,
    "events": events.latencies,
}


def main(names, baseline_ref):
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        versions = install_versions(Path(scratch), baseline_ref)
        print(f"The baseline is {baseline_ref}.\n{HEADING}", flush=True)
        for name, measure in PARTS.items():
            if name in names:
                for row in measure(Path(scratch, name), versions):
                    print(row, flush=True)
        waiting = [measure(Path(scratch, name), versions) for name, measure in WAITING_PARTS.items() if name in names]
        with ThreadPoolExecutor(len(WAITING_PARTS)) as threads:
            for rows in threads.map(list, waiting):
                print(*rows, sep="\n", flush=True)
    print(f"It took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    all_names = [*PARTS, *WAITING_PARTS]
    parser = argparse.ArgumentParser(prog="benchmarks/run speed", description=__doc__)
    parser.add_argument("--baseline", metavar="REF", default=DEFAULT_BASELINE, help="a commit (default %(default)s)")
    parser.add_argument("--only", choices=all_names, action="append", help="run this part; may be repeated")
    options = parser.parse_args()
    main(options.only or all_names, options.baseline)
