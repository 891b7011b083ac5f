"""Joins owners to GPUs and partitions. Every name of a device is resolved to a PCI address."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from exporter.config import Config
from exporter.core.report import Report
from exporter.core.snapshot import Snapshot
from exporter.owners.privacy import as_shown
from exporter.owners.readings import AllocationsBySource, Owner, ProcessOwners

MAX_NAMED = 4
Place = tuple[str, str]  # a GPU's address, and a partition's id or an empty string


class Holding(NamedTuple):
    """One owner on one GPU or partition."""

    gpu: str
    partition: str
    owner: Owner


class Ownership(NamedTuple):
    """Every owner of every GPU with its memory, and the processes and devices that could not be matched."""

    memory_bytes: dict[Holding, int | None]
    unmatched_processes: Counter[str]
    unknown_devices: dict[str, set[str]]


def ownership(snapshot: Snapshot, config: Config) -> Ownership:
    """Returns the owners of each GPU, as they may be shown. Owners that differ only in a hidden user become one.

    A GPU that cannot be read is taken to have the processes that it last had.
    """
    found = Ownership({}, Counter(), {})
    by_pid = snapshot.find(ProcessOwners) or ProcessOwners()
    for gpu in snapshot.gpus:
        for process in gpu.processes:
            if owner := owner_of(process.pid, snapshot, config):
                holding = Holding(gpu.address, "" if process.partition is None else str(process.partition), owner)
                before = found.memory_bytes.get(holding, 0)
                is_known = before is not None and process.memory_bytes is not None
                found.memory_bytes[holding] = (before or 0) + (process.memory_bytes or 0) if is_known else None
            elif process.pid in by_pid:
                found.unmatched_processes[gpu.address] += 1
    places = device_places(snapshot, config) if snapshot.find(AllocationsBySource) else {}
    for source, allocations in (snapshot.find(AllocationsBySource) or {}).items():
        for allocation in allocations.held:
            if place := place_of(allocation.device, places):
                found.memory_bytes[Holding(*place, as_shown(allocation.owner, snapshot, config))] = None
            else:
                found.unknown_devices.setdefault(source, set()).add(allocation.device.rpartition("#")[2])
    return found


def owner_of(pid: int, snapshot: Snapshot, config: Config) -> Owner | None:
    """Returns the owner of a process as it may be shown, or None if it is not known."""
    by_pid = snapshot.find(ProcessOwners) or ProcessOwners()
    owner = by_pid.get(pid)
    if owner is None:
        return None
    if config.owners.pids:
        owner = replace(owner, pid=str(pid))
    return as_shown(owner, snapshot, config)


def ownership_in(report: Report) -> Ownership:
    return ownership(report.snapshot, report.config)


def owner_names(found: Ownership, *gpus: str) -> list[str]:
    """Returns the name of each owner of these GPUs once, such as "job 4711"."""
    wanted = set(gpus)
    holdings = sorted(holding for holding in found.memory_bytes if holding.gpu in wanted)
    return list(dict.fromkeys(_name(holding.owner) for holding in holdings))


def owners_in_words(found: Ownership, *gpus: str) -> str:
    """Returns the owners of these GPUs as one phrase, such as "job 1, job 2, job 3, job 4 and 2 more"."""
    names = owner_names(found, *gpus)
    listed = ", ".join(names[:MAX_NAMED])
    return f"{listed} and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else listed


def owners_of_each_gpu(found: Ownership) -> dict[str, str]:
    """Returns `owners_in_words` for each GPU that has an owner, in one pass over the holdings."""
    by_gpu: dict[str, dict[Holding, int | None]] = {}
    for holding, memory_bytes in found.memory_bytes.items():
        by_gpu.setdefault(holding.gpu, {})[holding] = memory_bytes
    return {gpu: owners_in_words(found._replace(memory_bytes=own), gpu) for gpu, own in by_gpu.items()}


def _name(owner: Owner) -> str:
    if owner.slurm_job:
        name = f"job {owner.slurm_job}"
    elif owner.pod:
        name = f"pod {owner.namespace}/{owner.pod}"
    elif owner.container:
        name = f"container {owner.container}"
    else:
        name = owner.unit or "a process"
    return f"{name} of {owner.user}" if owner.user else name


def place_of(device: str, places: dict[str, Place]) -> Place | None:
    """Returns the GPU or partition that an allocation's device is, given the result of `device_places`."""
    # Time-slicing adds "::3" to a device's name, and GKE "/vgpu3".
    name = device.partition("::")[0].partition("/vgpu")[0].lower()
    return places.get(name) or places.get(name.partition("#")[2])


