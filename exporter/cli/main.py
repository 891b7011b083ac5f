"""Parses the command line. A command's module is imported only when it runs, to keep the short ones quick."""

import argparse
import gc
import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, get_args

from exporter import __version__
from exporter.cli.optional_imports import import_without
from exporter.config import ConfigError, forms
from exporter.config.constants import (
    DEFAULT_CONTROL_SOCKET,
    DEFAULT_PORT,
    LONGEST_NAME,
    LONGEST_NOTE,
    LogFormat,
    LogLevel,
)

USAGE_MISTAKE = 2
# The exit code for a bad flag, in the commands whose code 2 means that the node is broken.
UNKNOWN = 3
# `env` and `timeout` use this code too, since the command that is run is unlikely to use it.
EXEC_FAILED = 125
GPU_NAME_HELP = "the GPU's PCI address, serial number or UUID"


class Parser(argparse.ArgumentParser):
    """Parses arguments, and reports a mistake in one line with the exit code that the command sets for it."""

    def __init__(self, **settings: Any) -> None:
        # Each new flag makes a formatter, which would import shutil and three compression modules to find its width.
        super().__init__(formatter_class=partial(argparse.HelpFormatter, width=80), **settings)

    def format_help(self) -> str:
        """Returns the help, at the width of the terminal."""
        self.formatter_class = argparse.HelpFormatter
        return super().format_help()

    def error(self, message: str) -> NoReturn:
        self.exit(self.get_default("mistake_code") or USAGE_MISTAKE, f"{self.prog}: {message} (see --help)\n")


class Command(NamedTuple):
    """Declares a command: its help texts, the functions that add its flags, and its exit code for a bad flag.

    docs/reference/commands.md is generated from these.
    """

    summary: str
    description: str
    exit_codes: str
    flag_groups: list[Callable[[Parser], None]]
    mistake_code: int = USAGE_MISTAKE


def main() -> int:
    # Imports make many objects and almost no garbage, so collecting during them only costs time.
    gc.disable()
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help", "--version")):
        arguments.insert(0, "serve")
    options, unknown = make_parser(arguments[0]).parse_known_args(arguments)
    if unknown:
        options.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if options.command in ("health", "slurm-check"):
        import_without("msgspec", optional="typing_extensions")
    command = importlib.import_module(f"exporter.cli.{options.command.replace('-', '_')}")
    # This also spares Python the last collection of those objects, when it exits.
    gc.freeze()
    gc.enable()
    try:
        code: int = command.run(options)
        sys.stdout.flush()
    except ConfigError as error:
        print(f"gpunode-exporter: {error}", file=sys.stderr)
        return int(options.mistake_code)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    return code


