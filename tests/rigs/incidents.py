"""Reads and runs incident files. docs/development/incidents.md describes the format."""

import re
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Annotated, Any, Literal, NamedTuple

import yaml
from msgspec import Meta, Struct, ValidationError, convert, inspect

from exporter.app.settings import DECLARED_NAMES
from exporter.base.records import Origin, Reason
from exporter.config import Config, ConfigError, forms
from exporter.config.load import from_node
from exporter.config.yaml_file import LineError, read_nodes
from exporter.cufft.source import STATUS_NAMES
from exporter.gpus.vendors import VENDORS
from exporter.health.history import recent_findings
from exporter.health.rules import RULES
from tests.rigs.mistakes import Mistake, require_known
from tests.rigs.simulated_node import SimulatedNode, check_keys
from tests.rigs.simulated_slurm import RETURN_CHECKS

Gpus = Any  # `chosen` checks it
Positive = Annotated[int, Meta(ge=1)]

BARE_STEPS = ("start", "stop", "kill", "restart", "reboot", "resume", "lose_state", "undrain", "drop_drain", "retest")
GPU_STEPS = (
    "answer",
    "unplug",
    "plug",
    "unbind",
    "bind",
    "swap",
    "reset",
    "reset_command",
    "record_reset",
    "ack_removed",
)
TIME_STEPS = ("wait", "skip", "read_after", "poll", "pause", "clock_step")
USAGE = {
    **{verb: f"'{verb}', with nothing after it" for verb in BARE_STEPS},
    **{verb: f"'{verb}: 0', '{verb}: [0, 2]' or '{verb}: all'" for verb in GPU_STEPS},
    "wait": "'wait: 10m', with a duration above 0",
    "skip": "'skip: 30d', with a duration above 0",
    "read_after": "'read_after: 1s', with a duration above 0",
    "poll": "'poll: 10s', with a duration above 0",
    "pause": "'pause: 10m', with a duration above 0",
    "clock_step": "'clock_step: -1h' or 'clock_step: +1h'",
    "set": "'set: {gpu: 0, NAME: VALUE}'",
    "rise": "'rise: {gpu: 0, NAME: 50}', with the growth each second",
    "path": "'path: {at: rail0, NAME: VALUE}'",
    "forget": "'forget: rail0'",
    "fail": "'fail: {gpu: 0, reason: error}', with any detail or call as text",
    "cuda": "'cuda: ok', or 'cuda: system_not_ready'",
    "return_check": "'return_check: passes', 'fails', 'missing' or 'off'",
    "xid_event": "'xid_event: {gpu: 0, code: 48}'",
    "kernel": 'kernel: "LINE", with the whole line in quotes',
    "read": "'read', or 'read: 3' for a number of readings; 'wait' takes a duration",
    "ack": "'ack', or 'ack: {gpu: 1, finding: link_down, false_alarm: true}'",
    "config": "'config: {health: {window: 5m}}', or 'config: {}' for the defaults",
    "expect": "'expect: healthy', or 'expect: {verdict: reset, findings: {NAME: GPUS}, reason: TEXT, "
    "ended: {NAME: reset}, events: {79: 1}, drained: true}', with at least the verdict or drained",
}
STEPS = tuple(USAGE)
NODE_USAGE = "'node: {model: h100, gpus: 8, running: true}'"
type_info = cache(inspect.type_info)


class Strict(Struct, forbid_unknown_fields=True):
    pass


class NodeSpec(Strict):
    model: str = "h100"
    gpus: int = 4
    running: bool = True
    data_path: bool = False


class Fail(Strict):
    gpu: Gpus
    reason: Reason
    detail: str = ""
    call: str = ""
    origin: Origin = "target"
    late: bool = False


class XidEvent(Strict):
    gpu: Gpus
    code: Positive


class Ack(Strict):
    gpu: int | None = None
    finding: str | None = None
    false_alarm: bool = False


