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
from exporter.config.constants import DEFAULT_PORT, LONGEST_NAME, LONGEST_NOTE, LogFormat, LogLevel

USAGE_MISTAKE = 2
# Where 2 means that the node is broken, a mistake must not say so.
UNKNOWN = 3
# As env and timeout do, to stay clear of the codes of the command that is run.
EXEC_FAILED = 125
GPU_NAME_HELP = "a PCI address, a serial or a UUID"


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
    """Declares a command: its help, the functions that add its flags, and its exit code for a mistake in them."""

    help: str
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
        epilog="Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"gpunode-exporter {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    names = [first_argument] if first_argument in COMMANDS else list(COMMANDS)
    for name in names:
        help_text, flag_groups, mistake_code = COMMANDS[name]
        subparser = commands.add_parser(name, help=help_text, description=help_text, allow_abbrev=False)
        subparser.set_defaults(mistake_code=mistake_code, parser=subparser)
        for add_flags in flag_groups:
            add_flags(subparser)
    return parser


def _serve_flags(parser: Parser) -> None:
    parser.add_argument(
        "--web.listen-address",
        dest="web.listen_address",
        action="append",
        metavar="ADDRESS",
        help=f"where to listen; can be repeated (default :{DEFAULT_PORT})",
    )
    parser.add_argument(
        "--web.config.file", dest="web_config_file", type=Path, metavar="FILE", help="TLS and passwords"
    )


def _metrics_flags(parser: Parser) -> None:
    parser.add_argument("--output", type=Path, metavar="FILE", help="replace this file atomically instead of printing")


def _check_config_flags(parser: Parser) -> None:
    parser.add_argument("config_file", type=Path, metavar="FILE")


def _doctor_flags(parser: Parser) -> None:
    parser.add_argument("--url", help="show the checks of the daemon at this address instead")
    parser.add_argument(
        "--online", dest="doctor.hub", action="store_const", const=True, help="ask the Hugging Face Hub"
    )
    for flag, key, what in (("--python", "doctor.python", "Python environment"), ("--model", "models.paths", "model")):
        parser.add_argument(
            flag, dest=key, action="append", type=_path, metavar="PATH", help=f"a {what} to check; can be repeated"
        )


def _health_flags(parser: Parser) -> None:
    parser.add_argument("--for", dest="caller", choices=("slurm", "npd", "nagios"), help="use that caller's codes")
    parser.add_argument(
        "--wait",
        dest="wait_seconds",
        type=_as(forms.duration),
        metavar="DURATION",
        help="wait this long for a known verdict, and for a fresh reading",
    )
    parser.add_argument(
        "--drained-for",
        metavar="REASON",
        help="with --for slurm: the hook's drain reason, if any. Healthy then means that its fault was seen to end",
    )


def _explain_flags(parser: Parser) -> None:
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="dmesg, journalctl -k, syslog or an nvidia-bug-report; - is stdin"
    )


def _slurm_check_flags(parser: Parser) -> None:
    parser.add_argument("--nhc", action="store_true", help="print a message for NHC, and change nothing in Slurm")
    parser.add_argument("--shim", action="store_true", help="exit with 10 or 11, in place of 0 or 1")


def _pause_flags(parser: Parser) -> None:
    parser.add_argument(
        "--for",
        dest="seconds",
        type=_as(forms.positive_duration),
        default="10m",
        metavar="DURATION",
        help="(default 10m)",
    )


def _reset_flags(parser: Parser) -> None:
    parser.add_argument("gpus", nargs="*", type=_as(forms.pci_address), metavar="GPU", help="a PCI address")
    parser.add_argument("--all", action="store_true", help="every GPU of the node")


def _ack_flags(parser: Parser) -> None:
    parser.add_argument("gpu", nargs="?", type=_as(forms.pci_address), metavar="ADDRESS", help="only this device's")
    parser.add_argument("--finding", metavar="NAME", help="only this finding")
    parser.add_argument("--all", action="store_true", help="every open finding")
    why = parser.add_mutually_exclusive_group()
    why.add_argument(
        "--removed", action="store_true", help="it was removed or uncabled on purpose, and is not expected"
    )
    why.add_argument(
        "--false-alarm", action="store_true", help="nothing was wrong, so it does not count towards repeat_offender"
    )
    parser.add_argument("--note", type=_text(LONGEST_NOTE), default="", metavar="TEXT", help="why; kept in the history")


def _history_flags(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", type=_name, metavar="GPU", help=GPU_NAME_HELP)


def _evidence_flags(parser: Parser) -> None:
    parser.add_argument("name", type=_name, metavar="GPU", help=GPU_NAME_HELP)
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="where to write the JSON")