def make_parser(first_argument: str = "") -> Parser:
    """Returns the parser. If the first argument names a command, the other commands are left out to save time."""
    parser = Parser(
        prog="gpunode-exporter",
        description="Prometheus exporter for AMD and NVIDIA GPU nodes. With no command, it runs serve.",
        epilog="Each command has its own --help. To try it without a GPU, run serve --demo.",
    )
    parser.add_argument("--version", action="version", version=f"gpunode-exporter {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    names = [first_argument] if first_argument in COMMANDS else list(COMMANDS)
    for name in names:
        command = COMMANDS[name]
        subparser = commands.add_parser(
            name,
            help=command.summary,
            description=command.description,
            epilog=f"Exit codes: {command.exit_codes}",
            allow_abbrev=False,
        )
        subparser.set_defaults(mistake_code=command.mistake_code, parser=subparser)
        for add_flags in command.flag_groups:
            add_flags(subparser)
    return parser


def _serve_flags(parser: Parser) -> None:
    parser.add_argument(
        "--web.listen-address",
        dest="web.listen_address",
        action="append",
        metavar="ADDRESS",
        help=f"the address to listen on, as :PORT or HOST:PORT; can be repeated (default :{DEFAULT_PORT})",
    )
    parser.add_argument(
        "--web.config.file",
        dest="web_config_file",
        type=Path,
        metavar="FILE",
        help="a Prometheus web config file, which turns on TLS and passwords",
    )


def _metrics_flags(parser: Parser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="replace this file atomically instead of printing, as node_exporter's textfile collector needs",
    )


def _check_config_flags(parser: Parser) -> None:
    parser.add_argument("config_file", type=Path, metavar="FILE", help="the YAML config file to validate")


def _doctor_flags(parser: Parser) -> None:
    parser.add_argument("--url", help="show the results of the daemon at this address, instead of running the checks")
    parser.add_argument(
        "--online",
        dest="doctor.hub",
        action="store_const",
        const=True,
        help="also check that the Hugging Face Hub answers and accepts your token",
    )
    parser.add_argument(
        "--python",
        dest="doctor.python",
        action="append",
        type=_path,
        metavar="PATH",
        help="check that the PyTorch of this interpreter or environment suits the GPUs; can be repeated",
    )
    parser.add_argument(
        "--model",
        dest="models.paths",
        action="append",
        type=_path,
        metavar="PATH",
        help="check that the model in this folder is complete and fits the GPUs; can be repeated",
    )


def _health_flags(parser: Parser) -> None:
    parser.add_argument(
        "--for",
        dest="caller",
        choices=("slurm", "npd", "nagios"),
        help="use the wording and exit codes that Slurm, node-problem-detector or Nagios expects",
    )
    parser.add_argument(
        "--wait",
        dest="wait_seconds",
        type=_as(forms.duration),
        metavar="DURATION",
        help="wait up to this long, such as 2m, for a fresh reading and a known verdict",
    )
    parser.add_argument(
        "--drained-for",
        metavar="REASON",
        help="with --for slurm: the node's drain reason, or an empty string. Prints 'unproved' and exits with 3 if "
        "the daemon did not see that fault clear",
    )


def _explain_flags(parser: Parser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="output of dmesg or journalctl -k, a syslog file or an nvidia-bug-report, as text or gzip; - is stdin",
    )


def _slurm_check_flags(parser: Parser) -> None:
    parser.add_argument(
        "--nhc",
        action="store_true",
        help="print a message for LBNL Node Health Check (NHC), and change nothing in Slurm",
    )
    parser.add_argument(
        "--shim",
        action="store_true",
        help="exit with 10 or 11 instead of 0 or 1, so that a wrapper script can tell a result from a crash",
    )


def _pause_flags(parser: Parser) -> None:
    parser.add_argument(
        "--for",
        dest="seconds",
        type=_as(forms.positive_duration),
        default="10m",
        metavar="DURATION",
        help="how long to pause, up to 24h (default 10m)",
    )


def _reset_flags(parser: Parser) -> None:
    parser.add_argument(
        "gpus",
        nargs="*",
        type=_as(forms.pci_address),
        metavar="GPU",
        help="the PCI address of a GPU to reset, such as 0000:3a:00.0",
    )
    parser.add_argument("--all", action="store_true", help="reset every GPU of the node")


def _ack_flags(parser: Parser) -> None:
    parser.add_argument(
        "gpu",
        nargs="?",
        type=_as(forms.pci_address),
        metavar="ADDRESS",
        help="clear the findings of the device at this PCI address",
    )
    parser.add_argument("--finding", metavar="NAME", help="clear only the findings with this name, such as xid_serious")
    parser.add_argument("--all", action="store_true", help="clear every open finding")
    why = parser.add_mutually_exclusive_group()
    why.add_argument(
        "--removed",
        action="store_true",
        help="stop expecting the device at ADDRESS, which was removed or uncabled on purpose",
    )
    why.add_argument(
        "--false-alarm",
        action="store_true",
        help="record that nothing was wrong, so that the finding does not count towards repeat_offender",
    )
    parser.add_argument(
        "--note", type=_text(LONGEST_NOTE), default="", metavar="TEXT", help="your reason, which is kept in the history"
    )


def _history_flags(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", type=_name, metavar="GPU", help=GPU_NAME_HELP)


def _evidence_flags(parser: Parser) -> None:
    parser.add_argument("name", type=_name, metavar="GPU", help=GPU_NAME_HELP)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="where to write the JSON")


def _jobs_flags(parser: Parser) -> None:
    parser.add_argument(
        "job_id", nargs="?", type=_name, metavar="ID", help="the job to show: a Slurm job id, or NAMESPACE/POD"
    )


def _jit_cache_flags(parser: Parser) -> None:
    parser.add_argument("--probe", action="store_true", help="also time a cuFFT plan on an idle NVIDIA GPU")
    parser.add_argument(
        "--env",
        action="store_true",
        help="print export lines, for a shell's eval, that move each unusable cache to a private, local folder",
    )


def _exec_flags(parser: Parser) -> None:
    parser.usage = "%(prog)s [-h] -- COMMAND [ARGUMENT ...]"
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the command to run, with its arguments"
    )


