"""Resets AMD GPUs with amd-smi. amdgpu resets a whole XGMI hive at once, and ends the work of every process on it.

The plan reads only files that the kernel answers from memory, so it also works for a GPU that hangs.
"""

import re
from collections.abc import Sequence

from exporter.base.clock import current_moment
from exporter.base.sysfs import link_name, names_in, optional_text
from exporter.gpus.amd.identity import compute_node_ids
from exporter.gpus.reset import NodeFacts, ResetGroup, ResetOutcome
from exporter.gpus.reset_tool import ToolFailedError, ToolRunner, ToolStoppedError

TOOL = "amd-smi"
# amd-smi exits with 0 after most errors of a reset. Each release words the error differently, in the same field.
REPORTED_FAILURE = re.compile(r"GPU_RESET: (?!Successfully)|(Unable|Failed) to reset", re.IGNORECASE)


def plan(requested: Sequence[str], node: NodeFacts) -> list[ResetGroup]:
    """Returns one group for each hive that has a requested GPU, and one for each requested GPU outside a hive."""
    groups: list[ResetGroup] = []
    for address in requested:
        if any(address in group.gpus for group in groups):
            continue
        gpus = (address, *sorted(_hive_of(address, node.sysfs) - {address}))
        pids = {gpu: found for gpu in gpus if (found := _pids_on(gpu, node.sysfs))}
        groups.append(ResetGroup("amd", gpus, "a reset of one GPU resets its whole XGMI hive", pids))
    return groups


def _hive_of(address: str, sysfs: str) -> set[str]:
    """Returns the addresses of the GPUs in this one's XGMI hive, or none if it is in no hive."""
    hive = f"{sysfs}/bus/pci/devices/{address}/xgmi_hive_info"
    return {link_name(f"{hive}/{name}") for name in names_in(hive) if name.startswith("node")} - {""}


def _pids_on(address: str, sysfs: str) -> tuple[int, ...]:
    """Returns the processes that hold memory on the GPU or on any of its partitions."""
    folder = f"{sysfs}/class/kfd/kfd/proc"
    node_ids = compute_node_ids(sysfs, address, partitioned=True)
    pids = []
    for pid in filter(str.isdecimal, names_in(folder)):
        if any(optional_text(f"{folder}/{pid}/vram_{node_id}") not in ("", "0") for node_id in node_ids):
            pids.append(int(pid))
    return tuple(pids)


def reset(group: ResetGroup, runner: ToolRunner) -> ResetOutcome:
    """Resets the group through its first GPU. Older releases would reset the hive again for each GPU named."""
    began_at = current_moment().boot_seconds
    try:
        output = runner.run(TOOL, "reset", "--gpureset", "--gpu", group.gpus[0])
    except (ToolFailedError, ToolStoppedError) as error:
        return ResetOutcome(None, [str(error)])
    if REPORTED_FAILURE.search(output):
        return ResetOutcome(None, [f"{TOOL} could not reset GPU {group.gpus[0]}: {output}"])
    return ResetOutcome(began_at, [])