class Expect(Strict):
    verdict: Literal["healthy", "unknown", "paused", "watch", "drain", "reset", "reboot", "replace"] | None = None
    drained: bool | None = None
    findings: dict[str, Gpus] = {}
    reason: str = ""
    ended: dict[str, str] = {}
    events: dict[int | str, int] = {}


class IncidentError(Exception):
    """A mistake in an incident file, or a verdict that is not the one expected. It starts with the file and line."""


class Incident(NamedTuple):
    """One node and its timeline, as YAML nodes, which know their lines."""

    path: object
    name: str
    parts: dict[str, yaml.Node]

    def run(self):
        """Returns the names of the findings that were expected to be open, and of those expected to have ended."""
        raised, ended, has_expected = set(), set(), False
        config = read_config(self.path, self.parts["config"]) if "config" in self.parts else None
        with pointing_at(self.path, self.parts.get("node", self.parts["name"])):
            spec = shaped("node", plain(self.parts["node"]) if "node" in self.parts else {}, NodeSpec)
            node = SimulatedNode(spec.model, spec.gpus, config, spec.data_path)
        if spec.running:
            node.start()
        for step in self.parts["timeline"].value:
            with pointing_at(self.path, step):
                verb, argument = split_step(step)
                if verb == "config":
                    shaped(verb, argument, dict)  # a bare `config` has no YAML node to read
                    node.config(read_config(self.path, step.value[0][1]))
                elif verb == "expect":
                    expected, has_expected = check(node, argument), True
                    ended |= raised - expected.findings.keys() if expected.verdict not in ("paused", None) else set()
                    raised |= expected.findings.keys()
                else:
                    do(node, verb, argument)
        if not has_expected:
            with pointing_at(self.path, self.parts["timeline"]):
                raise Mistake("the timeline expects nothing; add a step such as 'expect: healthy'")
        return raised, ended


def read_incidents(path):
    try:
        root = read_nodes(path)
    except ConfigError as error:
        raise IncidentError(str(error)) from None
    except LineError as error:
        hint = f"; write {USAGE['kernel']}" if "kernel:" in str(error) else ""
        raise IncidentError(f"{path}:{error}{hint}") from None
    if not isinstance(root, yaml.SequenceNode) or not root.value:
        raise IncidentError(f"{path}:1: the file must be a list of incidents, each starting with '- name:'")
    return [read_incident(path, item) for item in root.value]


def read_incident(path, item):
    with pointing_at(path, item):
        check_yaml(item)
        parts = {key.value: value for key, value in item.value} if isinstance(item, yaml.MappingNode) else {}
        for key in parts:
            require_known("key", key, ("name", "node", "config", "timeline"))
        if "name" not in parts or not isinstance(parts.get("timeline"), yaml.SequenceNode):
            raise Mistake("an incident needs a name, and a timeline that is a list of steps")
    return Incident(path, str(parts["name"].value), parts)


def read_config(path, node):
    with pointing_at(path, node):
        shaped("config", plain(node), dict)
    try:
        return from_node(node, Config, forms.FORMS | DECLARED_NAMES)
    except LineError as error:
        raise IncidentError(f"{path}:{error}") from None


@contextmanager
def pointing_at(path, node):
    try:
        yield
    except LineError as error:
        raise IncidentError(f"{path}:{error}") from None
    except Mistake as error:
        word = error.word
        lines = (line for text, line in words_in(node).items() if word and word in (text, *text.split(".")))
        raise IncidentError(f"{path}:{next(lines, node.start_mark.line) + 1}: {error}") from None


def words_in(node):
    """Each key and value below a YAML node, with the first line that it is on."""
    if isinstance(node, yaml.ScalarNode):
        return {node.value: node.start_mark.line}
    children = [child for pair in node.value for child in pair] if isinstance(node, yaml.MappingNode) else node.value
    return {word: line for child in reversed(children) for word, line in words_in(child).items()}


