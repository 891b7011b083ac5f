"""Joins owners to GPUs and partitions. Every name of a device is resolved to a PCI address."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from exporter.checks.model import Opinion, check
from exporter.config import Config
from exporter.readings.owners import Owner
from exporter.readings.snapshot import Snapshot

MAX_NAMED = 4
FIXES = {
    "kubelet": "Check owners.kubelet_socket. Only root can open it, and a container needs its folder mounted.",
    "prolog": "Check owners.prolog_dir, and that the epilog removes what the prolog writes.",
}
UNKNOWN_DEVICE_FIX = "It may be ignored or never have been read. Otherwise see docs/owners.md for the names understood."
Place = tuple[str, str]  # a GPU's address, and a partition or nothing


class Holding(NamedTuple):
    gpu: str
    partition: str
    owner: Owner


class Ownership(NamedTuple):
    memory_bytes: dict[Holding, int | None]
    unmatched_processes: Counter[str]
    unknown_devices: dict[str, set[str]]


def ownership(snapshot: Snapshot, config: Config) -> Ownership:
    """A GPU that cannot be read is taken to have the processes that it last had."""
    found = Ownership({}, Counter(), {})
    by_pid = snapshot.surveys.process_owners or {}
    for gpu in snapshot.gpus:
        for process in gpu.processes:
            if owner := by_pid.get(process.pid):
                owner = replace(owner, pid=str(process.pid)) if config.owners.pids else owner
                holding = Holding(gpu.address, "" if process.partition is None else str(process.partition), owner)
                before = found.memory_bytes.get(holding, 0)
                is_known = before is not None and process.memory_bytes is not None
                found.memory_bytes[holding] = (before or 0) + (process.memory_bytes or 0) if is_known else None
            elif process.pid in by_pid:
                found.unmatched_processes[gpu.address] += 1
    places = _places(snapshot, config) if snapshot.surveys.allocations else {}
    for source, allocations in (snapshot.surveys.allocations or {}).items():
        for allocation in allocations.held:
            # Time-slicing adds "::3" to a device's name, and GKE "/vgpu3".
            name = allocation.device.partition("::")[0].partition("/vgpu")[0].lower()
            if place := places.get(name) or places.get(name.partition("#")[2]):
                found.memory_bytes[Holding(*place, allocation.owner)] = None
            else:
                found.unknown_devices.setdefault(source, set()).add(allocation.device.rpartition("#")[2])
    return found


def owners_in_words(found: Ownership, gpu: str) -> str:
    names = list(dict.fromkeys(_name(holding.owner) for holding in sorted(found.memory_bytes) if holding.gpu == gpu))
    return ", ".join(names[:MAX_NAMED]) + f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)


def _name(owner: Owner) -> str:
    names = {
        f"job {owner.slurm_job}": owner.slurm_job,
        f"pod {owner.namespace}/{owner.pod}": owner.pod,
        f"container {owner.container}": owner.container,
        owner.unit: owner.unit,
    }
    return next((name for name, applies in names.items() if applies), "a process") + f" of {owner.user}" * bool(
        owner.user
    )


def _places(snapshot: Snapshot, config: Config) -> dict[str, Place]:
    """Every name that a device may go by, in lower case. A prolog's names start with its kind of file and `#`."""
    places: dict[str, Place] = {}
    render_nodes: dict[int, Place] = {}
    by_index = config.owners.prolog_numbering == "index"
    for gpu in snapshot.gpus:
        who, whole = gpu.identity, (gpu.address, "")
        parts = {part: (gpu.address, str(part.id)) for part in gpu.partitions or ()}
        places |= {
            uuid.lower(): place for uuid, place in ((who.uuid, whole), *((it.uuid, parts[it]) for it in parts)) if uuid
        }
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
        in_order = sorted(render_nodes, key=lambda minor: (render_nodes[minor][0] if by_index else "", minor))
        for number, minor in enumerate(in_order):
            places = dict.fromkeys((f"amd#{number}", f"any#{number}"), render_nodes[minor]) | places
    return places


def _knows_every_render_node(snapshot: Snapshot) -> bool:
    """Otherwise counting them would give a job to the wrong card."""
    cards = {gpu.address: gpu for gpu in snapshot.gpus if gpu.vendor == "amd"}
    driven = {address for address, device in (snapshot.bus or {}).items() if device.kernel_driver == "amdgpu"}
    return driven <= cards.keys() and all(
        gpu.partitions is not None and gpu.identity.minor is not None for gpu in cards.values()
    )


@check("owners")
def owners(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """Each source of [owners](owners.md) answers, and all that it names can be placed."""
    found = ownership(snapshot, config)
    if unmatched := found.unmatched_processes.total():
        message = (
            f"The owners of {unmatched} GPU processes are not known: they have exited, or cannot be seen from here"
        )
        yield Opinion("unknown", message, "In a container, share the host's pid namespace.", "process", advisory=True)
    for source, allocations in (snapshot.surveys.allocations or {}).items():
        unknown = sorted(found.unknown_devices.get(source, ())) if not snapshot.paused_until_seconds else []
        if allocations.problems:
            problems = "; ".join(allocations.problems[:MAX_NAMED])
            yield Opinion("warn", f"Some owners are not known: {problems}", FIXES[source], source)
        elif unknown:
            message = f"These allocated devices cannot be matched to a GPU: {', '.join(unknown[:MAX_NAMED])}"
            yield Opinion("unknown", message, UNKNOWN_DEVICE_FIX, source, advisory=True)
        else:
            yield Opinion("ok", f"{len(allocations.held)} allocations", target=source)
    if (left_out := len(found.memory_bytes) - config.owners.max_series) > 0:
        yield Opinion("warn", f"{left_out} owners are left off the page", "Raise owners.max_series.", "series")


CHECKS = (owners,)
