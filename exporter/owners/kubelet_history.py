"""Remembers which pods recently had each GPU.

A fault often ends the pod that it affects, and the kubelet stops listing a pod as soon as it ends.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from exporter.config import Config
from exporter.core.snapshot import Snapshot
from exporter.owners.ownership import device_places, place_of
from exporter.owners.readings import Allocation, Allocations

# A fault can take minutes to be confirmed.
REMEMBER_SECONDS = 3600


class Pod(NamedTuple):
    """A pod as the kubelet names it."""

    namespace: str
    name: str


class KubeletHistory(dict[Allocation, float]):
    """When each allocation was first missing from the kubelet's answer, on the boot clock. Infinite if it is listed."""


def with_answer(history: KubeletHistory, answer: Allocations, now_boot_seconds: float) -> KubeletHistory:
    """Returns the history after one more answer of the kubelet. A request that failed changes nothing."""
    if not answer.answered:
        return history
    updated = KubeletHistory()
    for allocation, ended_at in history.items():
        if now_boot_seconds - ended_at < REMEMBER_SECONDS:
            updated[allocation] = min(ended_at, now_boot_seconds)
    updated.update(dict.fromkeys(answer.held, math.inf))
    return updated


def pods_since(since_boot_seconds: float, gpus: Collection[str], snapshot: Snapshot, config: Config) -> list[Pod]:
    """Returns the pods that have had one of these GPUs since that time, as far as the kubelet's answers show."""
    places, pods = device_places(snapshot, config), set()
    for allocation, ended_at in (snapshot.find(KubeletHistory) or {}).items():
        place = place_of(allocation.device, places)
        if place and place[0] in gpus and ended_at >= since_boot_seconds:
            pods.add(Pod(allocation.owner.namespace, allocation.owner.pod))
    return sorted(pods)