def device_places(snapshot: Snapshot, config: Config) -> dict[str, Place]:
    """Returns the GPU or partition for each name that a scheduler may give it, in lower case.

    A number from Slurm is written as its numbering scheme, `#` and the number, such as `nvml#2`.
    """
    places: dict[str, Place] = {}
    render_nodes: dict[int, Place] = {}
    by_index = config.owners.prolog_numbering == "index"
    for gpu in snapshot.gpus:
        who, whole = gpu.identity, (gpu.address, "")
        parts = {part: (gpu.address, str(part.id)) for part in gpu.partitions or ()}
        if who.uuid:
            places[who.uuid.lower()] = whole
        for part, place in parts.items():
            if part.uuid:
                places[part.uuid.lower()] = place
        if gpu.vendor == "amd":
            # The card's own address stands for its first partition.
            places[gpu.address] = next(iter(parts.values()), whole)
            minors = {part.minor: place for part, place in parts.items()} or {who.minor: whole}
            render_nodes |= {minor: place for minor, place in minors.items() if minor is not None}
            continue
        number = who.index if by_index else who.minor
        places |= {gpu.address: whole, f"nvidia{who.minor}": whole, f"any#{number}": whole}
        for part, place in parts.items():
            places |= {f"nvidia{who.minor}/gi{part.id}": place, f"any#{number}.{part.id}": place}
    for minor, place in render_nodes.items():
        places |= dict.fromkeys((f"renderd{minor}", f"amd#{minor}", f"any#{minor}"), place)
    if _knows_every_render_node(snapshot):
        by_address = sorted(render_nodes, key=lambda minor: (render_nodes[minor][0], minor))
        for number, minor in enumerate(by_address if by_index else sorted(render_nodes)):
            places = dict.fromkeys((f"amd#{number}", f"any#{number}"), render_nodes[minor]) | places
        for number, minor in enumerate(by_address):
            places[f"rsmi#{number}"] = places[f"full#{number}"] = render_nodes[minor]
    return places | _detected_nvidia_places(snapshot)


def _detected_nvidia_places(snapshot: Snapshot) -> dict[str, Place]:
    """Returns NVIDIA's whole GPUs by the numbers that Slurm's AutoDetect gives them.

    `nvml` and `full` follow the index, and number each MIG instance in place of its card. `nvidia` follows the minor.
    """
    places: dict[str, Place] = {}
    by_index = {gpu.identity.index: gpu for gpu in snapshot.gpus if gpu.vendor == "nvidia"}
    extra_numbers = 0
    for index in sorted(index for index in by_index if index is not None):
        gpu = by_index[index]
        places[f"nvidia#{gpu.identity.minor}"] = (gpu.address, "")
        if gpu.partitions:
            extra_numbers += len(gpu.partitions) - 1
        else:
            number = index + extra_numbers
            places[f"nvml#{number}"] = places[f"full#{number}"] = (gpu.address, "")
    return places


def _knows_every_render_node(snapshot: Snapshot) -> bool:
    """Returns True if every AMD card has been read and none is ignored.

    Only then can a GPU be found by counting render nodes. Otherwise a job could be given to the wrong card.
    """
    cards = {gpu.address: gpu for gpu in snapshot.gpus if gpu.vendor == "amd"}
    driven = {address for address, device in (snapshot.bus or {}).items() if device.kernel_driver == "amdgpu"}
    return driven <= cards.keys() and all(
        gpu.partitions is not None and gpu.identity.minor is not None for gpu in cards.values()
    )
