"""Reads a GPU's activity through NVML's GPM interface (Hopper and later), which takes no profiler lock.

Each value is the difference between two samples. The previous reading's sample is kept, which avoids a sleep and makes
the value cover all the time between readings. So a worker's first reading has no activity.
"""

import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import pynvml

from exporter.base import units
from exporter.base.records import SourceError
from exporter.core.gpu import Partition
from exporter.gpus.nvidia.nvml import call, status_error
from exporter.gpus.source import Parts

PERCENT_METRICS = {
    "graphics": 1,
    "sm": 2,
    "sm_occupancy": 3,
    "tensor": 5,
    "dram": 10,
    "fp64": 11,
    "fp32": 12,
    "fp16": 13,
}
# Both are in MiB/s, and NVML numbers their directions in opposite orders.
PCIE_METRICS = {"transmit": 20, "receive": 21}
NVLINK_METRICS = {"receive": 60, "transmit": 61}
SHORTEST_INTERVAL_SECONDS = 0.11  # NVML needs more than 100 ms
Metrics = dict[int, tuple[int, float]]  # the status and the value, by id
METRIC = struct.Struct("IId3P")  # nvmlGpmMetric_t: the id, the status, the value and three names


class Activity(NamedTuple):
    """How busy a GPU's units and links were between two readings. Traffic is keyed by direction."""

    ratios: dict[str, float] = {}  # noqa: RUF012
    pcie_bytes_per_second: dict[str, float] = {}  # noqa: RUF012
    nvlink_bytes_per_second: dict[str, float] = {}  # noqa: RUF012
    instance_ratios: dict[int, dict[str, float]] = {}  # noqa: RUF012


class Gpm:
    """Reads the activity of one GPU, and of each of its MIG instances."""

    def __init__(self, handle: object, *, with_nvlink: bool) -> None:
        self._handle = handle
        self._is_supported = False
        self._nvlink_metrics = NVLINK_METRICS if with_nvlink else {}
        metric_ids = (*PERCENT_METRICS.values(), *PCIE_METRICS.values(), *self._nvlink_metrics.values())
        self._card = GpmSampler(partial(call, "nvmlGpmSampleGet", handle), metric_ids)
        self._instances: dict[tuple[int, str, str], GpmSampler] = {}

    def read(self, parts: Parts, instances: tuple[Partition, ...]) -> Activity:
        if not self._is_supported:
            parts.one("activity", self._check_support)
        if not self._is_supported:
            return Activity()
        metrics = parts.one("activity", self._card.measure)
        instance_ratios = self._read_instances(parts, instances)
        if not metrics:
            return Activity(instance_ratios=instance_ratios)
        return Activity(
            parts.each("activity", PERCENT_METRICS, partial(_ratio, metrics)),
            parts.each("pcie_traffic", PCIE_METRICS, partial(_bytes_per_second, metrics, 1e6)),
            parts.each("dcgm_link_traffic", self._nvlink_metrics, partial(_bytes_per_second, metrics, 1e7)),
            instance_ratios,
        )

    def release(self) -> None:
        for sampler in (self._card, *self._instances.values()):
            sampler.release()

    def _check_support(self) -> None:
        if not call("nvmlGpmQueryDeviceSupport", self._handle).isSupportedDevice:
            raise SourceError("unsupported")
        self._is_supported = True

    def _read_instances(self, parts: Parts, instances: tuple[Partition, ...]) -> dict[int, dict[str, float]]:
        # An id is reused when a GPU is sliced again, and samples of two instances must not be compared.
        present = [(instance.id, instance.profile, instance.uuid) for instance in instances]
        for gone in self._instances.keys() - present:
            self._instances.pop(gone).release()
        ratios = {}
        for key in present:
            instance_id = key[0]
            if key not in self._instances:
                take_sample = partial(call, "nvmlGpmMigSampleGet", self._handle, instance_id)
                self._instances[key] = GpmSampler(take_sample, tuple(PERCENT_METRICS.values()))
            if metrics := parts.one("partition_activity", self._instances[key].measure):
                ratios[instance_id] = parts.each("partition_activity", PERCENT_METRICS, partial(_ratio, metrics))
        return ratios


class GpmSampler:
    """Takes a sample of one GPU or MIG instance at each reading, and compares it with the one before."""

    def __init__(self, take_sample: Callable[[object], object], metric_ids: tuple[int, ...]) -> None:
        self._take_sample = take_sample
        self._metric_ids = metric_ids
        self._blank_entries = b"".join(METRIC.pack(metric_id, 0, 0, 0, 0, 0) for metric_id in metric_ids)
        self._samples: list[object] = []
        self._sampled_at: float | None = None

    def measure(self) -> Metrics:
        """Returns the metrics since the previous sample, or none if this is the first sample or comes too soon."""
        if self._sampled_at is not None and time.monotonic() - self._sampled_at < SHORTEST_INTERVAL_SECONDS:
            return {}
        try:
            return self._sample_and_compare()
        except SourceError:
            # After an application's fault, sampling can fail until its buffers are allocated again.
            self.release()
            raise

    def release(self) -> None:
        self._sampled_at = None
        while self._samples:
            with suppress(SourceError):
                call("nvmlGpmSampleFree", self._samples.pop())

    def _sample_and_compare(self) -> Metrics:
        while len(self._samples) < 2:
            self._samples.append(call("nvmlGpmSampleAlloc"))
        self._samples.reverse()
        older, newer = self._samples
        self._take_sample(newer)
        is_first, self._sampled_at = self._sampled_at is None, time.monotonic()
        if is_first:
            return {}
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics, request.sample1, request.sample2 = 1, len(self._metric_ids), older, newer
        # The binding's structs run Python code at each access to a field, so the metrics are handled as bytes.
        entries = memoryview(request.metrics).cast("B")[: len(self._blank_entries)]
        entries[:] = self._blank_entries
        call("nvmlGpmMetricsGet", request)
        return {
            metric_id: entry[1:3]
            for metric_id, entry in zip(self._metric_ids, METRIC.iter_unpack(entries), strict=True)
        }


def _value(metrics: Metrics, metric_id: int) -> float:
    status, value = metrics[metric_id]
    if status:
        raise status_error(status, f"GPM metric {metric_id}")
    return value


def _ratio(metrics: Metrics, metric_id: int) -> float:
    # Rounding in the counters can put a saturated unit slightly over 100.
    return min(units.within(_value(metrics, metric_id), 0, 101) / 100, 1)


def _bytes_per_second(metrics: Metrics, most_mebibytes: float, metric_id: int) -> float:
    return units.within(_value(metrics, metric_id), 0, most_mebibytes) * 2**20
