"""safetensors files: a little-endian length, a JSON header of that length, and then the tensors."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import msgspec

from exporter.base.files import opened, problem
from exporter.base.records import SourceError
from exporter.doctor.source.model_files import WeightFiles

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# The last part of a tensor's name shows a format that its dtype does not: FP4 is packed into bytes.
NAME_HINTS = {"weight_scale_2": "nvfp4", "weight_global_scale": "nvfp4", "weight_scale_inv": "fp8", "_blocks": "mxfp4"}


class Tensor(msgspec.Struct):
    """One entry of a safetensors header."""

    dtype: str
    data_offsets: tuple[int, int]


@dataclass
class Weights:
    """Sums up the headers of a model's weight files, and lists the files that could not be read."""

    bytes_by_dtype: Counter[str] = field(default_factory=Counter)
    tensor_names: Counter[str] = field(default_factory=Counter)
    hinted_formats: set[str] = field(default_factory=set)
    problems: list[SourceError] = field(default_factory=list)


def read_weights(folder: Path, files: WeightFiles) -> Weights:
    weights = Weights()
    for name in files.names:
        try:
            with opened(folder / name) as file:
                tensors = read_header(folder / name, file, os.fstat(file.fileno()).st_size)
        except SourceError as error:
            weights.problems.append(error)
            continue
        for tensor_name, tensor in tensors.items():
            if files.weight_map.get(tensor_name, name) != name:
                continue  # an older copy of a tensor that the index has in another file
            weights.tensor_names[tensor_name] += 1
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
