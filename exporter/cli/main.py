"""Parses the command line. A command's module is imported only when it runs, to keep the short ones quick."""

import argparse
import importlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, get_args

from exporter import __version__
from exporter.app.control_messages import LONGEST_NAME, LONGEST_NOTE
from exporter.config import ConfigError, forms
from exporter.config.schema import DEFAULT_PORT, LogFormat, LogLevel

USAGE_MISTAKE = 2
# Where 2 means that the node is broken, a mistake must not say so.
UNKNOWN = 3
# As env and timeout do, to stay clear of the codes of the command that is run.
EXEC_FAILED = 125


class Parser(argparse.ArgumentParser):
    """Parses arguments, and reports a mistake in one line with the exit code that the command sets for it."""

    def error(self, message: str) -> NoReturn:
        self.exit(self.get_default("mistake_code") or USAGE_MISTAKE, f"{self.prog}: {message} (see --help)\n")


def main() -> int:
    arguments = sys.argv[1:]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in ("-h", "--help", "--version")):
        arguments.insert(0, "serve")
    options, unknown = make_parser().parse_known_args(arguments)
    if unknown:
        options.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    command = importlib.import_module(f"exporter.cli.{options.command.replace('-', '_')}")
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


def make_parser() -> Parser:
    parser = Parser(
        prog="gpunode-exporter",
        description="Prometheus exporter for AMD and NVIDIA GPU nodes. With no command, it runs serve.",
        epilog="Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"gpunode-exporter {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, help: str, *groups: Callable[[Parser], None], mistake_code: int = USAGE_MISTAKE) -> Parser:
        subparser = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        subparser.set_defaults(mistake_code=mistake_code, parser=subparser)
        for add_flags in groups:
            add_flags(subparser)
        return subparser

    serve = command("serve", "serve /metrics (the default)", _reading_flags, _log_flags)
    serve.add_argument(
        "--web.listen-address",
        dest="web.listen_address",
        action="append",
        metavar="ADDRESS",
        help=f"where to listen; can be repeated (default :{DEFAULT_PORT})",
    )
    serve.add_argument("--web.config.file", dest="web_config_file", type=Path, metavar="FILE", help="TLS and passwords")
    metrics = command("metrics", "print one reading", _reading_flags, _log_flags)
    metrics.add_argument("--output", type=Path, metavar="FILE", help="replace this file atomically instead of printing")
    check_config = command("check-config", "validate a config file, and print the settings in effect")
    check_config.add_argument("config_file", type=Path, metavar="FILE")
    doctor = command(
        "doctor", "report on the node, and run every check", _reading_flags, _json_flag, mistake_code=UNKNOWN
    )
    doctor.add_argument("--url", help="show the checks of the daemon at this address instead")
    doctor.add_argument(
        "--online", dest="doctor.hub", action="store_const", const=True, help="ask the Hugging Face Hub"
    )
    for flag, key, what in (("--python", "doctor.python", "Python environment"), ("--model", "models.paths", "model")):
        doctor.add_argument(
            flag, dest=key, action="append", type=_path, metavar="PATH", help=f"a {what} to check; can be repeated"
        )
    health = command("health", "the daemon's verdict in one line", _json_flag, mistake_code=UNKNOWN)
    status = command(
        "status", "the verdict, each GPU and each incident on one screen", _json_flag, mistake_code=UNKNOWN
    )
    for asker in (health, status):
        asker.add_argument("--url", default=f"http://127.0.0.1:{DEFAULT_PORT}", help="(default %(default)s)")
    for asker in (doctor, health, status):
        asker.add_argument("--client-cert", metavar="FILE", help="a certificate and its key, in PEM, for an https URL")
    health.add_argument("--for", dest="caller", choices=("slurm", "npd", "nagios"), help="use that caller's codes")
    health.add_argument(
        "--wait",
        dest="wait_seconds",
        type=_as(forms.duration),
        metavar="DURATION",
        help="wait this long for a known verdict, and for a fresh reading",
    )
    health.add_argument(
        "--drained-for",
        metavar="REASON",
        help="with --for slurm: the hook's drain reason, if any. Healthy then means that its fault was seen to end",
    )
    explain = command("explain", "judge kernel log text from any machine", _file_flag, _json_flag, mistake_code=UNKNOWN)
    explain.add_argument(
        "files", nargs="+", metavar="FILE", help="dmesg, journalctl -k, syslog or an nvidia-bug-report; - is stdin"
    )
    slurm_check = command("slurm-check", "the Slurm hook; its settings are in /etc/default/gpunode-health-check")
    slurm_check.add_argument("--nhc", action="store_true", help="print a message for NHC, and change nothing in Slurm")
    slurm_check.add_argument("--shim", action="store_true", help="exit with 10 or 11, in place of 0 or 1")
    pause = command("pause", "release the GPUs for maintenance", _control_flags)
    pause.add_argument(
        "--for",
        dest="seconds",
        type=_as(forms.positive_duration),
        default="10m",
        metavar="DURATION",
        help="(default 10m)",
    )
    command("resume", "end a pause", _control_flags)
    reset = command("reset", "reset GPUs with the vendor's tool, and clear what a reset repairs", _control_flags)
    reset.add_argument("gpus", nargs="*", type=_as(forms.pci_address), metavar="GPU", help="a PCI address")
    reset.add_argument("--all", action="store_true", help="every GPU of the node")
    ack = command("ack", "end findings by hand", _control_flags)
    ack.add_argument("gpu", nargs="?", type=_as(forms.pci_address), metavar="ADDRESS", help="only this device's")
    ack.add_argument("--finding", metavar="NAME", help="only this finding")
    ack.add_argument("--all", action="store_true", help="every open finding")
    why = ack.add_mutually_exclusive_group()
    why.add_argument(
        "--removed", action="store_true", help="it was removed or uncabled on purpose, and is not expected"
    )
    why.add_argument(
        "--false-alarm", action="store_true", help="nothing was wrong, so it does not count towards repeat_offender"
    )
    ack.add_argument("--note", type=_text(LONGEST_NOTE), default="", metavar="TEXT", help="why; kept in the history")
    history = command("history", "show open and past findings, resets and acks", _control_flags, _json_flag)
    evidence = command("evidence", "write what a vendor asks for with a return", _control_flags)
    for asker, how_many in ((history, "?"), (evidence, None)):
        asker.add_argument("name", nargs=how_many, type=_name, metavar="GPU", help="a PCI address, a serial or a UUID")
    evidence.add_argument("--output", type=Path, required=True, metavar="FILE", help="where to write the JSON")
    jobs = command("jobs", "show what each job used, and whether the hardware failed it", _control_flags, _json_flag)
    jobs.add_argument("job_id", nargs="?", type=_name, metavar="ID", help="a Slurm job id, or NAMESPACE/POD")
    jit_cache = command("jit-cache", "check your own JIT caches", _config_flags, _json_flag, mistake_code=UNKNOWN)
    jit_cache.add_argument("--probe", action="store_true", help="also time a cuFFT plan on an idle GPU")
    jit_cache.add_argument("--env", action="store_true", help="print sh exports that move each unusable cache")
    run = command("exec", "run a command, with private JIT caches where its own are unusable", mistake_code=EXEC_FAILED)
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    report = command("hardware-report", "compare with nvidia-smi or amd-smi, for a bug report", _config_flags)
    report.add_argument(
        "--output", type=Path, default="gpunode-hardware.json", metavar="FILE", help="(default %(default)s)"
    )
    report.add_argument(
        "--no-cufft",
        dest="cufft",
        action="store_false",
        help="make no CUDA context; otherwise an idle NVIDIA GPU holds one for up to four minutes",
    )
    helper = command("cache-helper", "report the JIT caches of GPU processes; needs root", _config_flags, _log_flags)
    helper.add_argument("--once", action="store_true", help="write one report and exit")
    return parser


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
    found = text if os.path.lexists(text) or "/" in text else shutil.which(text)
    return os.path.abspath(found or text)  # noqa: PTH100 - a symlink must stay one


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