def check_yaml(node):
    """Refuses what PyYAML would drop in silence, or could not turn into plain data."""
    line, tag = node.start_mark.line, node.tag.removeprefix("tag:yaml.org,2002:")
    if isinstance(node, yaml.MappingNode) and tag == "map":
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise LineError(key.start_mark.line, "a key must be a word; put text that has brackets in quotes")
            if key.value in seen:
                raise LineError(key.start_mark.line, f"'{key.value}' is given twice; each step needs its own dash")
            seen.add(key.value)
            if key.value != "<<":
                check_yaml(key)
            check_yaml(value)
    elif isinstance(node, yaml.SequenceNode) and tag == "seq":
        for child in node.value:
            check_yaml(child)
    elif tag == "timestamp":
        raise LineError(line, f"{node.value} looks like a date, which nothing takes; put it in quotes if it is text")
    elif not isinstance(node, yaml.ScalarNode) or tag not in ("str", "int", "float", "bool", "null"):
        raise LineError(line, "a YAML tag is not allowed; put text that starts with ! or = in quotes")
    elif tag != "str":
        try:
            plain(node)
        except (ValueError, LookupError):
            raise LineError(line, f"{node.value} cannot be read; put it in quotes if it is text") from None


def plain(node):
    return yaml.constructor.SafeConstructor().construct_document(node)


def split_step(step):
    content = plain(step)
    if isinstance(content, str):
        return content, None
    if not isinstance(content, dict) or len(content) != 1:
        raise Mistake("a step is one word, or one 'word: value'; start each with a dash")
    ((verb, argument),) = content.items()
    return str(verb), argument


def misuse(verb):
    return Mistake(f"write {NODE_USAGE if verb == 'node' else USAGE[verb]}")


def shaped(verb, argument, form):
    """The argument of a step, converted to the form that the step takes."""
    if isinstance(argument, dict) and isinstance(kind := type_info(form), inspect.StructType):
        check_keys(argument, kind)
    try:
        return convert(argument, form)
    except ValidationError:
        raise misuse(verb) from None


def chosen(node, gpus):
    numbers = range(len(node.gpus)) if gpus == "all" else gpus if isinstance(gpus, list) else [gpus]
    if not numbers or not all(type(number) is int and 0 <= number < len(node.gpus) for number in numbers):
        raise Mistake(f"name a GPU by a number from 0 to {len(node.gpus) - 1}, a list of them, or 'all'", "gpu")
    return [node.gpus[number] for number in numbers]


def seconds_in(verb, argument):
    text = str(shaped(verb, argument, str | int | float))
    try:
        # A clock can be wrong by more than the longest duration that a config takes.
        days = re.fullmatch(r"([-+]\d+)d", text)
        sign = -1 if text.startswith("-") else 1
        seconds = int(days[1]) * 86400 if days else sign * forms.duration(text.lstrip("-+"))
    except ValueError as expected:
        raise Mistake(f"'{argument}' is not {expected}") from None
    if seconds <= 0 and verb != "clock_step":
        raise misuse(verb)
    return seconds


