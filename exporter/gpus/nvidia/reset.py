"""Resets NVIDIA GPUs with nvidia-smi, by the rules under `--gpu-reset` in its manual."""

from collections.abc import Sequence

from exporter.base.clock import current_moment
from exporter.base.sysfs import names_in, optional_text, sees_host_processes
from exporter.gpus.reset import NodeFacts, ResetGroup, ResetOutcome
from exporter.gpus.reset_tool import ToolFailedError, ToolRunner, ToolStoppedError

TOOL = "nvidia-smi"
NO_PERMISSION_STATUS = 4
AMPERE = (8, 0)
HOPPER = (9, 0)
FABRIC_MANAGER = "nv-fabricmanage"  # the kernel keeps 15 characters of a process's name
RESTORE_SECONDS = 120


def plan(requested: Sequence[str], node: NodeFacts) -> list[ResetGroup]:
    """Returns one group, of the requested GPUs and those that NVIDIA says must be reset in the same command."""
    required: set[str] = set()
    why_together = ""
    for address in requested:
        capability = _compute_capability(address, node)
        if capability < AMPERE:
            required |= node.gpus.keys() if node.has_nvswitch else _linked_gpus(address, node)
            why_together = "before Ampere, GPUs that NVLink joins must be reset together"
        elif capability < HOPPER and node.has_nvswitch and _is_fabric_manager_stopped(node.procfs):
            required |= node.gpus.keys()
            why_together = "the fabric manager is not running, so all Ampere GPUs on NVSwitches must be reset together"
    gpus = (*requested, *sorted(required.difference(requested)))
    in_persistence_mode = tuple(address for address in gpus if node.gpus[address].persistence_mode)
    pids = {address: node.gpus[address].pids for address in gpus if node.gpus[address].pids}
    return [ResetGroup("nvidia", gpus, why_together, pids, in_persistence_mode)]


def _compute_capability(address: str, node: NodeFacts) -> tuple[int, int]:
    """Returns the GPU's compute capability. One that was never read is taken to be like the node's other GPUs."""
    known = [gpu.compute_capability for gpu in node.gpus.values() if gpu.compute_capability]
    return node.gpus[address].compute_capability or max(known, default=HOPPER)


def _linked_gpus(address: str, node: NodeFacts) -> set[str]:
    """Returns this GPU and all that NVLink joins it to, directly or through others. Either end may know of a link."""
    linked = {address}
    waiting = [address]
    while waiting:
        current = waiting.pop()
        for other, facts in node.gpus.items():
            if other not in linked and (other in node.gpus[current].link_peers or current in facts.link_peers):
                linked.add(other)
                waiting.append(other)
    return linked


def _is_fabric_manager_stopped(procfs: str) -> bool:
    """Returns True if no fabric manager is running, or False if one is or the host's processes are not visible.

    In the last case nvidia-smi itself names any other GPUs that it needs to reset.
    """
    if not sees_host_processes(procfs):
        return False
    return all(optional_text(f"{procfs}/{pid}/comm") != FABRIC_MANAGER for pid in names_in(procfs) if pid.isdecimal())


def reset(group: ResetGroup, runner: ToolRunner) -> ResetOutcome:
    """Turns persistence mode off, since it keeps a GPU open, resets the group, and turns the mode on again."""
    to_restore: list[str] = []
    problems: list[str] = []
    reset_at = None
    try:
        for address in group.in_persistence_mode:
            to_restore.append(address)
            try:
                runner.run(TOOL, "-i", address, "-pm", "0")
            except ToolFailedError as error:
                to_restore.remove(address)
                if error.status == NO_PERMISSION_STATUS:
                    raise
                # A GPU that needs a reset may fail every other request, so the reset is still tried.
                problems.append(str(error))
        # Closing a sick GPU can log more errors, which the reset repairs too.
        began_at = current_moment().boot_seconds
        runner.run(TOOL, "--gpu-reset", "-i", ",".join(group.gpus))
        reset_at = began_at
        problems.clear()
        to_restore = list(group.in_persistence_mode)
    except (ToolFailedError, ToolStoppedError) as error:
        problems.append(str(error))
        if isinstance(error, ToolFailedError) and error.status == NO_PERMISSION_STATUS:
            problems.append(f"{TOOL} needs root for a reset")
    finally:
        problems += _turn_persistence_mode_on(to_restore)
    return ResetOutcome(reset_at, problems)


def _turn_persistence_mode_on(addresses: Sequence[str]) -> list[str]:
    """Turns persistence mode on, and returns a message for each GPU on which that failed.

    It has a time limit of its own, and cannot be interrupted.
    """
    runner = ToolRunner(RESTORE_SECONDS)
    problems = []
    for address in addresses:
        try:
            runner.run(TOOL, "-i", address, "-pm", "1")
        except (ToolFailedError, ToolStoppedError) as error:
            problems.append(f"persistence mode may still be off on GPU {address}, because {error}")
    return problems
