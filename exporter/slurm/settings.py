"""Reads the hook's settings file. It has the form of shell assignments, and nothing in it is ever run."""

import re
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from exporter.config.constants import DEFAULT_CONTROL_SOCKET

DEFAULT_FILE = "/etc/default/gpunode-health-check"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_BYTES = 1 << 16
DEFAULTS = {
    "DRY_RUN": "1",
    "WAIT": "45",
    "ON_UNKNOWN": "leave",
    "RETURN_CHECK": "",
    "RETURN_CHECK_TIMEOUT": "10800",
    "STATE_DIR": "/var/lib/gpunode-health-check",
    "URL": "",
    "CLIENT_CERT": "",
    "SOCKET": DEFAULT_CONTROL_SOCKET,
    "EXPORTER": "",  # only the scripts in deploy/slurm use it
    "SCONTROL": "scontrol",
    "LOGGER": "logger",
    "NODE": "",
}
# The pattern that each of these settings must match, and its description for an error message.
FORMS = {
    "DRY_RUN": ("[01]", "0 or 1"),
    "WAIT": ("[0-9]{1,8}", "a number of seconds"),
    "ON_UNKNOWN": ("leave|drain", "leave or drain"),
    "RETURN_CHECK_TIMEOUT": ("(?!0+$)[0-9]{1,8}", "a number of seconds above 0"),
    "STATE_DIR": ("/.*", "a path that starts with /"),
}
ALWAYS_EXPORTED = ("PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "SLURM_CONF")

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
BRACES = r"\$\{[^}\n]*\}"
PIECE = re.compile(rf"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|(?:{BRACES}|[^\s'"\\;])+""", re.DOTALL)
TOKEN = re.compile(rf"[ \t]+|\\\n|(?P<comment>#[^\n]*)|(?P<end>[\n;])|(?P<word>(?:{PIECE.pattern})+)", re.DOTALL)
EXPANSION = re.compile(
    rf"\\(?P<escaped>[$`\"\\\n])|\$(?P<bare>{NAME})|\$\{{(?P<braced>{NAME})(?::?-(?P<default>[^}}$`]*))?\}}"
    r"|(?P<refused>`|\$[({0-9@*#?$!-])"
)
# Assignments inside a shell block are skipped, because the block's condition is not evaluated.
BLOCK_STARTS = ("if", "case", "for", "while", "until", "{", "(")
BLOCK_ENDS = ("fi", "esac", "done", "}", ")")


class Settings(NamedTuple):
    """The settings in effect. A wrong one has its default, and is named in `mistakes`."""

    is_dry_run: bool
    wait_seconds: int
    drains_on_unknown: bool
    return_check: str
    return_check_seconds: int
    state_dir: Path
    url: str
    client_cert: str
    socket: str
    scontrol: str
    logger: str
    node: str
    environment: dict[str, str]  # for the commands that the hook runs
    mistakes: tuple[str, ...]


class MistakeError(Exception):
    """A line of the file cannot be used. The message says why."""


def load_settings(environment: Mapping[str, str]) -> Settings:
    """Returns the settings from the file that GPUNODE_SETTINGS names, or else from the environment or the defaults."""
    path = environment.get("GPUNODE_SETTINGS") or DEFAULT_FILE
    assignments = Assignments(environment)
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES or b"\0" in content:
            raise MistakeError("it is not UTF-8 text of at most 64 KiB, so none of it is used")
        assignments.read(re.sub("\r\n?", "\n", content.decode("utf-8-sig", "surrogateescape")))
    except FileNotFoundError:
        pass
    except (OSError, MistakeError) as error:
        assignments.mistakes.append(
            f"it cannot be read: {error.strerror}" if isinstance(error, OSError) else str(error)
        )

    variables, mistakes = assignments.variables, assignments.mistakes
    defaults = DEFAULTS | {"SCONTROL": variables.get("SLURM_SCONTROL") or DEFAULTS["SCONTROL"]}
    values = {name: variables.get(name) or default for name, default in defaults.items()}
    for name, (pattern, words) in FORMS.items():
        if not re.fullmatch(pattern, values[name]):
            mistakes.append(f"{name} must be {words}, not {values[name]!r}")
            values[name] = defaults[name]
    exported = {name: variables[name] for name in assignments.exported & variables.keys()}
    return Settings(
        is_dry_run=values["DRY_RUN"] != "0",
        wait_seconds=int(values["WAIT"]),
        drains_on_unknown=values["ON_UNKNOWN"] == "drain",
        return_check=values["RETURN_CHECK"].strip(),
        return_check_seconds=int(values["RETURN_CHECK_TIMEOUT"]),
        state_dir=Path(values["STATE_DIR"]),
        url=values["URL"],
        client_cert=values["CLIENT_CERT"],
        socket=values["SOCKET"],
        scontrol=values["SCONTROL"],
        logger=values["LOGGER"],
        node=values["NODE"] or variables.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0],
        environment=exported | {"PATH": f"{variables['PATH']}:/usr/local/bin"},
        mistakes=tuple(f"mistake in {path}: {mistake}" for mistake in mistakes),
    )


class Assignments:
    """The variables that a settings file sets, on top of the environment. A line with a mistake sets nothing."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.variables = {"PATH": DEFAULT_PATH, "HOSTNAME": socket.gethostname(), **environment}
        self.exported = {*environment, *ALWAYS_EXPORTED}
        self.mistakes: list[str] = []

    def read(self, text: str) -> None:
        """Applies each assignment in the text. Shell blocks, such as `if`, are skipped and listed as mistakes."""
        depth = 0
        for line_number, words in _commands(text):
            starts = [word for word in words if word in BLOCK_STARTS]
            try:
                if starts and not depth and "=" not in words[0]:
                    depth += len(starts)
                    raise MistakeError(f"'{starts[0]}' is shell code, so its block is not used")
                if depth:
                    depth += len(starts) - (words[0] in BLOCK_ENDS)
                else:
                    self._apply(words[words[0] == "readonly" :] or words, text)
            except MistakeError as error:
                self.mistakes.append(f"line {line_number}: {error}")

    def _apply(self, words: list[str], text: str) -> None:
        is_export = words[0] == "export"
        variables = dict(self.variables)
        names: list[str] = []
        for word in words[is_export:]:
            name, equals, value = word.partition("=")
            is_bare_export = is_export and not (equals or (names and "=" in words[1]))
            if not (re.fullmatch(NAME, name) and (equals or is_bare_export)):
                raise MistakeError(_why_no_assignment(names, word))
            if equals:
                variables[name] = _expanded(name, value, variables)
            names.append(name)
        self.variables = variables
        self.exported.update(names if is_export else ())
        for name in names:
            _refuse_if_misspelt(name, text, is_exported=is_export)