def _hardware_report_flags(parser: Parser) -> None:
    parser.add_argument(
        "--output",
        type=Path,
        default="gpunode-hardware.json",
        metavar="FILE",
        help="where to write the report (default %(default)s)",
    )
    parser.add_argument(
        "--no-cufft",
        dest="cufft",
        action="store_false",
        help="skip the cuFFT timings, which use an idle NVIDIA GPU for up to four minutes",
    )


def _cache_helper_flags(parser: Parser) -> None:
    parser.add_argument("--once", action="store_true", help="write one report and exit")


def _url_flag(parser: Parser) -> None:
    parser.add_argument(
        "--url",
        default=f"http://127.0.0.1:{DEFAULT_PORT}",
        help="the daemon's address, with USER:PASSWORD@ if it needs them (default %(default)s)",
    )


def _certificate_flag(parser: Parser) -> None:
    parser.add_argument(
        "--client-cert", metavar="FILE", help="a PEM file with a client certificate and its key, for an https URL"
    )


# A `dest` with a dot names the config key that the flag overrides.
def _control_flags(parser: Parser) -> None:
    _file_flag(parser)
    parser.add_argument(
        "--socket",
        dest="health.control_socket",
        type=_path,
        metavar="PATH",
        help=f"the control socket on which the daemon listens (default {DEFAULT_CONTROL_SOCKET})",
    )


def _file_flag(parser: Parser) -> None:
    parser.add_argument(
        "--config.file", dest="config_file", type=Path, metavar="FILE", help="a YAML config file (optional)"
    )


def _config_flags(parser: Parser) -> None:
    _file_flag(parser)
    for name, default in (("sysfs", "/sys"), ("procfs", "/proc")):
        parser.add_argument(
            f"--path.{name}",
            dest=f"sampling.{name}",
            type=_path,
            metavar="DIR",
            help=f"where {name} is mounted (default {default})",
        )


