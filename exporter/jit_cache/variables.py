"""What an environment says about each cache: its place, its switches and its limit. Nothing here touches a file."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from exporter.jit_cache.kinds import HEADERS_VARIABLE, KINDS, NOT_UTF8, Kind
from exporter.jit_cache.readings import Problem

CUDA_LIMIT_VARIABLE = "CUDA_CACHE_MAXSIZE"
USER_VARIABLES = ("LOGNAME", "USER", "LNAME", "USERNAME")
PYTHON_TEMPORARY_VARIABLES = ("TMPDIR", "TEMP", "TMP")
CPP_TEMPORARY_VARIABLES = ("TMPDIR", "TMP", "TEMP", "TEMPDIR")
SMALLEST_USEFUL_LIMIT_BYTES = 64 << 20
DEFAULT_LIMIT_BYTES = 1 << 30  # 256 MiB on older drivers and embedded systems
LARGEST_LIMIT_BYTES = 4 << 30

PLACE_VARIABLES = frozenset({*CPP_TEMPORARY_VARIABLES, *(it for kind in KINDS.values() for it in kind.place_variables)})
CACHE_VARIABLES = PLACE_VARIABLES | {
    CUDA_LIMIT_VARIABLE,
    HEADERS_VARIABLE,
    *USER_VARIABLES,
    *(name for kind in KINDS.values() for switch in kind.switches for name in switch.names),
}


class Limit(NamedTuple):
    """The CUDA cache's size limit, whether it is the assumed default, and any problems with it."""

    bytes: int | None
    assumed: bool | None
    problems: dict[Problem, bool]


def cache_variables(environment: Mapping[str, str], home: str, user: str) -> dict[str, str]:
    """Returns the environment's cache variables, plus `home` and `user` as Python would find them.

    The arguments `home` and `user` come from the password database, and are the fallbacks.
    """
    variables = {name: value for name, value in environment.items() if name in CACHE_VARIABLES}
    # To Python an empty HOME is the root folder, and with no home at all a tilde stays as it is.
    variables["home"] = variables.get("HOME", home or "~") or "/"
    name = next(filter(None, map(variables.get, USER_VARIABLES)), user)
    variables["user"] = re.sub(r'[\\/:*?"<>|]', "_", name)
    return variables


def python_temporary_folders(variables: Mapping[str, str]) -> list[str]:
    """Returns the folders that Python's `tempfile` tries, in order. It uses the first that is writable."""
    return [*filter(None, map(variables.get, PYTHON_TEMPORARY_VARIABLES)), "/tmp", "/var/tmp", "/usr/tmp", "."]


def cpp_temporary_folder(variables: Mapping[str, str]) -> str:
    return next(filter(None, map(variables.get, CPP_TEMPORARY_VARIABLES)), "/tmp")


def place_of(kind: Kind, variables: Mapping[str, str], temporary_folder: str = "") -> str:
    """Returns the cache's path, or an empty string if it has none."""
    if kind.fails_if_empty and variables.get(kind.variable) == "":
        return ""
    if kind.needed_if and variables.get(kind.needed_if, "1") != "1":
        return ""
    values = {name: value or "." for name, value in variables.items() if value or kind.in_python}
    values["tmp"] = temporary_folder or python_temporary_folders(variables)[0]
    for template in kind.places:
        with suppress(KeyError):
            return _expand_tilde(kind, template.format_map(values), variables)
    return ""


def _expand_tilde(kind: Kind, place: str, variables: Mapping[str, str]) -> str:
    if kind.expands_tilde == "as MIOpen":
        home = variables.get("HOME", "")
        return place.replace("~", cpp_temporary_folder(variables) if home in ("", "/") else home)
    first, slash, rest = place.partition("/")
    if kind.expands_tilde == "as Python" and first in ("~", f"~{variables['user']}"):
        return f"{variables['home']}{slash}{rest}"
    return place


def is_chosen(kind: Kind, variables: Mapping[str, str]) -> bool:
    """Returns True if the user has placed this cache with its own variable. HOME and XDG_CACHE_HOME do not count."""
    own = [name for name in kind.place_variables if name not in ("HOME", "XDG_CACHE_HOME")]
    return any(variables.get(name) or (kind.in_python and name in variables) for name in {*own, kind.variable})


def bad_character(kind: Kind, path: str) -> str:
    """Returns a name for the first character of the path that breaks the library's builds, or an empty string."""
    found = re.search(f"[{kind.bad_characters}]", path) if kind.bad_characters else None
    if found is None:
        return ""
    return "a byte that is not UTF-8" if re.match(f"[{NOT_UTF8}]", found[0]) else repr(found[0])


def switch_faults(kind: Kind, variables: Mapping[str, str]) -> dict[Problem, list[str]]:
    """Returns, by problem, the variables that turn the cache off and those whose value its library rejects."""
    faults: dict[Problem, list[str]] = {"disabled": [], "switch_invalid": []}
    for switch in (*kind.switches, *kind.borrowed_switches):
        try:
            faults["disabled"] += switch.names_to_unset(variables)
        except ValueError:
            faults["switch_invalid"] += switch.names
    return {problem: names for problem, names in faults.items() if names}


def cuda_limit(variables: Mapping[str, str]) -> Limit:
    """Reads the size limit of CUDA's cache.

    Only plain bytes are documented. Read as C would read it, `1G` is one byte.
    """
    given = variables.get(CUDA_LIMIT_VARIABLE)
    text = given or str(DEFAULT_LIMIT_BYTES)
    if not re.fullmatch("[0-9]{1,19}", text):
        return Limit(None, None, {"maxsize_invalid": True})
    problems: dict[Problem, bool] = {
        "maxsize_invalid": False,
        "maxsize_too_small": int(text) < SMALLEST_USEFUL_LIMIT_BYTES,
    }
    return Limit(min(int(text), LARGEST_LIMIT_BYTES), not given, problems)
