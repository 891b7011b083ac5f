"""Parsers for single values. Each takes the text as written, and raises ValueError with what it expected."""

import re
from collections.abc import Callable

SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
LONGEST_SECONDS = 365 * 86400
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# The kubelet's own node conditions, and the three that the daemon always publishes.
TAKEN_CONDITIONS = (
    "Ready", "MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable",
    "GPUUnhealthy", "GPUNeedsReboot", "GPUNeedsReplacement",
)  # fmt: skip

_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,12})?"
_DURATION_PART = re.compile(rf"({_NUMBER}) ?(ms|s|m|h|d) ?")


def boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError("true or false")
    return BOOLEANS[text.lower()]


def whole_number(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise ValueError("a whole number, zero or more")
    return int(text)


def number(text: str) -> float:
    if not re.fullmatch(_NUMBER, text):
        raise ValueError("a number, zero or more")
    return float(text)


def duration(text: str) -> float:
    with_unit = f"{text}s" if re.fullmatch(_NUMBER, text) else text
    if not re.fullmatch(f"(?:{_DURATION_PART.pattern}){{1,5}}", with_unit):
        raise ValueError("a duration such as 15s, 1m30s or 15")
    seconds = sum(float(amount) * SECONDS_IN[unit] for amount, unit in _DURATION_PART.findall(with_unit))
    if seconds > LONGEST_SECONDS:
        raise ValueError("a duration of a year at most")
    return round(seconds, 3)


def positive_duration(text: str) -> float:
    if not (seconds := duration(text)):
        raise ValueError("a duration of 1ms or more")
    return seconds


def host_and_port(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9A-Za-z:.%]+)\]|([A-Za-z0-9._-]*)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise ValueError('an address such as ":19835", "127.0.0.1:19835" or "[::1]:19835"')
    return match[1] or match[2], int(match[3])


def listen_address(text: str) -> str:
    host_and_port(text)
    return text


def pci_address(text: str) -> str:
    """Spells an address as sysfs does, given that spelling, nvidia-smi's or lspci's."""
    match = re.fullmatch(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.lower())
    if not match:
        raise ValueError("a PCI address such as 0000:65:00.0")
    return f"{int(match[1] or '0', 16):04x}:{match[2]}"


def absolute_path(text: str) -> str:
    if not text.startswith("/") or "\0" in text:
        raise ValueError("a path that starts with /")
    return text


def node_condition(text: str) -> str:
    if not re.fullmatch(r"([a-z0-9.-]{1,253}/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?", text):
        raise ValueError("the name of a node condition, such as AcceleratedHardwareReady")
    if text in TAKEN_CONDITIONS:
        raise ValueError("a node condition that neither Kubernetes nor the exporter publishes already")
    return text


def metric_prefix(text: str) -> str:
    if not re.fullmatch("([A-Za-z_][A-Za-z0-9_]*)?", text):
        raise ValueError("the start of a metric name, such as amd_: letters, digits and _, with no digit first")
    return text


Parsers = dict[str, Callable[[str], object]]
FORMS: Parsers = {
    "duration": duration,
    "duration above zero": positive_duration,
    "address": listen_address,
    "PCI address": pci_address,
    "absolute path": absolute_path,
    "node condition": node_condition,
    "metric prefix": metric_prefix,
    # The commands check these against the declarations, which this layer does not know.
    **dict.fromkeys(("metric name", "finding", "finding with a threshold"), str),
}