def _commands(text: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the words of each command, with the number of its first line. A line with an open quote is one word."""
    position, start, text = 0, 0, f"{text}\n"
    words: list[str] = []
    while position < len(text):
        start = start if words else position
        if token := TOKEN.match(text, position):
            position = token.end()
            words += filter(None, [token["word"]])
        else:
            position = text.index("\n", position) + 1
            words = [text[start:position].strip().removeprefix("export ")]
        if words and (token is None or token["end"]):
            yield text.count("\n", 0, start) + 1, words
            words = []


def _why_no_assignment(names: list[str], word: str) -> str:
    if names:
        return f"the value of {names[-1]} has a space outside quotes; write {names[-1]}='...'"
    return f"{word!r} is not of the form NAME=VALUE, with no space around the ="


def _expanded(name: str, value: str, variables: Mapping[str, str]) -> str:
    """Returns a value with its quotes removed and its variables replaced, as a shell would."""

    def expand(match: re.Match[str]) -> str:
        if match["refused"]:
            raise MistakeError(f"{name} uses {match['refused']}; only $NAME and ${{NAME:-DEFAULT}} are replaced")
        if match["escaped"]:
            return match["escaped"].strip("\n")
        variable = match["bare"] or match["braced"]
        if match["default"] is not None:
            return variables.get(variable) or re.sub(r"""^(["'])(.*)\1$""", r"\2", match["default"])
        if variable not in variables:
            raise MistakeError(f"{name} uses ${variable}, which is not set")
        return variables[variable]

    pieces = PIECE.findall(value)
    if "".join(pieces) != value:
        raise MistakeError(f"the value of {name} has a quote that is not closed")
    result = ""
    for piece in pieces:
        if piece.startswith("'"):
            result += piece[1:-1]
        elif piece.startswith("\\"):
            result += piece[1].strip("\n")
        elif piece.startswith('"'):
            result += EXPANSION.sub(expand, piece[1:-1])
        else:
            result += EXPANSION.sub(expand, piece)
            if operator := re.search("[&|<>()]", piece):
                raise MistakeError(f"the value of {name} has {operator[0]} outside quotes; write {name}='...'")
    return result


def _refuse_if_misspelt(name: str, text: str, *, is_exported: bool) -> None:
    """Raises MistakeError for a name that resembles a setting's, unless the file uses it as a variable of its own."""
    if name in DEFAULTS or name in ALWAYS_EXPORTED or re.search(rf"\$\{{?{name}\b", text):
        return
    # It is imported only here, to keep a Prolog quick.
    from difflib import get_close_matches

    # An exported variable is often meant for the RETURN_CHECK, and can easily resemble one of the short names.
    names = [known for known in DEFAULTS if "_" in known or known == name.upper() or not is_exported]
    cutoff = 0.5 if name.upper().startswith(("RETURN", "DRY", "ON_UN")) else 0.8
    if nearest := get_close_matches(name.upper(), names, n=1, cutoff=cutoff):
        raise MistakeError(f"{name} is not a setting; the nearest is {nearest[0]}")
