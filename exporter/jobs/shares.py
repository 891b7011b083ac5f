"""Divides a card's time, load and energy among its jobs. The jobs' shares never add up to more than the card."""

import re
from collections.abc import Mapping

from exporter.core.gpu import Gpu, Partition
from exporter.core.snapshot import GpuStatus
from exporter.jobs.holders import WHOLE_CARD, Device
from exporter.jobs.state import JobKey, Share

# How many compute slices MIG divides a card into, for the models that do not have seven.
MIG_SLICES = {"A30": 4, "RTX PRO 6000": 4, "RTX PRO 5000": 2, "RTX PRO 4500": 2}
USUAL_MIG_SLICES = 7


def card_shares(gpu: GpuStatus, devices: Mapping[str, Device], energy_ratio: float) -> dict[JobKey, Share]:
    """Returns each job's share of a card. `energy_ratio` is the card's part of what its energy counter measures."""
    reading = gpu.reading or Gpu(gpu.identity)
    if gpu.partitions:
        parts = _partition_shares(gpu, reading)
    else:
        parts = {WHOLE_CARD: Share(1, reading.utilization_ratio.get("compute"), 1)}
    shares: dict[JobKey, Share] = {}
    for partition, device in devices.items():
        part = parts[partition]
        # The driver measures a process's use of the card, and not of a partition.
        measured = {} if gpu.partitions else reading.process_utilization_ratio
        held_ratios, jobs_ratio = _divide_device(device, measured, part.busy_ratio)
        for key, held in held_ratios.items():
            before = shares.get(key, Share())
            busy = before.busy_ratio
            if part.busy_ratio is not None:
                busy = (busy or 0) + part.busy_ratio * held * jobs_ratio
            energy = before.energy_ratio + energy_ratio * part.energy_ratio * held * jobs_ratio
            shares[key] = Share(before.held_ratio + part.held_ratio * held, busy, energy)
    return shares


def _divide_device(
    device: Device, measured: Mapping[int, float], busy_ratio: float | None
) -> tuple[dict[JobKey, float], float]:
    """Returns each job's fraction of a device, and the fraction of the device's work that all jobs did together.

    Work that was not measured for any process is split evenly among the jobs. The measured work of a process outside
    any job is charged to nobody, unless a scheduler has allocated the device.
    """
    even = dict.fromkeys(device.pids, 1 / len(device.pids))
    if not (measured and busy_ratio):
        return even, 1
    use = {key: sum(measured.get(pid, 0) for pid in pids) for key, pids in device.pids.items()}
    jobless_use = sum(measured.get(pid, 0) for pid in device.jobless_pids)
    other_use = max(busy_ratio - jobless_use - sum(use.values()), 0)
    jobs_use = sum(use.values()) + other_use
    if not jobs_use:
        return even, 0
    held_ratios = {key: (use[key] + other_use * even[key]) / jobs_use for key in use}
    return held_ratios, jobs_use / (jobs_use + jobless_use)


def _partition_shares(gpu: GpuStatus, reading: Gpu) -> dict[str, Share]:
    """Returns each partition's share of its card. The space that is in no partition is under WHOLE_CARD.

    Energy follows the partitions' activity if that is measured for all of them, and otherwise their size.
    """
    partitions = gpu.partitions or ()
    sizes = _sizes(partitions, gpu.identity.model)
    activity = {part.id: _activity(reading, part.id) for part in partitions}
    total_busy = 0.0
    if None not in activity.values():
        total_busy = sum(sizes[number] * (ratio or 0) for number, ratio in activity.items())
    rest = max(1 - sum(sizes.values()), 0)
    shares = {WHOLE_CARD: Share(rest, None, 0 if total_busy else rest)}
    for number, size in sizes.items():
        ratio = activity[number]
        if ratio is None:
            ratio = reading.utilization_ratio.get("compute")
        busy = None if ratio is None else size * ratio
        energy = (busy or 0) / total_busy if total_busy else size
        shares[str(number)] = Share(size, busy, energy)
    return shares


def _activity(reading: Gpu, partition: int) -> float | None:
    """Returns the measured utilisation of an AMD partition or a MIG instance, or None if there is none."""
    if partition in reading.partition_utilization_ratio:
        return reading.partition_utilization_ratio[partition]
    return reading.partition_activity_ratio.get(partition, {}).get("graphics")


def _sizes(partitions: tuple[Partition, ...], model: str) -> dict[int, float]:
    """Returns each partition's part of the card's compute units. AMD's partitions are equal."""
    slices = {}
    for partition in partitions:
        match = re.match(r"([1-9])g\.", partition.profile)
        if match is None:
            return {each.id: 1 / len(partitions) for each in partitions}
        slices[partition.id] = int(match[1])
    card_slices = next((count for name, count in MIG_SLICES.items() if name in model), USUAL_MIG_SLICES)
    return {number: count / max(card_slices, sum(slices.values())) for number, count in slices.items()}


def mean_share(first: Share, second: Share) -> Share:
    """Returns the mean of a job's shares at two readings. If only one has a utilisation, it is used for both."""
    held = (first.held_ratio + second.held_ratio) / 2
    energy = (first.energy_ratio + second.energy_ratio) / 2
    if first.busy_ratio is not None and second.busy_ratio is not None:
        return Share(held, (first.busy_ratio + second.busy_ratio) / 2, energy)
    for share in (first, second):
        if share.busy_ratio is not None and share.held_ratio:
            return Share(held, held * share.busy_ratio / share.held_ratio, energy)
    return Share(held, None, energy)
