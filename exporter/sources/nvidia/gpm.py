"""Activity through GPM (Hopper on), which takes no profiler lock.

A figure is the difference of two samples. Keeping the last reading's sample avoids a sleep, and makes the figure cover
the whole time between readings. So the first reading has none.
"""

import time
from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

from exporter.sources import units
from exporter.sources.base import Parts, SourceError
from exporter.sources.nvidia.nvml import call, status_error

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
PCIE_METRICS = {"transmit": 20, "receive": 21}  # MiB/s
METRIC_IDS = (*PERCENT_METRICS.values(), *PCIE_METRICS.values())
SHORTEST_INTERVAL_SECONDS = 0.11  # NVML needs more than 100 ms


class Activity(NamedTuple):
    ratios: dict[str, float] = {}  # noqa: RUF012
    pcie_receive_bytes_per_second: float | None = None
    pcie_transmit_bytes_per_second: float | None = None


class GpmSampler:
    def __init__(self, handle: object) -> None:
        self._handle = handle
        self._samples: list[object] = []
        self._sampled_at: float | None = None

    def read(self, parts: Parts) -> Activity:
        metrics = parts.one("activity", self._measure)
        if not metrics:
            return Activity()

        def value(metric_id: int) -> float:
            if metrics[metric_id].nvmlReturn:
                raise status_error(metrics[metric_id].nvmlReturn, f"GPM metric {metric_id}")
            return float(metrics[metric_id].value)

        # Rounding in the counters can put a saturated unit slightly over 100.
        ratios = parts.each("activity", PERCENT_METRICS, lambda id_: min(units.within(value(id_), 0, 101) / 100, 1))
        pcie = parts.each("pcie_traffic", PCIE_METRICS, lambda id_: units.within(value(id_), 0, 1e6) * 2**20)
        return Activity(ratios, pcie.get("receive"), pcie.get("transmit"))

    def release(self) -> None:
        self._sampled_at = None
        while self._samples:
            with suppress(SourceError):
                call("nvmlGpmSampleFree", self._samples.pop())

    def _measure(self) -> dict[int, Any]:
        if self._sampled_at is not None and time.monotonic() - self._sampled_at < SHORTEST_INTERVAL_SECONDS:
            return {}
        try:
            return self._sample_and_compare()
        except SourceError:
            # After an application's fault, sampling can fail until its buffers are made anew.
            self.release()
            raise

    def _sample_and_compare(self) -> dict[int, Any]:
        if not self._samples:
            if not call("nvmlGpmQueryDeviceSupport", self._handle).isSupportedDevice:
                raise SourceError("unsupported")
            for _ in range(2):
                self._samples.append(call("nvmlGpmSampleAlloc"))
        self._samples.reverse()
        older, newer = self._samples
        call("nvmlGpmSampleGet", self._handle, newer)
        is_first, self._sampled_at = self._sampled_at is None, time.monotonic()
        if is_first:
            return {}
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics, request.sample1, request.sample2 = 1, len(METRIC_IDS), older, newer
        metrics = dict(zip(METRIC_IDS, request.metrics, strict=False))
        for metric_id, metric in metrics.items():
            metric.metricId = metric_id
        call("nvmlGpmMetricsGet", request)
        return metrics
