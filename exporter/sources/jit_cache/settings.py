"""What an environment says about a cache. Nothing here touches a file."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from exporter.readings.cache_kinds import CUDA_LIMIT_VARIABLE, KINDS, Kind
from exporter.readings.caches import Problem

USER_VARIABLES = ("LOGNAME", "USER")
CACHE_VARIABLES = frozenset(
    {
        CUDA_LIMIT_VARIABLE,
        *USER_VARIABLES,
        *(name for kind in KINDS.values() for name in re.findall(r"\{([A-Z_]+)\}", " ".join(kind.places))),
        *(kind.off_switch[0] for kind in KINDS.values() if kind.off_switch),
    }
)
SMALLEST_USEFUL_LIMIT_BYTES = 64 << 20
DEFAULT_LIMIT_BYTES = 1 << 30  # 256 MiB on older drivers and embedded systems
LARGEST_LIMIT_BYTES = 4 << 30


class Limit(NamedTuple):
    bytes: int | None
    assumed: bool | None
    problems: dict[Problem, bool]


def cache_variables(environment: Mapping[str, str], home: str = "", user: str = "") -> dict[str, str]:
    """An empty variable counts as unset. `home` and `user` come from the password database."""
    variables = {name: value for name, value in environment.items() if name in CACHE_VARIABLES}
    variables["home"] = variables.get("HOME") or home
    variables["user"] = next(filter(None, map(variables.get, USER_VARIABLES)), user)
    return {name: value for name, value in variables.items() if value}


def place_of(kind: Kind, variables: Mapping[str, str]) -> str:
    for template in kind.places:
        with suppress(KeyError):
            return template.format_map(variables)
    return ""


def is_switched_off(kind: Kind, variables: Mapping[str, str]) -> bool:
    return kind.off_switch is not None and variables.get(kind.off_switch[0]) == kind.off_switch[1]


def cuda_limit(variables: Mapping[str, str]) -> Limit:
    """Only plain bytes are documented. Read as C would read it, `1G` is one byte."""
    text = variables.get(CUDA_LIMIT_VARIABLE, str(DEFAULT_LIMIT_BYTES))
    if not re.fullmatch("[0-9]{1,19}", text):
        return Limit(None, None, {"maxsize_invalid": True})
    problems: dict[Problem, bool] = {
        "maxsize_invalid": False,
        "maxsize_too_small": int(text) < SMALLEST_USEFUL_LIMIT_BYTES,
    }
    return Limit(min(int(text), LARGEST_LIMIT_BYTES), CUDA_LIMIT_VARIABLE not in variables, problems)
