"""Turns YAML nodes into typed sections. The schema decides what a value means, not YAML's guess at its type."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml
from msgspec import inspect

from exporter.config import ConfigError, forms
from exporter.config.schema import Section
from exporter.config.yaml_file import LineError, is_empty, read_nodes

S = TypeVar("S", bound=Section)
MERGE_TAG = "tag:yaml.org,2002:merge"
PLAIN_TYPES: dict[type, Any] = {
    inspect.BoolType: forms.boolean,
    inspect.IntType: forms.whole_number,
    inspect.FloatType: forms.number,
    inspect.StrType: str,
}


def load(
    path: Path,
    schema: type[S],
    parsers: forms.Parsers = forms.FORMS,
    dependent_parsers: Callable[[S], forms.Parsers] | None = None,
) -> S:
    """Returns a file's settings. `dependent_parsers` gives further checks, which depend on the file's other values."""
    try:
        root = read_nodes(path)
        if root is None:
            return schema()
        settings = from_node(root, schema, parsers)
        if dependent_parsers and (further := dependent_parsers(settings)):
            return from_node(root, schema, parsers | further)
        return settings
    except LineError as error:
        raise ConfigError(f"{path}:{error}") from None


def from_node(node: yaml.Node, schema: type[S], parsers: forms.Parsers) -> S:
    settings: S = _Converter(parsers).value(node, inspect.type_info(schema), "")
    return settings


def nearest(word: str, choices: Iterable[str]) -> str:
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word[:100].lower(), choice).ratio())


class _Converter:
    """Converts YAML nodes to the types that the schema declares. Each error names its key and line."""

    def __init__(self, parsers: forms.Parsers) -> None:
        self._parsers = parsers

    def value(self, node: yaml.Node, kind: inspect.Type, name: str) -> Any:
        match kind:
            case inspect.Metadata(extra={"form": str(form)}):
                return _scalar(node, self._parsers[form], name)
            case inspect.Metadata(type=inner) | inspect.UnionType(types=(inner, inspect.NoneType())):
                return self.value(node, inner, name)
            case inspect.StructType():
                return self._section(node, kind, name)
            case inspect.VarTupleType():
                items = node.value if isinstance(node, yaml.SequenceNode) else [node]
                return tuple(self.value(item, kind.item_type, name) for item in items)
            case inspect.DictType():
                return {
                    self.value(key, kind.key_type, name): self.value(item, kind.value_type, f"{name}.{key.value}")
                    for key, item in _entries(node, name)
                }
            case inspect.LiteralType():
                return _scalar(node, lambda text: _choice(text, kind.values), name)
        return _scalar(node, PLAIN_TYPES[type(kind)], name)

    def _section(self, node: yaml.Node, kind: inspect.StructType, name: str) -> Any:
        prefix = f"{name}." if name else ""
        fields = {field.name: field for field in kind.fields}
        values = {}
        if isinstance(node, yaml.ScalarNode) and kind.fields[0].required:
            return kind.cls(self.value(node, kind.fields[0].type, name))
        for key, item in _entries(node, name):
            outer, _, inner = key.value.partition(".")
            if inner and outer in fields:
                advice = f"write '{outer}:', and indent {_quoted(f'{inner}:')} below it"
                raise _at(key, f"{_quoted(key.value)} must be nested: {advice}")
            if key.value not in fields:
                hint = nearest(key.value, _key_names(kind))
                raise _at(key, f"unknown key {_quoted(prefix + key.value)}; the nearest valid one is '{prefix}{hint}'")
            if not is_empty(item):
                values[key.value] = self.value(item, fields[key.value].type, prefix + key.value)
        if missing := [field.name for field in kind.fields if field.required and field.name not in values]:
            raise _at(node, f"{name} needs the key '{missing[0]}'")
        try:
            return kind.cls(**values)
        except ValueError as error:
            raise _at(node, f"{name}: {error}" if name else str(error)) from None


def _key_names(kind: inspect.StructType) -> Iterator[str]:
    """A section's keys, and those one level down, for a key that has lost its indentation."""
    for field in kind.fields:
        yield field.name
        if isinstance(field.type, inspect.StructType):
            yield from (f"{field.name}.{inner.name}" for inner in field.type.fields)


def _entries(node: yaml.Node, name: str) -> list[tuple[yaml.Node, yaml.Node]]:
    if not isinstance(node, yaml.MappingNode):
        raise _at(node, f"{name or 'the file'} must hold 'key: value' lines, not {_described(node)}")
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, item in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _at(key, f"a key must be a name, not {_described(key)}")
        if key.tag == MERGE_TAG:
            for other in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                merged = {entry[0].value: entry for entry in _entries(other, name)} | merged
        elif key.value in own:
            first_line = own[key.value][0].start_mark.line + 1
            raise _at(key, f"duplicate key {_quoted(key.value)}, first set on line {first_line}")
        else:
            own[key.value] = key, item
    return list((merged | own).values())


def _scalar(node: yaml.Node, parse: Any, name: str) -> Any:
    if not isinstance(node, yaml.ScalarNode):
        raise _at(node, f"{name} must be a single value, not {_described(node)}")
    try:
        return parse(node.value.strip())
    except ValueError as expected:
        raise _at(node, f"{name} is {_described(node)}, but must be {expected}") from None


def _choice(text: str, choices: Iterable[Any]) -> Any:
    for choice in choices:
        if str(choice).lower() == text.lower():
            return choice
    raise ValueError("one of " + ", ".join(map(str, choices)))


def _described(node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return _quoted(node.value)
    return "a list" if isinstance(node, yaml.SequenceNode) else "a section"


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")


def _at(node: yaml.Node, message: str) -> LineError:
    return LineError(node.start_mark.line, message)