def _json_flag(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def _reading_flags(parser: Parser) -> None:
    _config_flags(parser)
    parser.add_argument(
        "--demo", action="store_true", help="use simulated GPUs; serve then listens on 127.0.0.1 by default"
    )


def _log_flags(parser: Parser) -> None:
    parser.add_argument(
        "--log.level", choices=get_args(LogLevel), help="the least severe messages to log (default info)"
    )
    parser.add_argument(
        "--log.format", choices=get_args(LogFormat), help="the format of the log on stderr (default console)"
    )


def _path(text: str) -> str:
    """Returns an absolute path. A name with no slash that is not a file is looked up in PATH, as for `python3`."""
    if not text.isprintable() or not text:
        raise argparse.ArgumentTypeError(f"{text!a} is not a printable path")
    if "/" not in text and not os.path.lexists(text):
        import shutil

        text = shutil.which(text) or text
    return os.path.abspath(text)  # noqa: PTH100 - a symlink must stay one


def _text(longest: int) -> Callable[[str], str]:
    def check(text: str) -> str:
        if len(text) > longest:
            raise argparse.ArgumentTypeError(f"it has {len(text)} characters, and the limit is {longest}")
        return os.fsencode(text).decode(errors="replace")

    return check


def _name(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return _text(LONGEST_NAME)(text)


def _as(parse: Callable[[str], object]) -> Callable[[str], object]:
    def parse_or_explain(text: str) -> object:
        try:
            return parse(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"{text!a} is not {expected}") from None

    return parse_or_explain


COMMANDS = {
    "serve": Command(
        summary="run the daemon, which serves /metrics (the default)",
        description="Runs the daemon. It serves /metrics, /health and a status page.",
        exit_codes="0 when it is stopped; 2 for a bad flag, config file or address.",
        flag_groups=[_reading_flags, _log_flags, _serve_flags],
    ),
    "metrics": Command(
        summary="read the GPUs once, and print the metrics",
        description="Reads the GPUs once and prints the metrics, without a daemon. It does not call CUDA or the "
        "Hugging Face Hub. It leaves out what needs two readings: NVIDIA's GPM activity and AMD's "
        "throttle times.",
        exit_codes="0 even if a GPU is down; 1 if the file cannot be written; 2 for a bad flag or config file.",
        flag_groups=[_reading_flags, _log_flags, _metrics_flags],
    ),
    "check-config": Command(
        summary="validate a config file, and print the settings in effect",
        description="Validates a config file, and prints the settings in effect. It warns if web.disabled_families "
        "drops a metric that one of the shipped alerts needs.",
        exit_codes="0 if the file is valid; 2 if it is not.",
        flag_groups=[_check_config_flags],
    ),
    "doctor": Command(
        summary="check that this node is ready for jobs",
        description="Checks the GPUs, drivers, JIT caches and host, and prints each problem with its fix. It can also "
        "check a Python environment or a model. It needs no daemon.",
        exit_codes="0 if all is well; 1 for a warning; 2 for an error; 3 if a result is unknown, or for a bad flag "
        "or config file.",
        flag_groups=[_reading_flags, _json_flag, _doctor_flags, _certificate_flag],
        mistake_code=UNKNOWN,
    ),
    "health": Command(
        summary="print in one line whether this node should run jobs",
        description="Asks the daemon whether this node should run jobs, and prints its answer (the verdict) in one "
        "line, for scripts and schedulers.",
        exit_codes="0 if the node is healthy; 1 for a warning; 2 if it must be drained; 3 if the verdict is unknown, "
        "or for a bad flag. With --for npd they are 0, 0, 1 and 2, and a bad flag still gives 3.",
        flag_groups=[_json_flag, _url_flag, _certificate_flag, _health_flags],
        mistake_code=UNKNOWN,
    ),
    "status": Command(
        summary="show the node's health and each GPU on one screen",
        description="Asks the daemon whether this node should run jobs, and shows the answer, a row for each GPU, and "
        "each fault with its next step. It needs no privilege.",
        exit_codes="0 if the node is healthy; 1 for a warning; 2 if it must be drained; 3 if that is unknown, or for "
        "a bad flag.",
        flag_groups=[_json_flag, _url_flag, _certificate_flag],
        mistake_code=UNKNOWN,
    ),
    "explain": Command(
        summary="find GPU faults in a saved kernel log",
        description="Finds the GPU faults in the kernel logs of one machine, and says what to do about each. It needs "
        "no daemon, GPU or privilege.",
        exit_codes="0 if the latest boot has no open fault; 1 for a warning; 2 if the node must be drained; 3 for a "
        "bad flag, or for input that is unreadable, cut short, from several hosts or not a kernel log.",
        flag_groups=[_file_flag, _json_flag, _explain_flags],
        mistake_code=UNKNOWN,
    ),
    "slurm-check": Command(
        summary="drain or resume this node in Slurm (Slurm runs this)",
        description="Drains this node in Slurm if the daemon finds a fault, and resumes it after the repair. Slurm "
        "runs it as HealthCheckProgram, Prolog or Epilog. Its settings are in "
        "/etc/default/gpunode-health-check.",
        exit_codes="0 normally; 1 if a Prolog must refuse its job, if scontrol failed, or if a periodic check finds "
        "a bad setting.",
        flag_groups=[_slurm_check_flags],
    ),
    "pause": Command(
        summary="make the daemon release the GPUs for maintenance",
        description="Makes the daemon close the GPUs, so that you can reload the driver or change MIG settings. It "
        "reads them again after the resume command, or when the time is up.",
        exit_codes="0 on success; 1 if it failed or was not saved; 2 for a bad flag.",
        flag_groups=[_control_flags, _pause_flags],
    ),
    "resume": Command(
        summary="end a pause, so that the daemon reads the GPUs again",
        description="Ends a pause, so that the daemon reads the GPUs again. It does not resume the node in Slurm.",
        exit_codes="0 on success; 1 if it failed, was not saved, or a GPU cannot be read afterwards; 2 for a bad flag.",
        flag_groups=[_control_flags],
    ),
    "reset": Command(
        summary="reset GPUs, and clear the faults that a reset repairs",
        description="Pauses the daemon, resets GPUs with nvidia-smi or amd-smi, and clears the findings (detected "
        "faults) that a reset repairs. Drain the node first, and run this as root. It refuses a GPU that "
        "has a process.",
        exit_codes="0 on success; 1 if the reset was refused, failed, was interrupted or was not saved; 2 for a bad "
        "flag.",
        flag_groups=[_control_flags, _reset_flags],
    ),
    "ack": Command(
        summary="clear a fault that you have dealt with",
        description="Acknowledges findings (detected faults), which clears them. Use it after a repair that the "
        "daemon cannot see. Give an address, --finding, or --all.",
        exit_codes="0 on success; 1 if it failed or was not saved; 2 for a bad flag.",
        flag_groups=[_control_flags, _ack_flags],
    ),
    "history": Command(
        summary="show open and past faults, resets and acks",
        description="Shows the open and past faults of the node or of one GPU, with the resets and acks between them.",
        exit_codes="0 on success; 1 if there is no daemon or no such GPU; 2 for a bad flag.",
        flag_groups=[_control_flags, _json_flag, _history_flags],
    ),
    "evidence": Command(
        summary="save a GPU's fault record for an RMA",
        description="Writes a GPU's identity and recorded faults to one file, to send to the vendor with an RMA "
        "request.",
        exit_codes="0 on success; 1 if there is no daemon or no such GPU, or the file cannot be written; 2 for a bad "
        "flag.",
        flag_groups=[_control_flags, _evidence_flags],
    ),
    "jobs": Command(
        summary="show recent jobs, and any hardware fault during each",
        description="Lists this node's running and recent jobs. With an ID, it shows what that job used, and whether "
        "its hardware had a fault.",
        exit_codes="0 on success; 1 if there is no daemon or no such job; 2 for a bad flag.",
        flag_groups=[_control_flags, _json_flag, _jobs_flags],
    ),
    "jit-cache": Command(
        summary="check your caches of compiled GPU kernels",
        description="Checks the caches in which CUDA, Triton, PyTorch and other libraries keep your compiled kernels, "
        "and prints a fix for each problem. A broken cache makes jobs start slowly or hang.",
        exit_codes="0 if all is well; 1 for a warning; 2 for an error; 3 if a result is unknown, or for a bad flag "
        "or config file. With --env, 2 means that a cache could not be moved.",
        flag_groups=[_config_flags, _json_flag, _jit_cache_flags],
        mistake_code=UNKNOWN,
    ),
    "exec": Command(
        summary="run a command with working JIT caches",
        description="Runs a command, and gives it a private, local folder for each JIT cache whose default folder is "
        "unusable. A cache that you have placed with its library's own variable is left alone.",
        exit_codes="the command's own; 125 for a bad flag; 126 if the command cannot be run; 127 if it is not found.",
        flag_groups=[_exec_flags],
        mistake_code=EXEC_FAILED,
    ),
    "hardware-report": Command(
        summary="compare the metrics with nvidia-smi or amd-smi",
        description="Compares the exporter's values with those of nvidia-smi or amd-smi, and writes a file to attach "
        "to a bug report. It takes up to five minutes.",
        exit_codes="0 if all values agree; 1 if one differs or is missing; 2 for a bad flag, config file or output "
        "file; 3 if nothing was compared; 130 if it was interrupted.",
        flag_groups=[_config_flags, _hardware_report_flags],
    ),
    "cache-helper": Command(
        summary="check the JIT caches of running jobs (needs root)",
        description="Checks the JIT caches of all running GPU processes, and writes a report that the daemon reads if "
        "jit_cache.workloads is on. Run it as root, with the daemon's config file.",
        exit_codes="0 when it is stopped; 2 if it cannot start or cannot write its report.",
        flag_groups=[_config_flags, _log_flags, _cache_helper_flags],
    ),
}
