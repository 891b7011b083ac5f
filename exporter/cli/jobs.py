"""Prints the node's running and recent jobs, or all that is known of one."""

import shutil
from argparse import Namespace

from msgspec import convert
from msgspec.structs import asdict

from exporter.app.control_messages import Jobs
from exporter.base.clock import time_in_words
from exporter.cli.client import ask, complain
from exporter.cli.incidents import print_field, print_heading
from exporter.cli.job_table import STYLES, table_lines
from exporter.cli.terminal import print_json, say
from exporter.jobs import words
from exporter.jobs.readings import JobRecord


def run(options: Namespace) -> int:
    if (reply := ask(options, Jobs(options.job_id))) is None:
        return 1
    records = convert(reply.document["jobs"], list[JobRecord])
    if options.job_id and not records:
        complain(f"this node has no record of {options.job_id}. ID is a Slurm job id, or NAMESPACE/POD")
        return 1
    if options.json:
        print_json({"jobs": list(map(_json_fields, records))})
    elif options.job_id:
        # An ID has several records if its job ran again after a reboot, or if a new pod took the name.
        for place, record in enumerate(records):
            if place:
                say()
            _print_job(record)
    elif records:
        say("\n".join(table_lines(records, shutil.get_terminal_size().columns)))
    else:
        say("No job is on record.")
    return 0


def _json_fields(record: JobRecord) -> dict[str, object]:
    """Returns the record without its application's Xids, which only inform the answer in words."""
    fields = asdict(record)
    del fields["application_xids"]
    return fields


def _print_job(record: JobRecord) -> None:
    seen = words.worst_seen(record)
    print_heading(seen.upper(), STYLES[seen], words.hardware_answer(record))
    print_field("Pod", [words.pod_id(record) if record.slurm_job else ""])
    print_field("User", [record.user])
    print_field("Account", [record.account])
    print_field("When", [_when(record)])
    print_field("GPUs", [", ".join(record.gpus)])
    print_field("GPU time", [words.duration_in_words(record.gpu_seconds)])
    print_field("Busy", [words.busy_in_words(record)])
    print_field("Energy", [words.energy_in_words(record.energy_joules)])
    print_field("Throttled", [words.duration_in_words(record.throttled_seconds)])
    print_field(
        "Findings", [f"{finding.name} ({finding.action}): {finding.gpu or 'the node'}" for finding in record.findings]
    )
    print_field("App Xids", [f"Xid {code}: {gpu}" for gpu, code in record.application_xids])
    if record.findings:
        print_field("Details", ["gpunode-exporter history"])


def _when(record: JobRecord) -> str:
    started = time_in_words(record.started_seconds)
    if record.ended_seconds is None:
        return f"since {started}, and still running"
    return f"{started} to {time_in_words(record.ended_seconds)}"
