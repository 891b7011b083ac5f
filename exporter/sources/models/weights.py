"""safetensors files: a little-endian length, a JSON header of that length, and then the tensors."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec

from exporter.sources.base import SourceError
from exporter.sources.user_files import opened, parse_json, problem, read_small

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
MAX_FILES = 2000
INDEX = "model.safetensors.index.json"
# The last part of a tensor's name shows a format that its dtype does not: FP4 is packed into bytes.
NAME_HINTS = {"weight_scale_2": "nvfp4", "weight_global_scale": "nvfp4", "weight_scale_inv": "fp8", "_blocks": "mxfp4"}


class Tensor(msgspec.Struct):
    dtype: str
    data_offsets: tuple[int, int]


@dataclass
class Weights:
    bytes_by_dtype: Counter[str] = field(default_factory=Counter)
    hinted_formats: set[str] = field(default_factory=set)
    problems: list[SourceError] = field(default_factory=list)


def read_weights(folder: Path) -> Weights:
    weights = Weights()
    try:
        names = _file_names(folder)
    except SourceError as error:
        return Weights(problems=[error])
    for name in names:
        try:
            with opened(folder / name) as file:
                tensors = read_header(folder / name, file, os.fstat(file.fileno()).st_size)
        except SourceError as error:
            weights.problems.append(error)
            continue
        for tensor_name, tensor in tensors.items():
            weights.bytes_by_dtype[tensor.dtype] += tensor.data_offsets[1] - tensor.data_offsets[0]
            weights.hinted_formats |= {hint for ending, hint in NAME_HINTS.items() if tensor_name.endswith(ending)}
    return weights


def read_header(path: Path, file: BinaryIO, file_bytes: int) -> dict[str, Tensor]:
    prefix = file.read(8)
    length = int.from_bytes(prefix, "little")
    if prefix == b"version ":
        raise problem(path, "is a Git LFS pointer, not the weights")
    if length > MAX_HEADER_BYTES:
        raise problem(path, f"claims a header of {length} bytes, past the limit of {MAX_HEADER_BYTES}")
    if 8 + length > file_bytes:
        raise problem(path, "is truncated within its header")
    try:
        entries = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        tensors = {name: msgspec.json.decode(entry, type=Tensor) for name, entry in entries.items()}
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise problem(path, f"has a malformed header: {str(error)[:100]}") from None
    end = 0
    for start, stop in sorted(tensor.data_offsets for tensor in tensors.values()):
        if not end <= start <= stop:
            raise problem(path, "has tensors that overlap")
        end = stop
    if 8 + length + end > file_bytes:
        raise problem(path, f"is truncated: it has {file_bytes} of {8 + length + end} bytes")
    return tensors


def _file_names(folder: Path) -> list[str]:
    """One set of weights. A folder may hold the same again under other names, such as `consolidated.safetensors`."""
    present = {path.name for path in folder.glob("*.safetensors")}
    if "model.safetensors" in present:
        return ["model.safetensors"]
    if os.path.lexists(folder / INDEX):
        weight_map = parse_json(folder / INDEX, read_small(folder / INDEX)).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise problem(folder / INDEX, "has no valid weight_map")
        names = set(weight_map.values())
        if any(name.startswith("/") or ".." in name.split("/") or not name.isprintable() for name in names):
            raise problem(folder / INDEX, "names a file outside the folder")
    elif shard := next(filter(None, (re.fullmatch(r"(.*)\d{5}-of-(\d{5})\.safetensors", it) for it in present)), None):
        names = {f"{shard[1]}{number:05}-of-{shard[2]}.safetensors" for number in range(1, int(shard[2]) + 1)}
    else:
        names = present
    if len(names) > MAX_FILES:
        raise problem(folder, f"has more than the limit of {MAX_FILES} weight files")
    return sorted(names)