def do(node, verb, argument):
    """Carries out any step but `config` and `expect`."""
    require_known("step", verb, STEPS)
    if verb in BARE_STEPS:
        shaped(verb, argument, None)
        getattr(node, verb)()
    elif verb in ("reset_command", "record_reset"):
        getattr(node, verb)(chosen(node, shaped(verb, argument, int | float | str | list)))
    elif verb in GPU_STEPS:
        for gpu in chosen(node, shaped(verb, argument, int | float | str | list)):
            getattr(node, verb)(gpu)
    elif verb in TIME_STEPS:
        getattr(node, verb)(seconds_in(verb, argument))
    elif verb in ("set", "rise"):
        values = dict(shaped(verb, argument, dict[str, Any]))
        if "gpu" not in values or len(values) == 1:
            raise misuse(verb)
        for gpu in chosen(node, values.pop("gpu")):
            getattr(node, verb)(gpu, shaped(verb, values, dict[str, float]) if verb == "rise" else values)
    elif verb == "path":
        values = dict(shaped(verb, argument, dict[str, Any]))
        if "at" not in values or len(values) == 1:
            raise misuse(verb)
        node.path(shaped(verb, values.pop("at"), str | list[str]), values)
    elif verb == "forget":
        node.forget(shaped(verb, argument, str))
    elif verb == "fail":
        failure = shaped(verb, argument, Fail)
        for gpu in chosen(node, failure.gpu):
            node.fail(gpu, failure.reason, failure.detail, failure.call, failure.origin, failure.late)
    elif verb == "cuda":
        require_known("status of cuInit", shaped(verb, argument, str), ("ok", "untried", *STATUS_NAMES.values()))
        node.cuda(argument)
    elif verb == "return_check":
        # YAML reads a bare `off` as false.
        outcome = "off" if argument is False else shaped(verb, argument, str)
        require_known("outcome", outcome, RETURN_CHECKS)
        node.slurm.return_check = outcome
    elif verb == "xid_event":
        event = shaped(verb, argument, XidEvent)
        for gpu in chosen(node, event.gpu):
            node.xid_event(gpu, event.code)
    elif verb == "kernel":
        for line in shaped(verb, argument, Annotated[str, Meta(min_length=1)]).splitlines():
            node.kernel(line)
    elif verb == "read":
        node.read(1 if argument is None else shaped(verb, argument, Positive))
    elif verb == "ack":
        ack = shaped(verb, {} if argument is None else argument, Ack)
        if ack.finding is not None:
            require_known("finding", ack.finding, RULES)
        node.ack(None if ack.gpu is None else chosen(node, ack.gpu)[0], ack.finding, ack.false_alarm)
    else:
        raise ValueError(f"`do` does not carry out '{verb}'")


def verdict_word(verdict):
    if verdict.state != "current":
        return "paused" if verdict.state == "paused" else "unknown"
    return "healthy" if verdict.action == "none" else verdict.action


def check(node, argument):
    expected = shaped("expect", {"verdict": argument} if isinstance(argument, str) else argument, Expect)
    if expected.drained not in (None, node.slurm.is_drained):
        found = f"it is drained for {node.slurm.node.reason}" if node.slurm.is_drained else "it is in service"
        raise Mistake(f"expected drained {expected.drained!r}, but {found}", "drained")
    if expected.verdict is None:
        if expected != Expect(drained=bool(expected.drained)):
            raise misuse("expect")
        return expected
    for name in expected.findings | expected.ended:
        require_known("finding", name, RULES)
    verdict, state = node.verdict(), node.tracker.state
    for event in expected.events:
        if not str(event).isdecimal():
            counted = (it.event for it in state.event_counts)
            require_known("event", event, (*VENDORS[node.gpus[0].vendor].logged_events, *counted))
    numbers = {gpu.address: number for number, gpu in enumerate(node.gpus)} | {"": "node"}
    wanted = {
        f"{name} on {numbers[address]}"
        for name, gpus in expected.findings.items()
        for address in ([""] if gpus == "node" else [gpu.address for gpu in chosen(node, gpus)])
    }
    found = {f"{finding.name} on {numbers[finding.gpu]}" for finding in node.findings()}
    history = sorted(chain.from_iterable(recent_findings(state).values()), key=lambda past: past.ended_seconds)
    endings = {past.name: past.ended_by for past in history}
    counts = {event: sum(it.count for it in state.event_counts if it.event == str(event)) for event in expected.events}
    comparisons = (
        ("verdict", expected.verdict, verdict_word(verdict)),
        ("findings", sorted(wanted), sorted(found)),
        ("reason", expected.reason, expected.reason if expected.reason in verdict.reason else verdict.reason),
        ("ended", expected.ended, {name: endings.get(name) for name in expected.ended}),
        ("events", expected.events, counts),
    )
    for part, should_be, actual in comparisons:
        if should_be != actual:
            raise Mistake(f"expected {part} {should_be!r}, but got {actual!r}. The reason is: {verdict.reason}", part)
    return expected