def _jobs_flags(parser: Parser) -> None:
    parser.add_argument("job_id", nargs="?", type=_name, metavar="ID", help="a Slurm job id, or NAMESPACE/POD")


def _jit_cache_flags(parser: Parser) -> None:
    parser.add_argument("--probe", action="store_true", help="also time a cuFFT plan on an idle GPU")
    parser.add_argument("--env", action="store_true", help="print sh exports that move each unusable cache")


def _exec_flags(parser: Parser) -> None:
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def _hardware_report_flags(parser: Parser) -> None:
    parser.add_argument(
        "--output", type=Path, default="gpunode-hardware.json", metavar="FILE", help="(default %(default)s)"
    )
    parser.add_argument(
        "--no-cufft",
        dest="cufft",
        action="store_false",
        help="make no CUDA context; otherwise an idle NVIDIA GPU holds one for up to four minutes",
    )


def _cache_helper_flags(parser: Parser) -> None:
    parser.add_argument("--once", action="store_true", help="write one report and exit")


def _url_flag(parser: Parser) -> None:
    parser.add_argument("--url", default=f"http://127.0.0.1:{DEFAULT_PORT}", help="(default %(default)s)")


def _certificate_flag(parser: Parser) -> None:
    parser.add_argument("--client-cert", metavar="FILE", help="a certificate and its key, in PEM, for an https URL")


# A `dest` with a dot names the config key that the flag overrides.
def _control_flags(parser: Parser) -> None:
    _file_flag(parser)
    parser.add_argument(
        "--socket", dest="health.control_socket", type=_path, metavar="PATH", help="the daemon's socket"
    )


def _file_flag(parser: Parser) -> None:
    parser.add_argument("--config.file", dest="config_file", type=Path, metavar="FILE", help="YAML config (optional)")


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
    parser.add_argument("--json", action="store_true", help="print JSON")


def _reading_flags(parser: Parser) -> None:
    _config_flags(parser)
    parser.add_argument("--demo", action="store_true", help="simulate a node; serve then listens on loopback")


def _log_flags(parser: Parser) -> None:
    parser.add_argument("--log.level", choices=get_args(LogLevel), help="(default info)")
    parser.add_argument("--log.format", choices=get_args(LogFormat), help="(default console)")


def _path(text: str) -> str:
    """A name with no slash may be a command, such as python3."""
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
    "serve": Command("serve /metrics (the default)", [_reading_flags, _log_flags, _serve_flags]),
    "metrics": Command("print one reading", [_reading_flags, _log_flags, _metrics_flags]),
    "check-config": Command("validate a config file, and print the settings in effect", [_check_config_flags]),
    "doctor": Command(
        "report on the node, and run every check",
        [_reading_flags, _json_flag, _doctor_flags, _certificate_flag],
        UNKNOWN,
    ),
    "health": Command(
        "the daemon's verdict in one line", [_json_flag, _url_flag, _certificate_flag, _health_flags], UNKNOWN
    ),
    "status": Command(
        "the verdict, each GPU and each incident on one screen", [_json_flag, _url_flag, _certificate_flag], UNKNOWN
    ),
    "explain": Command("judge kernel log text from any machine", [_file_flag, _json_flag, _explain_flags], UNKNOWN),
    "slurm-check": Command(
        "the Slurm hook; its settings are in /etc/default/gpunode-health-check", [_slurm_check_flags]
    ),
    "pause": Command("release the GPUs for maintenance", [_control_flags, _pause_flags]),
    "resume": Command("end a pause", [_control_flags]),
    "reset": Command(
        "reset GPUs with the vendor's tool, and clear what a reset repairs", [_control_flags, _reset_flags]
    ),
    "ack": Command("end findings by hand", [_control_flags, _ack_flags]),
    "history": Command("show open and past findings, resets and acks", [_control_flags, _json_flag, _history_flags]),
    "evidence": Command("write what a vendor asks for with a return", [_control_flags, _evidence_flags]),
    "jobs": Command(
        "show what each job used, and whether the hardware failed it", [_control_flags, _json_flag, _jobs_flags]
    ),
    "jit-cache": Command("check your own JIT caches", [_config_flags, _json_flag, _jit_cache_flags], UNKNOWN),
    "exec": Command("run a command, with private JIT caches where its own are unusable", [_exec_flags], EXEC_FAILED),
    "hardware-report": Command(
        "compare with nvidia-smi or amd-smi, for a bug report", [_config_flags, _hardware_report_flags]
    ),
    "cache-helper": Command(
        "report the JIT caches of GPU processes; needs root", [_config_flags, _log_flags, _cache_helper_flags]
    ),
}
